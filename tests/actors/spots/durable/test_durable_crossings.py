"""Durable spots, where two things happen at once or the host's own code misbehaves."""

from unittest import mock

import attrs
import pytest
from helpers import Gate, Probe, each_kind_of_store, in_thread, until
from inside import sqlite_of
from rooms import Room

from tickwright import messages
from tickwright.actors import Actor, Spot, SpotHost
from tickwright.messages import (
    ActorStopped,
    CaptureSpot,
    DeadLetter,
    DrainNode,
    GetStats,
    RelocateSpot,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotNotFound,
    StartSpot,
    StopSpot,
)


@pytest.mark.parametrize("fault", ["blocks", "returns None", "raises"])
def test_no_actors_figures_cost_the_lease(node, clock, fault):
    class Odd(Actor):
        def details(self):
            return gate() if fault == "blocks" else None

        def running(self):
            return 1 / 0 if fault == "raises" else ()

    with Gate() as gate:
        a = node("a", lease=1)
        a.host.ask(StartSpot("r", Room()))
        a.spawn(Odd())
        clock.advance(5)
        assert a.spots.ask("r", "state") == (5, [])


def test_a_restore_by_hand_is_all_or_nothing(node, new_system, log):
    @attrs.define
    class Fragile(Room):
        def on_resume(self):
            raise OSError("no connection")

    source, b = new_system().spawn(SpotHost([Fragile], resources=log)), node("b", [Fragile])
    source.ask(StartSpot("r", Fragile()))
    with pytest.raises(RelocationError, match="no connection"):
        b.host.ask(RestoreSpot(source.ask(CaptureSpot("r"))))
    assert b.spots.list() == []


def test_a_stop_wins_over_a_move_that_waits(node, clock):
    a, _ = node("a"), node("b")
    a.host.ask(StartSpot("r", Room()))
    with Gate() as gate:
        a.host.tell(SendToSpot("r", gate))
        gate.wait()
        moving = in_thread(a.host.ask, RelocateSpot("r", to="b"))
        until(lambda: a.host.ask(GetStats()).handled == 3)
        with pytest.raises(RelocationError, match="already moving"):
            a.host.ask(RelocateSpot("r", to="b"))
        stopping = in_thread(a.host.ask, StopSpot("r"))
        until(lambda: a.host.ask(GetStats()).handled == 5)
    assert stopping.result() is None and "stopping" in str(moving.exception())
    assert a.spots.list() == []


@each_kind_of_store
def test_a_drained_node_passes_on_what_a_stale_starter_gives_it(node):
    a, b = node("a"), node("b")
    b.spots.start("first", Room())
    a.host.ask(DrainNode())
    for number in range(6):
        b.spots.start(str(number), Room())
    assert b.spots.stats() == {"b": 7}


@each_kind_of_store
def test_mail_with_start_outlives_a_spot_that_is_stopping(node):
    a = node("a")
    a.host.ask(StartSpot("r", Room()))
    with Gate() as gate:
        a.host.tell(SendToSpot("r", lambda room: room.context.stop() or gate()))
        gate.wait()
        a.spots.tell("r", "too late")
        a.spots.tell("r", "one", start=Room())
        a.spots.tell("r", "two")
    assert a.spots.ask("r", "state", start=Room()) == (0, ["one", "two"])


def test_a_parked_spot_says_why_and_its_mail_is_reported(node, system, events):
    @attrs.define
    class Misfit(Room):
        spot_type = "Room"
        score: str = "none"

    node("b")
    with pytest.raises(RelocationError, match="'score'"):
        system.spots.start("r", Misfit())
    system.spots.tell("r", "hello")
    until(lambda: system.spots.list()[0].problem)
    system.spots.stop("r")
    assert [letter.message for letter in events(DeadLetter)] == [SendToSpot("r", "hello")]
    with pytest.raises(SpotNotFound):
        system.spots.tell("r", "hello")


def test_an_ask_that_followed_its_spot_ends_with_the_system(node):
    a = node("a")
    a.host.ask(StartSpot("r", Room()))
    a.host.ask(CaptureSpot("r"))
    asking = in_thread(a.host.ask, SendToSpot("r", "state"), timeout=None)
    until(lambda: a.host.ask(GetStats()).handled == 3)
    a.stop()
    assert isinstance(asking.exception(10), ActorStopped)


def test_an_entry_spot_that_was_used_before(node):
    node("a", entry=(entry := Room()))
    with pytest.raises(ValueError, match="already started"):
        node("b", entry=entry)


def test_a_message_class_may_have_the_name_of_one_of_ours(node):
    @attrs.frozen
    class Pause:
        seconds: int

    @attrs.define
    class Echo(Spot):
        def on_message(self, message):
            return message

    a = node("a", [Echo])
    a.spots.register(Pause)
    probe = a.spawn(Probe(), name="p")
    a.nodes.ask("a", "p", messages.Pause())
    assert probe.ask(GetStats()).paused
    assert a.spots.ask("r", Pause(3), start=Echo()) == Pause(3)


def test_a_spot_does_not_move_while_a_deadly_letter_is_looked_for(node, system, store, log):
    system.spots.tell("r", "one", start=Room())
    with sqlite_of(store) as connection:  # as two deaths leave it
        connection.execute("UPDATE spot_records SET owner = 'gone', note = 'replay 9 0 0'")
        connection.execute("UPDATE spot_counts SET owner = 'gone'")
    with Gate() as gate, mock.patch.object(Room, "on_message", gate):
        a = node("a")
        gate.wait()
        node("b")
        with pytest.raises(RelocationError, match="one by one"):
            a.host.ask(RelocateSpot("r", "b"))
