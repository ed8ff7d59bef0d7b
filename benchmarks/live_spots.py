"""Sleeping spots, starting in bulk, and broadcasts."""

import asyncio
import contextlib
import multiprocessing
import time

import attrs
from empty import empty_store
from harness import median, on_each_store, p99, resident_bytes, table_of_stores

from tickwright.actors import ActorSystem, Spot, SpotHost
from tickwright.actors.client.spots.starts import Starts
from tickwright.messages import GetStats
from tickwright.stores.contract.spots import ASLEEP, SavedState


@attrs.define
class Room(Spot):
    heard: int = 0

    def on_message(self, message):
        self.heard += 1
        if message == "broadcast":
            self.context.broadcast(time.time())


def serve(store, pipe, options):
    before = resident_bytes()
    with ActorSystem(store, node="b") as system:
        system.spawn(SpotHost([Room], durable=True, **options), name="spots")
        pipe.send(None)
        pipe.recv()
        grown, began = resident_bytes() - before, time.perf_counter()
    pipe.send((grown, time.perf_counter() - began))


@contextlib.contextmanager
def other_node(store, **options):
    """Yields a list that then gets the node's growth in bytes, and the seconds of its stop."""
    context, figures = multiprocessing.get_context("spawn"), []
    pipe, theirs = context.Pipe()
    (process := context.Process(target=serve, args=(store, theirs, options))).start()
    pipe.recv()
    yield figures
    pipe.send("stop")
    figures += pipe.recv()
    process.join()


def details(system):
    return system.nodes.ask("b", "spots", GetStats()).details


def bulk_start(kind, count=10_000):
    """Seconds until the call returns, and until each has run its `on_start` and is saved."""
    with empty_store(kind) as store, other_node(store), ActorSystem(store) as system:
        began = time.perf_counter()
        assert system.spots.start_many((str(number), Room()) for number in range(count)) == count
        stored = time.perf_counter() - began
        while details(system)["checkpoints"] < count:
            time.sleep(0.1)
        return stored, time.perf_counter() - began


def add_sleepers(system, count):
    """Straight into the store, as a node would take minutes to put so many to sleep."""
    starts, spots = Starts(system._scheduler, system.clock), system._link.store.spots
    for first in range(0, count, 1000):
        new = [starts.record_of(str(number), Room(), "") for number in range(first, first + 1000)]
        states = (SavedState.of(it.state)._replace(started=True).dump() for it in new)
        spots.create([it._replace(owner=ASLEEP, state=next(states)) for it in new])


def among_sleepers(kind, count=100_000):
    """A node's growth in MB, its stop in ms, and the median ms of an `ask` that wakes a spot."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        add_sleepers(system, count)
        waits = []
        with other_node(store, sleep_after=0.05) as figures:
            for number in range(0, count, count // 200):
                began = time.perf_counter()
                system.spots.ask(str(number), None)
                waits.append(time.perf_counter() - began)
                time.sleep(0.003)
            assert details(system)["woken"] == 200
        return figures[0] / 1e6, figures[1] * 1000, median(waits) * 1000


def broadcast(kind, watchers=1000, count=60):
    """The p99 in ms, from the spot's turn to a coroutine in another process."""
    waits = []

    async def watch(system, entered):
        async with system.spots.watch("r") as updates:
            await entered.wait()
            async for sent in updates:
                waits.append(time.time() - sent)

    async def listen(store):
        async with ActorSystem(store) as system:
            entered = asyncio.Barrier(watchers + 1)
            watching = asyncio.gather(*(watch(system, entered) for _ in range(watchers)))
            await entered.wait()
            for _ in range(count):
                await system.spots.tell.aio("r", "broadcast", start=Room())
                await asyncio.sleep(0.03)
            await system.spots.stop.aio("r")
            await watching

    with empty_store(kind) as store, other_node(store):
        asyncio.run(listen(store))
    assert len(waits) == watchers * count
    return p99(waits) * 1000


def main():
    table_of_stores()
    on_each_store(["`start_many` of 10,000, s", "Until all of them run, s"], bulk_start)
    titles = [
        "A node's memory among 100,000 sleeping spots, MB",
        "Its stop, ms",
        "An `ask` that wakes one of them, p50 ms",
    ]
    on_each_store(titles, among_sleepers)
    on_each_store("From a broadcast to 1,000 watchers elsewhere, p99 ms", broadcast)
