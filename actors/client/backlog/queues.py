"""The part of `system.backlog` that steers whole queues."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

from ....messages import InvalidType, InvalidValue, QueueSettings, TenantLimits, checks
from ....messages.checks import Duration
from ....messages.queues import OnDead
from ....stores.contract import text
from ....stores.contract.backlog import Remedy
from ....stores.contract.queues import Limits, Rate
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ...runtime.time.clock import ManualClock
from ...runtime.waiting.twins import HasTwins, twin
from ...runtime.waiting.waits import Reply
from ..connection.link import StoreLink
from ..values.arguments import micros
from .batches import START_WITHIN
from .dead_letters import remedy_dead

_LATENCY = 0.1  # seconds allowed for a claim's answer to reach its worker
_MOST = 10**9  # tasks or keys, in a limit
_STORED_AS = {"on_dead": "holds_dead", "tenant_limits": "tenants"}


class Unchanged(Enum):
    UNCHANGED = "unchanged"

    def __repr__(self) -> str:
        return "unchanged"


UNCHANGED = Unchanged.UNCHANGED


class QueueCalls(HasTwins):
    _link: StoreLink

    @twin
    async def configure(
        self,
        queue: str,
        *,
        rate: tuple[int, Duration] | Unchanged | None = UNCHANGED,
        tenant_rate: tuple[int, Duration] | Unchanged | None = UNCHANGED,
        running: int | Unchanged | None = UNCHANGED,
        tenant_running: int | Unchanged | None = UNCHANGED,
        fair: bool | Unchanged | None = UNCHANGED,
        keep_done: Duration | Unchanged | None = UNCHANGED,
        on_dead: OnDead | Unchanged | None = UNCHANGED,
        tenant: str | None = None,
    ) -> None:
        """Change a `queue`'s settings, for all nodes together and until they are changed again.

        What isn't given stays as it is, and None lifts a setting. To repeat it changes nothing, so
        call it at every start. After a change it may wait a second, as `pause` does.

        Args:
            rate: `(n, seconds)`: at most n tasks start in any window of that length.
            tenant_rate: The same, for each tenant.
            running: The most keys under lease at once.
            tenant_running: The same, for each tenant.
            fair: Tenants take turns, and priority counts only within a tenant.
            keep_done: How long tasks that are done or cancelled are kept for `get` and `wait`.
            on_dead: With "hold", a dead letter holds its key until it is retried or discarded.
                With "go_on", the default, the key's next task runs.
            tenant: Set `rate` and `running` for this tenant alone, in place of `tenant_rate` and
                `tenant_running`. Up to 1,000 tenants of a queue can have their own.
        """
        given = {"rate": rate, "tenant_rate": tenant_rate, "running": running, "on_dead": on_dead}
        given |= {"tenant_running": tenant_running, "fair": fair, "keep_done": keep_done}
        name = text.stored_name("queue", queue)
        changes = checked_settings(given if tenant is None else {"tenant_limits": {tenant: given}})
        await self._steer(
            lambda store: apply_settings(store, name, changes),
            holds_back=bool(changes.keys() - {"keep_done", "holds_dead"}),
        )

    @twin
    async def settings(self, queue: str) -> QueueSettings:
        """The settings and pauses of a `queue`, which need not have any."""
        name = text.stored_name("queue", queue)
        return await self._link.calls.read(lambda store: settings_of(store, name))

    @twin
    async def all_settings(self) -> dict[str, QueueSettings]:
        """Those of each queue that has a setting or a pause, by its name."""
        return await self._link.calls.read(all_settings)

    @twin
    async def pause(self, queue: str, *, tenant: str | None = None) -> None:
        """Start nothing more of a `queue`, or of one `tenant` in it, on any node until `resume`.

        Running batches finish, and publishing goes on. Once this has returned no other starts, and
        to be sure of that it may wait a second.
        """
        await self._steer(_pausing(queue, tenant, paused=True), holds_back=True)

    @twin
    async def resume(self, queue: str, *, tenant: str | None = None) -> None:
        """Undo the `pause` of a `queue`, or that of one `tenant`. Neither undoes the other."""
        await self._steer(_pausing(queue, tenant, paused=False), holds_back=False)

    async def _steer(self, steps: Callable[[Store], Iterator[bool]], *, holds_back: bool) -> None:
        if any(await self._link.calls.steps(steps)) and holds_back:
            await self._outwait_claims(0)

    async def _outwait_claims(self, claimed_ago: float) -> None:
        """Workers are told to hand back what they have claimed ahead, but that is only a hint."""
        if not isinstance(self._link.clock, ManualClock):
            wait = START_WITHIN / 1e9 + _LATENCY - claimed_ago
            await self._link.scheduler.answered(Reply(), max(wait, 0))


def _pausing(queue: str, tenant: str | None, *, paused: bool) -> Callable[[Store], Iterator[bool]]:
    name = text.stored_name("queue", queue)
    if tenant is None:
        return lambda store: store.queues.configure(name, {"paused": paused})
    its_name = text.stored_name("tenant", tenant)
    return lambda store: store.queues.pause_tenant(name, its_name, paused)


def apply_settings(store: Store, queue: str, changes: dict[str, Any]) -> Iterator[bool]:
    yield from store.queues.configure(queue, changes)
    if changes.get("holds_dead") is False:
        for _ in remedy_dead(store, queue, Scope(), lambda it: it.notes.holds_key, Remedy.KEEP):
            yield False


def checked_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """From the fields of `QueueSettings` to those of the store's `Settings`."""
    return {
        _STORED_AS.get(name, name): _checked(name, value)
        for name, value in given.items()
        if value is not UNCHANGED
    }


