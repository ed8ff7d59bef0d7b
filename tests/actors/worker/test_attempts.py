"""What spends an attempt and what doesn't: stops, lost leases, crashes and purges."""

import asyncio
import contextlib
import re
import sqlite3
import threading
from queue import SimpleQueue

import pytest
from helpers import Gate, all_stores, each_kind_of_store, in_thread, run_python, until
from inside import leftovers

from tickwright.actors import BacklogWorker
from tickwright.messages import BatchFailed, Entry, LeaseLost, Shutdown, TaskDead


def publish(system, keys, each=1, queue="q"):
    system.backlog.publish_many(Entry(queue, str(key), n) for n in range(each) for key in keys)


def marks_two_and_waits(gate, then=lambda batch: None):
    def handle(batch):
        batch.done(batch[0])
        batch.done(batch[1])
        gate()
        then(batch)

    return handle


def left(system):
    batch = system.backlog.claim("q")
    return batch and ([task.payload for task in batch], batch.attempt)


@all_stores
@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda batch: None, None),
        (lambda batch: batch.lost, ([2, 3], 1)),
        (lambda batch: batch.done(batch[2]) or batch.lost, ([3], 1)),
        (lambda batch: 1 / 0, ([2, 3], 1)),
    ],
    ids=["finishes", "sees the stop", "marks one more", "raises"],
)
def test_a_handler_that_outlasts_the_stop(new_system, then, expected):
    stopping, other = new_system(), new_system()
    publish(other, "a", each=4)
    with Gate() as gate:
        stopping.spawn(BacklogWorker("q", marks_two_and_waits(gate, then)), name="w")
        gate.wait()
        assert stopping.stop(0).abandoned == ("key 'a' of queue 'q' (thread tickwright-w-1)",)
        assert other.backlog.stats()["q"].depth == 2
        assert other.backlog.claim("q") is None
    until(lambda: not any(queue.leased_keys for queue in other.backlog.stats().values()))
    assert left(other) == expected


def test_a_handler_that_heeds_the_stop_is_named_too(system):
    started = threading.Event()

    def handle(batch):
        started.set()
        until(lambda: batch.lost)

    publish(system, "a")
    worker = system.spawn(BacklogWorker("q", handle))
    assert started.wait(10)
    (named,) = worker.ask(Shutdown(0)).abandoned
    assert named.startswith("key 'a' of queue 'q'")
    assert until(lambda: left(system)) == ([0], 1)


@all_stores
def test_graceful_stops_spend_no_attempt_though_the_lease_runs_out(new_system, clock):
    other, attempts = new_system(), []
    publish(other, "a", each=3)
    with Gate() as gate:
        for _ in range(6):
            system = new_system()
            worker = BacklogWorker("q", lambda b: gate(attempts.append((b.attempt, len(b)))))
            system.spawn(worker)
            gate.wait()
            system.stop(0)
            clock.jump(120)
        assert attempts == [(1, 3)] * 6
        assert other.backlog.dead("q") == []


@each_kind_of_store
@pytest.mark.parametrize("stop", ["system.stop(0)", "pass"])
def test_a_process_that_exits_hands_back_its_running_batch(new_system, store, stop):
    code = f"""
        import sys, threading
        from tickwright.actors import ActorSystem, BacklogWorker

        def handle(batch):
            batch.done(batch[0])
            started.set()
            threading.Event().wait()

        system, started = ActorSystem(sys.argv[1]), threading.Event()
        system.spawn(BacklogWorker("q", handle))
        started.wait()
        {stop}
    """
    system = new_system(clock=None)
    publish(system, "a", each=3)
    assert run_python(code, store).returncode == 0
    assert until(lambda: left(system)) == ([1, 2], 1)


