"""A queue's settings and the arithmetic of its limits, with what every store does for them.

The conventions are those of `contract`. lua/limits.lua does the same sums in Redis.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

WHOLE_QUEUE = "\t"  # in place of a tenant, whose stored name has no tab
UNLIMITED = 2**40

_SECOND = 1_000_000
_FAIR_WAIT = 100_000
_MOST_STARTS = 64  # that are kept apart. Beyond that, a start may count as made with the next one.

Starts = Sequence[tuple[int, int]]  # times at which tasks have started, oldest first, and how many


class Rate(NamedTuple):
    """At most so many `tasks` start in any half-open window of the length `period`."""

    tasks: int
    period: int

    @property
    def slack(self) -> int:
        """How long after its claim a task may start. Only a high rate needs claiming ahead."""
        is_high = self.tasks >= 1000 and self.tasks * _SECOND >= 1000 * self.period
        return min(self.period // 10, _FAIR_WAIT) if is_high else 0

    @property
    def span(self) -> int:
        """For how long after its claim a task counts."""
        return self.period + self.slack


class Settings(NamedTuple):
    rate: Rate | None = None
    tenant_rate: Rate | None = None
    running: int | None = None
    tenant_running: int | None = None
    fair: bool = False
    keep_done: int = 0
    paused: bool = False

    @classmethod
    def load(cls, stored: str | None) -> "Settings":
        data: dict[str, Any] = json.loads(stored or "{}")
        for name in ("rate", "tenant_rate"):
            if rate := data.get(name):
                data[name] = Rate(rate["tasks"], rate["period"])
        return cls(**{name: data[name] for name in cls._fields if name in data})

    def changed(self) -> dict[str, Any]:
        """What differs from the defaults, to be stored as JSON."""
        fields = ((name, value) for name, value in self._asdict().items() if value)
        return {name: it._asdict() if isinstance(it, Rate) else it for name, it in fields}

    @property
    def has_limits(self) -> bool:
        return self.has_rate or self.counts_leases

    @property
    def has_rate(self) -> bool:
        return bool(self.rate or self.tenant_rate)

    @property
    def counts_leases(self) -> bool:
        return bool(self.running or self.tenant_running)

    @property
    def needs_turns(self) -> bool:
        """Whether its ready keys must be sorted by tenant. A paused tenant needs that too."""
        return self.fair or self.has_limits

    @property
    def start_within(self) -> int | None:
        """How long a claimed batch may wait for a thread. None leaves that to the worker."""
        waits = [rate.slack for rate in (self.rate, self.tenant_rate) if rate]
        return min([*waits, _FAIR_WAIT]) if self.needs_turns else None

    def limits_of(self, tenant: str) -> tuple[Rate | None, int | None]:
        if tenant == WHOLE_QUEUE:
            return self.rate, self.running
        return self.tenant_rate, self.tenant_running


class Running(NamedTuple):
    """The leases that have not run out, with those that are revoked and not yet let go of."""

    keys: int = 0
    first_end: int | None = None


class Allowance(NamedTuple):
    """What may start now. With either at 0, `wait` is how long until that can have changed."""

    tasks: int
    keys: int
    wait: int

    @property
    def is_open(self) -> bool:
        return self.tasks > 0 and self.keys > 0

    def after(self, tasks: int) -> "Allowance":
        return Allowance(self.tasks - tasks, self.keys - 1, self.wait)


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


class QueueStore(Protocol):
    """A change tells the queue's workers to hand back what they have claimed ahead."""

    def settings(self, queue: str) -> Settings: ...
    def paused_tenants(self, queue: str) -> list[str]: ...

    def names(self) -> list[str]:
        """The queues that may have a setting or a paused tenant."""
        ...

    def configure(self, queue: str, changes: Mapping[str, Any]) -> Iterator[bool]:
        """Change these fields of its `Settings`, and then sort its keys in steps if need be.

        Each step yields whether the settings changed while a key was under lease.
        """
        ...

    def mend(self) -> None:
        """Finish the changes that were cut short, in a store that needs several steps for one."""

    def pause_tenant(self, queue: str, tenant: str, paused: bool) -> Iterator[bool]:
        """Like `configure`."""
        ...
