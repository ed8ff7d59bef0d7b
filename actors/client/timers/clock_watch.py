"""Notices when the store's clock is set back, which puts off every timer by as much."""

import itertools
import logging

from ....stores.contract.scope import Scope
from ....stores.contract.timers import StoredTimer, TimerStore
from ...runtime.context import BaseContext

log = logging.getLogger("tickwright")

_LEAST_STEP = 2_000_000  # microseconds; anything less may be drift, or a failover to another server


class ClockWatch:
    """Compares the store's clock with the monotonic one. The methods raise `StoreError`."""

    def __init__(self, context: BaseContext, timers: TimerStore) -> None:
        self._timers = timers
        self._context = context
        self._offsets: dict[int, int] = {}  # by shard: the least that its clock was ahead by
        self._looked_at: dict[int, int] = {}  # by shard, on the monotonic clock
        self._behind_until: dict[int, int] = {}  # by shard: the time that it was set back from

    def saw_step_back(self, shard: int, now: int, asked_ns: int, answered_ns: int) -> bool:
        """The shard's clock read `now` at some moment between those two monotonic times."""
        least, most = now - answered_ns // 1000, now - asked_ns // 1000
        step = self._offsets.get(shard, most) - most
        if step >= _LEAST_STEP:
            self._keep_beats(shard, now, step, (answered_ns - self._looked_at[shard]) // 1000)
            self._report(step)
            self._behind_until[shard] = max(self._behind_until.get(shard, 0), now + step)
        elif now >= self._behind_until.get(shard, now + 1):
            del self._behind_until[shard]
            if not self._behind_until:
                self._context.problem("clock", None)
        self._offsets[shard], self._looked_at[shard] = least, asked_ns
        return step >= _LEAST_STEP

    def _report(self, step: int) -> None:
        problem = (
            f"the store's clock went back by {step / 1e6:.0f} s: timers set before that, and the "
            "leases of dead nodes, are as much late"
        )
        if not self._behind_until:  # once, and not for each shard
            log.warning("%s", problem)
        self._context.problem("clock", problem)

    def _keep_beats(self, shard: int, now: int, step: int, unnoticed: int) -> None:
        """Bring back the shard's timers that repeat more often than the step is long.

        It came within the last `unnoticed`, and a timer that was set since then is right as it is.
        """
        timers = self._timers
        ahead = timers.scan(Scope(), (now, "", "", ""), 1000, shard)
        for timer in itertools.takewhile(lambda timer: timer.due <= now + 2 * step, ahead):
            set_since = now - unnoticed <= timer.set_at <= now + _LEAST_STEP // 2
            if not set_since and (periods := _periods_too_late(timer, now, step)):
                timers.move(timer, timer.due - periods * (timer.every or 0))


def _periods_too_late(timer: StoredTimer, now: int, step: int) -> int:
    """0 for a timer whose beat may have been given as an instant, which must not fire early."""
    every = timer.every or 0
    if not 0 < every <= step or (timer.due - timer.set_at) % every:
        return 0
    was_next_beat = timer.due <= now + step + every + _LEAST_STEP
    return (timer.due - now - 1) // every if was_next_beat else 0
