"""Durable spots under what a deploy brings: other versions, stops at once, and deadly mail."""

import os
import pickle
import sys
import time
import traceback
from datetime import timedelta

import attrs
import pytest
from helpers import (
    WITH_SUPPORT,
    Gate,
    Process,
    advance_until_done,
    all_stores,
    each_kind_of_store,
    in_thread,
    slow_on_each_store,
    until,
)
from rooms import Misfit, Room

from tickwright.actors import ActorSystem, Spot, SpotHost
from tickwright.messages import (
    AskTimeout,
    CaptureSpot,
    CommitRelocation,
    HandlerExited,
    RelocationError,
    RemoteError,
    RestoreSpot,
    Shutdown,
    SpotState,
    StartSpot,
    StoreUnavailable,
)

PARKED = "tickwright.parked-mail"


@attrs.frozen
class Seat:
    name: str


@attrs.define
class Table(Spot):
    seats: list[Seat] = attrs.Factory(list)

    def on_message(self, seat):
        self.seats += [seat] if seat else []
        return repr(self)


NewSeat = attrs.make_class("Seat", {"chips": attrs.field(default=0, type=int)}, bases=(Seat,))


@attrs.define
class NewTable(Table):
    spot_type = "Table"
    seats: list[NewSeat] = attrs.Factory(list)
    stakes: tuple = ()


@all_stores
def test_a_rollback_keeps_the_fields_that_it_does_not_know(new_system, clock):
    def deploy(table, seat):
        system = new_system()
        system.spawn(SpotHost([table], durable=True, messages=[seat]))
        clock.advance(1)
        return system

    client, new = new_system(), deploy(NewTable, NewSeat)
    client.spots.ask("t", NewSeat("ann", 5), start=NewTable(stakes=(1, 2)))
    new.stop()
    old = deploy(Table, Seat)
    told = client.spots.ask("t", NewSeat("bob", 7))
    assert told == "Table(seats=[Seat(name='ann'), Seat(name='bob')])"
    old.stop()
    deploy(NewTable, NewSeat)
    expected = NewTable([NewSeat("ann", 5), NewSeat("bob")], (1, 2))
    assert client.spots.ask("t", None) == repr(expected)


def test_an_object_with_no_spare_slot_keeps_them_too(system):
    @attrs.define(weakref_slot=False)
    class Bare:
        name: str

    kind = attrs.make_class("Bare", {"seat": attrs.field(type=Bare)}, bases=(Spot,))
    host = system.spawn(SpotHost([kind]))
    host.ask(RestoreSpot(SpotState("t", "Bare", {"seat": {"name": "ann", "chips": 5}}, ())))
    assert host.ask(CaptureSpot("t")).fields == {"seat": {"name": "ann", "chips": 5}}


def test_by_hand_that_takes_redefine(system):
    host, state = system.spawn(SpotHost([Table])), SpotState("t", "Table", {"stakes": 1}, ())
    with pytest.raises(RelocationError, match="redefine=True"):
        host.ask(RestoreSpot(state))
    host.ask(RestoreSpot(state, redefine=True))
    assert host.ask(CaptureSpot("t")).fields == {"seats": [], "stakes": 1}


@all_stores
@pytest.mark.parametrize("seed", range(3))
def test_two_nodes_that_stop_at_once_do_not_wait_for_each_other(node, new_system, seed):
    # No timeout of a move can come under this clock, so a wait would last until the deadline.
    nodes = [node("a"), node("b")]
    for number in range(4):
        nodes[number % 2 * (seed > 0)].host.ask(StartSpot(str(number), Room(score=number)))
    stops = [in_thread(system.stop, 1000) for system in nodes]
    assert [stop.result(30).abandoned for stop in stops] == [(), ()]
    heir = node("c")
    assert [heir.spots.ask(str(number), "state")[0] for number in range(4)] == [0, 1, 2, 3]


@all_stores
def test_an_ask_of_a_spot_that_no_node_can_decode_fails_at_once(node, new_system, clock):
    spots = new_system().spots
    spots.start("r", Misfit())
    with pytest.raises(AskTimeout):
        spots.ask("r", "with no node up", timeout=0.05)
    waiting = in_thread(spots.ask, "r", "as the nodes come", timeout=None)
    node("a"), node("b")
    advance_until_done(clock, waiting, step=1)
    with pytest.raises(RelocationError, match="'no number' is no int"):
        waiting.result()
    clock.advance(2)
    with pytest.raises(RelocationError, match=r"'no number' is no int$"):
        spots.ask("r", "refused", timeout=None)
    spots.tell("r", "kept")

    @attrs.define
    class Fitting(Misfit):
        spot_type = "Room"
        heard: list = attrs.Factory(list)

        def on_message(self, message):
            self.heard.append(message)
            return self.heard

    node("c", [Fitting])
    heard = in_thread(spots.ask, "r", "mended", timeout=None)
    advance_until_done(clock, heard, step=1)
    assert "refused" not in heard.result() and heard.result()[-2:] == ["kept", "mended"]


@attrs.define
class Diary(Spot):
    lines: list[int] = attrs.Factory(list)

    def on_message(self, line):
        if line is None:
            return self.context.resources()
        self.lines.append(line)
        if line == 1:
            self.context.save()
        return self.lines