KEEPS_THE_GIL = r"""
    import ctypes, sys, time
    from tickwright.actors import ActorSystem, BacklogWorker
    from tickwright.messages import LeaseLost, TaskDead

    def say(line):
        sys.stdout.write(line + "\n")  # in one piece, as two threads speak

    def handle(batch):
        say(f"attempt {batch.attempt}")
        while True:  # again, if the renewal was quicker than the look at the lease
            ctypes.PyDLL(None).usleep(500_000)
            time.sleep(0.05)
            if sys.argv[2] == "finishes" or batch.lost:
                return

    with ActorSystem(sys.argv[1]) as system:
        system.subscribe(lambda event: say(type(event).__name__), LeaseLost, TaskDead)
        system.backlog.publish("q", "k")
        system.spawn(BacklogWorker("q", handle, lease=0.3, attempts=2, concurrency=1))
        while any(queue.depth for queue in system.backlog.stats().values()):
            time.sleep(0.01)
"""


@each_kind_of_store
def test_a_handler_that_keeps_the_gil_past_its_lease(store):
    """On a slow machine a lease may also run out before its handler starts, and cost nothing."""
    told = run_python(KEEPS_THE_GIL, store, "finishes").stdout
    assert (told.count("attempt"), told.count("TaskDead")) == (1, 0)
    told = run_python(KEEPS_THE_GIL, store, "looks").stdout
    assert set(re.findall(r"attempt (\d+)", told)) == {"1", "2"}
    assert told.count("LeaseLost") >= 2 and told.count("TaskDead") == 1


@all_stores
@pytest.mark.parametrize("attempts", [1, 2, 3])
def test_no_task_runs_more_often_than_attempts(system, clock, attempts):
    ran = []

    def handle(batch):
        for task in batch:
            ran.append(task.payload)
            assert task.payload != "bad"

    system.backlog.publish_many(Entry("q", "k", name) for name in ("a", "bad", "c"))
    system.spawn(BacklogWorker("q", handle, attempts=attempts, backoff=0))
    clock.advance(1)
    assert (ran.count("a"), ran.count("bad"), ran.count("c")) == (min(attempts, 2), attempts, 1)
    assert [task.payload for task in system.backlog.dead("q")] == ["bad"]


def crash(system, clock, keys):
    """Leaves each key with only a last attempt, as a worker with `attempts=2` sees it."""
    publish(system, keys)
    for _ in keys:
        system.backlog.claim("q", lease=1)
    clock.jump(1)


@each_kind_of_store
def test_a_last_attempt_holds_up_other_queues_for_a_few_seconds(new_system, store):
    system, others = new_system(clock=None), SimpleQueue()
    publish(system, "a")
    system.backlog.claim("q", lease=0.001)
    system.spawn(BacklogWorker("other", others.put))
    with Gate() as gate:
        system.spawn(BacklogWorker("q", gate, attempts=2))
        gate.wait()
        publish(system, "b", queue="other")
        assert system.backlog.stats()["other"].leased_keys == 0
        assert others.get(timeout=20).key == "b"


def test_a_last_attempt_does_not_wait_for_ever_for_a_long_handler(new_system):
    system, ran = new_system(clock=None), SimpleQueue()
    with Gate() as gate:
        publish(system, ["long"], queue="other")
        system.spawn(BacklogWorker("other", gate))
        gate.wait()
        publish(system, "a")
        system.backlog.claim("q", lease=0.001)
        system.spawn(BacklogWorker("q", ran.put, attempts=2))
        assert ran.get(timeout=20).attempt == 2


def test_many_last_attempts_leave_others_their_turn(system, clock):
    order = []

    def slow(batch):
        order.append("last")
        clock.jump(1)

    crash(system, clock, range(8))
    publish(system, "a", queue="other")
    with Gate() as gate:
        system.spawn(BacklogWorker("q", lambda batch: gate() or slow(batch), attempts=2))
        gate.wait()
        system.spawn(BacklogWorker("other", lambda batch: order.append("other")))
    clock.advance(30)
    assert order.count("last") == 8 and order.index("other") <= 4


