"""The broadcasts that one watch has yet to read, and the waking of whoever waits for them."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ....messages import Missed, TickwrightError
from ....stores.contract.feeds import FeedPosition
from ...runtime.waiting.waits import Reply

MAX_UNREAD = 1000

Waiter = Reply | asyncio.Future[None]


class Failure(NamedTuple):
    """In place of a value."""

    error: TickwrightError


class Unread:
    """Use it under the lock of its `Watches`."""

    def __init__(self, place: FeedPosition) -> None:
        self.place = place  # of the last value that it was given
        self.has_ended = False
        self.waiters: list[Waiter] = []
        self._values: deque[object] = deque(maxlen=MAX_UNREAD)
        self._has_overflowed = False

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, value: object) -> None:
        values = self._values
        if self.has_ended or (type(value) is Missed and values and type(values[-1]) is Missed):
            return
        self._has_overflowed |= len(values) == MAX_UNREAD
        values.append(value)

    def take(self) -> object:
        if self._has_overflowed:
            self._has_overflowed = False
            if type(self._values[0]) is not Missed:
                return Missed()
        value = self._values.popleft()
        if type(value) is Failure:
            raise value.error
        return value


def wake(watches: Iterable[Unread]) -> None:
    """A loop is woken once for all of its coroutines, as each waking is a system call."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for unread in watches:
        while unread.waiters and (unread or unread.has_ended):
            waiter = unread.waiters.pop()
            if isinstance(waiter, Reply):
                waiter.answer()
            else:
                by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
