"""How the drain grows with the number of worker processes on one store."""

import multiprocessing
import time

from empty import empty_store
from harness import on_each_store, table_of_stores

from tickwright.actors import ActorSystem, BacklogWorker
from tickwright.messages import Entry, GetStats

PROCESSES = (1, 2, 4)
HANDLERS = {  # each with the number of tasks that keeps it busy for seconds
    "does nothing": (lambda batch: None, 50_000),
    "waits 10 ms": (lambda batch: time.sleep(0.01), 2400),
}


def work(store, handler, ready, acknowledged, index):
    with ActorSystem(store) as system:
        system.backlog.stats()
        ready.wait()
        function, count = HANDLERS[handler]
        worker = system.spawn(BacklogWorker("q", function))
        while sum(acknowledged) < count:
            time.sleep(0.01)
            acknowledged[index] = worker.ask(GetStats()).details["tasks"]


def drain(kind, handler, processes):
    """Tasks a second."""
    context, count = multiprocessing.get_context("spawn"), HANDLERS[handler][1]
    ready = context.Barrier(processes + 1)
    acknowledged = context.RawArray("i", processes)
    with empty_store(kind) as store, ActorSystem(store) as system:
        system.backlog.publish_many(Entry("q", f"chat:{n}") for n in range(count))
        workers = [
            context.Process(target=work, args=(store, handler, ready, acknowledged, index))
            for index in range(processes)
        ]
        for worker in workers:
            worker.start()
        ready.wait()
        began = time.perf_counter()
        while sum(acknowledged) < count:
            time.sleep(0.01)
        took = time.perf_counter() - began
        for worker in workers:
            worker.join()
        assert sum(acknowledged) == count
    return count / took


def main():
    table_of_stores()
    for handler in HANDLERS:
        for count in PROCESSES:
            on_each_store(f"The handler {handler}, in {count} of them", drain, handler, count)
