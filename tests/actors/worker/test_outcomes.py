"""What a handler can say: wait, never, so far, and this is the result."""

import asyncio
import threading
from queue import SimpleQueue

import pytest
from helpers import Gate, Probe, all_stores, each_kind_of_store, in_thread, until
from inside import leftovers

from tickwright.actors import BacklogWorker
from tickwright.messages import (
    Batch,
    BatchFailed,
    Entry,
    GiveUp,
    InvalidType,
    InvalidValue,
    LeaseLost,
    Pause,
    RetryAfter,
    Task,
    TaskDead,
)


def publish(system, *payloads, key="k"):
    return system.backlog.publish_many(Entry("q", key, payload) for payload in payloads)


@all_stores
def test_retry_after_waits_in_place_and_spends_no_attempt(system, clock, events):
    seen = []

    def handle(batch):
        seen.append((batch.attempt, [task.payload for task in batch]))
        batch.done(batch[0])
        raise RetryAfter(30)

    publish(system, "a", "b", "c")
    system.spawn(BacklogWorker("q", handle, attempts=2))
    clock.advance(29.9)
    publish(system, "d")
    clock.advance(0.2)
    assert seen == [(1, ["a", "b", "c"]), (1, ["b", "c", "d"])]
    clock.advance(60)
    assert (len(seen), system.backlog.stats(), events(BatchFailed)) == (4, {}, [])


@all_stores
def test_only_the_task_that_gives_up_dies(system, clock, events, store):
    seen = []

    def handle(batch):
        seen.append((batch.attempt, "".join(task.payload for task in batch)))
        if any(task.payload == "x" for task in batch):
            raise GiveUp("no such address")

    publish(system, *"axb")
    system.spawn(BacklogWorker("q", handle))
    clock.advance(0)
    assert seen == [(1, "axb"), (1, "a"), (1, "x"), (1, "b")]
    (dead,) = system.backlog.dead("q")
    assert (dead.payload, dead.attempts, dead.error) == ("x", 1, "no such address")
    assert 'raise GiveUp("no such address")' in dead.traceback
    assert events(TaskDead) == [TaskDead("q", "", "k", "no such address")]
    assert (system.backlog.discard("q"), leftovers(store)) == (1, [])


@each_kind_of_store
def test_the_only_unfinished_task_gives_up_at_once(system, events):
    publish(system, "a", "b")
    batch = system.backlog.claim("q")
    batch.done(batch[0])
    assert system.backlog.fail(batch, GiveUp("never")) == 0
    assert [task.payload for task in system.backlog.dead("q")] == ["b"]
    assert len(events(TaskDead)) == 1


@each_kind_of_store
def test_a_traceback_is_cut_and_keeps_its_end(system, clock):
    def handle(batch):
        raise ValueError("é\t" * 9000 + "the end")

    publish(system, 1)
    system.spawn(BacklogWorker("q", handle, attempts=1))
    clock.advance(0)
    (dead,) = system.backlog.dead("q")
    assert len(dead.traceback) == 8000 and dead.traceback.endswith("é\tthe end\n")
    assert dead.error.startswith("ValueError: é\té") and len(dead.error) <= 2000


@all_stores
@pytest.mark.parametrize("real_time", [False, True])
def test_marks_reach_the_store_while_the_handler_runs(new_system, real_time):
    system, lost = new_system(**{"clock": None} if real_time else {}), []
    system.subscribe(lost.append, LeaseLost)
    system.backlog.configure("q", keep_done=60)
    first, second = publish(system, "a", "b")

    def shown(id):
        task = system.backlog.get("q", "k", id)
        return task.state, task.progress, task.result

    def handle(batch):
        batch.done(batch[0], result={"n": 1})
        batch.progress(batch[1], [7])
        halfway()
        batch.done(batch[1], result="two")
        at_the_end()

    with Gate() as halfway, Gate() as at_the_end:
        worker = system.spawn(BacklogWorker("q", handle))
        until(lambda: shown(second) == ("running", [7], None), timeout=5)
        until(lambda: shown(first) == ("done", None, {"n": 1}), timeout=5)
        halfway.open()
        until(lambda: shown(second) == ("done", [7], "two"), timeout=5)
        publish(system, "c")
        assert system.backlog.claim("q") is None  # the key is still the handler's
        worker.ask(Pause())
    until(lambda: system.backlog.stats()["q"].leased_keys == 0)
    assert [task.payload for task in system.backlog.claim("q")] == ["c"]
    assert sum(minute.done for minute in system.backlog.history("q")) == 2 and not lost


