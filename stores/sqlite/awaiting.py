"""Runs the calls of awaiting callers through aiosqlite, from the store's own loop.

A host's loop won't do for that: if it closed with a call in flight, aiosqlite's thread would die.
Blocking callers need none of this, and run their transactions directly.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ...messages import StoreError
from .database import Database

Job = Callable[[], None]


class Hops:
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
        hop: Any = None
        while (job := await self._jobs.get()) is not None:
            if hop is None:
                # The job meets a store's error too, and tells its caller. And it needs no thread.
                with contextlib.suppress(StoreError, RuntimeError):
                    opened = self._database.run(lambda connection, _: connection)
                    hop = await aiosqlite.Connection(lambda opened=opened: opened, 64)
            if hop is None:
                job()
            else:
                await hop.executescript(job)
        if hop is not None:
            await hop.executescript(self._database.close)
            await hop.close()
            hop._thread.join()  # aiosqlite has no public way to wait for its thread
