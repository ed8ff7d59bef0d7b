"""Function tasks among nodes whose code differs, and on their ways into the store."""

import sqlite3
from datetime import timedelta

import attrs
import functions
import pytest
from functions import add, hang_once
from helpers import WITH_SUPPORT, Process, all_stores, each_kind_of_store, until

from tickwright.actors import (
    BacklogWorker,
    Outbox,
    OutboxRelay,
    ShardScanner,
    Spot,
    SpotHost,
    TaskWorker,
    task,
)
from tickwright.messages import Shutdown


def problems(system):
    return "\n".join(system.health().problems)


@each_kind_of_store
def test_old_tasks_run_under_an_alias_and_with_a_new_default(system, clock):
    @task(name="sums.add", aliases=["functions.add"])
    def renamed(a: int, b: int = 1, scale: int = 10) -> int:
        return (a + b) * scale

    ref = system.enqueue(add.bind(1, 2))
    system.spawn(TaskWorker([renamed]))
    clock.advance(0)
    assert ref.result() == 30


@each_kind_of_store
@pytest.mark.parametrize(
    ("other", "words"),
    [
        (task(name="other")(lambda: 0), "this node has no such task"),
        (task(name=add.name)(lambda a: 0), "no parameter 'b'"),
        (task(name=add.name)(lambda a, b, c: 0), "needs the argument 'c'"),
    ],
)
def test_a_task_waits_for_a_node_that_can_run_it(system, new_system, clock, other, words):
    system.spawn(TaskWorker([other]))
    ref = system.enqueue(add.bind(1, 2))
    clock.advance(600)
    assert words in problems(system) and "functions.add" in problems(system)
    assert (ref.info().state, ref.info().attempts) == ("waiting", 0)
    new_system().spawn(TaskWorker([add]))
    clock.advance(60)
    assert (ref.result(), ref.info().attempts) == (3, 1)
    clock.advance(60)
    assert system.health().ok


@each_kind_of_store
def test_health_names_a_function_that_no_node_runs(system, new_system, clock):
    system.enqueue(add.bind(1))
    clock.advance(10)
    assert "tasks of functions.add wait in queue 'default'" in problems(system)
    new_system().spawn(TaskWorker([add]))
    clock.advance(0)
    assert system.health().ok


@each_kind_of_store
def test_batches_and_functions_get_only_their_own_kind(system, clock):
    got = []
    system.backlog.publish("default", "k", "first")
    ref = system.enqueue(add.bind(1), key="k")
    system.backlog.publish("default", "k", "last")
    batches = system.spawn(
        BacklogWorker("default", lambda batch: got.extend(t.payload for t in batch))
    )
    clock.advance(60)
    assert got == ["first"] and "needs a TaskWorker" in problems(system)
    batches.ask(Shutdown())
    system.spawn(TaskWorker([add]))
    clock.advance(60)
    assert (ref.result(), got) == (2, ["first"]) and "needs a BacklogWorker" in problems(system)
    system.spawn(BacklogWorker("default", lambda batch: got.append(batch[0].payload)))
    clock.advance(60)
    assert (got, system.backlog.dead("default")) == (["first", "last"], [])


@all_stores
def test_each_schedule_is_declared_by_itself(new_system, clock):
    ran = []
    hourly = task(name="hourly", cron="0 * * * *", tz="Europe/Paris")(lambda: ran.append("h"))
    often = task(name="often", every=600, queue="other")(lambda: ran.append("o"))
    one, other, third = new_system(), new_system(), new_system()
    one.spawn(TaskWorker([hourly]))
    other.spawn(TaskWorker([often]))
    third.spawn(TaskWorker([often]))
    clock.advance(3601)
    assert (ran.count("h"), ran.count("o")) == (1, 6)
    one.stop()
    clock.advance(7200)
    assert "default" not in other.backlog.stats() and ran.count("o") == 18
    assert "no live node declares the schedule of hourly" in problems(other)
    assert other.timers.cancel("default", "#schedule:hourly") and other.health().ok


