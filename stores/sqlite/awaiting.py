"""Runs the calls of awaiting callers through aiosqlite, from the store's own loop.

A host's loop won't do for that: if it closed with a call in flight, aiosqlite's thread would die.
Blocking callers need none of this, and run their transactions directly.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, Self, cast

from ...messages import StoreError
from .database import Database
from .opening import RUN_JOB, Connection

Job = Callable[[], None]


class AwaitedCalls:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._jobs: asyncio.Queue[Job | None] = asyncio.Queue()
        self._started: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._started is None:
                import aiosqlite  # here, so that a failure reaches the caller

                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=self._run, args=(loop, aiosqlite), name="tickwright-store", daemon=True
                )
                thread.start()
                self._started = loop, thread
            # Both threads remember their last job, which must not keep a dropped system alive.
            once = [job]
            self._started[0].call_soon_threadsafe(self._jobs.put_nowait, lambda: once.pop()())

    def close(self) -> None:
        if self._started:
            loop, thread = self._started
            loop.call_soon_threadsafe(self._jobs.put_nowait, None)
            thread.join()

    def _run(self, loop: asyncio.AbstractEventLoop, aiosqlite: Any) -> None:
        with contextlib.closing(loop):
            loop.run_until_complete(self._serve(aiosqlite))

    async def _serve(self, aiosqlite: Any) -> None:
        awaited: _AwaitedConnection | None = None
        while (job := await self._jobs.get()) is not None:
            if awaited is None:
                # The job meets a store's error too, and tells its caller. And it needs no thread.
                with contextlib.suppress(StoreError, RuntimeError):
                    awaited = await _AwaitedConnection(self._database).open(aiosqlite)
            await awaited.run(job) if awaited else job()
        if awaited:
            await awaited.close()


class _AwaitedConnection:
    """The store's one writing connection, as aiosqlite holds it."""

    _thread: threading.Thread  # aiosqlite's

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection = cast("Connection", database.run(lambda connection, _: connection))

    async def open(self, aiosqlite: Any) -> Self:
        def lend(*_: object, **__: object) -> Connection:
            self._thread = threading.current_thread()
            return self._connection

        self._awaitable = await aiosqlite.connect(self._database.url.path, factory=lend)
        return self

    async def run(self, job: Job) -> None:
        self._connection.job = job
        await self._awaitable.executescript(RUN_JOB)

    async def close(self) -> None:
        await self.run(self._database.close)
        await self._awaitable.close()
        self._thread.join()