@each_kind_of_store
def test_a_reply_shows_no_later_turn(new_system, tmp_path):
    def letters():
        client.transfer.export(tmp_path / "all.jsonl")
        return (tmp_path / "all.jsonl").read_text().count('"message')

    system, client = new_system(), new_system()
    with Gate() as gate:
        system.spawn(SpotHost([Diary], durable=True, resources=gate))
        client.spots.tell("d", None, start=Diary())
        gate.wait()
        answers = []
        for line in range(1, 6):
            answers.append(in_thread(client.spots.ask, "d", line))
            until(lambda line=line: letters() > line)
    assert [answer.result() for answer in answers] == [[*range(1, n)] for n in range(2, 7)]


class Missing(KeyError):
    pass


@attrs.define
class Raising(Spot):
    def on_message(self, name):
        if name == "UnicodeDecodeError":
            b"\xff".decode()
        errors = [KeyError, Missing, FileNotFoundError, TimeoutError, Exception, StoreUnavailable]
        errors.append(SyntaxError)
        raise next(kind for kind in errors if kind.__name__ == name)("why")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("KeyError", KeyError),
        ("Missing", KeyError),
        ("FileNotFoundError", FileNotFoundError),
        ("TimeoutError", TimeoutError),
        ("UnicodeDecodeError", UnicodeDecodeError),
        ("SyntaxError", SyntaxError),
        ("Exception", RemoteError),
        ("StoreUnavailable", RemoteError),
    ],
)
def test_a_built_in_exception_keeps_its_type_across_nodes(node, new_system, name, expected):
    node("a", [Raising])
    with pytest.raises(expected, match=f"^{name}: ") as caught:
        new_system().spots.ask("r", name, start=Raising())
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, RemoteError) and isinstance(error, expected)
        assert (error.error_type, str(error)) == (name, str(caught.value))
        assert str(error) in traceback.format_exception_only(error)[0]


@attrs.define
class Alarm(Spot):
    def on_start(self):
        self.timers.at("at", self.context.system.clock.now() + timedelta(hours=1), self.ring)
        self.timers.after("after", 3600, self.ring)

    def ring(self, tick):
        self.context.resources.append((tick.name, tick.scheduled_at))


@pytest.mark.parametrize("moved", [False, True])
def test_an_instant_follows_the_wall_clock_and_a_delay_does_not(system, clock, log, moved):
    def start(id):
        host.ask(StartSpot(id, Alarm()))
        if moved:
            state = host.ask(CaptureSpot(id))
            host.ask(CommitRelocation(id))
            host.ask(RestoreSpot(SpotState.from_json(state.to_json())))
        return clock.now() + timedelta(hours=1)

    host = system.spawn(SpotHost([Alarm], resources=log))
    instant = start("forwards")
    clock.step_wall(7200)
    clock.advance(0)
    assert log == [("at", instant)]
    instant = start("backwards")
    clock.step_wall(-600)
    clock.advance(4199)
    assert [name for name, _ in log] == ["at", "after", "after"]
    clock.advance(1)
    assert log[3:] == [("at", instant)]


def test_so_it_does_on_the_real_clock(log):
    with ActorSystem() as system:
        system.spawn(SpotHost([Alarm], resources=log)).ask(StartSpot("a", Alarm()))
        system.clock.time_ns = lambda: time.time_ns() + 7200 * 10**9  # as after a suspend
        assert [name for name, _ in until(lambda: log)] == ["at"]


@attrs.define
class Fragile(Spot):
    heard: list[str] = attrs.Factory(list)

    def on_message(self, message):
        time.sleep(0.02)  # so that its neighbours are in a turn when one dies
        if message == "!":
            os._exit(9)
        self.heard.append(message)
        return self.heard


@slow_on_each_store
def test_a_message_that_kills_its_process_is_set_aside(new_system, store):
    system = new_system(clock=None)
    spots, mail = system.spots, {"guilty": "a!c", "also guilty": "!bc", "neighbour": "abc"}
    for name, messages in mail.items():
        for message in messages:
            spots.tell(name, message, start=Fragile())

    def ask_all():
        # Not sooner: another spot's message may kill the node as an answer is about to leave.
        until(lambda: (parked := system.backlog.stats().get(PARKED)) and parked.depth == 2, 60)
        heard = ["".join(spots.ask(name, "d", timeout=60)) for name in mail]
        with pytest.raises(HandlerExited, match=PARKED):
            spots.ask("asked", "!", start=Fragile(), timeout=60)
        return heard

    asking, deaths = in_thread(ask_all), 0
    while not asking.done():
        with Process(__file__, store, env=WITH_SUPPORT) as node:
            until(lambda: node.poll() or asking.done(), 70)
            deaths += node.poll() == 9
        assert deaths <= 12  # four for each
    assert asking.result() == ["acd", "bcd", "abcd"]


def test_graceful_stops_set_no_slow_message_aside(new_system, clock):
    client = new_system()
    client.spots.tell("d", None, start=Diary())
    with Gate() as gate:
        for _ in range(6):
            system = new_system()
            system.spawn(SpotHost([Diary], durable=True, resources=gate))
            gate.wait()
            system.stop(0.3)
    assert PARKED not in client.backlog.stats()


if __name__ == "__main__":
    with ActorSystem(sys.argv[1]) as system:
        system.spawn(SpotHost([Fragile], durable=True, lease=0.6))
        time.sleep(100)


def test_under_a_manual_clock_a_start_goes_to_no_node_that_has_just_left(node):
    a, b = node("a"), node("b")
    a.spots.start("first", Room())
    (b if a.spots.locate("first") == "a" else a).host.ask(Shutdown())
    assert a.spots.start("second", Room(), timeout=5)
