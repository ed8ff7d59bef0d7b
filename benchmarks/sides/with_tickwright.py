"""Default settings throughout."""

import time

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import GetStats, Timer


class Side:
    def open(self, store):
        self.system = ActorSystem(store).start()
        self.close = self.system.stop

    def set(self, key, delay):
        self.system.timers.set("q", key, delay=delay)

    async def set_async(self, key, delay):
        await self.system.timers.set.aio("q", key, delay=delay)

    def bulk(self, keys, delay):
        self.system.timers.set_many(Timer("q", key, delay=delay) for key in keys)

    def waiting(self):
        entries = sum(queue.depth for queue in self.system.backlog.stats().values())
        return entries + self.system.timers.stats().waiting

    def drain(self, done, count):
        self.system.spawn(ShardScanner())
        worker = self.system.spawn(BacklogWorker("q", lambda batch: done.append(batch.key)))
        while worker.ask(GetStats()).details["tasks"] < count:  # counted once acknowledged
            time.sleep(0.005)
        return time.perf_counter()
