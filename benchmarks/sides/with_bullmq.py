"""Ten jobs at once, removed when complete."""

import asyncio
import time

from bullmq import Queue, Worker


def options(key, delay):
    return {"jobId": key.replace(":", "-"), "delay": delay * 1000, "removeOnComplete": True}


class Side:
    def open(self, store):
        self.store = store
        self.queue = Queue("q", {"connection": store})
        self.close = self.queue.close

    async def set(self, key, delay):
        await self.queue.add("job", key, options(key, delay))

    async def bulk(self, keys, delay):
        for start in range(0, len(keys), 1000):
            step = keys[start : start + 1000]
            await self.queue.addBulk(
                [{"name": "job", "data": k, "opts": options(k, delay)} for k in step]
            )

    async def waiting(self):
        return await self.queue.getJobCountByTypes("delayed", "waiting", "active")

    async def drain(self, done, count):
        async def job(job, token):
            done.append(job.data)

        worker = Worker("q", job, {"connection": self.store, "concurrency": 10})
        while len(done) < count or await self.waiting():
            await asyncio.sleep(0.005)
        ended = time.perf_counter()
        await worker.close(force=True)
        return ended
