"""A store's few connections. Each serves one thread at a time."""

import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...messages import StoreUnavailable
from ..url import StoreUrl
from .session import Session

T = TypeVar("T")


class Pool:
    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._idle: list[Session] = []
        self._permits = queue.SimpleQueue[bool]()
        # A thread that gives back a permit and wants another must not overtake those that wait.
        self._first_in_line = threading.Lock()
        self._closed = False
        for _ in range(url.connections):
            self._permits.put(True)

    def use(self, work: Callable[[Session], T]) -> T:
        """A connection that is left within a transaction is closed, which rolls that back."""
        permit: list[bool] = []
        connection, deadline = None, time.monotonic() + self._url.timeout
        try:
            with self._first_in_line:
                patience = max(deadline - time.monotonic(), 0)
                # `KeyboardInterrupt` can come after any call, and `extend` notes the permit first.
                permit.extend(map(self._permits.get, [True], [patience]))
            connection = self._take()
            return work(connection)
        except queue.Empty:
            raise StoreUnavailable(f"{self._url} stayed busy for {self._url.timeout} s") from None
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
            connection.close()

    def _take(self) -> Session:
        if self._closed:
            raise StoreUnavailable(f"{self._url} has been closed")
        while connection := self._next_idle():
            if connection.is_usable:
                return connection
            connection.close()
        return Session(self._url)

    def _put_back(self, connection: Session) -> None:
        if not connection.is_idle:
            connection.close()
            return
        self._idle.append(connection)
        if self._closed:
            self.close()

    def _next_idle(self) -> Session | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None
