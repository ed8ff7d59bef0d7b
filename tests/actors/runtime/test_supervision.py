import asyncio
import logging
import sys

import attrs
import pykka
import pytest
from helpers import Gate, Probe, in_thread, until

from tickwright.actors import Actor
from tickwright.messages import (
    ActorFailed,
    ActorNotFound,
    ActorStopped,
    DeadLetter,
    Deadlock,
    Escalated,
    GetStats,
    HandlerExited,
    Refused,
    Shutdown,
)


def crash(ref):
    with pytest.raises(RuntimeError):
        ref.ask(RuntimeError("boom"))


def test_a_restart_keeps_settings_reference_and_mail(system, events):
    log = []
    ref = system.spawn(Probe(log), name="p")
    with Gate() as gate:
        for message in (gate, "before", RuntimeError("boom"), "after"):
            ref.tell(message)
    assert ref.ask("last") == 2
    assert log == ["before", "after", "last"]
    assert events(ActorFailed) == [ActorFailed("p", "RuntimeError", "boom")]
    stats = ref.ask(GetStats())
    assert (stats.restarts, stats.last_error) == (1, "RuntimeError: boom")
    assert system.lookup("p") is ref


def test_a_plain_class_is_rebuilt_from_its_arguments(system):
    class Adder(Actor):
        def __init__(self, total):
            self.total = total

        def on_receive(self, message):
            self.total += 10 // message
            return self.total

    ref = system.spawn(Adder(5))
    assert ref.ask(1) == 15
    ref.tell(0)
    assert ref.ask(10) == 6


def test_a_refusal_is_no_failure(system):
    ref = system.spawn(Probe())
    ref.ask("one")
    with pytest.raises(Refused):
        ref.ask(Refused("no"))
    assert ref.ask("two") == 2


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_a_base_exception_restarts_only_its_actor(system, error):
    class Theirs(pykka.ThreadingActor):
        def on_receive(self, message):
            return message

    theirs, ours = Theirs.start(), system.spawn(Probe())
    with pytest.raises(HandlerExited) as caught:
        ours.ask(error())
    assert isinstance(caught.value.__cause__, error)
    assert theirs.ask("alive") == "alive"
    pykka.ActorRegistry.stop_all()
    assert ours.ask("alive") == 1


def test_a_failing_first_start_raises_from_spawn(system):
    class Broken(Actor):
        def on_start(self):
            raise OSError("no disk")

    with pytest.raises(OSError, match="no disk"):
        system.spawn(Broken(), name="x")
    assert system.health().ok
    assert system.spawn(Probe(), name="x").ask(1) == 1


@pytest.mark.parametrize(
    ("restart", "failure", "comes_back"),
    [
        ("permanent", True, True),
        ("permanent", False, True),
        ("transient", True, True),
        ("transient", False, False),
        ("temporary", True, False),
        ("temporary", False, False),
    ],
)
def test_restart_kinds(system, events, restart, failure, comes_back):
    log = []
    ref = system.spawn(Probe(log, "p"), restart=restart)
    with Gate() as gate:
        ref.tell(gate)
        ref.tell(RuntimeError() if failure else lambda probe: probe.context.stop())
        ref.tell("next")
    assert len(events(DeadLetter)) == (not comes_back)
    assert log == ["start p", "stop p", *["start p", "next"] * comes_back]
    assert system.health().ok


def test_backoff_doubles_until_the_budget_is_spent(system, clock, events):
    ref = system.spawn(Probe(), name="p", max_restarts=4, backoff=1, max_backoff=3)
    crash(ref)
    for delay in (1, 2, 3):
        crash(ref)
        clock.advance(delay - 0.001)
        assert system.health().status == "degraded"
        clock.advance(0.001)
        assert system.health().ok
    crash(ref)
    assert events(Escalated) == [Escalated("p", None)]
    assert system.health().status == "failed"
    assert system.health().problems == ("p has failed for good: RuntimeError: boom",)
    with pytest.raises(ActorStopped):
        ref.ask(1)
    with pytest.raises(ActorNotFound):
        system.lookup("p")


def test_the_budget_refills(system, clock):
    ref = system.spawn(Probe(), max_restarts=1, within=10)
    for _ in range(3):
        crash(ref)
        clock.advance(10)
    assert ref.ask(GetStats()).restarts == 3


