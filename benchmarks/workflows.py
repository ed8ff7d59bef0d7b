"""Workflows beside DBOS and Absurd, and how their steps, waits and gathers grow."""

import statistics
import threading
import time

from empty import ALL_KINDS, empty_store
from function_tasks import in_turns
from harness import cells, faster, figure, median, resident_bytes, side_by_side, under, within
from peers import label

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, task

PEERS = ("absurd", "dbos")


def early_and_late_steps(kind, count=20_000):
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


def among_waiting(kind, count=100_000):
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
        time.sleep(1)
        return refs, resident_bytes()

    with empty_store(kind) as store, ActorSystem(store) as system, ActorSystem(store) as sender:
        system.spawn(TaskWorker([waits], concurrency=100))
        (_, before), (refs, after) = add(count // 10), add(count - count // 10)
        began = time.process_time()
        time.sleep(10)
        idle, wakes = (time.process_time() - began) * 10, []
        for ref in refs[:200]:
            began = time.perf_counter()
            sender.task(ref.id).send("go")
            woken.acquire()
            wakes.append((time.perf_counter() - began) * 1000)
            time.sleep(0.005)
        return (after - before) / 1e6, idle, statistics.median(wakes)


def big_gather(kind, count=100_000):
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


def main():
    sides = ("functions", *PEERS)
    ours, plain, *theirs = in_turns(
        ("functions", "workflows", "postgres", 5000),
        ("functions", "plain_workflows", "postgres", 5000),
        *((peer, "workflows", "postgres", 1000) for peer in PEERS),
    )
    peer, best = max(zip(PEERS, theirs, strict=True), key=lambda each: median(each[1]))
    for manner, runs in (("async", ours), ("plain", plain)):
        title = f"Workflows of five steps a second, {manner}, PostgreSQL"
        faster(title, runs, label(peer, "postgres"), best, 10)
    ours, *theirs = in_turns(*((side, "steps", "postgres", 1) for side in sides))
    peer, best = min(zip(PEERS, theirs, strict=True), key=lambda each: median(each[1]))
    within(
        "A step of one workflow alone, PostgreSQL", ours, label(peer, "postgres"), best, 1, " ms"
    )
    for kind, name in ALL_KINDS.items():
        steps, waiting, gathers = side_by_side(
            (early_and_late_steps, kind), (among_waiting, kind), (big_gather, kind)
        )
        early, late = zip(*steps, strict=True)
        within(f"The 20,000th step, {name}", late, "the first", early, 1.5, " ms")
        growth, idle, wakes = zip(*waiting, strict=True)
        under(f"A node's growth from 10,000 to 100,000 waiting workflows, {name}", growth, 5, " MB")
        under(f"Its share of a core then, {name}", idle, 1, "%")
        under(f"Median from a signal to its workflow's next line, {name}", wakes, 20, " ms")
        cells(f"A gather of 100,000 calls, {name}", figure(gathers, " s"), "", "", "")
