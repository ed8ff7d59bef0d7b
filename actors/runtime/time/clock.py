"""Time: the real clock, and one that tests move by hand."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from numbers import Real
from typing import Any, Protocol

from ....messages import AskTimeout, checks
from ....messages.instants import from_us, to_us
from ....messages.locks import new_condition
from ..waiting.twins import HasTwins, twin
from ..waiting.waits import Blocking, NewReply, Reply

NEVER = 2**63


def nanoseconds(seconds: float) -> int:
    """Rounded to microseconds, so that 0.1 + 0.2 seconds is exactly 0.3."""
    return round(seconds * 1e6) * 1000


def unix_ns(instant: datetime) -> int:
    return to_us(instant) * 1000


class Clock:
    """The real clock."""

    monotonic_ns: Callable[[], int] = time.monotonic_ns
    time_ns: Callable[[], int] = time.time_ns

    def now(self) -> datetime:
        """The wall clock's time, in UTC."""
        return from_us(self.time_ns() // 1000)


class Driven(Protocol):
    """What a `ManualClock` needs of each system that uses it."""

    def next_deadline(self) -> int: ...
    def fire(self, until: int) -> None: ...
    def flush_events(self) -> None: ...
    def notice_wall_step(self) -> None: ...
    def refuse_deadlock(self, caller: Reply, call: str) -> None: ...


class Activity:
    """Counts one system's work in flight under a `ManualClock`, so that `advance` can wait."""

    system: Driven

    def __init__(self, clock: "ManualClock") -> None:
        self.count = 0
        self._lock, self._changed = clock._lock, clock._changed  # pyright: ignore[reportPrivateUsage]
        self._all = clock._activities  # pyright: ignore[reportPrivateUsage]

    def open(self, system: Driven) -> None:
        """From now on, the clock drives that system."""
        self.system = system
        with self._lock:
            self._all.append(self)

    def begin(self) -> None:
        with self._lock:
            self.count += 1

    def end(self) -> None:
        with self._lock:
            self.count -= 1
            if not self.count:
                self._changed.notify_all()

    def close(self) -> None:
        """Leave the clock, which no longer waits for what the system abandoned."""
        with self._lock:
            self._all.remove(self)
            self._changed.notify_all()


class ManualClock(Clock, HasTwins):
    """A clock for tests, which several systems may share. Nothing comes due by real time.

    By default `start` is far from the real time, so that code which reads the real clock shows at
    once.
    """

    def __init__(self, start: datetime = datetime(2040, 1, 1, tzinfo=UTC)) -> None:
        self._now = self._target = 10**18  # the latter is where the last `advance` ends
        self._wall_offset = unix_ns(checks.instant("start", start)) - self._now
        self._lock, self._changed = new_condition()
        self._activities: list[Activity] = []
        self._listeners: list[Callable[[Any], None]] = []  # for its stores' wake-ups
        self.monotonic_ns = lambda: self._now
        self.time_ns = lambda: self._now + self._wall_offset

    def jump(self, seconds: checks.Duration) -> None:
        """Move time on by `seconds` and run nothing: a stall or, in a handler, a slow handler."""
        step = nanoseconds(checks.seconds("seconds", seconds, zero=True))
        with self._lock:
            self._now += step

    def step_wall(self, seconds: checks.Duration) -> None:
        """Move the wall clock alone by `seconds`, which may be negative."""
        step = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        checks.seconds("seconds", abs(step) if isinstance(step, Real) else step, zero=True)
        with self._lock:
            self._wall_offset += nanoseconds(step)
        for system in self._systems():
            system.notice_wall_step()

    @twin
    async def advance(
        self, seconds: checks.Duration, *, timeout: checks.Duration | None = 30
    ) -> None:
        """Move time on by `seconds`, from deadline to deadline, and wait for the work of each.

        Raises:
            AskTimeout: The work of one deadline took more than `timeout` of real time.
            Deadlock: The caller is a handler, or blocks the loop that handlers need.
        """
        step = nanoseconds(checks.seconds("seconds", seconds, zero=True))
        patience = checks.timeout(timeout)
        caller = await NewReply()
        for system in self._systems():
            system.refuse_deadlock(caller, "clock.advance")
        await Blocking(lambda: self._run_until(self._now + step, patience))

    def _run_until(self, target: int, patience: float | None) -> None:
        self._target = target
        while True:
            self._settle(patience)
            systems = self._systems()
            deadline = min((system.next_deadline() for system in systems), default=NEVER)
            with self._lock:
                self._now = max(self._now, min(deadline, target))
            if deadline > target:
                return
            for system in systems:
                system.fire(deadline)

    def _settle(self, patience: float | None) -> None:
        self._wait_for_work(patience)
        for system in self._systems():
            system.flush_events()
        self._wait_for_work(patience)  # a subscriber may have sent mail

    def _wait_for_work(self, patience: float | None) -> None:
        with self._lock:
            if not self._changed.wait_for(
                lambda: not any(activity.count for activity in self._activities), patience
            ):
                raise AskTimeout(f"clock.advance waited {patience} s for a handler to return")

    def _systems(self) -> list[Driven]:
        with self._lock:
            return [activity.system for activity in self._activities]