@all_stores
def test_progress_outlives_a_crash_and_a_failure(system, clock, store):
    backlog = system.backlog
    publish(system, "a")
    batch = backlog.claim("q", lease=1)
    batch.progress(batch[0], 0)
    backlog.touch(batch)
    clock.jump(1)
    batch = backlog.claim("q")
    assert (batch[0].progress, batch.attempt) == (0, 2)
    batch.progress(batch[0], {"page": "é\0"})
    backlog.fail(batch, delay=0)
    batch = backlog.claim("q")
    assert batch[0].progress == {"page": "é\0"}
    assert (backlog.ack(batch), leftovers(store)) == (0, [])


@each_kind_of_store
@pytest.mark.parametrize("is_async", [False, True])
def test_a_long_job_goes_on_after_a_deploy_from_where_it_was(new_system, is_async):
    pages, began = [], SimpleQueue()

    def steps(batch):
        began.put(batch.attempt)
        for page in range(batch[0].progress or 0, 4):
            while page == len(systems) and not batch.stopping:
                yield
            if batch.stopping:
                raise RetryAfter(0)
            pages.append(page)
            batch.progress(batch[0], page + 1)

    def plain(batch):
        for _ in steps(batch):
            threading.Event().wait(0.001)

    async def awaiting(batch):
        for _ in steps(batch):
            await asyncio.sleep(0.001)

    systems = []
    publish(new_system(clock=None), "export")
    for _ in range(4):
        systems.append(system := new_system(clock=None))
        system.spawn(BacklogWorker("q", awaiting if is_async else plain))
        assert began.get(timeout=20) == 1
        until(lambda: len(pages) == len(systems))
        assert system.stop().abandoned == ()
    assert pages == [0, 1, 2, 3] and began.empty() and system.backlog.stats() == {}


def test_a_handler_hears_of_the_stop_before_its_workers_turn(new_system):
    system, batches = new_system(clock=None), SimpleQueue()
    with Gate() as gate:
        system.spawn(BacklogWorker("q", lambda batch: batches.put(batch) or gate()))
        system.spawn(Probe()).tell(gate)
        publish(system, "a")
        batch = batches.get(timeout=20)
        assert not batch.stopping
        stopped = in_thread(system.stop)
        until(lambda: batch.stopping)
        assert not batch.lost
    assert stopped.result().abandoned == ()


def test_bad_marks_are_refused_at_the_call(system):
    publish(system, "a")
    batch, stranger = system.backlog.claim("q"), Task("id", "", None, None, 0, 0)
    for kind, cause, call in [
        (InvalidType, "progress is not JSON", lambda: batch.progress(batch[0], {1})),
        (InvalidValue, "progress is over 65536", lambda: batch.progress(batch[0], "x" * 70_000)),
        (InvalidType, "result is not JSON", lambda: batch.done(batch[0], result=object())),
        (InvalidValue, "not of this batch", lambda: batch.progress(stranger, 1)),
        (InvalidValue, "delay must be at least 0", lambda: RetryAfter(-1)),
        (InvalidType, "reason", lambda: GiveUp(None)),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert system.backlog.fail(batch) == 1  # it was not marked


def test_a_batch_that_a_test_has_made_takes_marks():
    batch = Batch("q", "", "k", 1, 1, (task := Task("id", "", None, None, 0, 0),))
    batch.progress(task, 1)
    batch.done(task, result=2)
    assert (batch.stopping, task.headers, task.progress) == (False, {}, None)


class Odd(Exception):
    def __getattr__(self, name):
        return {}[name]


class Never(GiveUp):
    def __init__(self):
        pass


class Later(RetryAfter):
    def __init__(self):
        pass


@pytest.mark.parametrize("error", [Odd, Never, Later])
def test_an_odd_exception_is_a_failure_like_any_other(system, clock, error):
    def handle(batch):
        raise error

    publish(system, 1)
    system.spawn(BacklogWorker("q", handle, attempts=1))
    clock.advance(0)
    assert [
        error.__name__ in task.error and "handle" in task.traceback
        for task in system.backlog.dead("q")
    ] == [True]


@pytest.mark.parametrize(("word", "state"), [(RetryAfter(60), "waiting"), (GiveUp("no"), "dead")])
def test_a_handlers_word_counts_from_inside_a_task_group(system, clock, word, state):
    async def call():
        raise word

    async def handle(batch):
        async with asyncio.TaskGroup() as group:
            group.create_task(call())

    publish(system, 1)
    system.spawn(BacklogWorker("q", handle))
    clock.advance(30)
    assert [task.state for task in system.backlog.list("q")] == [state]
