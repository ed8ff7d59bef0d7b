"""What every store does for a queue's settings. The conventions are those of `store.py`."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from ...messages import InvalidValue

WHOLE_QUEUE = "\t"  # in place of a tenant, whose stored name has no tab
UNLIMITING = frozenset({"paused", "keep_done", "holds_dead"})  # settings that move no tenant's turn
MOST_TENANT_LIMITS = 1000  # in a queue, as each claim reads them

_SECOND = 1_000_000
_FAIR_WAIT = 100_000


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


class Limits(NamedTuple):
    rate: Rate | None = None
    running: int | None = None

    @classmethod
    def load(cls, data: Mapping[str, Any], prefix: str = "") -> "Limits":
        rate = data.get(f"{prefix}rate")
        return cls(rate and Rate(rate["tasks"], rate["period"]), data.get(f"{prefix}running"))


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


class Settings(NamedTuple):
    rate: Rate | None = None
    tenant_rate: Rate | None = None
    running: int | None = None
    tenant_running: int | None = None
    fair: bool = False
    keep_done: int = 0
    paused: bool = False
    holds_dead: bool = False  # a dead letter holds its key
    tenants: Mapping[str, Limits] = MappingProxyType({})  # in place of the two for each tenant

    def with_changes(self, changes: Mapping[str, Any]) -> "Settings":
        """Under "tenants", `changes` has the fields of `Limits` that change for each."""
        tenants = dict(self.tenants)
        for tenant, its_changes in changes.get("tenants", {}).items():
            tenants[tenant] = tenants.get(tenant, Limits())._replace(**its_changes)
        tenants = {tenant: limits for tenant, limits in tenants.items() if any(limits)}
        if len(tenants) > MOST_TENANT_LIMITS:
            raise InvalidValue(
                f"at most {MOST_TENANT_LIMITS:,} tenants of a queue can have limits of their own"
            )
        return self._replace(**{**changes, "tenants": tenants})

    def changed(self) -> dict[str, Any]:
        """What differs from the defaults, to be stored as JSON."""
        tenants = {tenant: _as_data(limits._asdict()) for tenant, limits in self.tenants.items()}
        return _as_data(self._asdict() | {"tenants": tenants})

    @property
    def has_limits(self) -> bool:
        return self.has_rate or self.counts_leases

    @property
    def has_rate(self) -> bool:
        return bool(self._rates)

    @property
    def counts_leases(self) -> bool:
        return bool(self.running) or self.counts_tenants_leases

    @property
    def counts_tenants_leases(self) -> bool:
        return bool(self.tenant_running) or any(each.running for each in self.tenants.values())

    @property
    def needs_turns(self) -> bool:
        """Whether its ready keys must be sorted by tenant. A paused tenant needs that too."""
        return self.fair or self.has_limits

    @property
    def start_within(self) -> int | None:
        """How long a claimed batch may wait for a thread. None leaves that to the worker."""
        waits = [rate.slack for rate in self._rates]
        return min([*waits, _FAIR_WAIT]) if self.needs_turns else None

    def limits_of(self, tenant: str) -> Limits:
        if tenant == WHOLE_QUEUE:
            return Limits(self.rate, self.running)
        rate, running = self.tenants.get(tenant, (None, None))
        return Limits(rate or self.tenant_rate, running or self.tenant_running)

    @property
    def _rates(self) -> list[Rate]:
        own = (limits.rate for limits in self.tenants.values())
        return [rate for rate in (self.rate, self.tenant_rate, *own) if rate]


@functools.lru_cache(maxsize=64)
def load_settings(stored: str | None) -> Settings:
    data: dict[str, Any] = json.loads(stored or "{}")
    data["rate"], data["tenant_rate"] = Limits.load(data).rate, Limits.load(data, "tenant_").rate
    data["tenants"] = {name: Limits.load(its) for name, its in data.get("tenants", {}).items()}
    return Settings(**{name: data[name] for name in Settings._fields if name in data})


def _as_data(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = ((name, value) for name, value in fields.items() if value)
    return {name: it._asdict() if isinstance(it, Rate) else it for name, it in given}


class QueueStore(Protocol):
    """A change tells the queue's workers to hand back what they have claimed ahead."""

    def settings(self, queue: str) -> Settings: ...
    def paused_tenants(self, queue: str) -> list[str]: ...

    def allowances(self, queue: str, tenants: Sequence[str]) -> dict[str, Allowance]:
        """Of these and of `WHOLE_QUEUE`. It reserves nothing."""
        ...

    def names(self) -> list[str]:
        """The queues that may have a setting or a paused tenant."""
        ...

    def configure(self, queue: str, changes: Mapping[str, Any]) -> Iterator[bool]:
        """As `Settings.with_changes`. It then sorts the queue's keys in steps, if need be.

        Each step yields whether the settings changed while a key was under lease.
        """
        ...

    def mend(self) -> None:
        """Finish the changes that were cut short, in a store that needs several steps for one."""

    def pause_tenant(self, queue: str, tenant: str, paused: bool) -> Iterator[bool]:
        """Like `configure`."""
        ...
