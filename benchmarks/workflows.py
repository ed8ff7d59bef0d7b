"""Workflows beside DBOS and Absurd, and how their steps, waits and gathers grow."""

import statistics
import threading
import time

from empty import empty_store
from harness import on_each_store, resident_bytes, table_of_stores
from peers import compare, figures_on_an_empty_store

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, task

SIDES = ["functions", "absurd", "dbos"]
MEASURES = {"workflows": SIDES, "plain_workflows": ["functions"], "steps": SIDES}
HEADINGS = {
    "workflows": "Workflows a second",
    "plain_workflows": "With threads",
    "steps": "A step, ms",
}


def early_and_late_steps(kind, count=10_000):
    """Milliseconds for one of the first thousand, and of the last."""
    times = []

    @task
    def long(context: TaskContext):
        for _ in range(count):
            context.step("step", lambda: times.append(time.perf_counter()))

    with empty_store(kind) as store, ActorSystem(store) as system:
        system.spawn(TaskWorker([long]))
        system.enqueue(long.bind()).result(timeout=None)
    return times[1000] - times[0], times[-1] - times[-1001]


def among_waiting(kind, count=30_000):
    """The node's growth in MB from a tenth of them on, its idle CPU in %, and ms to wake one."""
    woken = threading.Semaphore(0)

    @task
    async def waits(context: TaskContext):
        await context.receive.aio("go")
        woken.release()

    def add(number):
        for _ in range(number // 1000):
            refs = system.enqueue_many([waits.bind()] * 1000)
            while not ((info := refs[-1].info()).state == "waiting" and refs[-1].steps()):
                assert info.state != "dead"
                time.sleep(0.02)
        time.sleep(0.3)
        return refs, resident_bytes()

    with empty_store(kind) as store, ActorSystem(store) as system, ActorSystem(store) as sender:
        system.spawn(TaskWorker([waits], concurrency=100))
        (_, before), (refs, after) = add(count // 10), add(count - count // 10)
        began = time.process_time()
        time.sleep(2)
        idle, wakes = (time.process_time() - began) * 50, []
        for ref in refs[:100]:
            began = time.perf_counter()
            sender.task(ref.id).send("go")
            woken.acquire()
            wakes.append((time.perf_counter() - began) * 1000)
            time.sleep(0.005)
        return (after - before) / 1e6, idle, statistics.median(wakes)


def big_gather(kind, count=10_000):
    runs = []

    @task(queue="children")
    def child(number: int) -> int:
        return number

    @task
    def parent(context: TaskContext) -> int:
        runs.append(1)
        return sum(context.gather("all", map(child.bind, range(count))))

    with empty_store(kind) as store, ActorSystem(store) as system:
        system.spawn(TaskWorker([parent]))
        system.spawn(TaskWorker([child]))
        began = time.perf_counter()
        assert system.enqueue(parent.bind()).result(timeout=None) == sum(range(count))
        assert len(runs) <= 2
        return time.perf_counter() - began


def once(side, measure, kind):
    count = 1 if measure == "steps" else 4000 if side == "functions" else 500
    return {HEADINGS[measure]: figures_on_an_empty_store(side, measure, kind, count)[0]}


def main():
    compare(MEASURES, once, ["postgres"])
    table_of_stores()
    titles = ["A workflow's first steps, ms each", "Its 10,000th step, ms"]
    on_each_store(titles, early_and_late_steps)
    titles = [
        "A node's growth from 3,000 to 30,000 waiting workflows, MB",
        "Its share of a core then, %",
        "From a signal to the workflow's next line, p50 ms",
    ]
    on_each_store(titles, among_waiting)
    on_each_store("A `gather` of 10,000 calls, s", big_gather)
