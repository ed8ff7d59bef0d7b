"""A prefork pool of 8, like ours, with results kept in Redis. No gossip, mingle or heartbeat."""

import os
import subprocess
import sys
import time
from pathlib import Path

import redis
from celery import Celery

app = Celery(broker=os.environ.get("STORE"), backend=os.environ.get("STORE"))


@app.task
def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


class Side:
    def open(self, store):
        self.store = app.conf.broker_url = app.conf.result_backend = store.partition("?")[0]
        self.client = redis.Redis.from_url(self.store)

    def start(self, count, seconds):
        self.client.flushdb()
        with app.producer_or_acquire() as producer:
            for _ in range(count):
                spin.apply_async([seconds], producer=producer).forget()
        app.backend.result_consumer.stop()
        options = [
            "-c",
            "8",
            "-l",
            "ERROR",
            "--without-gossip",
            "--without-mingle",
            "--without-heartbeat",
        ]
        self.worker = subprocess.Popen(
            [sys.executable, "-m", "celery", "-q", "-A", "with_celery", "worker", *options],
            cwd=Path(__file__).parent,
            env=os.environ | {"STORE": self.store, "C_FORCE_ROOT": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def finished(self):
        """Each result is a key, beside those of the queue."""
        others = self.client.exists("celery", "unacked", "unacked_index", "unacked_mutex")
        bindings = self.client.exists("_kombu.binding.celery", "_kombu.binding.celery.pidbox")
        return self.client.dbsize() - others - bindings

    def stop(self):
        self.worker.terminate()
        self.worker.wait()
