"""Takes a spot's overdue timers and the mail that has waited for it in the order of their times.

After a failover, a sleep or a lapse of the lease, both may have waited for long. The timers are
then not armed until that mail has been read. Before each letter, those that were due by the time
it was sent have their turns.
"""

import copy
from collections.abc import Callable

from ....stores.contract.spots import MAX_LETTERS
from ..steps import Step, StepKind
from ..turns import SpotCell


def hold_timers(cell: SpotCell) -> None:
    """Call it between turns. Each timer gives way to a copy, as it may be queued for a turn."""
    if not cell.timers_wait:
        running = [timer for timer in cell.timers.values() if not timer.stopped]
        cell.timers_wait = bool(running)
        for timer in running:
            cell.put_timer(copy.copy(timer))


class WaitingMail:
    """The letters that a spot's timers wait for. It is for the keeper's thread."""

    def __init__(self, cell: SpotCell, last_letter: int) -> None:
        self._cell = cell
        self._began = cell.host.clock.monotonic_ns()
        self._last_queued = last_letter
        self._last_to_wait_for = last_letter + MAX_LETTERS

    @property
    def is_queued(self) -> bool:
        return self._last_queued >= self._last_to_wait_for

    def ends_at(self, letter: int) -> None:
        self._last_to_wait_for = min(self._last_to_wait_for, letter)

    def queue_ticks_before(self, letter: int, sent_at: int) -> None:
        """`sent_at` is in microseconds since 1970."""
        clock = self._cell.host.clock
        sent = sent_at * 1000 - (clock.time_ns() - clock.monotonic_ns())
        self._cell.enqueue(self._ticks_until(min(sent, self._began)))
        self._last_queued = letter
        if sent > self._began:  # it has not waited, so under a flood the timers go on too
            self.ends_at(letter)

    def release_timers(self) -> None:
        self._cell.enqueue(self._ticks_until(self._began, then=self._arm_timers))

    def _ticks_until(self, instant: int, then: Callable[[], None] | None = None) -> Step:
        cell = self._cell

        def take_first() -> None:
            if not cell.timers_wait:
                return
            now = cell.host.clock.monotonic_ns()
            running = (timer for timer in cell.timers.values() if not timer.stopped)
            first = min(running, key=lambda timer: timer.next_slot_at(now), default=None)
            if first and first.next_slot_at(now) <= instant and not cell.host.paused:
                cell.take_next(first, step)
            elif then:
                then()

        step = Step(StepKind.TIMERS, take_first)
        return step

    def _arm_timers(self) -> None:
        self._cell.timers_wait = False
        for timer in self._cell.timers.values():
            if not timer.stopped:
                timer.arm()
