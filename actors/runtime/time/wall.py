"""Notices when the wall clock jumps, as it does after a suspend."""

from typing import Protocol

from ....messages.locks import new_lock
from .clock import Clock, ManualClock
from .ticker import Ticker

# Nanoseconds. Two clocks that differ by less were only read at different moments.
JUMP = 250_000_000
_POLL = 10**9


class Follower(Protocol):
    def follow_wall(self, offset: int) -> object:
        """The wall clock is now this far ahead of the monotonic one. It must never block."""


class WallWatch:
    """It polls only while it has followers, and a `ManualClock` calls `look` by itself."""

    def __init__(self, clock: Clock, ticker: Ticker) -> None:
        self._clock = clock
        self._ticker = ticker
        self._followers: dict[Follower, None] = {}
        self._offset: int | None = None  # that all followers know of
        self._polling = False
        self._lock = new_lock()

    def add(self, follower: Follower) -> None:
        with self._lock:
            self._followers[follower] = None
            if not self._polling and not isinstance(self._clock, ManualClock):
                self._polling, self._offset = True, None
                self._poll_later()

    def discard(self, follower: Follower) -> None:
        with self._lock:
            self._followers.pop(follower, None)

    def offset(self) -> int:
        while True:
            before, wall = self._clock.monotonic_ns(), self._clock.time_ns()
            if self._clock.monotonic_ns() - before < JUMP // 10:  # or the thread was held up
                return wall - before

    def look(self) -> None:
        offset = self.offset()
        with self._lock:
            if self._offset is not None and abs(offset - self._offset) < JUMP:
                return
            self._offset, followers = offset, list(self._followers)
        for follower in followers:
            follower.follow_wall(offset)

    def _poll_later(self) -> None:
        self._ticker.call_at(self._clock.monotonic_ns() + _POLL, self._poll)

    def _poll(self) -> None:
        self.look()
        with self._lock:
            self._polling = bool(self._followers)
            if self._polling:
                self._poll_later()
