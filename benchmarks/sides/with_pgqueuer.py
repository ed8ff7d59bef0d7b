"""asyncpg and uvloop, 1,000 jobs a claim. It takes only `async` handlers."""

import asyncio

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager


class Side:
    run = staticmethod(uvloop.run)

    async def open(self, store):
        self.store, self.connection = store, await asyncpg.connect(store)
        self.queries = Queries.from_asyncpg_connection(self.connection)
        if not await self.queries.schema_is_installed():
            await self.queries.install()

    async def publish(self, key):
        await self.queries.enqueue("job", key.encode())

    async def publish_many(self, keys):
        for start in range(0, len(keys), 1000):
            some = [key.encode() for key in keys[start : start + 1000]]
            await self.queries.enqueue(["job"] * len(some), some, [0] * len(some))

    async def waiting(self):
        return await self.connection.fetchval("SELECT count(*) FROM pgqueuer")

    async def work(self, job, at_once):
        manager = QueueManager(Queries.from_asyncpg_connection(await asyncpg.connect(self.store)))
        room = asyncio.Semaphore(at_once or 1)  # its own limit would shrink its claims

        @manager.entrypoint("job")
        async def handle(taken):
            if at_once is None:
                return job(taken.payload.decode())
            async with room:
                await job(taken.payload.decode())

        self.task = asyncio.create_task(manager.run(batch_size=1000))
        await asyncio.sleep(0.1)
