"""The actor that moves due timers into the backlog."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from ..messages import InvalidType, ScanReport, StoreError, StoreUnavailable, Tick, checks
from ..messages.locks import Lock, new_lock
from ..stores.contract.wakeups import Missed, TimerDue, WakeUp
from .actor import Actor
from .client.connection.housekeeping import Housekeeping
from .client.connection.outage import Outage
from .client.nodes.functions import Schedules
from .client.timers.clock_watch import ClockWatch
from .runtime.reminder import Reminder
from .runtime.time.clock import NEVER


class _Due:
    """Some shard's time has come."""


@attrs.define
class ShardScanner(Actor):
    """The actor that turns due timers into tasks. Run one on every node; they need no leader.

    It wakes when the next timer is due, and when any process sets an earlier one. It answers
    `Tick` with a `ScanReport`.

    Args:
        interval: The polling, for a wake-up that was missed.
        batch: The most timers that one pass takes from a shard.
    """

    _is_built_in = True
    interval: checks.Duration = attrs.field(default=2.0, kw_only=True)
    batch: int = attrs.field(default=1000, kw_only=True)
    _due: list[int] = attrs.field(init=False, repr=False)  # by shard, on the monotonic clock
    _lock: Lock = attrs.field(init=False, repr=False, factory=new_lock)
    _reminder: Reminder = attrs.field(init=False, repr=False)
    _outage: Outage = attrs.field(init=False, repr=False)
    _clock_watch: ClockWatch = attrs.field(init=False, repr=False)
    _figures: dict[str, Any] = attrs.field(init=False, repr=False)
    _stop_listening: Callable[[], None] = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        checks.seconds("interval", self.interval)
        checks.whole("batch", self.batch, most=100_000)

    def on_start(self) -> None:
        context = self.context
        timers = context.link.store.timers
        self._due = [NEVER] * timers.shards
        self._reminder = Reminder(context, _Due())
        self._outage = context.kept("outage", lambda: Outage(context))
        self._clock_watch = context.kept("clock watch", lambda: ClockWatch(context, timers))
        counts = {"scans": 0, "timers_fired": 0, "errors": 0}
        last = {"last_scan_at": None, "last_scan_seconds": None, "node": context.system.node}
        self._figures = context.kept("figures", lambda: counts | last)
        context.tick_by_default(self.interval)
        self._stop_listening = context.link.wakeups.listen(self._hear)
        self._hear(Missed())

    def on_receive(self, message: Any) -> ScanReport | None:
        if isinstance(message, Tick):
            with self._lock:
                self._due = [0] * len(self._due)
            report = self._scan(range(len(self._due)))
            self._keep_house(ticked=True)
            if not report.errors:
                self.context.skip_idle_ticks()
            return report
        if not isinstance(message, _Due):
            raise InvalidType(f"a ShardScanner takes Tick, not {type(message).__name__}")
        self._reminder.taken()
        if not self.context.paused:
            now = self.context.clock.monotonic_ns()
            by_urgency = sorted(zip(self._due, itertools.count()))
            self._scan([shard for due, shard in by_urgency if due <= now])
            self._keep_house(ticked=False)
        return None

    def _keep_house(self, *, ticked: bool) -> None:
        housekeeping = self.context.shared(Housekeeping)
        if not self._outage.lasts and housekeeping.step(self.context.link, ticked=ticked):
            self._reminder.now()

    def on_pause(self, paused: bool) -> None:
        self._hear(Missed())

    def on_stop(self) -> None:
        self._stop_listening()
        self._reminder.cancel()

    def details(self) -> Mapping[str, Any]:
        return self._figures

    def _hear(self, wakeup: WakeUp) -> None:
        now = self.context.clock.monotonic_ns()
        if type(wakeup) is TimerDue:
            self._plan(wakeup.shard % len(self._due), now + wakeup.delay * 1000)
        elif type(wakeup) is Missed:
            for shard in range(len(self._due)):
                self._plan(shard, now)

    def _plan(self, shard: int, due: int) -> None:
        with self._lock:
            self._due[shard] = min(self._due[shard], due)
        self._reminder.by(due)

    def _fire(self, shard: int) -> tuple[int, int | None]:
        """Returns how many timers it moved, and how long until the next."""
        context, fired, left = self.context, 0, self.batch
        timers, now = context.link.store.timers, context.clock.monotonic_ns
        while True:
            asked = now()
            step = timers.fire(shard, left)
            fired, left = fired + step.fired, step.left
            if self._clock_watch.saw_step_back(shard, step.now, asked, now()):
                return fired, 0  # some timers are due sooner now
            if not left or step.wait is None or step.wait > 0 or context.time_left is not None:
                return fired, step.wait

    def _skip_undeclared_schedules(self) -> None:
        context = self.context
        now, stats = context.clock.time_ns() // 1000, context.system.stats
        context.shared(Schedules).skip_undeclared(context.link.store, now, lambda: stats().values())

    def _scan(self, shards: Iterable[int]) -> ScanReport:
        clock, real_time = self.context.clock, self.context.scheduler.monotonic
        began_at, began = clock.now(), real_time()
        fired = errors = 0
        more, shards = False, list(shards)
        for shard in shards:
            with self._lock:  # before the look, so that news during it is kept
                self._due[shard] = NEVER
            try:
                if shard == shards[0] and not self._outage.lasts:
                    self._skip_undeclared_schedules()
                count, wait = self._fire(shard)
            except StoreError as error:
                errors += 1
                self._plan(shard, self._outage.failed(error, shard))
                # Rather than wait as long again for each shard of a server that doesn't answer.
                if real_time() - began > 1 and isinstance(error, StoreUnavailable):
                    break
                continue
            self._outage.worked(shard)
            fired += count
            if wait is not None:
                more |= wait <= 0
                self._plan(shard, clock.monotonic_ns() + max(wait, 0) * 1000)
        if more and not self.context.paused:
            self._reminder.now()
        self._reminder.by(max(min(self._due), clock.monotonic_ns()))
        figures = self._figures
        figures.update(
            scans=figures["scans"] + 1,
            timers_fired=figures["timers_fired"] + fired,
            errors=figures["errors"] + errors,
            last_scan_at=began_at,
            last_scan_seconds=real_time() - began,
        )
        return ScanReport(fired, errors, more)
