"""A worker whose handler is quick claims far ahead, and runs those batches by a shorter way."""

import asyncio
import threading
from collections import Counter

import pytest
from helpers import Gate, all_stores, each_kind_of_store, in_thread, until
from inside import damage, leftovers

from tickwright.actors import BacklogWorker
from tickwright.messages import Entry, GetStats, LeaseLost, RetryAfter, Shutdown

COUNT = 4000
LATE = "3000"  # a key that runs once the worker is at full speed


def publish(system, **options):
    entries = (Entry("q", str(n), n, id=str(n), **options) for n in range(COUNT))
    system.backlog.publish_many(entries)


def depth(system):
    return sum(queue.depth for queue in system.backlog.stats().values())


@all_stores
@pytest.mark.parametrize("settings", [{}, {"fair": True, "running": 5000, "keep_done": 600}])
def test_whatever_is_unusual_in_a_quick_drain_ends_as_it_should(system, clock, store, settings):
    system.backlog.configure("q", **settings)
    publish(system)
    damage(store, b"\t\t3999", b"\t\t{999")
    runs, lost = Counter(), []

    def handle(batch):
        runs[batch.key] += 1
        task = batch[0]
        match task.payload % 500, runs[batch.key]:
            case 1, 1:
                raise KeyError
            case 2, 1:
                batch.progress(task, "half")
                raise RetryAfter(1)
            case 2, _:
                assert task.progress == "half" and batch.attempt == 1
            case 3, _:
                system.backlog.ack(batch)
            case 4, 1:
                system.backlog.publish("q", batch.key, 0)
            case 5, _:
                return asyncio.sleep(0)

    system.subscribe(lost.append, LeaseLost)
    worker = system.spawn(BacklogWorker("q", handle))
    clock.advance(60)
    assert runs == {str(n): 1 + (n % 500 in (1, 2, 4)) for n in range(COUNT - 1)}
    assert [task.key for task in system.backlog.dead("q")] == ["3999"]
    assert (depth(system), lost, worker.ask(GetStats()).details["failures"]) == (0, [], 8)
    assert sum(minute.done for minute in system.backlog.history("q")) == COUNT - 1 + 8
    system.backlog.purge(tenant="")
    assert set(leftovers(store)) <= {"queue-settings", "seen", "seen_ids", "running"}


@each_kind_of_store
def test_a_slow_handler_holds_up_no_other_key_and_keeps_its_lease(new_system):
    system = new_system(clock=None)
    publish(system)
    with Gate() as gate:
        system.spawn(BacklogWorker("q", lambda batch: batch.key == LATE and gate(), lease=3))
        gate.wait()
        until(lambda: depth(system) == 1)
        assert system.backlog.get("q", LATE, LATE).state == "running"
        until(lambda: system.stats()["BacklogWorker"].details["running"] == 1)
    until(lambda: depth(system) == 0)


@each_kind_of_store
def test_a_cancel_reaches_a_handler_in_a_quick_drain(new_system):
    system, began = new_system(clock=None), threading.Event()
    publish(system)

    def handle(batch):
        if batch.key == LATE:
            began.set()
            until(lambda: batch.lost)

    worker = system.spawn(BacklogWorker("q", handle))
    assert began.wait(20) and system.backlog.cancel("q", LATE, LATE)
    until(lambda: depth(system) == 0)
    assert worker.ask(GetStats()).details["failures"] == 0


@each_kind_of_store
@pytest.mark.parametrize("how", ["stop", "pause"])
def test_what_was_claimed_ahead_goes_back_unspent(new_system, how):
    system, ran = new_system(clock=None), []
    publish(system)

    def handle(batch):
        ran.append(batch.key)
        if batch.key == "2000":
            gate()

    with Gate() as gate:
        worker = system.spawn(BacklogWorker("q", handle, concurrency=1))
        gate.wait()
        if how == "stop":
            ending = in_thread(worker.ask, Shutdown())
        else:
            ending = in_thread(system.backlog.pause, "q")
        until(lambda: system.backlog.stats()["q"].leased_keys == 1)
        ending.result() if how == "pause" else None
    ending.result()
    until(lambda: system.backlog.stats()["q"].leased_keys == 0)
    assert len(set(ran)) == len(ran) == COUNT - depth(system)
    assert {task.attempts for task in system.backlog.list("q", limit=1000)} == {0}
