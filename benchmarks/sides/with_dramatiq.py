"""Two threads, 1,000 messages fetched ahead, and no middleware. It has no bulk call."""

import dramatiq
import dramatiq.worker
from dramatiq.brokers.redis import RedisBroker


class Side:
    def open(self, store):
        self.broker = RedisBroker(url=store, middleware=[])
        self.actor = dramatiq.actor(lambda key: self.job(key), actor_name="job", broker=self.broker)

    def publish(self, key):
        self.actor.send(key)

    def publish_many(self, keys):
        for key in keys:
            self.publish(key)

    def waiting(self):
        return self.broker.client.hlen("dramatiq:default.msgs")

    def work(self, job, at_once):
        self.job, dramatiq.worker.QUEUE_PREFETCH = job, 1000
        dramatiq.Worker(self.broker, worker_threads=at_once or 2, worker_timeout=10).start()
