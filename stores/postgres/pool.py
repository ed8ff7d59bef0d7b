"""A store's few connections. Each serves one thread at a time."""

import queue
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import psycopg

from ...messages import StoreUnavailable
from ...messages.locks import new_lock
from ..url import StoreUrl
from .session import Session

T = TypeVar("T")

_SHRINK_FOR = 1.0  # seconds for which it makes do with fewer, after the server has refused one more
_LEAST_TIME = 0.25  # of the timeout, for a call that has spent the rest in line


class Pool:
    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._idle: list[Session] = []
        self._open = weakref.WeakSet[Session]()
        self._permits = queue.SimpleQueue[bool]()
        self._set_aside: list[float] = []  # permits, each with the time at which it comes back
        # A thread that gives back a permit and wants another must not overtake those that wait.
        self._first_in_line = new_lock()
        self._closed = False
        for _ in range(url.connections):
            self._permits.put(True)

    def use(self, work: Callable[[Session], T], deadline: float) -> T:
        """A connection that is left within a transaction is closed, which rolls that back."""
        permit: list[bool] = []
        connection = None
        try:
            while connection is None:
                self._wait_for(permit, deadline)
                connection = self._take(permit, deadline)
            connection.deadline = self._with_time_left(deadline)
            return work(connection)
        finally:
            try:
                if connection:
                    self._put_back(connection)
            finally:
                if permit:
                    self._permits.put(True)

    def close(self) -> None:
        self._closed = True
        while connection := self._next_idle():
            self._discard(connection)

    def _wait_for(self, permit: list[bool], deadline: float) -> None:
        # `KeyboardInterrupt` can come after any call, and `extend` notes what it takes first.
        is_first: list[bool] = []
        try:
            is_first.extend(map(self._first_in_line.acquire, [True], [_until(deadline)]))
            if not is_first[0]:
                raise queue.Empty
            if self._set_aside and self._set_aside[0] <= time.monotonic():
                del self._set_aside[0]
                permit.append(True)
            else:
                permit.extend(map(self._permits.get, [True], [_until(deadline)]))
        except queue.Empty:
            raise StoreUnavailable(f"{self._url} stayed busy for {self._url.timeout} s") from None
        finally:
            if is_first and is_first[0]:
                self._first_in_line.release()

    def _take(self, permit: list[bool], deadline: float) -> Session | None:
        """None if no more can be opened, and the caller is to wait for one that is in use."""
        if self._closed:
            raise StoreUnavailable(f"{self._url} has been closed")
        if connection := self._next_usable():
            return connection
        try:
            connection = Session(self._url, self._with_time_left(deadline))
        except (psycopg.OperationalError, OSError):
            if connection := self._next_usable():
                return connection
            if not self._open or time.monotonic() >= deadline:
                raise
            self._set_aside.append(time.monotonic() + _SHRINK_FOR)
            del permit[0]
            return None
        self._open.add(connection)
        return connection

    def _with_time_left(self, deadline: float) -> float:
        """Or under overload, each call would be cut off just as its turn has come."""
        return max(deadline, time.monotonic() + self._url.timeout * _LEAST_TIME)

    def _put_back(self, connection: Session) -> None:
        if not connection.is_idle:
            return self._discard(connection)
        self._idle.append(connection)
        if self._closed:
            self.close()

    def _discard(self, connection: Session) -> None:
        self._open.discard(connection)
        connection.close()

    def _next_usable(self) -> Session | None:
        while (connection := self._next_idle()) and not connection.is_usable:
            self._discard(connection)
        return connection

    def _next_idle(self) -> Session | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def _until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
