"""Tasks with `process=True`."""

import contextlib
import os
from decimal import Decimal

import functions
import pytest
from helpers import WITH_SUPPORT, Process, is_gone, until

from tickwright.actors import TaskWorker
from tickwright.messages import LeaseLost, TaskFailed


def pid_in(note):
    until(lambda: note.exists() and note.read_text().endswith("\n"))
    return int(note.read_text())


@pytest.fixture
def note(tmp_path):
    return tmp_path / "pid"


@pytest.fixture
def live(new_system):
    system = new_system(clock=None)
    system.spawn(TaskWorker([functions], lease=1))
    return system


def test_a_child_stays_warm_and_ends_with_its_node(system, clock):
    system.spawn(TaskWorker([functions]))
    refs = system.enqueue_many([functions.where.bind(Decimal("0.1"))] * 2, key="k")
    clock.advance(0)
    (pid, threads, amount), again = (ref.result() for ref in refs)
    assert (again[0], threads, amount) == (pid, 2, Decimal("0.2")) and pid != os.getpid()
    assert system.stop().abandoned == () and is_gone(pid)


def test_the_context_the_middleware_and_the_log_work_in_a_child(new_system, clock, caplog):
    @contextlib.contextmanager
    def middleware(work):
        if work.batch:
            functions.request.set(work.batch[0].headers["request"])
        yield

    system = new_system(middleware=[middleware])
    system.spawn(TaskWorker([functions]))
    ref = system.enqueue(functions.surroundings.bind(), tenant="acme", headers={"request": "r1"})
    clock.advance(0)
    assert ref.result() == [ref.id, "acme", {"request": "r1"}, "r1"]
    assert ref.info().progress == {"at": 1}
    assert ("shop", 30, "from a child") in caplog.record_tuples


@pytest.mark.parametrize(
    ("how", "words"),
    [("segfault", "segmentation fault"), ("kill", "out of memory"), ("exit", "the code 3")],
)
def test_a_childs_death_fails_one_task(system, clock, how, words):
    system.spawn(TaskWorker([functions]))
    calls = [functions.die.bind(how), functions.where.bind(Decimal(1))]
    dying, other = system.enqueue_many(calls)
    clock.advance(0)
    with pytest.raises(TaskFailed, match=f"ChildDied.*{words}"):
        dying.result()
    assert (other.result()[2], other.info().attempts) == (2, 1)


@pytest.mark.parametrize(("how", "attempts"), [("picky", 2), ("plain", 1)])
def test_a_childs_error_counts_as_its_class(system, clock, how, attempts):
    system.spawn(TaskWorker([functions]))
    ref = system.enqueue(functions.fail.bind(how))
    clock.advance(60)
    info = ref.info()
    assert (info.state, info.attempts) == ("dead", attempts)
    assert 'functions.py", line' in info.traceback


def test_a_spinning_child_is_killed_at_its_timeout(live, note):
    ref = live.enqueue(functions.spin.bind(str(note)))
    with pytest.raises(TaskFailed, match=r"took more than 1\.0 s"):
        ref.result(timeout=30)
    until(lambda: is_gone(pid_in(note)))


def test_a_manual_clock_times_a_child_out(system, clock, note):
    system.spawn(TaskWorker([functions]))
    ref = system.enqueue(functions.spin.bind(str(note)))
    clock.advance(0)
    assert "took more than" in ref.info().error and is_gone(pid_in(note))


def test_a_cancel_kills_the_child(live, note):
    ref = live.enqueue(functions.keep_the_gil.bind(str(note), 600))
    pid = pid_in(note)
    assert ref.cancel()
    until(lambda: is_gone(pid))
    assert live.enqueue(functions.where.bind(Decimal(1))).result(timeout=30)[0] != pid


def test_a_child_that_keeps_its_gil_costs_no_lease(live, note):
    lost = []
    live.subscribe(lost.append, LeaseLost)
    ref = live.enqueue(functions.keep_the_gil.bind(str(note), 3))
    assert (ref.result(timeout=30), ref.info().attempts, lost) == (None, 1, [])


def test_a_child_hears_of_a_stop(live, new_system, note):
    ref = live.enqueue(functions.until_stopped.bind(str(note)))
    pid = pid_in(note)
    assert live.stop().abandoned == () and is_gone(pid)
    other = new_system(clock=None)
    other.spawn(TaskWorker([functions]))
    assert other.task(ref.id).result(timeout=30) == "half"


def test_no_child_outlives_a_killed_node_or_runs_its_main(new_system, store, note):
    new_system(clock=None).enqueue(functions.keep_the_gil.bind(str(note), 600))
    with Process(functions.NODE, store, env=WITH_SUPPORT) as node:
        pid = pid_in(note)
        node.kill()
        until(lambda: is_gone(pid))
        assert node.stdout.read().split("\n") == ["main has run", ""]
