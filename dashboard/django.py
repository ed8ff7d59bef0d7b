"""The dashboard in a Django project, under WSGI or ASGI."""

import logging
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db import Error as DatabaseError
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.urls import NoReverseMatch, include, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from ..hosts.django import system
from .site import FORBIDDEN, Site
from .visit import Answer, Visit

__all__ = ["dashboard_urls"]

log = logging.getLogger("tickwright")


def _permitted(request: HttpRequest) -> object:
    from django.contrib.auth.views import redirect_to_login  # it needs the apps to be loaded

    user: Any = request.user
    if user.is_authenticated:
        return user.has_perm("tickwright.view_dashboard") and user.get_username()
    try:
        login = reverse("admin:login")
    except NoReverseMatch:
        login = settings.LOGIN_URL
    return redirect_to_login(request.get_full_path(), login)


def dashboard_urls(
    *, authorize: Callable[[HttpRequest], object] = _permitted, read_only: bool = False
) -> Any:
    """The pages of the project's system, for `path("jobs/", dashboard_urls())`.

    Args:
        authorize: As for `dashboard`, but plain, and with Django's request and response. By default
            it takes the permission `tickwright.view_dashboard` to look, and `change_dashboard` as
            well to act. A visitor who has not signed in is sent to do so.
        read_only: Offer no action, and refuse any.
    """
    for_viewers = Site(system, read_only=True)
    for_operators = for_viewers if read_only else Site(system, read_only=False)

    @csrf_exempt  # the site checks the origin of each change itself
    def respond(request: HttpRequest, page: str) -> HttpResponseBase:
        try:
            verdict = authorize(request)
            user: Any = getattr(request, "user", None)
            may_act = authorize is not _permitted or user.has_perm("tickwright.change_dashboard")
        except DatabaseError as error:
            log.warning("the dashboard can't check who visits: %s", error)
            why = "Django can't tell who you are until it is back. The log has the cause."
            visit = _visit(request, page, None)
            return _response(
                for_viewers.respond_unchecked(visit, "The site's database is down", why)
            )
        if isinstance(verdict, HttpResponseBase):
            return verdict
        if hasattr(verdict, "__await__"):
            raise TypeError("authorize must be a plain function here, not an async one")
        if not verdict:
            return _response(FORBIDDEN)
        site, by = for_operators if may_act else for_viewers, verdict
        return _response(site.respond(_visit(request, page, by if type(by) is str else None)))

    return include(([re_path(r"^(?P<page>.*)$", respond, name="page")], "tickwright"))


def _response(answer: Answer) -> HttpResponse:
    return HttpResponse(answer.body, status=answer.status, headers=dict(answer.headers))


def _visit(request: HttpRequest, page: str, by: str | None) -> Visit:
    return Visit(
        method=request.method or "",
        page=page,
        query=request.META.get("QUERY_STRING", "").encode(),
        body=request.body,
        host=request.get_host(),
        origin=request.headers.get("origin"),
        fetch_site=request.headers.get("sec-fetch-site"),
        by=by,
    )
