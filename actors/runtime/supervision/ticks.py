"""An actor's periodic tick."""

from collections.abc import Callable

from ....messages.locks import new_lock
from ..time.clock import Clock, nanoseconds
from ..time.ticker import Alarm, Ticker


class Ticks:
    """Keeps a beat without drift, and never has more than one tick waiting."""

    def __init__(
        self, clock: Clock, ticker: Ticker, interval: float | None, enqueue: Callable[[], object]
    ) -> None:
        self.interval = interval
        self.paused = False
        self.is_being_handled = False
        self._clock = clock
        self._ticker = ticker
        self._enqueue = enqueue
        self._alarm: Alarm | None = None
        self._beat = 0  # rises with each change, so that a stale alarm knows itself
        self._due = 0
        self._queued = False
        self._wanted = False
        self._closed = False
        self._lock = new_lock()

    def change(self, *, interval: float | None = None, paused: bool | None = None) -> None:
        """Begin a new beat from now. To pause or resume twice changes nothing."""
        with self._lock:
            if paused == self.paused:
                return
            self.interval = interval or self.interval
            self.paused = self.paused if paused is None else paused
            self._ticker.cancel(self._alarm)
            self._beat += 1
            self._wanted &= not self.paused
            if self.interval and not self.paused and not self._closed:
                self._arm(self._clock.monotonic_ns(), max(nanoseconds(self.interval), 1000))

    def skip_to(self, time: int) -> None:
        """The next tick is the last that is due by then. The beat stays as it is."""
        with self._lock:
            if self.interval and not self.paused and not self._closed:
                period = max(nanoseconds(self.interval), 1000)
                if time >= self._due + period:
                    self._ticker.cancel(self._alarm)
                    self._arm_for(time - (time - self._due) % period, period)

    def take(self) -> bool:
        """Whether the tick that was enqueued should still run."""
        with self._lock:
            wanted, self._wanted, self._queued = self._wanted, False, False
            return wanted

    def close(self) -> None:
        self._closed = True
        self._wanted = False
        self.change()

    def _arm(self, last: int, period: int) -> None:
        now = self._clock.monotonic_ns()
        self._arm_for(now + period - (now - last) % period, period)

    def _arm_for(self, due: int, period: int) -> None:
        beat, self._due = self._beat, due
        self._alarm = self._ticker.call_at(due, lambda: self._fire(beat, due, period))

    def _fire(self, beat: int, due: int, period: int) -> None:
        with self._lock:
            if beat != self._beat:
                return
            self._arm(due, period)
            queued, self._queued, self._wanted = self._queued, True, True
        if not queued:
            self._enqueue()