@pytest.mark.parametrize(
    ("kind", "wake_ups"), [("sqlite", True), ("redis", True), ("cluster", True), ("redis", False)]
)
def test_nothing_claimed_ahead_starts_after_a_purge(new_system, store, wake_ups, request):
    if not wake_ups:
        server = request.getfixturevalue("own_redis")
        server.client.execute_command("ACL", "SETUSER", "default", "resetchannels")
        store = server.url
    system, purger, ran = new_system(store, clock=None), new_system(store, clock=None), []

    def handle(batch):
        ran.append(batch.key)
        if len(ran) == 1500:
            gate()

    publish(system, range(3000))
    with Gate() as gate:
        system.spawn(BacklogWorker("q", handle, concurrency=1))
        gate.wait()
        assert purger.backlog.purge(tenant="") >= 1500
    system.backlog.publish("q", "later")
    until(lambda: "later" in ran)
    assert ran[1500:] == ["later"]
    system.stop(), purger.stop()


def test_nor_under_a_manual_clock(system, clock, store):
    ran = []

    def handle(batch):
        ran.append(batch.key)
        if len(ran) == 500:
            system.backlog.purge(tenant="")

    publish(system, range(1000))
    system.spawn(BacklogWorker("q", handle, concurrency=1))
    clock.advance(0)
    assert (len(ran), leftovers(store)) == (500, [])


def failing_handler(batch):
    raise KeyError("the cause")


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_dead_letter_is_an_event_with_its_traceback(system, events, caplog, by_hand):
    def handle(batch):
        try:
            failing_handler(batch)
        except KeyError as error:
            system.backlog.fail(batch, error)

    publish(system, "a")
    system.spawn(BacklogWorker("q", handle if by_hand else failing_handler, attempts=1))
    assert events(TaskDead) == [TaskDead("q", "", "a", "KeyError: 'the cause'")]
    assert events(LeaseLost) == []
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "in failing_handler" in caplog.handler.format(record)


def test_a_failure_after_the_lease_was_taken_is_still_reported(new_system):
    system, told = new_system(clock=None), SimpleQueue()
    system.subscribe(told.put, LeaseLost, BatchFailed)
    publish(system, "a")
    with Gate() as gate:
        system.spawn(BacklogWorker("q", lambda batch: gate() or 1 / 0, lease=0.3))
        gate.wait()
        purge = in_thread(system.backlog.purge, "q", "a")
        assert type(told.get(timeout=10)) is LeaseLost
    assert "ZeroDivisionError" in told.get(timeout=10).error
    purge.result()


def test_a_coroutine_that_swallows_its_cancellation_has_not_finished(new_system):
    stopping, other, started = new_system(), new_system(), threading.Event()

    async def handle(batch):
        batch.done(batch[0])
        started.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    publish(other, "a", each=3)
    stopping.spawn(BacklogWorker("q", handle))
    assert started.wait(10)
    assert stopping.stop(0).abandoned == ("key 'a' of queue 'q' (cancelled)",)
    assert until(lambda: left(other)) == ([1, 2], 1)


def test_a_last_attempt_gets_its_turn_on_a_worker_that_is_never_idle(new_system):
    system, ran = new_system(clock=None), threading.Event()

    def handle(batch):
        ran.set() if batch.key == "a" else ran.wait(0.01)

    publish(system, "a")
    system.backlog.claim("q", lease=0.5)
    publish(system, range(10_000))
    system.spawn(BacklogWorker("q", handle, attempts=2, concurrency=2))
    assert ran.wait(20)
    system.stop()


def test_a_long_last_attempt_does_not_hold_up_the_next(new_system):
    system = new_system(clock=None)
    with Gate() as gate:
        for queue in ("q", "other"):
            publish(system, "a", queue=queue)
            system.backlog.claim(queue, lease=0.001)
            system.spawn(BacklogWorker(queue, gate, attempts=2))
            gate.wait()


def test_a_worker_that_the_store_holds_up_at_its_stop_still_names_its_running_jobs(system, store):
    with Gate() as gate:
        system.backlog.publish_many([Entry("q", "a")] * 3)
        worker = system.spawn(BacklogWorker("q", marks_two_and_waits(gate)), name="w")
        gate.wait()
        with contextlib.closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            named = worker.ask(Shutdown(0)).abandoned
    assert "key 'a' of queue 'q' (thread tickwright-w-1)" in named
