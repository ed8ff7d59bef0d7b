"""50 tasks at once, checking every 10 ms, no results kept."""

import contextlib
import time
from datetime import UTC, datetime, timedelta

from docket import Docket, Worker

DONE = []


async def job(key):
    DONE.append(key)


def after(delay):
    return datetime.now(UTC) + timedelta(seconds=delay)


class Side:
    async def open(self, store):
        stack = contextlib.AsyncExitStack()
        self.docket = await stack.enter_async_context(Docket(url=store, execution_ttl=timedelta(0)))
        self.docket.register(job)
        self.close = stack.aclose

    async def set(self, key, delay):
        await self.docket.replace(job, after(delay), key)(key)

    async def bulk(self, keys, delay):
        await self.docket.add_many(self.docket.call(job, after(delay), key)(key) for key in keys)

    async def waiting(self):
        async with self.docket.redis() as redis:
            return await redis.zcard(self.docket.queue_key) + await redis.xlen(
                self.docket.stream_key
            )

    async def drain(self, done, count):
        often = dict.fromkeys(
            ("minimum_check_interval", "scheduling_resolution"), timedelta(milliseconds=10)
        )
        async with Worker(self.docket, concurrency=50, **often) as worker:
            await worker.run_until_finished()
            done += DONE
            return time.perf_counter()
