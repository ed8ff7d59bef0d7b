"""A concern that ends while it waits for a restart leaves as tidily as one that was running."""

import contextlib
import sqlite3

import pytest
from helpers import Gate, Probe, in_thread, until
from rooms import Room

from tickwright.actors import BacklogWorker, SpotHost, TtlExpirer
from tickwright.messages import (
    ActorFailed,
    ActorStopped,
    CaptureSpot,
    ExpireAll,
    GetStats,
    SendToSpot,
    StartSpot,
)
from tickwright.stores import Shape, SqliteTable


@pytest.fixture
def group(system):
    return system.supervisor("group", strategy="one_for_all")


def take_down(group, ref):
    """A sibling's second crash makes the whole group back off."""
    sibling = group.spawn(Probe(), backoff=1000)
    for _ in range(2):
        with pytest.raises(RuntimeError):
            sibling.ask(RuntimeError())
    until(lambda: ref.ask(GetStats()).state == "restarting")


def test_kept_values_are_closed_once_at_the_end_last_first(system, group):
    log = []

    def keep(actor):
        actor.context.kept("a", lambda: "a", close=log.append)
        actor.context.kept("broken", int, close=lambda zero: 1 / zero)
        actor.context.kept("b", lambda: "b", close=log.append)

    ref = group.spawn(Probe(log, "p"))
    ref.ask(keep)
    take_down(group, ref)
    failures = []
    system.subscribe(failures.append, ActorFailed)
    assert log == ["start p", "stop p"] * 2
    system.stop()
    assert log[4:] == ["b", "a"]
    assert [failure.error_type for failure in failures] == ["ZeroDivisionError"]


def test_durable_spots_are_handed_over(system, group, node, clock, log):
    other = node("b")
    host = group.spawn(SpotHost([Room], durable=True, resources=log))
    host.ask(StartSpot("r", Room()))
    clock.advance(0)
    host.ask(SendToSpot("r", "after the checkpoint"))
    take_down(group, host)
    assert system.stop().abandoned == ()
    assert other.spots.ask("r", "state") == (0, ["after the checkpoint"])


def test_held_mail_is_refused(system, group, log):
    host = group.spawn(SpotHost([Room], resources=log))
    host.ask(StartSpot("r", Room()))
    host.ask(CaptureSpot("r"))
    held = in_thread(host.ask, SendToSpot("r", 1), timeout=20)
    until(lambda: host.ask(GetStats()).handled == 3)
    take_down(group, host)
    system.stop()
    with pytest.raises(ActorStopped):
        held.result(30)


def test_finished_work_is_acknowledged(system, group, new_system):
    system.backlog.publish("q", "k")
    with Gate() as handler:
        worker = group.spawn(BacklogWorker("q", handler))
        handler.wait()
        take_down(group, worker)
    assert system.stop().abandoned == ()
    assert new_system().backlog.stats() == {}


def test_a_waiting_expiry_is_refused(system, group, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript("CREATE TABLE t (at); INSERT INTO t VALUES (NULL), (NULL), (NULL)")
    shape = Shape("s", SqliteTable(tmp_path / "app.db", "t", created="at"), ttl=1)
    expirer = group.spawn(TtlExpirer([shape], batch=1, rate=1))
    waiting = in_thread(expirer.ask, ExpireAll(), timeout=20)
    until(lambda: expirer.ask(GetStats()).details["passes"])
    take_down(group, expirer)
    system.stop()
    with pytest.raises(ActorStopped):
        waiting.result(30)
