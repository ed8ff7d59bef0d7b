"""100 jobs at once, polling every 10 ms, no results kept."""

import time

from arq import create_pool
from arq.connections import RedisSettings
from arq.worker import Worker, func


class Side:
    async def open(self, store):
        self.pool = await create_pool(RedisSettings.from_dsn(store))
        self.close = self.pool.aclose

    async def set(self, key, delay):
        await self.pool.enqueue_job("job", key, _job_id=key, _defer_by=delay)

    async def waiting(self):
        return await self.pool.zcard("arq:queue")

    async def drain(self, done, count):
        async def job(context, key):
            done.append(key)

        options = {"max_jobs": 100, "poll_delay": 0.01, "keep_result": 0, "handle_signals": False}
        await Worker([func(job, name="job")], redis_pool=self.pool, burst=True, **options).main()
        return time.perf_counter()
