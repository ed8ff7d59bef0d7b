"""50 tasks at once, checking every 10 ms, no results kept."""

import asyncio
from datetime import UTC, datetime, timedelta

from docket import Docket, Worker

JOB = []


async def job(key):
    JOB[0](key)


def after(delay):
    return datetime.now(UTC) + timedelta(seconds=delay)


class Side:
    async def open(self, store):
        self.docket = await Docket(url=store, execution_ttl=timedelta(0)).__aenter__()
        self.docket.register(job)

    async def set(self, key, delay):
        await self.docket.replace(job, after(delay), key)(key)

    async def set_many(self, keys, delay):
        await self.docket.add_many(self.docket.call(job, after(delay), key)(key) for key in keys)

    async def waiting(self):
        async with self.docket.redis() as redis:
            return await redis.zcard(self.docket.queue_key) + await redis.xlen(
                self.docket.stream_key
            )

    async def work(self, job, at_once):
        JOB.append(job)
        often = dict.fromkeys(
            ("minimum_check_interval", "scheduling_resolution"), timedelta(milliseconds=10)
        )
        worker = await Worker(self.docket, concurrency=50, **often).__aenter__()
        self.task = asyncio.create_task(worker.run_forever())
