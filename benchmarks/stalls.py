"""How long big work keeps another writer waiting: in another process, and awaited in the same."""

import asyncio
import json
import multiprocessing
import tempfile
import time

from empty import ALL_KINDS, empty_store
from harness import on_each_store, table

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import Entry, GetStats, Timer

BIG = "x" * (2**20 - 2)


async def drain(system, count, **options):
    worker = await system.spawn.aio(BacklogWorker("q", lambda batch: None, **options))
    while (await worker.ask.aio(GetStats())).details["tasks"] < count:
        await asyncio.sleep(0.01)


# Each job fills the store, and returns the work to be watched.


def fire_big_timers(system, folder):
    system.timers.set_many(Timer("q", str(n), delay=0, payload=BIG) for n in range(100))

    async def work():
        await system.spawn.aio(ShardScanner())
        while (await system.timers.stats.aio()).overdue:
            await asyncio.sleep(0.1)

    return work


def purge_one_key(system, folder):
    system.backlog.publish_many(Entry("q", "k") for _ in range(100_000))

    async def work():
        assert await system.backlog.purge.aio("q", "k") == 100_000

    return work


def purge_one_tenant(system, folder):
    system.timers.set_many(
        Timer("q", str(n), delay=3600 + n, tenant=str(n % 1000)) for n in range(100_000)
    )

    async def work():
        assert len(await system.timers.list.aio(tenant="7", limit=1000)) == 100
        assert await system.backlog.purge.aio(tenant="7") == 100

    return work


def retry_dead_letters(count, payload):
    def fill(system, folder):
        long_ago = "2020-01-01T00:00Z"
        dead = {"type": "dead", "queue": "q", "due_at": long_ago, "payload": payload}
        dead |= {"died_at": long_ago, "attempts": 4, "error": "no"}
        with open(f"{folder}/dead.jsonl", "w") as file:
            print(json.dumps({"type": "tickwright", "format": 1}), file=file)
            file.writelines(json.dumps(dead | {"key": str(n)}) + "\n" for n in range(count))
        system.transfer.load(file.name)

        async def work():
            assert await system.backlog.retry.aio("q") == count

        return work

    return fill


def export_and_import(system, folder):
    system.backlog.publish_many(Entry(f"q{n % 100}", str(n)) for n in range(20_000))
    system.backlog.publish_many(Entry("big", "k", BIG) for _ in range(20))

    async def work():
        assert (await system.transfer.export.aio(f"{folder}/all.jsonl"))["entry"] == 20_020
        await system.backlog.purge.aio(tenant="")
        assert (await system.transfer.load.aio(f"{folder}/all.jsonl"))["entry"] == 20_020

    return work


def drain_large_batches(keys, each, payload):
    def fill(system, folder):
        system.backlog.publish_many(Entry("q", str(n % keys), payload) for n in range(keys * each))
        return lambda: drain(system, keys * each, batch=1000)

    return fill


JOBS = {
    "Firing 100 timers of 1 MiB": fire_big_timers,
    "Purging a key with 100,000 tasks": purge_one_key,
    "Listing and purging a tenant's 100 timers, among 100,000": purge_one_tenant,
    "Retrying 20,000 dead letters": retry_dead_letters(20_000, ""),
    "Retrying 50 dead letters of 1 MiB": retry_dead_letters(50, BIG),
    "Exporting, purging and importing 20,000 tasks, and 20 of 1 MiB": export_and_import,
    "Draining 50 keys of 1,000 tasks, in batches of 1,000": drain_large_batches(50, 1000, None),
    "Draining 2 keys of 50 tasks of 1 MiB, in batches of 1,000": drain_large_batches(2, 50, BIG),
}


def write_beside(store, ready, done, longest):
    with ActorSystem(store) as system:
        system.timers.set("beside", "k", delay=86400)
        ready.set()
        while not done.wait(0.005):
            began = time.perf_counter()
            system.timers.set("beside", "k", delay=86400)
            longest.value = max(longest.value, time.perf_counter() - began)


async def await_beside(system, work):
    working, longest = asyncio.ensure_future(work()), 0
    while not working.done():
        began = time.perf_counter()
        await system.timers.set.aio("awaited", "k", delay=86400)
        longest = max(longest, time.perf_counter() - began)
        await asyncio.wait([working], timeout=0.005)
    await working
    return longest


def measure(kind, job):
    """Seconds that the work takes, and the longest waits in milliseconds."""
    processes = multiprocessing.get_context("spawn")
    ready, done, longest = processes.Event(), processes.Event(), processes.Value("d")
    with (
        empty_store(kind) as store,
        ActorSystem(store) as system,
        tempfile.TemporaryDirectory() as folder,
    ):
        work = JOBS[job](system, folder)
        writer = processes.Process(target=write_beside, args=(store, ready, done, longest))
        writer.start()
        ready.wait()
        began = time.perf_counter()
        try:
            awaited = asyncio.run(await_beside(system, work))
            took = time.perf_counter() - began
        finally:
            done.set()
            writer.join()
        assert writer.exitcode == 0
    return took, longest.value * 1000, awaited * 1000


def main():
    table("Work", *ALL_KINDS.values())
    for job in JOBS:
        on_each_store(
            [f"{job}, s", "Another process waits, ms", "An awaited `set` waits, ms"], measure, job
        )
