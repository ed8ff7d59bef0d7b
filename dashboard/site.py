"""Answers a visit: with a page, a file, an action, or what went wrong."""

import hashlib
from importlib import resources
from typing import Any

import jinja2

from ..actors import ActorSystem
from ..messages import (
    DashboardAction,
    InvalidType,
    InvalidValue,
    StoreError,
    TickwrightError,
)
from . import charts, words
from .actions import ACTIONS, PartlyDone
from .look import Look, Missing, Page
from .pages import PAGES
from .readings import Readings
from .visit import MOST_FORM_BYTES, Answer, Fields, Visit, link, split_link

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Content-Type": "text/html; charset=utf-8",
}
_FILES = {
    "dashboard.css": "text/css; charset=utf-8",
    "dashboard.js": "text/javascript; charset=utf-8",
    "icon.svg": "image/svg+xml",
}
_FILTERS: tuple[Any, ...] = (
    charts.axis_top,
    words.about,
    words.clip,
    words.counted,
    words.digest,
    words.exactly,
    words.figure,
    words.from_now,
    words.in_full,
    words.limits,
    words.typed,
)
FORBIDDEN = Answer(
    403, _HEADERS | {"Content-Type": "text/plain"}, b"You have no access to this dashboard.\n"
)


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Site:
    def __init__(self, system: ActorSystem, *, read_only: bool) -> None:
        if not isinstance(system, ActorSystem):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidType(f"system must be an ActorSystem, not {type(system).__name__}")
        self._system = system
        self._read_only = read_only
        self._readings = Readings()
        folder = resources.files("tickwright.dashboard")
        self._files = {name: (folder / "static" / name).read_bytes() for name in _FILES}
        self._version = hashlib.sha256(b"".join(self._files.values())).hexdigest()[:12]
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("tickwright.dashboard"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.filters.update({each.__name__: each for each in _FILTERS})  # pyright: ignore[reportUnknownMemberType]

    def respond(self, visit: Visit) -> Answer:
        if visit.page in _FILES:
            kind, keep = _FILES[visit.page], "private, max-age=86400"
            headers = _HEADERS | {"Content-Type": kind, "Cache-Control": keep}
            return Answer(200, headers, self._files[visit.page])
        query, look = Fields(), None
        try:
            query = Fields.parse(visit.query)
            if visit.method not in ("GET", "HEAD"):
                return self._act(visit, query)
            show = self._confirm if visit.page == "do" else PAGES.get(visit.page)
            if show is None:
                raise Missing("There is no such page.")
            look = Look(self._system, self._readings, query)
            page = show(look)
        except (_Refused, Missing, TickwrightError) as error:
            page = _trouble(error)
        return self._render(visit, query, page, look)

    def _confirm(self, look: Look) -> Page:
        self._refuse_if_read_only()
        action = ACTIONS.get(look.query["action"])
        if action is None or action.ask is None:
            raise Missing("There is no such action.")
        return Page("confirm", {"action": action, "question": action.ask(look)})

    def _act(self, visit: Visit, query: Fields) -> Answer:
        if (visit.method, visit.page) != ("POST", "do"):
            raise _Refused(405, "This page can only be read.")
        self._refuse_if_read_only()
        if not visit.is_from_own_page:
            raise _Refused(403, "A change must come from the dashboard's own pages.")
        if len(visit.body) > MOST_FORM_BYTES:
            raise _Refused(413, f"A form may have up to {MOST_FORM_BYTES:,} bytes.")
        name = query["action"]
        if name not in ACTIONS:
            raise Missing("There is no such action.")
        given = Fields.parse(visit.body) | query
        target = Fields({field: given[field] for field in given if field not in ("action", "back")})
        named = {field: target[field] for field in target if field != "counted"}
        page, fields = _way_back(query)
        try:
            count = ACTIONS[name].run(self._system, target)
        except PartlyDone as error:
            self._system.emit(DashboardAction(name, named, error.count, visit.by))
            raise
        finally:
            self._readings.expire()
        self._system.emit(DashboardAction(name, named, count, visit.by))
        return Answer(
            303, _HEADERS | {"Location": link(page, **fields | {"did": name, "to": count})}
        )

    def _refuse_if_read_only(self) -> None:
        if self._read_only:
            raise _Refused(403, "This dashboard is read-only.")

    def _render(self, visit: Visit, query: Fields, page: Page, look: Look | None) -> Answer:
        lasting = Fields({name: query[name] for name in query if name not in ("did", "to")})
        back, its_fields = _way_back(query)
        html = self._templates.get_template(f"{page.template}.html").render(
            page.values,
            link=link,
            page=visit.page,
            query=lasting,
            here=link(visit.page, **lasting),
            back=link(back, **its_fields),
            notice=_notice(query),
            look=look,
            is_live=visit.method == "GET" and page.template != "confirm",
            read_only=self._read_only,
            version=self._version,
            # Only a page that doesn't exist can lie deeper than the others.
            up="../" * visit.page.count("/"),
        )
        return Answer(page.status, _HEADERS, html.encode(errors="backslashreplace"))


def _way_back(query: Fields) -> tuple[str, Fields]:
    """To one of our own pages, whatever the address says."""
    try:
        page, fields = split_link(query.get("back", ""))
    except InvalidValue:
        return "", Fields()
    return (page, fields) if page in PAGES else ("", Fields())


def _notice(query: Fields) -> str | None:
    """Made of our own words, so that no link can put any into our mouth."""
    action, count = ACTIONS.get(query.get("did", "")), query.get("to", "")
    return action.outcome(int(count)) if action and count.isdecimal() and len(count) < 20 else None


def _trouble(error: Exception) -> Page:
    match error:
        case _Refused():
            status, title = error.status, "Not allowed"
        case Missing():
            status, title = 404, "Not found"
        case InvalidValue() | InvalidType():
            status, title = 400, "That isn't valid"
        case StoreError():
            status, title = 503, "The store is unavailable"
        case _:
            status, title = 409, "That didn't work"
    return Page("trouble", {"title": title, "reason": str(error), "status": status}, status)
