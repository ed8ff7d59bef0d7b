"""The listings of tasks, dead letters and timers."""

from ...messages import DeadTask, Found, InvalidValue
from ..look import PAGE_SIZE, Look, Page
from ..search import Search, in_brief
from ..words import digest

STATES = ("waiting", "running", "retrying", "done", "dead", "cancelled")
_SUGGESTED = 100  # names of queues


def tasks(look: Look) -> Page:
    search, system = Search.of(look.query), look.system
    names = sorted(queue.name for queue in (look.queues() or [])[:_SUGGESTED])
    id, after = look.query.stripped("id"), look.query.filled("after")

    def read() -> Found:
        if id is None:
            return search.tasks(system.backlog, after, PAGE_SIZE)
        found, key, tenant = None, search.prefix or search.key, search.tenant or ""
        if search.queue is not None and key is not None:
            found = system.backlog.get(search.queue, key, id, tenant=tenant)
        found = found or system.task(id).info()
        found = found or system.task(id, queue=search.queue, tenant=tenant).info()
        if found is None and (search.queue is None or key is None):
            raise InvalidValue(
                "No function task has this id. For any other task, give its queue and its key too."
            )
        return Found((in_brief(found),) if found else (), (), None)

    found = look.search(("tasks", search, id, after), read)
    return Page("tasks", {"search": search, "names": names, "states": STATES, "found": found})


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
