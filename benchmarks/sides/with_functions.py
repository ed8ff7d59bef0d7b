"""Function tasks at default settings, so each is kept for an hour."""

import sys
import time

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, task

JOB = []


@task
def plain(key: str) -> None:
    JOB[0](key)


@task(process=True)
def spin(seconds: float) -> None:
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


class Side:
    def open(self, store):
        self.system = ActorSystem(store).start()

    def publish_many(self, keys):
        self.count = len(self.system.enqueue_many(map(plain.bind, keys)))

    def waiting(self):
        return sum(queue.depth for queue in self.system.backlog.stats().values())

    def finished(self):
        """A task is counted once it is acknowledged."""
        return sum(each.details.get("tasks", 0) for each in self.system.stats().values())

    def is_busy(self):
        return self.finished() < self.count

    def work(self, job, _):
        JOB.append(job)
        self.system.spawn(TaskWorker([plain]))

    def start(self, count, seconds):
        self.system.enqueue_many([spin.bind(float(seconds))] * count)
        self.system.spawn(TaskWorker([spin]))

    def stop(self):
        self.system.stop()

    def start_workflows(self, keys, steps, job, at_once):
        async def step(key):
            return job(key)

        async def awaiting(context: TaskContext, key: str):
            for number in range(steps):
                await context.step.aio(f"step {number}", step, key)

        def blocking(context: TaskContext, key: str):
            for number in range(steps):
                context.step(f"step {number}", job, key)

        workflow = task(blocking if sys.argv[2] == "plain_workflows" else awaiting)
        self.count = len(self.system.enqueue_many(map(workflow.bind, keys)))
        self.system.spawn(TaskWorker([workflow], concurrency=at_once))
