"""What limits, fairness and looking at tasks cost, and that it doesn't grow with the queue."""

import contextlib
import statistics
import threading
import time
from functools import partial

from empty import ALL_KINDS, empty_store
from harness import figure, median, p99, row, side_by_side, under, within

from tickwright.actors import ActorSystem, BacklogWorker, ManualClock, ShardScanner
from tickwright.messages import Entry, GetStats, Timer
from tickwright.stores.contract.backlog import Wanted

KEEPING = {"keep_done": 3600}
ALL_ON = {"fair": True, "rate": (10**7, 1.0), **KEEPING}
STEERED = (("`keep_done`", 0.7), ("`fair`, a rate and `keep_done`", 0.5))
MILLION = 1_000_000


def drain(kind, settings, count=60_000):
    """Due timers a second, of a hundred tenants."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        system.backlog.configure("q", **settings)
        system.timers.set_many(
            Timer("q", str(n), delay=0, tenant=f"t{n % 100}") for n in range(count)
        )
        began = time.perf_counter()
        system.spawn(ShardScanner())
        worker = system.spawn(BacklogWorker("q", len))
        while worker.ask(GetStats()).details["tasks"] < count:
            time.sleep(0.005)
        return count / (time.perf_counter() - began)


def milliseconds(call, times=200):
    def once():
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1000

    return statistics.median(once() for _ in range(times))


def ends_of_a_long_key(kind):
    """For `get` and `cancel`, the milliseconds for its last tasks and for its first."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        ids = system.backlog.publish_many(Entry("q", "k") for _ in range(100_000))

        def cost(call, some):
            return milliseconds(lambda: call("q", "k", next(some)))

        calls = (system.backlog.get, system.backlog.cancel)
        return [(cost(call, reversed(ids)), cost(call, iter(ids))) for call in calls]


def big_queue(kind, count):
    """Milliseconds for a `get`, for a page, and at p99 for a quiet tenant's task to start."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        backlog, started = system.backlog, threading.Event()
        backlog.configure("q", fair=True)
        entries = (Entry("q", str(n // 2), tenant="big") for n in range(count))
        key, id = str(count // 4), backlog.publish_many(entries)[count // 2]
        assert backlog.get("q", key, id, tenant="big")
        after = backlog.list("q", limit=1000).next
        looks = (
            milliseconds(partial(backlog.get, "q", key, id, tenant="big")),
            milliseconds(lambda: backlog.list("q", after=after)[99]),
        )
        system.spawn(BacklogWorker("q", lambda batch: batch.tenant == "quiet" and started.set()))
        waits = []
        for _ in range(200 if count == MILLION else 1):
            time.sleep(0.03)
            started.clear()
            began = time.perf_counter()
            backlog.publish("q", "k", tenant="quiet")
            assert started.wait(10)
            waits.append((time.perf_counter() - began) * 1000)
        assert backlog.stats()["q"].depth > count / 4
        return *looks, p99(waits)


def with_tenants(stack, kind, tenants, how):
    """Ten tenants may always start, and the others are as `how` says."""
    system = stack.enter_context(ActorSystem(stack.enter_context(empty_store(kind))))
    backlog, others = system.backlog, [f"t{n}" for n in range(tenants - 10)]
    backlog.configure("q", fair=True, tenant_running=1)
    for tenant in others if how == "paused" else ():
        backlog.pause("q", tenant=tenant)
    backlog.publish_many(Entry("q", key, tenant=tenant) for tenant in others for key in "ab")
    if how == "at their limit" and others:  # as a worker claims, in bulk
        while system._link.store.backlog.claim(Wanted("q", None, 1000, 1, 3600 * 10**6)).claims:
            pass
        assert backlog.stats()["q"].leased_keys == len(others)
    backlog.publish_many(Entry("q", str(n), tenant=f"free{n % 10}") for n in range(2000))
    return lambda: backlog.ack(backlog.claim("q"))


def claims(kind, how):
    """Milliseconds for a claim and its ack, among many tenants and among few, in turns."""
    with contextlib.ExitStack() as stack:
        sides = [with_tenants(stack, kind, tenants, how) for tenants in (100_000, 10)]
        rounds = [[milliseconds(side, times=50) for side in sides] for _ in range(20)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def manual_day(kind):
    clock, ran = ManualClock(), []
    with empty_store(kind) as store, ActorSystem(store, clock=clock) as system:
        system.spawn(ShardScanner())
        system.spawn(BacklogWorker("q", ran.append))
        for key, cron in enumerate(["@hourly", "@daily", "0 7,19 * * *"]):
            system.timers.set("q", str(key), cron=cron)
        began = time.perf_counter()
        clock.advance(86400)
        assert len(ran) == 27
        return time.perf_counter() - began


def level(title, ours, name, theirs):
    within(title, ours, name, theirs, 1.5, " ms")


def main():
    for kind, name in ALL_KINDS.items():
        plain, *others = side_by_side(*((drain, kind, it) for it in ({}, KEEPING, ALL_ON)))
        for steered, (what, target) in zip(others, STEERED, strict=True):
            ratio, beside = median(steered) / median(plain), f"with none: {figure(plain)}"
            title = f"Drain a second with {what}, {name}"
            row(title, figure(steered), beside, f"{target}x", ratio >= target, f"{ratio:.2f}x")
        (calls,) = side_by_side((ends_of_a_long_key, kind))
        for call, *times in zip(("get", "cancel"), *calls, strict=True):
            last, first = zip(*times, strict=True)
            title = f"`{call}` of the last of 100,000 tasks on a key, {name}"
            level(title, last, "the first", first)
        runs = side_by_side((big_queue, kind, MILLION), (big_queue, kind, MILLION // 10))
        (get, page, wait), (small_get, small_page, _) = (zip(*each, strict=True) for each in runs)
        under(f"p99 wait of a quiet tenant behind 1,000,000 tasks, {name}", wait, 100, " ms")
        level(f"`get` among 1,000,000 tasks, {name}", get, "a tenth as many", small_get)
        level(f"A page of `list` among them, {name}", page, "a tenth as many", small_page)
        for how in ("ready", "paused", "at their limit"):
            many, few = zip(*side_by_side((claims, kind, how))[0], strict=True)
            level(
                f"A claim and its ack with 100,000 tenants {how}, {name}", many, "10 tenants", few
            )
        under(
            f"A day on a `ManualClock`, with 27 runs, {name}",
            side_by_side((manual_day, kind))[0],
            0.2,
            " s",
        )
