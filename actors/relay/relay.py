"""When to look into an outbox, and what to say of it."""

# pyright: reportPrivateUsage=false

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs

from ...messages import (
    CallRefused,
    InvalidType,
    RelayReport,
    SourceError,
    StoreError,
    Tick,
    checks,
)
from ...stores.outbox.table import Busy, Heads
from ..actor import Actor
from ..client.connection.fences import Fence
from ..client.connection.outage import Outage
from ..client.outbox import rows as outbox_rows
from ..client.outbox.outbox import LocalRelay, Outbox
from ..runtime.reminder import Reminder
from ..runtime.time.clock import nanoseconds
from .courier import Courier

_BATCHES_A_PASS = 10
_TAKE_OVER_AFTER = 0.25  # seconds. Sooner would be as safe, but would do a live relay's work twice
_BEHIND_AFTER = 5.0
_RETIRE_AFTER = 60.0


class _Look:
    """There may be rows."""


@attrs.define
class OutboxRelay(Actor):
    """The actor that takes an outbox's committed calls to the store, once each and in order.

    Run one on any number of nodes; they need no leader. It answers `Tick` with a `RelayReport`.

    Args:
        outbox: An `Outbox`, whose table exists or is about to.
        interval: How often it looks for new calls.
    """

    _is_built_in = True
    outbox: Outbox
    interval: checks.Duration = attrs.field(default=0.02, kw_only=True)
    _courier: Courier = attrs.field(init=False, repr=False)
    _local: LocalRelay = attrs.field(init=False, repr=False)
    _reminder: Reminder = attrs.field(init=False, repr=False)
    _outage: Outage = attrs.field(init=False, repr=False)
    _figures: Counter[str] = attrs.field(init=False, repr=False)
    _behind: float = attrs.field(init=False, repr=False, default=0.0)
    _not_before: int = attrs.field(init=False, repr=False, default=0)
    _retire_at: int = attrs.field(init=False, repr=False, default=0)
    _first_row: tuple[object, int] = attrs.field(init=False, repr=False, default=(None, 0))

    def __attrs_post_init__(self) -> None:
        checks.instance("outbox", self.outbox, Outbox)
        checks.seconds("interval", self.interval)

    def on_start(self) -> None:
        context, link = self.context, self.context.link
        self._courier = Courier(self.outbox._table, link, self._refused)
        self._reminder = Reminder(context, _Look())
        self._outage = context.kept("outage", lambda: Outage(context))
        self._figures = context.kept("figures", lambda: Counter(relayed=0, refused=0))
        self._local = LocalRelay(context.clock, link.middleware, self._called, link)
        self.outbox._relays.append(self._local)
        context.kept("fences", self._join_fences, close=link.fences.leave)
        context.tick_by_default(self.interval)
        self._called()

    def on_receive(self, message: Any) -> None:
        context = self.context
        if isinstance(message, Fence):
            return self._erase(message)
        if isinstance(message, _Look):
            self._reminder.taken()
        elif not isinstance(message, Tick):
            raise InvalidType(f"an OutboxRelay takes Tick, not {type(message).__name__}")
        asker = context.reply_later()
        if not asker and context.clock.monotonic_ns() < self._not_before:
            return
        before, more = self._figures.copy(), False
        try:
            more = self._pass(is_asked=asker is not None)
            self._outage.worked()
        except (StoreError, SourceError) as error:
            if not isinstance(error, Busy):
                self._not_before = self._outage.failed(error)
            self._tell_lag(self._behind)
            if asker:
                asker.fail(error)
        if context.paused:
            self._reminder.by(self._in(_BEHIND_AFTER))
        elif more:
            self._reminder.now()
        if asker:
            done = self._figures - before
            asker.answer(RelayReport(done["relayed"], done["refused"], more))

    def on_pause(self, paused: bool) -> None:
        self._reminder.now()

    def on_stop(self) -> None:
        self._reminder.cancel()
        self.outbox._relays.remove(self._local)
        if not self._outage.lasts:
            with contextlib.suppress(StoreError):  # a receipt too many is kept, which does no harm
                self._courier.retire()
        self.outbox._table.close()

    def details(self) -> Mapping[str, Any]:
        return {**self._figures, "behind": self._behind}

    def _join_fences(self) -> str:
        self.context.link.fences.join(self.context.name, self.context.post)
        return self.context.name

    def _erase(self, fence: Fence) -> None:
        """Between two passes, so that none has the tenant's calls in hand."""
        try:
            fence.done.answer({"outbox": outbox_rows.erase(self.outbox._table, fence.tenant)})
        except SourceError as error:
            fence.done.fail(error)

    def _pass(self, *, is_asked: bool) -> bool:
        """Returns whether there may be more."""
        courier, context = self._courier, self.context
        for _ in range(_BATCHES_A_PASS):
            heads = self._look()
            if (context.paused and not is_asked) or context.time_left is not None:
                return False
            if heads.under_way:
                is_stuck = is_asked or self._seen_for() >= _TAKE_OVER_AFTER
                if not (is_stuck or heads.under_way.relay == courier.name):
                    return False
            elif heads.waiting:
                courier.begin_batch()
            else:
                self._rest()
                return False
            self._figures["relayed"] += courier.finish_batch(of_others=bool(heads.under_way))
        return True

    def _look(self) -> Heads:
        context, real_time = self.context, self.context.scheduler.monotonic
        began = real_time()
        heads = self.outbox._table.heads()
        first = heads.under_way or heads.waiting
        if not (first or context.activity):
            # A long transaction leaves dead rows to read past. Spend at most a fifth on that.
            self._not_before = self._in(min(4 * (real_time() - began), 0.25))
        if (row := first and first[:3]) != self._first_row[0]:
            self._first_row = (row, context.clock.monotonic_ns())
        self._tell_lag(first.age / 1e6 if first else 0)
        refused = heads.refused and f"calls are set aside in the outbox: {heads.refused.problem}"
        context.problem("refused", refused)
        return heads

    def _tell_lag(self, known: float) -> None:
        self._behind = behind = max(known, self._seen_for())
        problem = f"the outbox is {behind:.0f} s behind" if behind > _BEHIND_AFTER else None
        self.context.problem("behind", problem)

    def _seen_for(self) -> float:
        """The seconds for which the same row has been first."""
        row, since = self._first_row
        return (self.context.clock.monotonic_ns() - since) / 1e9 if row else 0

    def _rest(self) -> None:
        if self.context.clock.monotonic_ns() >= self._retire_at:
            self._courier.retire()
            self._retire_at = self._in(_RETIRE_AFTER)
        self.context.skip_idle_ticks()

    def _called(self) -> None:
        """A `ManualClock` skips idle ticks. So look as soon as it is next advanced."""
        if self.context.activity:
            self._reminder.by(self._in(0))

    def _refused(self, event: CallRefused) -> None:
        self._figures["refused"] += 1
        self.context.emit(event)

    def _in(self, seconds: float) -> int:
        return self.context.clock.monotonic_ns() + nanoseconds(seconds)
