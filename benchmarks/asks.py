"""Asks a second, from 100 callers to 1,000 durable spots that each change at every ask."""

import asyncio
import contextlib
import random
import threading
import time

from empty import empty_store
from harness import on_each_store, table_of_stores
from live_spots import Room, other_node

from tickwright.actors import ActorSystem, SpotHost

CALLERS, SPOTS, SECONDS = 100, 1000, 2


def from_threads(system, end, counts):
    def call(caller):
        while time.monotonic() < end:
            system.spots.ask(str(random.randrange(SPOTS)), None)
            counts[caller] += 1

    threads = [threading.Thread(target=call, args=[caller]) for caller in range(CALLERS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def from_coroutines(system, end, counts):
    async def call(caller):
        while time.monotonic() < end:
            await system.spots.ask.aio(str(random.randrange(SPOTS)), None)
            counts[caller] += 1

    async def call_all():
        await asyncio.gather(*map(call, range(CALLERS)))

    asyncio.run(call_all())


def asks(kind, callers, elsewhere):
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(empty_store(kind))
        system = stack.enter_context(ActorSystem(store))
        if elsewhere:
            stack.enter_context(other_node(store))
        else:
            system.spawn(SpotHost([Room], durable=True))
        system.spots.start_many({str(id): Room() for id in range(SPOTS)})
        for id in range(0, SPOTS, 10):  # so that all have started
            system.spots.ask(str(id), None)
        time.sleep(1)
        counts, began = [0] * CALLERS, time.monotonic()
        callers(system, began + SECONDS, counts)
        return sum(counts) / (time.monotonic() - began)


def main():
    table_of_stores()
    on_each_store("Asks a second, from threads in the spots' process", asks, from_threads, False)
    on_each_store("Asks a second, from coroutines in another", asks, from_coroutines, True)
