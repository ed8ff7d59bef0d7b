"""Tasks, dead letters and timers."""

from typing import Any, NamedTuple, TypeVar, cast

import attrs

from ...actors import Backlog
from ...messages import DeadTask, InvalidValue, TaskInfo, WaitingTimer
from ..look import PAGE_SIZE, Look, Missing, Page
from ..visit import Fields
from ..words import brief, digest

Item = TypeVar("Item", TaskInfo, DeadTask, WaitingTimer)

STATES = ("waiting", "running", "retrying", "done", "dead", "cancelled")
_SUGGESTED = 100  # names of queues


class Listing(NamedTuple):
    """Rows whose payloads are cut to a line, so that a reading keeps little memory."""

    rows: list[Any]
    next: str | None = None


class Search(NamedTuple):
    """What the search form asks for. None is any."""

    queue: str | None
    state: str | None
    tenant: str | None
    key: str | None

    @classmethod
    def of(cls, query: Fields) -> "Search":
        def name(field: str) -> str | None:
            # In a link, a blank is the empty name. Typed, it is any, unless its box is ticked.
            if "typed" in query and f"empty_{field}" not in query:
                return query.filled(field)
            return query.get(field)

        return cls(name("queue"), query.filled("state"), name("tenant"), name("key"))

    def fields(self) -> dict[str, str | None]:
        return self._asdict()

    def page(self, backlog: Backlog, after: str | None, limit: int) -> Listing:
        queue, state, tenant, key = self
        found = backlog.list(
            queue or "", state=cast("Any", state), tenant=tenant, key=key, after=after, limit=limit
        )
        return Listing([_in_brief(task) for task in found], found.next)


def tasks(look: Look) -> Page:
    search, backlog = Search.of(look.query), look.system.backlog
    names = [queue.name for queue in (look.queues() or [])[:_SUGGESTED]]
    if search.queue is None and names:
        search = search._replace(queue=names[0])
    id, after = look.query.filled("id"), look.query.filled("after")

    def read() -> Listing:
        if search.queue is None:
            return Listing([])
        if id is None:
            return search.page(backlog, after, PAGE_SIZE)
        if search.key is None:
            raise InvalidValue("an id is unique only within a key: give the key too")
        found = backlog.get(search.queue, search.key, id, tenant=search.tenant or "")
        return Listing([_in_brief(found)] if found else [])

    listing = look.read(("tasks", search, id, after), read)
    return Page("tasks", {"search": search, "names": names, "states": STATES, "listing": listing})


def task(look: Look) -> Page:
    query, backlog = look.query, look.system.backlog
    queue, key, id, tenant = query["queue"], query["key"], query["id"], query.get("tenant", "")

    is_dead = query.get("state") == "dead"  # its id may have been published again

    def read() -> TaskInfo | DeadTask | None:
        dead = backlog.dead(queue, key, tenant=tenant) if is_dead else []
        latest = next((task for task in reversed(dead) if task.id == id), None)
        return latest or backlog.get(queue, key, id, tenant=tenant)

    found = look.read(("task", queue, tenant, key, id, is_dead), read)
    if found is None and not look.is_counting:
        raise Missing(
            "This task isn't in the store. One that is done or cancelled stays only for as long as "
            "its queue keeps finished tasks."
        )
    return Page("task", {"task": found})


def dead(look: Look) -> Page:
    queue, wanted = look.query.get("queue"), look.query.filled("error")
    if queue is None:
        every = look.queues()
        part = look.part([each for each in every or [] if each.stats.dead])
        return Page("dead_queues", {"every": every, "part": part})
    groups = look.dead_groups(queue)
    shown = [group for group in groups or [] if wanted in (None, digest(group.error))]
    listing = None
    if wanted and shown:

        def read() -> Listing:
            found = look.system.backlog.dead(queue, error=shown[0].error, limit=PAGE_SIZE)
            return Listing([_in_brief(task) for task in found])

        listing = look.read(("dead", queue, wanted), read)
    values = {"queue": queue, "groups": groups, "part": look.part(shown), "listing": listing}
    return Page("dead", values)


def timers(look: Look) -> Page:
    search, after = Search.of(look.query), look.query.filled("after")

    def read() -> Listing:
        found = look.system.timers.list(
            search.queue, search.key, tenant=search.tenant, after=after, limit=PAGE_SIZE
        )
        return Listing([_in_brief(timer) for timer in found], found.next)

    listing = look.read(("timers", search, after), read)
    return Page("timers", {"search": search, "listing": listing, "stats": look.timer_stats()})


def _in_brief(item: Item) -> Item:
    if isinstance(item, TaskInfo) and isinstance(item.payload, bytes):
        item = attrs.evolve(item, id="")  # it can't be decoded, so no call finds it by an id
    return attrs.evolve(item, payload=brief(item.payload))