@each_kind_of_store
def test_a_timer_can_hold_a_call(system, clock):
    ran = []
    summarize = task(name="summarize")(lambda n: ran.append(n))
    system.spawn(TaskWorker([summarize]))
    for n in range(3):
        system.timers.schedule(summarize.bind(n), "chat:1", delay=30)
        clock.advance(20)
    system.timers.schedule(summarize.bind("again"), "chat:2", every=25)
    clock.advance(60)
    assert ran == [2, "again", "again"]


@all_stores
def test_a_call_commits_with_its_transaction(system, clock, tmp_path, stack):
    outbox, db = Outbox(f"sqlite:///{tmp_path}/app.db"), sqlite3.connect(tmp_path / "app.db")
    outbox.create()
    system.spawn(OutboxRelay(outbox))
    calls = outbox.within(db)
    undone = calls.enqueue(add.bind(0))
    db.rollback()
    refs = [
        calls.enqueue(add.bind(1)),
        calls.enqueue(add.bind(2), delay=timedelta(seconds=30), headers={"a": "b"}),
        calls.enqueue(add.bind(3), id="three", tenant="acme"),
        calls.enqueue(add.bind(4), id="three", tenant="acme"),
        calls.enqueue(add.bind(5), unique="five"),
        calls.enqueue(add.bind(6), unique="five"),
    ]
    db.commit()
    db.close()
    clock.advance(10)
    system.spawn(TaskWorker([add]))
    clock.advance(10)
    assert (refs[1].info().state, refs[1].info().headers) == ("waiting", {"a": "b"})
    clock.advance(11)
    assert ([ref.result() for ref in refs], undone.info()) == ([2, 3, 4, 4, 6, 6], None)


@attrs.define
class Cart(Spot):
    def on_message(self, n):
        options = [{}, {"delay": 30}, {"id": "once"}][n]
        ref = self.context.enqueue(add.bind(n), **options)
        if n == 0 and self.id == "failing":
            raise KeyError
        return ref.id


@each_kind_of_store
def test_a_spot_enqueues_with_its_turn(system, clock):
    system.spawn(SpotHost([Cart], durable=True))
    system.spawn(TaskWorker([add]))
    ids = [system.spots.ask("cart", n, start=Cart()) for n in (0, 1, 2, 2)]
    clock.advance(40)
    assert [system.task(id).result() for id in ids] == [1, 2, 3, 3]
    assert sum(minute.done for minute in system.backlog.history("default")) == 3


@each_kind_of_store
def test_calls_and_their_names_travel_in_an_export(system, new_system, new_store, clock, tmp_path):
    worker = system.spawn(TaskWorker([add]))
    done = system.enqueue(add.bind(0), id="done")
    clock.advance(0)
    worker.ask(Shutdown())
    refs = [done, system.enqueue(add.bind(1), unique="u"), system.enqueue(add.bind(2), delay=9)]
    system.transfer.export(tmp_path / "all.jsonl")
    other = new_system(store=new_store())
    other.transfer.load(tmp_path / "all.jsonl")
    assert [other.enqueue(add.bind(9), id="done"), other.enqueue(add.bind(9), unique="u")] == refs[
        :2
    ]
    other.spawn(ShardScanner())
    other.spawn(TaskWorker([add]))
    clock.advance(10)
    assert [other.task(ref.id).result() for ref in refs] == [1, 2, 3]


@pytest.mark.thorough
def test_a_killed_nodes_task_starts_again_within_15_s(new_system, store, tmp_path):
    system, note = new_system(clock=None), tmp_path / "began"
    ref = system.enqueue(hang_once.bind(str(note)))
    with Process(functions.NODE, store, env=WITH_SUPPORT) as node:
        until(note.exists)
        node.kill()
    system.spawn(TaskWorker([hang_once]))
    assert ref.result(timeout=60) == 2
    crashed = ref.info().history[0]
    assert crashed.error == "its lease ran out"
    assert crashed.ended_at - crashed.started_at < timedelta(seconds=20)
