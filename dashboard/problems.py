"""What is wrong, since when, and where to mend it."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from .look import Look, Queue
from .visit import link
from .words import about, clip, counted

_MOST_OF_A_KIND = 5
_TIMERS_LATE_AFTER = 5.0  # seconds, as in `system.health()`
_UNSERVED_AFTER = 30.0  # seconds, so that a deploy's gap is no alarm
_BEHIND_AFTER = 300.0


class Problem(NamedTuple):
    """An urgent one stops work that would otherwise run. One may stand for several `things`."""

    title: str
    detail: str
    link: str
    since: datetime | None = None
    is_urgent: bool = False
    things: int = 1


def problems(look: Look, queues: list[Queue]) -> list[Problem]:
    found = [
        *_some(list(_nodes(look)), "node", "nodes"),
        *_outbox(look),
        *_timers(look),
        *_some(list(_waiting_queues(look, queues)), "queue", "queues"),
        *_dead_letters(look, queues),
        *_parked_spots(look),
        *_quarantine(look),
    ]
    return sorted(found, key=lambda problem: not problem.is_urgent)


def _some(found: list[Problem], noun: str, page: str) -> list[Problem]:
    found.sort(key=lambda problem: not problem.is_urgent)
    if rest := found[_MOST_OF_A_KIND:]:
        title = f"Likewise for {counted(len(rest), f'more {noun}')}"
        others = Problem(title, "", link(page), is_urgent=rest[0].is_urgent, things=len(rest))
        return [*found[:_MOST_OF_A_KIND], others]
    return found


def _nodes(look: Look) -> Iterator[Problem]:
    if not look.nodes:
        detail = "Work waits in the store until a process spawns its actors."
        yield Problem("No node is running", detail, link("nodes"), is_urgent=True)
    for node in look.nodes:
        if not node.health.ok:
            has_failed = node.health.status == "failed"
            yield Problem(
                f"Node {node.name} {'has a failed actor' if has_failed else 'is degraded'}",
                clip("; ".join(node.health.problems), 300),
                link("nodes", name=node.name),
                node.unwell_since,
                is_urgent=has_failed,
            )


def _outbox(look: Look) -> Iterator[Problem]:
    stats = look.outbox_stats()
    if isinstance(stats, str):
        yield Problem("The outbox can't be read", clip(stats), link("nodes"))
    elif stats and stats.waiting and (stats.oldest_age > _TIMERS_LATE_AFTER or not look.nodes):
        yield Problem(
            f"{counted(stats.waiting, 'call')} waiting in the outbox",
            "No OutboxRelay runs, or none keeps up.",
            link("nodes"),
            look.now - timedelta(seconds=stats.oldest_age),
            is_urgent=True,
        )


def _timers(look: Look) -> Iterator[Problem]:
    stats = look.timer_stats()
    if stats and stats.overdue_by > _TIMERS_LATE_AFTER:
        yield Problem(
            f"{counted(stats.overdue, 'timer')} overdue",
            "No ShardScanner runs, or none keeps up.",
            link("timers"),
            look.now - timedelta(seconds=stats.overdue_by),
            is_urgent=True,
        )


def _waiting_queues(look: Look, queues: list[Queue]) -> Iterator[Problem]:
    for queue in queues:
        waited = queue.stats.oldest_age
        if waited <= _UNSERVED_AFTER or queue.settings.paused:
            continue
        # Without a worker, a lease shows that somebody claims by hand.
        is_served = queue.stats.leased_keys or any(
            worker.stats.state == "running" and not worker.stats.paused for worker in queue.workers
        )
        if not is_served:
            title = f"No worker takes the queue {queue.name}"
        elif waited > _BEHIND_AFTER and not queue.is_held_back:
            title = f"The queue {queue.name} has fallen behind"
        else:
            continue
        yield Problem(
            title,
            f"{counted(queue.stats.depth, 'task')} waiting, for up to {about(waited)}.",
            link("queue", queue=queue.name),
            look.now - timedelta(seconds=waited),
            is_urgent=not is_served,
        )


def _dead_letters(look: Look, queues: list[Queue]) -> list[Problem]:
    worst = sorted((it for it in queues if it.stats.dead), key=lambda it: -it.stats.dead)
    names = tuple(queue.name for queue in worst[:_MOST_OF_A_KIND])

    def first_deaths() -> dict[str, tuple[str, datetime]]:
        oldest = (task for name in names for task in look.system.backlog.dead(name, limit=1))
        return {task.queue: (clip(task.error), task.died_at) for task in oldest}

    firsts = look.read(("first deaths", names), first_deaths) or {}
    found: list[Problem] = []
    for queue in worst:
        error, since = firsts.get(queue.name, ("", None))
        title = f"{counted(queue.stats.dead, 'dead letter')} in {queue.name}"
        found.append(Problem(title, error, link("dead", queue=queue.name), since))
    return _some(found, "queue", "dead")


def _parked_spots(look: Look) -> Iterator[Problem]:
    counts = look.spot_counts() or []
    if parked := sum(count.spots for count in counts if not count.node and not count.asleep):
        reasons = (clip(f"{spot.id}: {spot.problem}") for spot in look.parked_spots() or [])
        yield Problem(f"{counted(parked, 'spot')} parked", next(reasons, ""), link("spots"))


def _quarantine(look: Look) -> Iterator[Problem]:
    if held := look.quarantined():
        title = f"{counted(len(held), 'file')} in quarantine"
        yield Problem(title, clip(held[0].error), link("upkeep"))
