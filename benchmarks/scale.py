"""Whether costs stay level as the store grows, and how late a timer is."""

import multiprocessing
import time

from empty import KINDS, empty_store, redis_info
from harness import (
    cells,
    figure,
    median,
    p99,
    resident_bytes,
    side_by_side,
    table,
    under,
    within,
)

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import Entry, GetStats, Timer


def drain(system, count):
    worker = system.spawn(BacklogWorker("q", lambda batch: None))
    while worker.ask(GetStats()).details["tasks"] < count:
        time.sleep(0.002)
    return worker


def entries(kind, count, keys):
    """Microseconds to publish and drain one."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        began = time.perf_counter()
        system.backlog.publish_many(Entry("q", str(n % keys)) for n in range(count))
        drain(system, count)
        return (time.perf_counter() - began) / count * 1e6


def among_waiting(kind, count):
    """Microseconds to set one timer and drain it, and MB that the last 90% of the waiting cost."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        system.spawn(ShardScanner())
        system.timers.set_many(Timer("far", f"chat:{n}", delay=86400) for n in range(count // 10))
        before = resident_bytes()
        system.timers.set_many(
            Timer("far", f"chat:{n}", delay=86400) for n in range(count // 10, count)
        )
        began = time.perf_counter()
        for number in range(5000):
            system.timers.set("q", str(number), delay=0.5)
        took = time.perf_counter() - began
        time.sleep(0.6)
        began = time.perf_counter()
        drain(system, 5000)
        took += time.perf_counter() - began
        assert system.timers.stats().waiting == count
        return took / 5000 * 1e6, (resident_bytes() - before) / 1e6


def produce(store, count):
    with ActorSystem(store) as system:
        began = time.monotonic()
        for number in range(count):
            time.sleep(max(began + number / 200 - time.monotonic(), 0))
            system.timers.set("q", str(number), delay=0.002 + number % 7 * 0.05)


def lateness(kind, count=1500):
    late = []
    with empty_store(kind) as store, ActorSystem(store) as system:
        system.spawn(ShardScanner())
        system.spawn(
            BacklogWorker("q", lambda b: late.append(time.time() - b[0].due_at.timestamp()))
        )
        producer = multiprocessing.get_context("spawn").Process(target=produce, args=(store, count))
        producer.start()
        producer.join()
        time.sleep(0.5)
    assert len(late) == count and min(late) >= 0
    return p99(late) * 1000


def redis_cpu(count, bulk):
    """Microseconds of the server's CPU for a timer's whole life."""
    with empty_store("redis") as store, ActorSystem(store) as system:
        timers = [Timer("q", f"chat:{n}", delay=0) for n in range(count)]
        for start in range(0, count, bulk):
            system.timers.set_many(timers[start : start + bulk])
        system.spawn(ShardScanner())
        drain(system, count)
        info = redis_info(store)
        return (info["used_cpu_user"] + info["used_cpu_sys"]) / count * 1e6


def show_capacity(in_bulk, singly):
    table("Timers", "Redis' CPU for each", "Estimate: one primary", "Estimate: 16 primaries")
    for how, cpu in (("Set in bulk", in_bulk), ("Set one by one", singly)):
        rate = round(1e6 / median(cpu), -3)
        cells(how, figure(cpu, " µs"), f"{rate:,.0f} a second", f"{16 * rate:,.0f} a second")


def level(title, large, small):
    within(title, large, "a tenth as many", small, 1.5, " µs")


def main():
    for kind, name in KINDS.items():
        (late,) = side_by_side((lateness, kind))
        under(f"p99 lateness at 200 a second from another process, {name}", late, 10, " ms")
        runs = side_by_side((entries, kind, 100_000, 1), (entries, kind, 10_000, 1))
        level(f"An entry of 100,000 on one key, {name}", *runs)
        runs = side_by_side((entries, kind, 100_000, 100_000), (entries, kind, 10_000, 10_000))
        level(f"An entry of 100,000 on as many keys, {name}", *runs)
        runs = side_by_side((among_waiting, kind, 1_000_000), (among_waiting, kind, 100_000))
        (large, memory), (small, _) = (zip(*side, strict=True) for side in runs)
        level(f"A timer among 1,000,000 waiting, {name}", large, small)
        under(f"The process's growth from 100,000 to 1,000,000 timers, {name}", memory, 25, " MB")
    cpu = side_by_side((redis_cpu, 100_000, 5000), (redis_cpu, 30_000, 1))
    return lambda: show_capacity(*cpu)
