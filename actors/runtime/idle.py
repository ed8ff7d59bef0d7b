"""`system.idle`: what the host is doing, in this process."""

# pyright: reportPrivateUsage=false

import contextlib
from collections.abc import Generator

from ...messages import checks
from ...messages.locks import new_lock
from .time.clock import Clock
from .waiting.twins import HasTwins, twin
from .waiting.waits import Answered, Reply


class _Busy:
    def __init__(self, idle: "Idle") -> None:
        self._count = idle._count

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    async def __aenter__(self) -> None:
        self._count(1)

    async def __aexit__(self, *_: object) -> None:
        self._count(-1)


class Idle(HasTwins):
    """`in_flight` counts the host's running requests, and `background` the running sweeps."""

    def __init__(self, clock: Clock) -> None:
        self._now = clock.monotonic_ns
        self._reset()

    def _reset(self) -> None:
        self.in_flight = self._activity = self.background = 0
        self._last = self._now()
        self._rested = Reply()
        self._rested.answer()
        self._lock = new_lock()

    def busy(self) -> _Busy:
        """Use it around each request, with `with` or `async with`."""
        return _Busy(self)

    def touch(self) -> None:
        """Note activity that is no request."""
        self._count(0)

    @property
    def quiet_for(self) -> float:
        """Seconds since the last activity or the system's making. 0 during a request."""
        with self._lock:
            return 0.0 if self.in_flight else (self._now() - self._last) / 1e9

    @twin
    async def wait_for_background(self, timeout: checks.Duration | None = 30.0) -> bool:
        """For a host that exits when idle. Returns whether the sweeps ended within `timeout`."""
        return await Answered(self._rested, checks.timeout(timeout))

    def _count(self, change: int) -> None:
        with self._lock:
            self.in_flight = max(self.in_flight + change, 0)  # a fork may come within a request
            self._activity += 1
            self._last = self._now()


def activity_of(idle: Idle) -> int:
    """It rises with each start and end of a request."""
    return idle._activity


@contextlib.contextmanager
def in_background(idle: Idle) -> Generator[None]:
    """Around work that a host may wait for, and that is no activity."""
    with idle._lock:
        idle._rested = idle._rested if idle.background else Reply()
        idle.background += 1
    try:
        yield
    finally:
        with idle._lock:
            idle.background -= 1
            if not idle.background:
                idle._rested.answer()
