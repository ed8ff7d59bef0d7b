"""A node with every concern: `STORE NAME SKEW [FILE]`. FILE is run first, to plant a bug."""

import asyncio
import contextlib
import os
import runpy
import signal
import sqlite3
import sys
import threading
import time
from pathlib import Path

from tickwright.actors import (
    ActorSystem,
    BacklogWorker,
    CaptureSweeper,
    Outbox,
    OutboxRelay,
    ShardScanner,
    SpotHost,
    TaskWorker,
    TtlExpirer,
)
from tickwright.messages import DeadLetter, Shutdown, StoreFailed
from tickwright.stores import Folder, Shape, SqliteTable

from . import bank, calls, flows, jobs, power, talks
from .common import LEASE, Room, log

stopping = threading.Event()


def work(batch):
    began = time.time()
    for task in batch:
        act = task.payload if task.kind == "misbehave" else None
        if act == "outlast":
            log("misbehaved", task.id)
            while os.path.exists(f"{task.id}.hold") and not batch.lost:
                time.sleep(0.01)
            if os.path.exists(f"{task.id}.hold"):
                log("called off", task.id, batch.attempt, stopping.is_set())
                time.sleep(0.3)  # so that it outlasts its worker too
                return
        elif act == "poison" or (act and batch.attempt == 1):
            log("misbehaved", task.id)
            if act == "exit":
                os._exit(70)
            time.sleep(1.5 * (act == "hang"))
            raise RuntimeError(act)
        name = task.id if task.kind == "misbehave" else task.payload
        log("ran", batch.key, name, batch.fence, began)
        batch.done(task)


async def work_async(batch):
    await asyncio.sleep(0)
    work(batch)


def announced(batch):
    for task in batch:
        log("announced", task.payload["id"])


class Racing(SqliteTable):
    """Refreshes a row just when that is most awkward: after the scan has found it expired."""

    def remove(self, shape, cutoff, scan):
        with contextlib.closing(sqlite3.connect("app.db")) as db:
            with db:
                sql = "UPDATE rows SET at = unixepoch() WHERE id = ? RETURNING id"
                refreshed = db.execute(sql, scan.ids[0]).fetchall()
            for (id,) in refreshed:
                log("refreshed", id)
        return super().remove(shape, cutoff, scan)


def ration_threads(*_):
    """Switches it on or off. No thread can be made with a stack of that size."""
    if not threading.stack_size(0):
        threading.stack_size(1 << 47)
    try:
        threading.Thread(target=int).start()
    except RuntimeError:
        log("out of threads")


def main(store, name, skew, *planted):
    for path in planted:
        runpy.run_path(path)
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    hurried = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: hurried.set() or stopping.set())
    signal.signal(signal.SIGUSR2, ration_threads)
    power.log_syncs()
    outbox = store if store.startswith("postgres") else Path("outbox.url").read_text()
    with ActorSystem(store, node=name) as system, open("/proc/self/statm", "rb", 0) as statm:
        system.clock.time_ns = lambda: time.time_ns() + int(float(skew) * 1e9)
        system.subscribe(lambda event: log("outage", event.actor), StoreFailed)
        system.subscribe(lambda event: log("dead letter", event.reason), DeadLetter)
        limits = {"lease": LEASE, "timeout": 1, "attempts": 6, "backoff": 0.05, "interval": 0.5}
        shape = Shape(
            "rows", Racing("app.db", "rows", created="at", unit="s"), ttl=86400, announce="gone"
        )
        inbox = Folder("inbox", "*.txt", lambda path: log("captured", path.name), settle=0)
        system.spawn(ShardScanner(interval=0.5))
        system.spawn(BacklogWorker("work", work, **limits))
        long = system.spawn(
            BacklogWorker("long", work, **limits | {"timeout": None, "attempts": 2})
        )
        system.spawn(OutboxRelay(Outbox(outbox), interval=0.1))
        system.spawn(BacklogWorker("relayed", work_async, **limits))
        system.spawn(BacklogWorker("jobs", jobs.handler(log, lambda: time.sleep(0.03)), **limits))
        functions = [*calls.functions(log, lambda: time.sleep(0.03)), calls.in_a_child, talks.echo]
        functions += flows.functions(
            log,
            lambda: time.sleep(0.01),
            lambda: os.urandom(6).hex(),
            is_new=os.path.exists("deployed"),
        )
        system.spawn(TaskWorker(functions, lease=LEASE))
        system.spawn(BacklogWorker("gone", announced, **limits))
        system.spawn(TtlExpirer([shape], interval=1, batch=500))
        system.spawn(CaptureSweeper(inbox, idle_after=0, attempts=20), tick=0.5)
        types = [Room, talks.Talk, bank.NewWallet if os.path.exists("deployed") else bank.Wallet]
        options = {"checkpoint": 0.5, "lease": LEASE, "sleep_after": 0.4, "rebalance": True}
        system.spawn(SpotHost(types, durable=True, **options))
        log("up", name, float(skew))
        while not stopping.wait(1):
            stats = system.stats().values()
            fullest = max(each.mailbox_depth / each.mailbox_size for each in stats)
            running = max(each.details.get("running", 0) for each in stats)
            pages = int(os.pread(statm.fileno(), 100, 0).split()[1])
            megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
            restarts = sum(each.restarts for each in stats)
            log("sample", fullest, running, restarts, megabytes, threading.active_count())
        if hurried.is_set():
            log("cut short", long.ask(Shutdown(0)).abandoned)
    log("down", name, system.stop().abandoned)


if __name__ == "__main__":
    main(*sys.argv[1:])
