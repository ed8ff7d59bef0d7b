"""Runs the calls of awaiting callers on the store's own thread. aiosqlite carries their statements.

A host's loop won't do for that: if it closed with a call in flight, aiosqlite's thread would die.
Blocking callers need none of this, and run their transactions directly.
"""

import contextlib
import threading
import time
from collections import deque
from queue import SimpleQueue

from ...messages import StoreError
from ...messages.locks import new_lock
from ..contract.store import Offloaded
from .carrier import Carrier
from .database import SqliteDatabase

_TOGETHER = 0.002  # seconds, for which the calls that wait are run in a row and share one sync


class AwaitedCalls:
    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._calls: deque[Offloaded] = deque()
        self._woken: SimpleQueue[None] = SimpleQueue()
        self._closed = False
        self._thread: threading.Thread | None = None
        self._sync_took = 0.0
        self._lock = new_lock()

    def submit(self, call: Offloaded) -> None:
        with self._lock:
            self._thread = self._thread or self._start()
            self._calls.append(call)
            self._woken.put(None)

    def close(self) -> None:
        if self._thread and not self._closed:
            self._closed = True
            self._woken.put(None)
            self._thread.join()

    def _start(self) -> threading.Thread:
        carrier = Carrier()  # here, so that a failure reaches the caller
        thread = threading.Thread(
            target=self._serve, args=(carrier,), name="tickwright-store", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            carrier.close()
            raise
        return thread

    def _serve(self, carrier: Carrier) -> None:
        with contextlib.closing(carrier):
            self._database.write_through(carrier.carry)
            while self._calls or not self._closed:
                self._run_some() if self._calls else self._woken.get()
            self._database.close()  # first, as aiosqlite closes what it holds and takes no lock

    def _run_some(self) -> None:
        """The slower the disk is, the more of them share a sync."""
        calls, error = list[Offloaded](), None
        deadline = ran_at = time.monotonic() + max(_TOGETHER, 4 * self._sync_took)
        try:
            with self._database.log.one_sync():
                while self._calls and (not calls or ran_at < deadline):
                    calls.append(self._calls.popleft())
                    calls[-1].run()
                    ran_at = time.monotonic()
        except StoreError as failure:
            error = failure
        self._sync_took = time.monotonic() - ran_at
        for call in calls:
            call.report(error)
