"""A limit on the batches that several workers run at once."""

from collections.abc import Callable
from typing import Protocol


class Member(Protocol):
    """A worker's runner."""

    active: int


class Places:
    """A place that comes free goes to the worker that runs fewest, of those that have work.

    Use it under the lock of `RunningKeys`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._wakers: dict[Member, Callable[[], None]] = {}
        self._waiting: dict[Member, None] = {}  # for a place, longest first

    @property
    def free(self) -> int:
        return self._limit - sum(each.active for each in self._wakers)

    def join(self, runner: Member, wake: Callable[[], None]) -> None:
        self._wakers[runner] = wake

    def leave(self, runner: Member) -> None:
        del self._wakers[runner]
        self._waiting.pop(runner, None)
        self.wake_waiting()

    def ask(self, runner: Member) -> int:
        """For how many it may claim now. With none, it waits for a place."""
        self._waiting.setdefault(runner)
        free = self.free
        if free <= 0 or min(self._waiting, key=lambda each: each.active) is not runner:
            return 0
        share = max(free // len(self._waiting), 1)
        del self._waiting[runner]
        return share

    def withdraw(self, runner: Member) -> None:
        self._waiting.pop(runner, None)

    def wake_waiting(self) -> None:
        if self._waiting and self.free > 0:
            self._wakers[min(self._waiting, key=lambda each: each.active)]()
