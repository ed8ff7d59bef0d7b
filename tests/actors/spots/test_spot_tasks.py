"""`context.start_task` and `on_suspend`."""

import asyncio

import attrs
import pytest
from accounts import run_in
from helpers import each_kind_of_store, until
from rooms import Misfit
from servers import Proxy

from tickwright.actors import Spot, SpotHost
from tickwright.messages import (
    AbortRelocation,
    CaptureSpot,
    InvalidType,
    InvalidValue,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotMoved,
    StartSpot,
    TaskFinished,
)


@attrs.define
class Caller(Spot):
    spot_type = "Room"
    score: int = 0

    def note(self, what):
        self.context.resources.append((self.context.system.node, what))

    async def hang(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.note("cancelled")

    def on_message(self, message):
        if isinstance(message, TaskFinished):
            self.note((message.name, message.result, type(message.error)))
        elif message == "hang":
            self.context.start_task(self.hang())
            self.context.save()
        else:
            return message(self)

    async def on_suspend(self):
        self.note("suspend")

    def on_resume(self):
        self.note("resume")

    def on_stop(self):
        self.note("stop")


LOST = ("hang", None, SpotMoved)


@pytest.fixture
def a(node, clock):
    a = node("a", [Caller], sleep_after=5)
    a.spots.ask("c", "hang", start=Caller())
    clock.advance(0)
    return a


def test_outcomes_come_as_messages_while_the_turns_go_on(a, clock, log):
    async def divide(context, by):
        context.broadcast("working")
        return 6 // by or context.publish("q", "k")

    def start(spot):
        for by in (3, 0, 7):
            spot.context.start_task(divide(spot.context, by), name=str(by))

    run_in(a, "c", start)
    clock.advance(20)
    outcomes = [("3", 2, type(None)), ("0", None, ZeroDivisionError), ("7", None, InvalidValue)]
    assert [what for _, what in log] == outcomes
    assert a.spots.locate("c") == "a", "it must not sleep"
    with pytest.raises(InvalidType, match="coroutine"):
        run_in(a, "c", lambda spot: spot.context.start_task(divide))
    a.spots.stop("c")
    assert [what for _, what in log[3:]] == ["cancelled", "stop"]


@each_kind_of_store
def test_a_move_cancels_it_and_the_target_is_told_once(a, node, clock, log):
    b = node("b", [Caller])
    a.spots.move("c")
    clock.advance(0)
    assert log == [("a", "cancelled"), ("a", "suspend"), ("b", "resume"), ("b", LOST)]
    b.spots.move("c")
    clock.advance(0)
    assert log[4:] == [("b", "suspend"), ("a", "resume")]


def test_after_a_failed_move_it_resumes_at_the_source(a, node, clock, log):
    node("b", [Misfit])
    with pytest.raises(RelocationError):
        a.spots.move("c")
    clock.advance(0)
    assert [what for _, what in log] == ["cancelled", "suspend", "resume", LOST]
    del log[:]
    node("c", [Caller])
    a.host.tell(SendToSpot("c", lambda spot: setattr(spot, "score", object())))
    clock.advance(0)
    with pytest.raises(RelocationError, match="can't be captured"):
        a.spots.move("c", "c")
    run_in(a, "c", lambda spot: setattr(spot, "score", 0))
    assert log == [("a", "suspend"), ("a", "resume")]


def test_after_a_crash_the_next_owner_is_told(node, own_redis, clock, log):
    with Proxy(own_redis.port) as proxy:
        a = node("a", [Caller], store=f"{proxy.url}?timeout=0.2")
        a.spots.ask("c", "hang", start=Caller())
        node("b", [Caller], store=own_redis.url)
    clock.advance(15)
    assert log == [("b", "resume"), ("b", LOST)]
    a.stop(0)
    until(lambda: ("a", "cancelled") in log)


def test_a_capture_by_hand_does_the_same(system, clock, log):
    source, target = (system.spawn(SpotHost([Caller], resources=log)) for _ in "12")
    source.ask(StartSpot("c", Caller()))
    source.ask(SendToSpot("c", "hang"))
    clock.advance(0)
    state = source.ask(CaptureSpot("c"))
    for host, command in ((target, RestoreSpot(state)), (source, AbortRelocation("c"))):
        host.ask(command)
        clock.advance(0)
    assert [what for _, what in log] == ["cancelled", "suspend", *["resume", LOST] * 2]
