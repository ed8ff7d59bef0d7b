"""`system.timers`."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, tzinfo
from typing import Any

import attrs

from ....messages import (
    InvalidType,
    InvalidValue,
    Timer,
    TimerPage,
    TimerStats,
    WaitingTimer,
    checks,
)
from ....messages.checks import Duration
from ....messages.timers import IfExists as Choice
from ....stores.contract import text
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ....stores.contract.timers import IfExists, NewTimer, StoredTimer
from ...runtime.waiting.twins import HasTwins, twin
from ..calls.call import Call, order_of
from ..connection.calls import CHECKED_AT_ONCE
from ..connection.declarations import Declaration, digests_of
from ..connection.link import StoreLink
from ..values.arguments import TimerChecker, scope_of
from .listing import page_of_timers, waiting_timer


class Timers(HasTwins):
    """Durable timers, as `system.timers`. A due timer becomes a task in the backlog.

    One is identified by its queue, tenant, key and name. Each call may raise `InvalidValue` or
    `InvalidType` for an argument, and `StoreUnavailable`, after which a write may or may not have
    happened.
    """

    def __init__(self, link: StoreLink) -> None:
        self._link = link
        self._calls = link.calls
        self._checker = TimerChecker(lambda: link.clock.time_ns())

    @twin
    async def set(
        self,
        queue: str,
        key: str,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        max_wait: Duration | None = None,
        name: str = "timer",
        payload: Any = None,
        if_exists: Choice = "replace",
        priority: int = 0,
        tenant: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> bool:
        """Set a timer, and return whether it was stored rather than giving way to another.

        Args:
            queue: Whose workers get its task.
            key: What it is about. The tasks of one key run in order, one batch at a time.
            delay: It is due so long from now, on the store's clock.
            at: Or at this aware instant.
            every: It repeats without drift: first after one period, or at `delay` or `at`.
            cron: Or it repeats by five fields, six with the seconds first, or "@daily" and such.
            tz: The zone of `cron`. By default UTC.
            max_wait: Put it off to no later than so long after it was first set.
            name: Sets apart several timers of one key, and becomes the task's `kind`.
            payload: Any JSON value of up to 1 MiB, for the task.
            if_exists: Whether the new timer wins, the old one, or the one that is due earlier.
                "update" keeps the due time if the schedule is the same, and takes the rest anew.
            priority: Of the task. Higher goes first.
            tenant: Sets apart equal keys, and can be listed and purged as a whole.
            headers: Strings about the task rather than for it, of up to 8 KiB as JSON.

        Example:
            system.timers.set("summaries", "chat:42", delay=30, max_wait=300)
        """
        when = (delay, at, every, cron, tz, max_wait)
        content = text.content_of(payload, headers, self._link.headers())
        timer = self._checker.check(queue, tenant, key, name, when, content, if_exists, priority)
        return await self._store(timer)

    @twin
    async def schedule(
        self,
        call: Call[Any],
        key: str,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        max_wait: Duration | None = None,
        name: str = "timer",
        if_exists: Choice = "replace",
        priority: int = 0,
        tenant: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> bool:
        """Set a timer whose task is this `call`, in the queue of its function.

        `key`, `delay`, `at`, `every`, `cron`, `tz`, `max_wait`, `name`, `if_exists`, `priority`,
        `tenant`, `headers` and the result are as in `set`.

        Example:
            system.timers.schedule(summarize.bind(42), "chat:42", delay=30, max_wait=300)
        """
        order, when = order_of(call), (delay, at, every, cron, tz, max_wait)
        content = order.content(headers, self._link.headers())
        return await self._store(
            self._checker.check(order.queue, tenant, key, name, when, content, if_exists, priority)
        )

    async def _store(self, timer: NewTimer) -> bool:
        if timer.if_exists != IfExists.REPLACE:
            return await self._calls.quick(lambda store: _set(store, [timer])) > 0
        await self._calls.merged(_set, timer, _size(timer))
        return True

    @twin
    async def set_many(self, timers: Iterable[Timer]) -> int:
        """Set these `timers`, as `set` does but far faster, and return how many were stored.

        They are checked 5,000 at a time and stored in steps, so an error may leave some stored.
        """
        stored, rest = 0, checks.several("timers", timers)

        check = self._checker.for_timers(self._link.headers())

        def store_all(store: Store, some: list[Timer]) -> Iterator[int]:
            yield from map(store.timers.set, in_steps([*map(check, some)], _size))

        while some := [*itertools.islice(rest, CHECKED_AT_ONCE)]:
            stored += sum(await self._calls.steps(lambda store, some=some: store_all(store, some)))
        return stored

    @twin
    async def declare(self, group: str, timers: Iterable[Timer]) -> None:
        """Make a `group`'s `timers` exactly these, as at each start of a service.

        Each is set as with `if_exists="update"`, and what the group no longer lists is cancelled.
        The last caller wins. A timer that doesn't repeat fires once, until its declaration changes.
        If the store comes back empty, a system that has declared timers and runs a scanner or a
        worker sets them again.

        Raises:
            InvalidValue: A timer is wrong, or is listed twice. Nothing has been changed.
        """
        name, check = (
            text.stored_name("group", group),
            self._checker.for_timers(self._link.headers()),
        )
        listed = [
            attrs.evolve(checks.instance("each timer", timer, Timer), if_exists="update")
            for timer in checks.several("timers", timers)
        ]
        digests = digests_of(_naming_the_wrong(self._checker.for_timers({}), listed))
        declaration = Declaration(lambda: [*map(check, listed)], digests)
        await self._calls.steps(self._link.declarations.declare(name, declaration))

    @twin
    async def get(
        self, queue: str, key: str, *, name: str = "timer", tenant: str = ""
    ) -> WaitingTimer | None:
        """The waiting timer of that `queue`, `key`, `name` and `tenant`, or None."""
        which = text.stored_identity(queue, tenant, key, name)
        found = await self._calls.quick(lambda store: store.timers.get(*which))
        return found and waiting_timer(found)

    @twin
    async def cancel(self, queue: str, key: str, *, name: str = "timer", tenant: str = "") -> bool:
        """Remove the timer of that `queue`, `key`, `name` and `tenant`.

        Returns whether there was one. A task that has already fired is not recalled.
        """
        which = text.stored_identity(queue, tenant, key, name)
        return await self._calls.quick(lambda store: store.timers.cancel(*which))

    @twin
    async def flush(self, queue: str, key: str, *, name: str = "timer", tenant: str = "") -> bool:
        """Fire the timer of that `queue`, `key`, `name` and `tenant` now.

        Returns whether there was one. A repeating timer keeps its beat.
        """
        which = text.stored_identity(queue, tenant, key, name)
        return await self._calls.quick(lambda store: store.timers.flush(*which))

    @twin
    async def list(
        self,
        queue: str | None = None,
        key: str | None = None,
        *,
        tenant: str | None = None,
        prefix: str = "",
        name: str | None = None,
        repeating: bool = False,
        limit: int = 100,
        after: str | None = None,
    ) -> TimerPage:
        """A page of waiting timers, soonest first.

        With `name` or `repeating`, a page may be short, or empty, and still have a `next`.

        Args:
            queue: Only this queue's.
            key: Only this key's. Without `tenant`, that is the default tenant's key.
            tenant: Only this tenant's.
            prefix: In place of `key`, only those of the keys that begin so.
            name: Only those of this name.
            repeating: Only those with `every` or `cron`.
            limit: The most on a page, up to 10,000.
            after: The `next` of the page before.
        """
        scope, most = (
            scope_of(queue, key, tenant, prefix),
            checks.whole("limit", limit, most=10_000),
        )
        its_name = None if name is None else text.stored_name("name", name)

        def matches(timer: StoredTimer) -> bool:
            return its_name in (None, timer.name) and bool(
                timer.every or timer.cron or not repeating
            )

        is_wanted = matches if repeating or name is not None else None
        return await self._calls.read(lambda it: page_of_timers(it, scope, after, most, is_wanted))

    @twin
    async def stats(self) -> TimerStats:
        """How many timers wait, how many of them are overdue, and by how much."""
        waiting, overdue, latest_by = await self._calls.read(lambda store: store.timers.counts())
        return TimerStats(waiting, overdue, latest_by / 1e6)


def _naming_the_wrong(
    check: Callable[[Timer], NewTimer], timers: Iterable[Timer]
) -> Iterator[NewTimer]:
    for number, timer in enumerate(timers, 1):
        try:
            yield check(timer)
        except (InvalidValue, InvalidType) as error:
            which = f"key {reprlib.repr(timer.key)} of queue {reprlib.repr(timer.queue)}"
            raise type(error)(f"timer {number}, for {which}: {error}") from None


def _set(store: Store, timers: list[NewTimer]) -> int:
    return store.timers.set(timers)


def _size(timer: NewTimer) -> int:
    return len(timer.content) + len(timer.key)
