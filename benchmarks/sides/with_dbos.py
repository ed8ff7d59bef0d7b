"""100 workflows at once, polling every 50 ms. It has no bulk call, and keeps each result."""

import asyncio
import inspect
import sys

import psycopg
from dbos import DBOS

JOB = []
WAITING = "SELECT count(*) FROM dbos.workflow_status WHERE status != 'SUCCESS'"


@DBOS.workflow()
def plain(key):
    JOB[0](key)


@DBOS.workflow()
async def awaiting(key):
    await JOB[0](key)


@DBOS.step()
async def step(key):
    return JOB[0](key)


@DBOS.workflow()
async def with_steps(key, steps):
    for _ in range(steps):
        await step(key)


class Side:
    async def open(self, store):
        self.workflow = awaiting if sys.argv[2] == "wait_async" else plain
        config = {"name": "bench", "system_database_url": store, "log_level": "ERROR"}
        DBOS(config=config | {"application_version": "1", "executor_id": sys.argv[2]})
        DBOS.listen_queues([] if sys.argv[2] == "speak" else ["q"])
        await asyncio.to_thread(DBOS.launch)
        self.connection = psycopg.connect(store, autocommit=True)

    async def publish(self, key):
        await asyncio.to_thread(DBOS.enqueue_workflow, "q", self.workflow, key)

    async def publish_many(self, keys):
        for key in keys:
            await self.publish(key)

    async def start_workflows(self, keys, steps, job, at_once):
        JOB.append(job)
        for key in keys:
            await asyncio.to_thread(DBOS.enqueue_workflow, "q", with_steps, key, steps)
        options = {"worker_concurrency": at_once, "polling_interval_sec": 0.05}
        await asyncio.to_thread(DBOS.register_queue, "q", **options)

    def waiting(self):
        return self.connection.execute(WAITING).fetchone()[0]

    async def work(self, job, at_once):
        assert inspect.iscoroutinefunction(job) == (self.workflow is awaiting)
        JOB.append(job)
        options = {"worker_concurrency": at_once or 100, "polling_interval_sec": 0.05}
        await asyncio.to_thread(DBOS.register_queue, "q", **options)
        await asyncio.sleep(1.5 * (sys.argv[2] == "listen"))  # until it has seen the queue
