"""The dashboard as an ASGI application."""

import inspect
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..actors import ActorSystem
from ..messages import InvalidType
from .site import FORBIDDEN, Site
from .visit import MOST_FORM_BYTES, Visit


def dashboard(
    system: ActorSystem, *, authorize: Callable[[Request], object], read_only: bool = False
) -> Starlette:
    """An ASGI application, to mount under any prefix.

    Args:
        system: Any system on the store that is to be shown. It needs no actor.
        authorize: Plain or `async`. It is called with each Starlette request. A true result lets
            the request in, and a string also names who made it, for `DashboardAction`. A `Response`
            is sent in place of the page, such as a redirect to your login.
        read_only: Offer no action, and refuse any.

    Example:
        app.mount("/jobs", dashboard(system, authorize=is_staff))
    """
    if not callable(authorize):
        raise InvalidType("authorize must be a function that takes the request")
    site = Site(system, read_only=read_only)

    async def respond(request: Request) -> Response:
        verdict = await run_in_threadpool(authorize, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if isinstance(verdict, Response):
            return verdict
        answer = FORBIDDEN
        if verdict:
            try:
                visit = await _visit(request, by=verdict if isinstance(verdict, str) else None)
            except ClientDisconnect:  # as when a tab is closed; half a form must not be acted on
                return Response(status_code=400)
            answer = await run_in_threadpool(site.respond, visit)
        return Response(answer.body, answer.status, answer.headers)

    return Starlette(routes=[Route("/{page:path}", respond, methods=["GET", "POST"])])


async def _visit(request: Request, by: str | None) -> Visit:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_FORM_BYTES:
            break
    return Visit(
        method=request.method,
        page=request.path_params["page"],
        query=request.scope["query_string"],
        body=body,
        host=request.headers.get("host", ""),
        origin=request.headers.get("origin"),
        fetch_site=request.headers.get("sec-fetch-site"),
        by=by,
    )
