"""Runs the calls of awaiting callers through aiosqlite, from the store's own loop.

A host's loop won't do for that: if it closed with a call in flight, aiosqlite's thread would die.
Blocking callers need none of this, and run their transactions directly.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from ...messages import StoreError
from ...messages.locks import new_lock
from ..contract.store import Offloaded
from .database import SqliteDatabase
from .transaction import Connection

Job = Callable[[], None]


_TOGETHER = 0.002  # seconds, for which the calls that wait are run in a row and share one sync


class AwaitedCalls:
    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._calls: deque[Offloaded] = deque()
        self._woken = asyncio.Event()
        self._closed = False
        self._started: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._sync_took = 0.0
        self._lock = new_lock()

    def submit(self, call: Offloaded) -> None:
        with self._lock:
            loop, _ = self._started = self._started or self._start()
            self._calls.append(call)
            loop.call_soon_threadsafe(self._woken.set)

    def close(self) -> None:
        if self._started and not self._closed:
            (loop, thread), self._closed = self._started, True
            with contextlib.suppress(RuntimeError):  # it has seen that already, and has ended
                loop.call_soon_threadsafe(self._woken.set)
            thread.join()

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
        import aiosqlite  # here, so that a failure reaches the caller

        loop = asyncio.new_event_loop()
        thread = threading.Thread(
            target=self._run, args=(loop, aiosqlite), name="tickwright-store", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            loop.close()
            raise
        return loop, thread

    def _run(self, loop: asyncio.AbstractEventLoop, aiosqlite: Any) -> None:
        with contextlib.closing(loop):
            loop.run_until_complete(self._serve(aiosqlite))

    async def _serve(self, aiosqlite: Any) -> None:
        awaited: _AwaitedConnection | None = None
        while self._calls or not self._closed:
            if not self._calls:
                await self._woken.wait()
                self._woken.clear()
                continue
            if awaited is None:
                # The job meets a store's error too, and tells its caller. And it needs no thread.
                with contextlib.suppress(StoreError, RuntimeError):
                    awaited = await _AwaitedConnection(self._database).open(aiosqlite)
            await awaited.run(self._run_some) if awaited else self._run_some()
        if awaited:
            await awaited.close()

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


class _AwaitedConnection:
    """The store's one writing connection, as aiosqlite holds it."""

    _thread: threading.Thread  # aiosqlite's

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._connection = database.peek(lambda transaction: transaction.connection)

    async def open(self, aiosqlite: Any) -> Self:
        def lend(*_: object, **__: object) -> Connection:
            self._thread = threading.current_thread()
            return self._connection

        self._awaitable = await aiosqlite.connect(self._database.url.path, factory=lend)
        return self

    async def run(self, job: Job) -> None:
        self._connection.job = job
        await self._awaitable.executescript(Connection.RUN_JOB)

    async def close(self) -> None:
        await self.run(self._database.close)
        await self._awaitable.close()
        self._thread.join()
