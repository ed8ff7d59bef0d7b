"""The listings of tasks, dead letters and timers."""

import itertools

from ...actors import ActorSystem
from ...messages import DeadTask, Found, InvalidValue, TaskInfo
from ..look import PAGE_SIZE, Look, Page
from ..search import Search, in_brief
from ..words import digest

STATES = ("waiting", "running", "retrying", "done", "dead", "cancelled")
_MOST_PAGES = 100  # that are searched for an id
_SUGGESTED = 100  # names of queues


def tasks(look: Look) -> Page:
    search, system = Search.of(look.query), look.system
    names = sorted(queue.name for queue in (look.queues() or [])[:_SUGGESTED])
    id, after = look.query.stripped("id"), look.query.filled("after")

    def read() -> Found:
        if id is None:
            return search.tasks(system.backlog, after, PAGE_SIZE)
        found = _by_id(system, search, id, names if search.queue is None else [search.queue])
        return Found((in_brief(found),) if found else (), (), None)

    found = look.search(("tasks", search, id, after), read)
    return Page("tasks", {"search": search, "names": names, "states": STATES, "found": found})


def _by_id(system: ActorSystem, search: Search, id: str, queues: list[str]) -> TaskInfo | None:
    """It may be a ref's id, the id that `enqueue` was given, or a task's id within its key."""
    refs = [
        system.task(id),
        *(system.task(id, queue=it, tenant=search.tenant or "") for it in queues),
    ]
    if found := next(filter(None, (ref.info() for ref in refs)), None):
        return found
    if search.key is None and not search.prefix:
        raise InvalidValue(
            "No function task of that tenant has this id. For any other task, give its key too."
        )
    pages = itertools.islice(search.pages(system.backlog, None, 1000), _MOST_PAGES)
    return next((task for page in pages for task in page.tasks if task.id == id), None)


def dead(look: Look) -> Page:
    queue, wanted = look.query.get("queue"), look.query.filled("error")
    if queue is None:
        every = look.queues()
        part = look.part([each for each in every or [] if each.stats.dead])
        return Page("dead_queues", {"every": every, "part": part})
    groups = look.dead_groups(queue)
    shown = [group for group in groups or [] if wanted in (None, digest(group.error))]

    def read() -> list[DeadTask]:
        found = look.system.backlog.dead(queue, error=shown[0].error, limit=PAGE_SIZE)
        return [*map(in_brief, found)]

    its_tasks = look.read(("dead", queue, wanted), read) if wanted and shown else None
    values = {"queue": queue, "groups": groups, "part": look.part(shown), "tasks": its_tasks}
    return Page("dead", values)


def timers(look: Look) -> Page:
    search, after = Search.of(look.query), look.query.filled("after")
    name, repeating = look.query.stripped("name"), "repeating" in look.query
    found = look.search(
        ("timers", search, name, repeating, after),
        lambda: search.timers(look.system.timers, name, repeating, after, PAGE_SIZE),
    )
    return Page("timers", {"search": search, "found": found, "stats": look.timer_stats()})
