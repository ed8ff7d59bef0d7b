"""Whether costs stay level as the store grows, and how late a timer is."""

import multiprocessing
import time

from empty import empty_store, redis_info
from harness import on_each_store, p99, resident_bytes, rows, table, table_of_stores

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import Entry, GetStats, Timer


def drain(system, count):
    worker = system.spawn(BacklogWorker("q", lambda batch: None))
    while worker.ask(GetStats()).details["tasks"] < count:
        time.sleep(0.002)
    return worker


def on_one_key(kind, count):
    """Microseconds to publish and drain one."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        began = time.perf_counter()
        system.backlog.publish_many(Entry("q", "k") for _ in range(count))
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
        for number in range(1000):
            system.timers.set("q", str(number), delay=0.5)
        took = time.perf_counter() - began
        time.sleep(0.6)
        began = time.perf_counter()
        drain(system, 1000)
        took += time.perf_counter() - began
        assert system.timers.stats().waiting == count
        return took / 1000 * 1e6, (resident_bytes() - before) / 1e6


def produce(store, count):
    with ActorSystem(store) as system:
        began = time.monotonic()
        for number in range(count):
            time.sleep(max(began + number / 200 - time.monotonic(), 0))
            system.timers.set("q", str(number), delay=0.002 + number % 7 * 0.05)


def lateness(kind, count=600):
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


def main():
    table_of_stores()
    on_each_store("Lateness at 200 a second from another process, p99 ms", lateness)
    on_each_store(["A timer among 5,000 that wait, µs", None], among_waiting, 5000)
    titles = [
        "A timer among 500,000 that wait, µs",
        "The process's growth for 450,000 of those, MB",
    ]
    on_each_store(titles, among_waiting, 500_000)
    on_each_store("A task among 50,000 on one key, µs", on_one_key, 50_000)
    table("Measure", "Set in bulk", "Set one by one")
    rows(
        "Redis' CPU for a timer's whole life, µs", (redis_cpu, 50_000, 5000), (redis_cpu, 10_000, 1)
    )
