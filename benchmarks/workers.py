"""How the drain grows with the number of worker processes on one store."""

import multiprocessing
import time

from empty import ALL_KINDS, empty_store
from harness import cells, figure, median, side_by_side, table

from tickwright.actors import ActorSystem, BacklogWorker
from tickwright.messages import Entry, GetStats

PROCESSES = (1, 2, 4)
HANDLERS = {  # each with the number of tasks that keeps it busy for seconds
    "does nothing": (lambda batch: None, 100_000),
    "waits 10 ms": (lambda batch: time.sleep(0.01), 8000),
}


def work(store, handler, ready, acknowledged, cpu, index):
    with ActorSystem(store) as system:
        system.backlog.stats()
        ready.wait()
        began = time.process_time()
        function, count = HANDLERS[handler]
        worker = system.spawn(BacklogWorker("q", function))
        while sum(acknowledged) < count:
            time.sleep(0.01)
            cpu[index] = time.process_time() - began
            acknowledged[index] = worker.ask(GetStats()).details["tasks"]


def drain(kind, handler, processes):
    """Tasks a second, and the cores that the workers used."""
    context, count = multiprocessing.get_context("spawn"), HANDLERS[handler][1]
    ready = context.Barrier(processes + 1)
    acknowledged, cpu = context.RawArray("i", processes), context.RawArray("d", processes)
    with empty_store(kind) as store, ActorSystem(store) as system:
        system.backlog.publish_many(Entry("q", f"chat:{n}") for n in range(count))
        workers = [
            context.Process(target=work, args=(store, handler, ready, acknowledged, cpu, index))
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
    return count / took, sum(cpu) / took


def show(results):
    table("Store", "The handler", "1 process", "2 processes", "4 processes")
    for (name, handler), sides in results.items():
        sides = [list(zip(*runs, strict=True)) for runs in sides]
        texts = [f"{figure(rates)}, on {median(cores):.1f} cores" for rates, cores in sides]
        cells(name, handler, *texts)


def main():
    results = {
        (name, handler): side_by_side(*((drain, kind, handler, count) for count in PROCESSES))
        for handler in HANDLERS
        for kind, name in ALL_KINDS.items()
    }
    return lambda: show(results)
