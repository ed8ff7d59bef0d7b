"""Function tasks: in the node beside the fastest queues, and in child processes beside Celery."""

import time

from empty import ALL_KINDS, empty_store
from harness import RUNS, faster, figure, median, row, side_by_side
from peers import SIDES, figures_of, label, start

from tickwright.actors import ActorSystem, ManualClock, TaskWorker, task

SPIN = 0.05  # as in sides/measure.py


def in_turns(*measurements):
    """Each is a side, a measure, a kind of store and a count."""

    def once(side, measure, kind, count):
        with empty_store(kind) as store:
            return figures_of(start(side, measure, store, count or SIDES[side].count))[0]

    return zip(*([once(*each) for each in measurements] for _ in range(RUNS)), strict=True)


def made_and_removed(kind, count=50_000):
    """Kept tasks a second, each way."""
    clock, nothing = ManualClock(), task(name="nothing")(lambda: None)
    with empty_store(kind) as store, ActorSystem(store, clock=clock) as system:
        *_, last = system.enqueue_many([nothing.bind()] * count)
        began = time.perf_counter()
        system.spawn(TaskWorker([nothing]))
        clock.advance(0, timeout=None)
        made = time.perf_counter()
        assert last.info().state == "done"
        clock.advance(3700, timeout=None)
        removed = time.perf_counter()
        assert not system.backlog.list("default")
        return count / (made - began), count / (removed - made)


def main():
    for kind, peer, times in (
        ("redis", ("bullmq", "redis"), 2),
        ("postgres", ("graphile", "postgres"), 1),
        ("sqlite", ("graphile", "postgres"), 1),
    ):
        ours, theirs = in_turns(("functions", "drain", kind, 0), (peer[0], "drain", peer[1], 0))
        faster(f"Drain of function tasks, {ALL_KINDS[kind]}", ours, label(*peer), theirs, times)
    celery = label("celery", "redis")
    ours, theirs = in_turns(
        ("functions", "process", "redis", 15_000), ("celery", "process", "redis", 0)
    )
    faster("Drain with `process=True`, Redis", ours, celery, theirs, 1)
    ours, theirs = (
        [rate * SPIN for rate in rates]
        for rates in in_turns(("functions", "spin", "redis", 200), ("celery", "spin", "redis", 200))
    )
    beside = f"{celery}: {figure(theirs)}"
    row("Cores that CPU-bound tasks use", figure(ours), beside, "1.8", median(ours) >= 1.8)
    for kind, name in ALL_KINDS.items():
        (runs,) = side_by_side((made_and_removed, kind))
        made, removed = zip(*runs, strict=True)
        faster(f"Kept tasks removed a second, {name}", removed, "made", made, 1)
