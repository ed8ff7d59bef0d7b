"""Async, 100 at once, polling every 10 ms."""

import asyncio
import subprocess
import sys
from pathlib import Path

import psycopg
from absurd_sdk import AsyncAbsurd

WAITING = "SELECT count(*) FROM absurd.t_q WHERE state != 'completed'"


class Side:
    async def open(self, store):
        install = [Path(sys.executable).with_name("absurdctl"), "init", "-d", store]
        subprocess.run(install, check=True, capture_output=True)
        self.app = AsyncAbsurd(store, queue_name="q")
        await self.app.create_queue()
        self.connection = psycopg.connect(store, autocommit=True)

    async def start_workflows(self, keys, steps, job, at_once):
        @self.app.register_task("workflow")
        async def workflow(key, context):
            async def step():
                return job(key)

            for number in range(steps):
                await context.step(f"step {number}", step)

        for key in keys:
            await self.app.spawn("workflow", key)
        self.worker = asyncio.create_task(
            self.app.start_worker(concurrency=at_once, poll_interval=0.01)
        )

    def waiting(self):
        return self.connection.execute(WAITING).fetchone()[0]
