"""Answers a visit: with a page, a file, an action, or what went wrong."""

import hashlib
import secrets
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from ..actors import ActorSystem
from ..messages import DashboardAction, InvalidType, InvalidValue, StoreError, TickwrightError
from . import charts, words
from .actions import ACTIONS
from .actions.cluster import PartlyDone
from .look import Look, Missing, Page
from .pages import PAGES
from .readings import Readings
from .repeats import Repeats
from .visit import MOST_FORM_BYTES, Answer, Fields, Visit, encoded, link, split_link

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
    encoded,
    words.about,
    words.awaiting,
    words.brief,
    words.clip,
    words.counted,
    words.digest,
    words.exactly,
    words.figure,
    words.from_now,
    words.in_full,
    words.lasted,
    words.limits,
    words.on_one_line,
    words.sentence,
    words.settings_as_typed,
    words.typed,
)
_OF_A_NOTICE = ("did", "to", "of")
_NO_PART_OF_THE_TARGET = ("action", "back", "counted", "once", "shown", "typed", "value")
FORBIDDEN = Answer(
    403, _HEADERS | {"Content-Type": "text/plain"}, b"You have no access to this dashboard.\n"
)


class _NotAllowed(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Refusal(NamedTuple):
    """Why an action was not done. It is shown beside its form, with what was `typed`."""

    action: str
    reason: str
    typed: Fields


class Site:
    def __init__(self, system: ActorSystem, *, read_only: bool) -> None:
        if not isinstance(system, ActorSystem):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidType(f"system must be an ActorSystem, not {type(system).__name__}")
        self._system = system
        self._read_only = read_only
        self._readings = Readings()
        self._repeats = Repeats()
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
            return self._file(visit.page)
        query = Fields()
        try:
            query = Fields.parse(visit.query)
            if visit.is_reading:
                return self._show(visit.page, query)
            return self._act(visit, query)
        except (_NotAllowed, Missing, TickwrightError) as error:
            return self._render(visit.page, query, _trouble(error), is_live=visit.is_reading)

    def respond_unchecked(self, visit: Visit, title: str, reason: str) -> Answer:
        """For when the host can't tell who visits. It shows nothing of the store."""
        if visit.page in _FILES:
            return self._file(visit.page)
        page = Page("trouble", {"title": title, "reason": reason, "status": 503}, 503)
        query = Fields.parse(visit.query)
        return self._render(visit.page, query, page, is_live=visit.is_reading)

    def _file(self, name: str) -> Answer:
        headers = {"Content-Type": _FILES[name], "Cache-Control": "private, max-age=86400"}
        return Answer(200, _HEADERS | headers, self._files[name])

    def _show(self, name: str, query: Fields, refusal: Refusal | None = None) -> Answer:
        if name == "do":
            return self._confirm(query)
        if name not in PAGES:
            raise Missing("There is no such page.")
        look = Look(self._system, self._readings, query)
        page = PAGES[name](look)
        page = page._replace(status=400) if look.refusal else page
        return self._render(name, query, page, look, refusal=refusal, notice=self._notice(query))

    def _confirm(self, query: Fields) -> Answer:
        action = ACTIONS.get(query["action"])
        if action is None:
            raise Missing("There is no such action.")
        if action.ask is None:  # as after signing in again
            page, fields = _way_back(query)
            return _redirect(link(page, **fields))
        self._refuse_if_read_only()
        question = action.ask(look := Look(self._system, self._readings, query, fresh=True))
        proposal = action.in_words(action.proposal, query, question.count if question else 0)
        page = Page("confirm", {"question": question, "proposal": proposal})
        return self._render("do", query, page, look, is_live=False)

    def _act(self, visit: Visit, query: Fields) -> Answer:
        if (visit.method, visit.page) != ("POST", "do"):
            raise _NotAllowed(405, "This page can only be read.")
        self._refuse_if_read_only()
        if not visit.is_from_own_page:
            raise _NotAllowed(403, "A change must come from the dashboard's own pages.")
        if len(visit.body) > MOST_FORM_BYTES:
            raise _NotAllowed(413, f"A form may have up to {MOST_FORM_BYTES:,} bytes.")
        if query["action"] not in ACTIONS:
            raise Missing("There is no such action.")
        given = Fields(Fields.parse(visit.body) | query)
        try:
            if "once" not in given:
                return self._carry_out(given, visit.by)
            form = hashlib.sha256(visit.query + visit.body).digest()
            return self._repeats.once(form, lambda: self._carry_out(given, visit.by))
        except StoreError:
            raise
        except TickwrightError as error:
            refusal = Refusal(query["action"], str(error), given)
            try:
                answer = self._show(*_way_back(query), refusal)
            except Missing:
                raise error from None
            return Answer(_trouble(error).status, answer.headers, answer.body)

    def _carry_out(self, given: Fields, by: str | None) -> Answer:
        name, (page, fields) = given["action"], _way_back(given)

        def announce(count: int) -> dict[str, str]:
            target = {it: given[it] for it in given if it not in _NO_PART_OF_THE_TARGET}
            self._system.emit(DashboardAction(name, target, count, by))
            return target

        try:
            count = ACTIONS[name].run(self._system, given)
        except PartlyDone as error:
            announce(error.count)
            raise
        finally:
            self._readings.expire()
        told = {"did": name, "to": count, "of": encoded(announce(count))}
        return _redirect(link(page, **fields | told))

    def _notice(self, query: Fields) -> str | None:
        """Our own words, around the names of the target in quotes."""
        action, count = ACTIONS.get(query.get("did", "")), query.get("to", "")
        if action is None or not count.isdecimal() or len(count) >= 20:
            return None
        target = Fields.of(query.get("of", ""))
        is_outdated = action.still_holds and not action.still_holds(self._system, target)
        return None if is_outdated else action.outcome(target, int(count))

    def _refuse_if_read_only(self) -> None:
        if self._read_only:
            raise _NotAllowed(403, "This dashboard is read-only.")

    def _render(
        self,
        name: str,
        query: Fields,
        page: Page,
        look: Look | None = None,
        *,
        is_live: bool = True,
        refusal: Refusal | None = None,
        notice: str | None = None,
    ) -> Answer:
        lasting = Fields({it: query[it] for it in query if it not in _OF_A_NOTICE})
        back, its_fields = _way_back(query)
        html = self._templates.get_template(f"{page.template}.html").render(
            page.values,
            link=link,
            page=name,
            query=lasting,
            here=link(name, **lasting),
            back=link(back, **its_fields),
            notice=notice,
            refusal=refusal,
            look=look,
            is_live=is_live,
            read_only=self._read_only,
            once=secrets.token_hex(8),
            version=self._version,
            # Only a page that doesn't exist can lie deeper than the others.
            up="../" * name.count("/"),
        )
        return Answer(page.status, _HEADERS, html.encode(errors="backslashreplace"))


def _redirect(address: str) -> Answer:
    return Answer(303, _HEADERS | {"Location": address})


def _way_back(query: Fields) -> tuple[str, Fields]:
    """To one of our own pages, whatever the address says."""
    try:
        page, fields = split_link(query.get("back", ""))
    except InvalidValue:
        return "", Fields()
    return (page, fields) if page in PAGES else ("", Fields())


def _trouble(error: Exception) -> Page:
    match error:
        case _NotAllowed():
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
