import asyncio
import sys
import threading
from queue import SimpleQueue

import pytest
from helpers import Gate, Probe, all_stores, each_kind_of_store, run_python, until
from inside import damage, leftovers, sqlite_of
from servers import Proxy

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import (
    BatchFailed,
    Entry,
    GetStats,
    LeaseLost,
    Pause,
    Shutdown,
    TaskDead,
    Tick,
    WorkReport,
)


def publish(system, keys, each=1):
    system.backlog.publish_many(Entry("q", str(key), n) for n in range(each) for key in keys)


@all_stores
@pytest.mark.parametrize("manner", ["plain", "async", "lambda"])
def test_order_per_key_and_the_bound_on_concurrency(system, clock, store, manner):
    seen, running, most = {}, set(), []

    def enter(batch):
        assert batch.key not in running
        running.add(batch.key)
        most.append(len(running))
        seen.setdefault(batch.key, []).extend(task.payload for task in batch)

    def plain(batch):
        enter(batch)
        running.remove(batch.key)

    async def awaiting(batch):
        enter(batch)
        await asyncio.sleep(0)
        running.remove(batch.key)

    handler = {"plain": plain, "async": awaiting, "lambda": lambda batch: awaiting(batch)}[manner]
    system.backlog.publish("another", "k")
    publish(system, range(20), each=30)
    worker = system.spawn(BacklogWorker("q", handler, concurrency=3, batch=4))
    clock.advance(0)
    assert seen == {str(key): list(range(30)) for key in range(20)}
    assert max(most) <= 3
    assert worker.ask(GetStats()).details["tasks"] == 600
    assert system.backlog.ack(system.backlog.claim("another")) == 0
    assert leftovers(store) == []


@all_stores
def test_only_the_entry_that_fails_alone_dies(system, clock, events):
    calls, start = [], clock.now()

    def handle(batch):
        calls.append((batch.key, [t.payload for t in batch], (clock.now() - start).total_seconds()))
        for task in batch:
            if (batch.key, task.payload) == ("a", 1):
                raise SystemExit("poison")
            batch.done(task)

    publish(system, "ab", each=3)
    system.spawn(BacklogWorker("q", handle, attempts=3, backoff=10, interval=10**6))
    clock.advance(100)
    assert ("b", [0, 1, 2], 0) in calls
    batches, times = zip(*((tasks, at) for key, tasks, at in calls if key == "a"), strict=True)
    assert batches == ([0, 1, 2], [1], [1], [2])
    assert 8 <= times[1] <= 10 and 16 <= times[2] - times[1] <= 20 and times[3] == times[2]
    assert [(t.payload, t.error) for t in system.backlog.dead("q")] == [(1, "SystemExit: poison")]
    assert [event.retry_in is None for event in events(BatchFailed)] == [False, False, True]
    assert events(TaskDead) == [TaskDead("q", "", "a", "SystemExit: poison")]


def test_a_paused_worker_takes_one_pass_when_asked(system, clock):
    seen = []
    worker = system.spawn(BacklogWorker("q", seen.append))
    worker.ask(Pause())
    publish(system, "ab", each=2)
    clock.advance(60)
    assert seen == []
    assert worker.ask(Tick()) == WorkReport(batches=2, tasks=4)
    assert system.backlog.stats() == {}


@each_kind_of_store
def test_leases_are_renewed_while_a_handler_runs(new_system):
    system, beat = new_system(clock=None), Probe()
    with Gate() as gate:
        publish(system, "a")
        worker = system.spawn(BacklogWorker("q", gate, lease=0.6))
        gate.wait()
        system.spawn(beat, tick=0.1)
        until(lambda: system.backlog.claim("q") or len(beat.ticks) > 14)
    worker.ask(Shutdown())
    assert worker.ask(GetStats()).state == "stopped"
    assert system.backlog.stats() == {}