def _checked_limits(given: Any) -> dict[str, Any]:
    checks.instance("a tenant's limits", given, dict)
    for name in (name for name, value in given.items() if value is not UNCHANGED):
        if name not in Limits._fields:
            raise InvalidValue(f"one tenant can have its own rate and running, but not {name}")
    return checked_settings(given)


def _checked(name: str, value: Any) -> Any:
    if name in ("fair", "paused"):
        return value is not None and checks.instance(name, value, bool)
    if name == "on_dead":
        return value is not None and checks.choice(name, value, ("go_on", "hold")) == "hold"
    if name == "tenant_limits":
        checks.instance(name, value, dict)
        return {text.stored_name("tenant", t): _checked_limits(its) for t, its in value.items()}
    if name == "keep_done":
        return 0 if value is None else micros(name, value, zero=True)
    if value is None:
        return None
    if name in ("running", "tenant_running"):
        return _at_least_one(name, value)
    match value:
        case [tasks, seconds]:  # pyright: ignore[reportUnknownVariableType]
            return Rate(
                _at_least_one(f"the tasks of {name}", tasks),
                micros(f"the seconds of {name}", seconds),
            )  # pyright: ignore[reportUnknownArgumentType]
        case _:
            raise InvalidType(
                f"{name} must be (tasks, seconds), like (100, 1.0), not {reprlib.repr(value)}"
            )


def _at_least_one(name: str, value: object) -> int:
    if type(value) is int and value == 0:
        raise InvalidValue(f"{name} must be at least 1: to start nothing, pause the queue")
    return checks.whole(name, value, most=_MOST)


def settings_of(store: Store, queue: str) -> QueueSettings:
    found = store.queues.settings(queue)
    return QueueSettings(
        rate=_as_given(found.rate),
        tenant_rate=_as_given(found.tenant_rate),
        tenant_limits={
            text.unescape(tenant): TenantLimits(rate=_as_given(its.rate), running=its.running)
            for tenant, its in sorted(found.tenants.items())
        },
        on_dead="hold" if found.holds_dead else "go_on",
        running=found.running,
        tenant_running=found.tenant_running,
        fair=found.fair,
        keep_done=found.keep_done / 1e6,
        paused=found.paused,
        paused_tenants=tuple(sorted(map(text.unescape, store.queues.paused_tenants(queue)))),
    )


def _as_given(rate: Rate | None) -> tuple[int, float] | None:
    return rate and (rate.tasks, rate.period / 1e6)


def all_settings(store: Store) -> dict[str, QueueSettings]:
    found = {text.unescape(name): settings_of(store, name) for name in store.queues.names()}
    return {name: each for name, each in sorted(found.items()) if each != QueueSettings()}
