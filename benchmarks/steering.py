"""What limits, fairness and looking at tasks cost, and that it doesn't grow with the queue."""

import contextlib
import statistics
import threading
import time
from functools import partial

from empty import empty_store
from harness import on_each_store, table_of_stores

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import Entry, GetStats, Timer

KEEPING = {"keep_done": 3600}
ALL_ON = {"fair": True, "rate": (10**7, 1.0), **KEEPING}
TENANTS = (10, 20_000)


def drain(kind, settings, count=30_000):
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
    """For `get` and `cancel`, the milliseconds for its first tasks and for its last."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        ids = system.backlog.publish_many(Entry("q", "k") for _ in range(100_000))

        def cost(call, some):
            return milliseconds(lambda: call("q", "k", next(some)))

        calls = (system.backlog.get, system.backlog.cancel)
        return [cost(call, order(ids)) for call in calls for order in (iter, reversed)]


def big_queue(kind, count=300_000):
    """Milliseconds for a `get`, for a page, and for a quiet tenant's task to start."""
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
        for _ in range(1 + 100):  # the first also waits for the worker's start
            time.sleep(0.005)
            started.clear()
            began = time.perf_counter()
            backlog.publish("q", "k", tenant="quiet")
            assert started.wait(10)
            waits.append((time.perf_counter() - began) * 1000)
        assert backlog.stats()["q"].depth > 10_000, "the big tenant ran out of tasks"
        return *looks, statistics.median(waits[1:]), max(waits[1:])


def with_tenants(stack, kind, tenants):
    backlog = stack.enter_context(ActorSystem(stack.enter_context(empty_store(kind)))).backlog
    backlog.configure("q", fair=True, tenant_running=1)
    backlog.publish_many(Entry("q", str(n), tenant=f"t{n % tenants}") for n in range(max(TENANTS)))
    return lambda: backlog.ack(backlog.claim("q"))


def claims(kind):
    """Milliseconds for a claim and its ack, among few tenants and among many, in turns."""
    with contextlib.ExitStack() as stack:
        sides = [with_tenants(stack, kind, tenants) for tenants in TENANTS]
        rounds = [[milliseconds(side, times=50) for side in sides] for _ in range(4)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main():
    table_of_stores()
    for title, settings in (
        ("Due timers of 100 tenants drained a second", {}),
        ("With `keep_done`", KEEPING),
        ("With `fair`, a rate and `keep_done`", ALL_ON),
    ):
        on_each_store(title, drain, settings)
    titles = [
        f"`{call}` of the {which} of 100,000 tasks on a key, ms"
        for call in ("get", "cancel")
        for which in ("first", "last")
    ]
    on_each_store(titles, ends_of_a_long_key)
    titles = [
        "`get` among 300,000 tasks, ms",
        "A page of `list`, ms",
        "A quiet tenant's wait, p50 ms",
        "The longest of its 100 waits, ms",
    ]
    on_each_store(titles, big_queue)
    titles = [f"A claim and its ack among {count:,} tenants, ms" for count in TENANTS]
    on_each_store(titles, claims)
