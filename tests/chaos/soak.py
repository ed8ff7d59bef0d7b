"""`make soak`: tenants, queues, spots, workflows and nodes come and go, and nothing may pile up.

Some of what is stored stays for seven days. So the store's size is judged only with `--fast`, where
a `ManualClock` goes on by three hours in each round.
"""

import argparse
import contextlib
import itertools
import logging
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import attrs
from inside import redis_of, sql_of
from servers import Postgres, Redis

from tickwright.actors import (
    ActorSystem,
    BacklogWorker,
    Log,
    ManualClock,
    Spot,
    SpotHost,
    TaskContext,
    TaskWorker,
    remote,
    task,
)
from tickwright.messages import Entry, GiveUp, Shutdown, Timer

ROUNDS_A_NODE = 20


class Sample(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int
    stored: int  # rows, or in Redis the members of all keys


ALLOWED_GROWTH = Sample(1.05, 1.15, 1.15, 1.05)


@task(keep=5)
def double(n: int) -> int:
    return 2 * n


@task(queue="flows", keep=5)
def flow(context: TaskContext, n: int) -> int:
    first = context.step("first", abs, n)
    context.sleep("rest", 0.05)
    return first + context.receive("go") + sum(context.gather("parts", [double.bind(1)] * 3))


@attrs.define
class Chat(Spot):
    history: Log[str] = attrs.Factory(Log)

    @remote
    def say(self, text: str) -> None:
        self.history.append(text)
        self.context.enqueue(double.bind(len(text)), reply="answer")
        self.context.set_timer(double.bind(0), self.id, delay=0.1)

    def on_message(self, finished):
        self.context.broadcast(finished.result)


def handle(batch):
    if batch.key == "hopeless":
        raise GiveUp("as planned")


def start_node(store, clock):
    system = ActorSystem(store, clock=clock).start()
    system.spawn(TaskWorker([double, flow]))
    system.spawn(SpotHost([Chat], durable=True, sleep_after=0.3))
    return system


def one_round(system, number, clock):
    tenant, queue, backlog = f"tenant-{number}", f"queue-{number}", system.backlog
    backlog.configure(queue, fair=True, tenant_rate=(1000, 1), keep_done=5)
    worker = system.spawn(BacklogWorker(queue, handle))
    keys = [*map(str, range(50)), "hopeless"]
    backlog.publish_many(Entry(queue, key, id=key, tenant=tenant) for key in keys)
    flows = [system.enqueue(flow.bind(n), id=str(n), tenant=tenant) for n in range(3)]
    system.enqueue(double.bind(1), unique="sync", tenant=tenant, delay=0.1)
    system.timers.declare(tenant, [Timer(queue, "daily", every=86400, tenant=tenant)])
    spots = [f"chat-{number}-{n}" for n in range(3)]
    for id, ref in zip(spots, flows, strict=True):
        ref.send("go", 10)
        # Under a ManualClock, what was broadcast to a watch is kept for good.
        with contextlib.nullcontext() if clock else system.spots.watch(id) as answers:
            system.spots.ask(id, Chat.say.bind("hi"), start=Chat(), tenant=tenant, message_id="1")
            assert clock or next(answers) == 4
    time.sleep(1)
    if clock:
        clock.advance(3 * 3600)
    assert [ref.result() for ref in flows] == [16, 17, 18]
    assert backlog.wait(queue, "hopeless", "hopeless", tenant=tenant).state == "dead"
    if number % 2:
        system.erase(tenant=tenant)
    else:
        for id in spots:
            system.spots.stop(id)
        backlog.discard(queue)
        system.timers.declare(tenant, [])
    worker.ask(Shutdown())
    backlog.configure(queue, fair=None, tenant_rate=None, keep_done=None)
    system.problems()


def stored_in(store):
    """How much each table, or each kind of key, holds."""
    if not store.startswith("redis"):
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'tickwright'"
        if store.startswith("sqlite"):
            tables = "SELECT name FROM sqlite_schema WHERE type = 'table'"
        with sql_of(store) as db:
            names = [name for (name,) in db.execute(tables).fetchall()]
            return {it: db.execute(f"SELECT count(*) FROM {it}").fetchall()[0][0] for it in names}
    sizes, counts = {b"hash": "HLEN", b"list": "LLEN", b"set": "SCARD", b"zset": "ZCARD"}, {}
    with redis_of(store) as (client, keys):
        for key in keys:
            command, kind = sizes.get(client.type(key)), key.split(b"}:")[1].split(b":")[0].decode()
            counts[kind] = counts.get(kind, 0) + (
                client.execute_command(command, key) if command else 1
            )
    return counts


def take_sample(store):
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    megabytes, descriptors = pages * os.sysconf("SC_PAGE_SIZE") / 1e6, os.listdir("/proc/self/fd")
    stored = sum(stored_in(store).values())
    return Sample(megabytes, threading.active_count(), len(descriptors), stored)


def soak(store, seconds, *, fast):
    """Returns the samples, one for each life of the second node."""
    clock, deadline, samples = ManualClock() if fast else None, time.monotonic() + seconds, []
    with start_node(store, clock) as lasting:
        for first in itertools.count(0, ROUNDS_A_NODE):
            with start_node(store, clock):
                for number in range(first, first + ROUNDS_A_NODE):
                    one_round(lasting, number, clock)
            samples.append(take_sample(store))
            if time.monotonic() > deadline and len(samples) >= 8:
                return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=["sqlite", "redis", "postgres"])
    parser.add_argument("--seconds", type=int, default=3600)
    parser.add_argument("--fast", action="store_true")
    options, grown = parser.parse_args(), []
    logging.getLogger("tickwright").addFilter(lambda it: "as planned" not in it.getMessage())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = f"sqlite:///{folder}/store.db"
        if options.store != "sqlite":
            store = stack.enter_context(
                Redis(folder) if options.store == "redis" else Postgres()
            ).url
        samples = soak(store, options.seconds, fast=options.fast)
        print("stored:", {name: count for name, count in stored_in(store).items() if count})
    print(f"{options.store}, {len(samples) * ROUNDS_A_NODE:,} rounds. The medians of each quarter:")
    size = len(samples) // 4
    for name, allowed, values in zip(
        Sample._fields, ALLOWED_GROWTH, zip(*samples, strict=True), strict=True
    ):
        medians = [statistics.median(values[-n * size :][:size]) for n in (4, 3, 2, 1)]
        print(f"  {name}:", ", ".join(f"{it:,.0f}" for it in medians))
        if medians[-1] > medians[-2] * allowed and (options.fast or name != "stored"):
            grown.append(name)
    sys.exit(f"still growing: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