def test_a_young_lease_is_renewed_only_at_its_own_third(system, clock, store):
    def seconds_left():
        with sqlite_of(store) as file:
            ends = file.execute("SELECT until FROM task_keys ORDER BY claimed_at").fetchall()
        return [(end - clock.time_ns() // 1000) / 1e6 for (end,) in ends]

    with Gate() as gate:
        worker = system.spawn(BacklogWorker("q", gate, lease=60))
        for key, wait in (("old", 19), ("young", 1)):
            system.backlog.publish("q", key)
            gate.wait()
            clock.jump(wait)
        worker.tell(Tick())
        until(lambda: seconds_left()[0] == 60)
        assert seconds_left() == [60, 59]
        clock.jump(19)
        worker.tell(Tick())
        until(lambda: seconds_left() == [60, 60])


@each_kind_of_store
def test_a_lost_lease_cancels_a_coroutine(new_system):
    system, seen = new_system(clock=None), SimpleQueue()

    async def handle(batch):
        try:
            seen.put(batch.lost)
            await asyncio.Event().wait()
        finally:
            seen.put(batch.lost)

    lost = SimpleQueue()
    system.subscribe(lost.put, LeaseLost)
    publish(system, "a")
    system.spawn(BacklogWorker("q", handle, lease=0.3))
    assert seen.get(timeout=10) is False
    system.backlog.purge("q", "a")
    assert seen.get(timeout=10) is True
    assert lost.get(timeout=10).key == "a"


def test_a_plain_handler_past_its_time_is_flagged_and_not_overlapped(new_system):
    system, batches, failures = new_system(clock=None), [], SimpleQueue()
    system.subscribe(failures.put, BatchFailed)
    with Gate() as gate:

        def handle(batch):
            batches.append(batch)
            if batch.key == "a":
                gate()

        publish(system, "a")
        system.spawn(BacklogWorker("q", handle, timeout=0.1, backoff=0))
        assert "took more than 0.1 s" in failures.get(timeout=10).error
        publish(system, "b")
        until(lambda: len(batches) > 1)
        assert [(batch.key, batch.lost) for batch in batches] == [("a", True), ("b", False)]
    until(lambda: not system.backlog.stats())
    assert [(batch.key, batch.attempt) for batch in batches[2:]] == [("a", 2)]


def test_a_slow_worker_claims_no_more_than_it_runs(system):
    publish(system, range(50))
    with Gate() as gate:
        worker = system.spawn(BacklogWorker("q", gate, concurrency=2))
        gate.wait()
        assert worker.ask(Tick()).batches == 0
        assert system.backlog.stats()["q"].leased_keys == 2


@all_stores
def test_shutdown_hands_back_what_has_not_started(system):
    ran, gate = [], Gate()

    def handle(batch):
        ran.append(batch.key)
        if len(ran) == 100:
            gate()

    publish(system, range(400))
    worker = system.spawn(BacklogWorker("q", handle, concurrency=1))
    with gate:
        gate.wait()
        worker.tell(Shutdown())
        until(lambda: system.backlog.stats()["q"].leased_keys == 1)
    assert worker.ask(Shutdown()).abandoned == ()
    rest = list(iter(lambda: system.backlog.claim("q"), None))
    assert (len(ran), len(rest), {batch.attempt for batch in rest}) == (100, 300, {1})


def test_a_coroutine_cut_off_by_a_stop_spends_no_attempt(system):
    started = threading.Event()

    async def hang(batch):
        started.set()
        await asyncio.Event().wait()

    publish(system, "a")
    system.spawn(BacklogWorker("q", hang))
    assert started.wait(10)
    assert system.stop(0.05).abandoned == ("key 'a' of queue 'q' (cancelled)",)
    assert system.backlog.claim("q").attempt == 1


def test_a_restarted_worker_keeps_what_is_in_flight(system):
    group = system.supervisor("group", strategy="one_for_all")
    with Gate() as gate:
        publish(system, "a")
        worker = group.spawn(BacklogWorker("q", gate))
        gate.wait()
        group.spawn(Probe()).tell(RuntimeError())
        until(lambda: worker.ask(GetStats()).restarts)
        assert worker.ask(GetStats()).details["running"] == 1
    until(lambda: not system.backlog.stats())


@each_kind_of_store
def test_a_task_that_kills_its_process_dies_and_its_neighbours_do_not(system, store):
    code = """
        import os, sys, threading
        from tickwright.actors import ActorSystem, BacklogWorker, ManualClock

        run, all_six = int(sys.argv[2]), threading.Barrier(6)

        def handle(batch):
            if run == 0:  # so that all of them die with it
                all_six.wait()
                os._exit(9)
            if batch.key == "0" and any(task.payload == 1 for task in batch):
                os._exit(9)

        (clock := ManualClock()).jump(1000 * run)
        with ActorSystem(sys.argv[1], clock=clock) as system:
            system.spawn(BacklogWorker("q", handle, attempts=2))
            clock.advance(100)
            assert system.backlog.stats()["q"].depth == 0
    """
    publish(system, range(6), each=3)
    exits = []
    while 0 not in exits:
        exits.append(run_python(code, store, len(exits)).returncode)
        assert len(exits) < 6
    assert [(task.key, task.payload) for task in system.backlog.dead("q")] == [("0", 1)]


@all_stores
def test_another_process_wakes_the_scanner_and_the_worker(new_system, store):
    system, seen = new_system(clock=None), SimpleQueue()
    system.timers.set("q", "far", delay=3600)
    system.spawn(ShardScanner(interval=3600))
    system.spawn(BacklogWorker("q", lambda batch: seen.put(batch.key), interval=3600))
    start = "import sys; from tickwright.actors import ActorSystem; s = ActorSystem(sys.argv[1]); "
    run_python(start + "s.timers.set('q', 'timer', delay=0.01)", store)
    assert seen.get(timeout=10) == "timer"
    run_python(start + "s.backlog.publish('q', 'entry')", store)
    assert seen.get(timeout=10) == "entry"


def test_a_failed_burial_holds_up_no_other_key(own_redis, new_system, clock):
    with Proxy(own_redis.port) as proxy:
        system, ran = new_system(proxy.url), []
        system.backlog.publish_many([Entry("q", "good"), Entry("q", "bad", "victim")])
        damage(own_redis.url, b'"victim"', b"{")
        proxy.fault = lambda request: b"can't be decoded" in request and "before"
        system.spawn(BacklogWorker("q", lambda batch: ran.append(batch.key), lease=10))
        clock.advance(5)
        assert ran == ["good"]
        proxy.fault = lambda request: None
        clock.advance(10)
        assert [task.key for task in system.backlog.dead("q")] == ["bad"]
        system.stop()


@all_stores
@pytest.mark.parametrize("is_async", [False, True])
def test_a_keys_only_task_is_parked_if_it_cannot_be_decoded(system, store, is_async):
    ran = []

    async def note(batch):
        ran.append(batch.key)

    system.backlog.publish_many([Entry("q", "bad", "victim"), Entry("q", "good")])
    damage(store, b'"victim"', b"{")
    system.spawn(BacklogWorker("q", note if is_async else lambda batch: ran.append(batch.key)))
    system.clock.advance(0)
    (dead,) = system.backlog.dead("q")
    assert (ran, dead.key, dead.payload[-1:], dead.attempts) == (["good"], "bad", b"{", 1)
    assert "can't be decoded" in dead.error and system.backlog.stats()["q"].depth == 0


def test_a_key_with_a_damaged_escape_runs_as_it_is_stored(new_system, clock, tmp_path):
    system, ran = new_system(url := f"sqlite:///{tmp_path}/keys.db"), []
    system.backlog.publish("q", "bad")
    with sqlite_of(url) as connection:
        for table in ("task_keys", "queued_tasks"):
            connection.execute(f"UPDATE {table} SET key = key || ?", ["\\"])
        connection.commit()
    system.spawn(BacklogWorker("q", lambda batch: ran.append(batch.key)))
    clock.advance(0)
    assert (ran, system.backlog.stats(), system.health().ok) == (["bad\\"], {}, True)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_quick_coroutines_on_a_loop_with_eager_tasks(tmp_path):
    attempts = []

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        all_ran = asyncio.Event()

        async def note(batch):
            attempts.append(batch.attempt)
            if len(attempts) == 3000:
                all_ran.set()

        async with ActorSystem(f"sqlite:///{tmp_path}/eager.db") as system:
            await system.backlog.publish_many.aio(Entry("q", str(n)) for n in range(3000))
            await system.spawn.aio(BacklogWorker("q", note, concurrency=1))
            await asyncio.wait_for(all_ran.wait(), 30)

    asyncio.run(main())
    assert attempts == [1] * 3000
