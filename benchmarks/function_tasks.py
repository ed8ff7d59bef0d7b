"""Function tasks: in child processes beside Celery, and how fast the kept ones go."""

import time

from empty import empty_store
from harness import on_each_store, table_of_stores
from peers import compare, figures_on_an_empty_store

from tickwright.actors import ActorSystem, ManualClock, TaskWorker, task

SPIN = 0.05  # as in sides/measure.py


def removal(kind, count=20_000):
    """Kept tasks a second."""
    clock, nothing = ManualClock(), task(name="nothing")(lambda: None)
    with empty_store(kind) as store, ActorSystem(store, clock=clock) as system:
        *_, last = system.enqueue_many([nothing.bind()] * count)
        system.spawn(TaskWorker([nothing]))
        clock.advance(0, timeout=None)
        made = time.perf_counter()
        assert last.info().state == "done"
        clock.advance(3700, timeout=None)
        took = time.perf_counter() - made
        assert not system.backlog.list("default")
        return count / took


def in_children(side, measure, kind):
    if measure == "spin":
        return {"Cores used": figures_on_an_empty_store(side, measure, kind, 100)[0] * SPIN}
    return {"Tasks a second": figures_on_an_empty_store(side, measure, kind, 4000)[0]}


def main():
    compare(dict.fromkeys(["process", "spin"], ("functions", "celery")), in_children, ["redis"])
    table_of_stores()
    on_each_store("Kept tasks removed a second", removal)
