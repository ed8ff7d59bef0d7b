"""Default settings throughout."""

import inspect

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import Entry, GetStats, Timer


class Side:
    def open(self, store):
        self.system = ActorSystem(store).start()
        self.published = 0

    def set(self, key, delay):
        self.system.timers.set("q", key, delay=delay)

    async def set_async(self, key, delay):
        await self.system.timers.set.aio("q", key, delay=delay)

    def set_many(self, keys, delay):
        self.system.timers.set_many(Timer("q", key, delay=delay) for key in keys)
        self.published += len(keys)

    def publish(self, key):
        self.system.backlog.publish("q", key)

    def publish_many(self, keys):
        self.system.backlog.publish_many(Entry("q", key) for key in keys)
        self.published += len(keys)

    def waiting(self):
        entries = sum(queue.depth for queue in self.system.backlog.stats().values())
        return entries + self.system.timers.stats().waiting

    def is_busy(self):
        """A task is counted once it is acknowledged."""
        return self.worker.ask(GetStats()).details["tasks"] < self.published

    def work(self, job, at_once):
        async def awaiting(batch):
            await job(batch.key)

        handler = awaiting if inspect.iscoroutinefunction(job) else lambda batch: job(batch.key)
        options = {"concurrency": at_once} if at_once else {}
        self.system.spawn(ShardScanner())
        self.worker = self.system.spawn(BacklogWorker("q", handler, **options))
