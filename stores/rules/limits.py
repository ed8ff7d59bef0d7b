"""The arithmetic of a queue's limits. lua/limits.lua does the same sums in Redis."""

from collections.abc import Sequence
from typing import NamedTuple

from ..contract.queues import Allowance, Rate, Settings

UNLIMITED = 2**40

_MOST_STARTS = 64  # that are kept apart. Beyond that, a start may count as made with the next one.

Starts = Sequence[tuple[int, int]]  # times at which tasks have started, oldest first, and how many


class Running(NamedTuple):
    """The leases that have not run out, with those that are revoked and not yet let go of."""

    keys: int = 0
    first_end: int | None = None


def _recent(rate: Rate, starts: Starts, now: int) -> list[tuple[int, int]]:
    first = now - rate.span
    return [(at, count) for at, count in starts if at > first]


def spent(rate: Rate, starts: Starts, now: int, tasks: int) -> Starts:
    """Where two are made one, that has the later time. So a rate is never exceeded."""
    recent = _recent(rate, starts, now)
    recent.append((max(now, recent[-1][0]) if recent else now, tasks))
    if len(recent) > _MOST_STARTS or (len(recent) > 1 and recent[-2][0] >= now):
        first = min(range(len(recent) - 1), key=lambda n: recent[n + 1][0] - recent[n][0])
        (_, earlier), (at, later) = recent[first : first + 2]
        recent[first : first + 2] = [(at, earlier + later)]
    return recent


def allowance(
    settings: Settings, tenant: str, starts: Starts, running: Running, now: int
) -> Allowance:
    rate, most = settings.limits_of(tenant)
    tasks, keys, wait = UNLIMITED, UNLIMITED, 0
    if rate:
        recent = _recent(rate, starts, now)
        room = rate.tasks - sum(count for _, count in recent)
        tasks = max(room, 0)
        for at, count in recent:
            if room > 0:
                break
            room, wait = room + count, at + rate.span - now
    if most and (keys := max(most - running.keys, 0)) == 0:
        wait = max(wait, (running.first_end or now) - now)
    return Allowance(tasks, keys, wait)