def test_a_start_that_keeps_failing_spends_the_budget(system, clock):
    @attrs.define
    class Once(Probe):
        def on_start(self):
            self.log.append("start")
            assert len(self.log) == 1

    log = []
    crash(system.spawn(Once(log), max_restarts=3))
    clock.advance(60)
    assert (len(log), system.health().status) == (4, "failed")


def test_shutdown_during_backoff_still_finishes_the_mail(system):
    log = []
    ref = system.spawn(Probe(log), backoff=1000)
    crash(ref)
    crash(ref)
    for message in (1, RuntimeError(), 2):
        ref.tell(message)
    assert ref.ask(Shutdown()).abandoned == ()
    assert log == [1, 2]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("one_for_one", "stop b, start b"),
        ("rest_for_one", "stop b, stop c, start b, start c"),
        ("one_for_all", "stop b, stop c, stop a, start a, start b, start c"),
    ],
)
def test_strategies(system, clock, strategy, expected):
    log, group = [], system.supervisor("group", strategy=strategy)
    refs = [group.spawn(Probe(log, label)) for label in "abc"]
    system.spawn(Probe(log, "outside"))
    log.clear()
    crash(refs[1])
    clock.advance(0)
    assert ", ".join(log) == expected


def test_escalation_climbs_the_tree(system, clock, events):
    log = []
    outer = system.supervisor("outer", strategy="one_for_all", max_restarts=0)
    sibling = outer.spawn(Probe(log, "sibling"))
    child = outer.supervisor("inner", max_restarts=1).spawn(Probe(), name="child", max_restarts=0)
    bystander = system.spawn(Probe())
    crash(child)
    assert events(Escalated) == [Escalated("child", "inner")]
    assert log == ["start sibling", "stop sibling", "start sibling"]
    assert system.health().ok
    crash(child)
    assert events(Escalated)[2:] == [Escalated("inner", "outer"), Escalated("outer", None)]
    assert system.health().status == "failed"
    assert sibling.ask(GetStats()).state == "failed"
    assert bystander.ask(1) == 1


def test_a_restart_does_not_convert_a_setting_twice(system):
    @attrs.define
    class Splitter(Probe):
        words: list = attrs.field(default="", converter=lambda text: text.split(","))

    ref = system.spawn(Splitter([], "", "a,b"))
    crash(ref)
    assert ref.ask(lambda actor: actor.words) == ["a", "b"]


@pytest.mark.parametrize("asked_first", [True, False])
def test_a_group_does_not_wait_for_an_ask_that_waits_for_it(system, asked_first):
    group = system.supervisor("g", strategy="one_for_all")
    db, api = group.spawn(Probe(), name="db"), group.spawn(Probe(), name="api")
    with Gate() as first, Gate() as second:
        db.tell(lambda _: first() or 1 / 0)
        asking = in_thread(api.ask, lambda _: second() or db.ask("query", timeout=None))
        first.wait(), second.wait()
        if asked_first:
            second.open()
            until(lambda: db.ask(GetStats()).mailbox_depth)
        first.open()
        until(lambda: db.ask(GetStats()).state == "restarting" or asking.done())
    with pytest.raises(Deadlock, match="restarts with its group"):
        asking.result(10)
    assert api.ask(lambda _: db.ask(lambda _: "back")) == "back"


def test_an_actor_that_fails_during_the_stop_serves_the_later_ones(system):
    db, answers = system.spawn(Probe()), []

    class Flusher(Actor):
        def on_stop(self):
            crash(db)
            answers.append(db.ask("flush", timeout=5))

    system.spawn(Flusher())
    assert (system.stop().abandoned, answers) == ((), [1])


def test_a_logging_handler_that_exits_stops_no_pykka_actor(system):
    handler, theirs = logging.Handler(logging.ERROR), pykka.ThreadingActor.start()
    handler.emit = lambda record: sys.exit(1)
    logging.getLogger("tickwright").addHandler(handler)
    try:
        with pytest.raises(ActorStopped):
            system.spawn(Probe()).ask(RuntimeError())
        assert theirs.is_alive() and system.health().status == "failed"
    finally:
        logging.getLogger("tickwright").removeHandler(handler)
        theirs.stop()
