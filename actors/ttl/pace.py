"""When a shape is due. That is in the store, so a process that ends soon delays nothing."""

from collections.abc import Callable

from ..actor import Context
from ..runtime.time.clock import nanoseconds
from ..runtime.time.ticker import Alarm
from .shapes import ShapeWork

_FIRST_LOOK = 1.0  # seconds after the start, in which the host can ask for a dry run or a pause
_FIRST_WALK = 60.0  # seconds after the start, at most, for a shape that the store doesn't know


class Pace:
    """Calls `look` soon after the start, and when a shape comes due between two ticks."""

    def __init__(self, context: Context, look: Callable[[], object]) -> None:
        self._context = context
        self._look = look
        self._started = context.clock.monotonic_ns()
        self._alarm: Alarm | None = None
        self._look_at = 0
        if self._interval > _FIRST_LOOK:
            self._look_in(_FIRST_LOOK)

    def is_due(self, work: ShapeWork) -> bool:
        """Hold its space first. If it is not, `look` is called when it is."""
        running_for = (self._context.clock.monotonic_ns() - self._started) / 1e9
        wait = work.due_in(self._interval, min(self._interval, _FIRST_WALK) - running_for)
        if 0 < wait < self._interval:
            self._look_in(wait)
        return not wait

    def call_off(self) -> None:
        """Until the next tick."""
        self._context.cancel(self._alarm)
        self._look_at = 0

    @property
    def _interval(self) -> float:
        return self._context.tick_interval or _FIRST_WALK

    def _look_in(self, wait: float) -> None:
        now = self._context.clock.monotonic_ns()
        at = now + nanoseconds(wait)
        if not now < self._look_at <= at:
            self.call_off()
            self._look_at = at
            self._alarm = self._context.call_at(at, self._ring)

    def _ring(self) -> None:
        if not self._context.paused:
            self._look()
