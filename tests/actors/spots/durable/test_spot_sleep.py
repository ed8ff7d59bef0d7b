"""Sleeping, starting in bulk, and rebalancing."""

import random
from collections import Counter

import attrs
import pytest
from accounts import Account, payloads
from helpers import all_stores, each_kind_of_store

from tickwright.actors import Spot, SpotHost, every, transient
from tickwright.actors.spots.durable.rebalancing import gifts
from tickwright.messages import (
    GetStats,
    InvalidValue,
    SendToSpot,
    SpotExists,
    SpotNotFound,
    SpotRelocated,
    StartSpot,
    StopSpot,
)


@attrs.define
class Napper(Spot):
    heard: int = 0
    cache: list = transient(factory=list)

    def note(self, *what):
        self.context.resources.append(what)

    def on_message(self, message):
        self.heard += 1
        self.cache.append(message)
        return self.heard, self.cache

    def on_suspend(self):
        self.note("suspend")

    def on_resume(self):
        self.note("resume")


@attrs.define
class Sentry(Napper):
    @every(10)
    def steady(self, tick):
        self.note("steady", tick.delivery_index, tick.started_elapsed, tick.skipped)

    @every(25, overrun="delay_next")
    def rested(self, tick):
        self.note("rested", tick.delivery_index, tick.started_elapsed)


def in_memory(node):
    return node.host.ask(GetStats()).details["spots"]


@all_stores
def test_an_idle_spot_sleeps_until_it_has_mail(node, new_system, clock, log):
    a, spots = node("a", [Napper], sleep_after=5), new_system().spots
    assert spots.ask("n", "x", start=Napper()) == (1, ["x"])
    clock.advance(4)
    assert spots.ask("n", "y") == (2, ["x", "y"])
    clock.advance(4.9)
    assert spots.locate("n") == "a"
    clock.advance(0.1)
    (info,) = spots.list()
    assert (info.asleep, info.node, info.problem, spots.locate("n")) == (True, None, None, None)
    assert (in_memory(a), spots.stats(), a.health().ok, log) == (0, {}, True, [("suspend",)])
    assert spots.ask("n", "z") == (3, ["z"])
    assert (spots.list()[0].asleep, log[1:]) == (False, [("resume",)])
    clock.advance(5)
    spots.stop("n")
    assert spots.list() == []


@all_stores
def test_a_sleeping_spot_ticks_on_time_and_on_phase(node, clock, log):
    a = node("a", [Sentry], sleep_after=2)
    a.spots.start("s", Sentry())
    clock.advance(15)
    a.stop()
    b = node("b", [Sentry], sleep_after=2)
    clock.advance(4)
    assert in_memory(b) == 0
    clock.advance(32)
    assert [it for it in log if it[0] == "steady"] == [
        ("steady", n, n * 10, 0) for n in range(1, 6)
    ]
    assert [it for it in log if it[0] == "rested"] == [("rested", 1, 25), ("rested", 2, 50)]
    assert log.count(("suspend",)) == log.count(("resume",)) == 6


@each_kind_of_store
def test_the_commands_of_a_host_reach_a_sleeping_spot(node, clock):
    a = node("a", [Napper], sleep_after=1)
    a.host.ask(StartSpot("n", Napper()))
    clock.advance(1)
    with pytest.raises(SpotExists):
        a.host.ask(StartSpot("n", Napper()))
    a.host.tell(SendToSpot("n", 1))
    assert a.host.ask(SendToSpot("n", 2)) == (2, [1, 2])
    clock.advance(1)
    a.host.ask(StopSpot("n"))
    with pytest.raises(SpotNotFound):
        a.host.ask(SendToSpot("n", 3))


@each_kind_of_store
def test_mail_that_came_while_no_node_ran_wakes_it_on_a_node_that_never_sleeps(node, clock):
    a = node("a", [Napper], sleep_after=1)
    assert a.spots.start_many((f"n{number}", Napper()) for number in range(1200)) == 1200
    assert a.spots.start_many({"n7": Napper(heard=5), "other": Napper()}) == 1
    clock.advance(1)
    assert a.stop().abandoned == ()
    a.spots.tell("n7", "x")
    b = node("b", [Napper])
    clock.advance(30)
    assert (in_memory(b), b.spots.ask("n7", "y")) == (1, (2, ["x", "y"]))


def test_what_on_suspend_sends_is_delivered_before_the_sleep(node, clock):
    class Polite(Account):
        def on_suspend(self):
            self.context.publish("q", "k", "good night")

    a = node("a", [Polite], sleep_after=1)
    a.spots.start("p", Polite())
    clock.advance(10)
    assert (payloads(a, "q"), a.spots.list()[0].asleep) == (["good night"], True)


@each_kind_of_store
def test_sleepers_stay_asleep_through_an_export(node, new_store, clock, log, tmp_path):
    a = node("a", [Sentry], sleep_after=2)
    a.spots.start("s", Sentry())
    clock.advance(5)
    a.transfer.export(tmp_path / "all.jsonl")
    a.stop()
    b = node("b", [Sentry], store=new_store())
    b.transfer.load(tmp_path / "all.jsonl")
    clock.advance(4)
    assert b.spots.list()[0].asleep
    clock.advance(1)
    assert log[-1] == ("steady", 1, 10, 0)


def test_the_options_need_a_durable_host():
    for options in ({"sleep_after": 1}, {"rebalance": True}, {"durable": True, "sleep_after": 0}):
        with pytest.raises(InvalidValue):
            SpotHost([Napper], **options)


@pytest.fixture
def balanced(node):
    moves = []

    def start(name):
        system = node(name, [Account], rebalance=True, lease=4)
        system.subscribe(moves.append, SpotRelocated)
        return system

    start.moves = moves
    return start


@each_kind_of_store
def test_a_new_node_gets_its_share_at_a_bounded_pace_and_then_all_is_still(balanced, clock):
    a = balanced("a")
    a.spots.start_many((str(number), Account()) for number in range(900))
    clock.advance(1)
    balanced("b"), balanced("c")
    clock.advance(3)
    assert balanced.moves == []
    clock.advance(2)
    assert 20 <= len(balanced.moves) <= 200
    clock.advance(30)
    assert a.spots.stats() == {"a": 300, "b": 300, "c": 300}
    assert len(balanced.moves) == 600


def test_a_rolling_deploy_does_not_swing(balanced, clock):
    old = [balanced(name) for name in "abc"]
    old[0].spots.start_many((str(number), Account()) for number in range(90))
    for system, name in zip(old, "xyz", strict=True):
        new = balanced(name)
        clock.advance(2)
        system.stop()
        clock.advance(1)
    clock.advance(30)
    assert new.spots.stats() == {"x": 30, "y": 30, "z": 30}
    assert len(balanced.moves) == 90


def test_a_spot_that_has_just_moved_is_left_alone(balanced, clock):
    a, b = balanced("a"), balanced("b")
    for id in "1234":
        a.host.ask(StartSpot(id, Account()))
        a.spots.move(id, "b")
    clock.advance(5.5)
    assert b.spots.stats() == {"b": 4}
    clock.advance(2)
    assert b.spots.stats() == {"a": 2, "b": 2}


def test_the_gifts_of_all_nodes_level_the_loads_and_pass_no_spot_on():
    choose = random.Random(1).randint
    for _ in range(500):
        load = Counter({str(node): choose(0, 50) for node in range(choose(1, 7))})
        given = {node: gifts(node, load) for node in load}
        for giver, its in given.items():
            assert not any(given[taker] for taker in its)
            load.update(its)
            load[giver] -= its.total()
        assert max(load.values()) - min(load.values()) <= 1
