"""A queue's settings and the arithmetic of its limits, with what every store does for them.

The conventions are those of `contract`. lua/limits.lua does the same sums in Redis.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

WHOLE_QUEUE = "\t"  # in place of a tenant, whose stored name has no tab
UNLIMITED = 2**40

_SECOND = 1_000_000
_FAIR_WAIT = 100_000


class Rate(NamedTuple):
    """A bucket of `tasks` tokens, which fills in `period`."""

    tasks: int
    period: int

    @property
    def slack(self) -> int:
        """How long after its claim a task may start. Only a high rate needs claiming ahead."""
        is_high = self.tasks >= 1000 and self.tasks * _SECOND >= 1000 * self.period
        return min(self.period // 10, _FAIR_WAIT) if is_high else 0

    @property
    def least_pause(self) -> int:
        """Of an empty bucket, which would otherwise be asked for each token."""
        return max(min(10_000, self.period // 2), 1)

    @property
    def capacity(self) -> float:
        """Less what comes in during the slack, or late starts could bunch up beyond the rate."""
        return self.tasks * (1 - self.slack / self.period)


class Bucket(NamedTuple):
    tokens: float
    at: int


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
        return any((self.rate, self.tenant_rate, self.running, self.tenant_running))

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
    """The leases that have not run out."""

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


def tokens(rate: Rate, bucket: Bucket | None, now: int) -> float:
    if bucket is None:
        return rate.capacity
    return min(bucket.tokens + max(now - bucket.at, 0) * rate.tasks / rate.period, rate.capacity)


def spent(rate: Rate, bucket: Bucket | None, now: int, tasks: int) -> Bucket:
    return Bucket(tokens(rate, bucket, now) - tasks, now)


def allowance(
    settings: Settings, tenant: str, bucket: Bucket | None, running: Running, now: int
) -> Allowance:
    rate, most = settings.limits_of(tenant)
    tasks, keys, wait = UNLIMITED, UNLIMITED, 0
    if rate:
        level = tokens(rate, bucket, now)
        if (tasks := math.floor(level + 1e-9)) < 1:
            next_token = math.ceil((1 - level - 1e-9) * rate.period / rate.tasks)
            wait = max(next_token, rate.least_pause)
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
