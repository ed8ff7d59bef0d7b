import collections
import enum
import http
import json
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import attrs
import pytest
from helpers import Gate, in_thread, until

from tickwright.actors import Spot, SpotHost, every
from tickwright.messages import (
    AbortRelocation,
    CaptureSpot,
    CommitRelocation,
    DeadLetter,
    GetStats,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    Shutdown,
    SpotMoved,
    SpotNotFound,
    SpotState,
    StartSpot,
    StopSpot,
    Tick,
    TimersRedefined,
)


@attrs.define
class Room(Spot):
    score: int = 0
    extra: Any = None

    @every(1)
    def step(self, tick):
        self.score += 1
        self.note(tick)

    def note(self, what):
        self.context.resources.append(what)

    def on_resume(self):
        assert self.extra != "cannot resume"
        self.note("resumed")

    def on_message(self, message):
        return message(self) if callable(message) else self.note(message)

    def on_stop(self):
        self.note("stopped")


@pytest.fixture
def a(system, log, clock):
    host = system.spawn(SpotHost([Room], resources=log))
    host.ask(StartSpot("r", Room()))
    clock.advance(2.5)
    log.clear()
    return host


@pytest.fixture
def b(new_system, log):
    return new_system().spawn(SpotHost([Room], resources=log))


def do(host, action):
    return host.ask(SendToSpot("r", action))


def move(source, target, **options):
    target.ask(RestoreSpot(SpotState.from_json(source.ask(CaptureSpot("r")).to_json()), **options))
    return source.ask(CommitRelocation("r"))


def ticks(log):
    return [(t.name, t.delivery_index, t.started_elapsed) for t in log if not isinstance(t, str)]


def test_fields_and_all_kinds_of_timer_move(a, b, clock, log):
    do(a, lambda room: room.timers.add("added", 1.25, room.note))
    do(a, lambda room: room.timers.after("once", 1, room.note))
    move(a, b)
    clock.advance(1.5)
    assert log[0] == "resumed"
    assert ticks(log) == [("step", 3, 3), ("once", 1, 1), ("added", 1, 1.25), ("step", 4, 4)]
    assert do(b, lambda room: room.score) == 4
    with pytest.raises(SpotNotFound):
        do(a, "gone")
    assert [timer.name for timer in b.ask(CaptureSpot("r")).timers] == ["added", "step"]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_stopped_timer_stays_stopped(a, b, clock, log, replaced):
    if replaced:
        do(a, lambda room: room.timers.add("step", 2, room.note))
    do(a, lambda room: room.timers.cancel("step"))
    move(a, b)
    move(b, a, redefine=True)
    clock.advance(10)
    assert ticks(log) == []


def test_capture_waits_for_the_turn_and_commit_returns_the_held_mail(a, log):
    handled = a.ask(GetStats()).handled
    with Gate() as gate:
        a.tell(SendToSpot("r", lambda room: (gate(), setattr(room, "score", 99))))
        a.tell(SendToSpot("r", "first"))
        captured = in_thread(a.ask, CaptureSpot("r"))
        until(lambda: a.ask(Tick()).captured)
        assert not captured.done()
    assert captured.result(10).fields["score"] == 99
    handled = a.ask(GetStats()).handled
    asked = in_thread(do, a, "second")
    until(lambda: a.ask(GetStats()).handled > handled)
    assert a.ask(CommitRelocation("r")) == ["first", "second"]
    assert isinstance(asked.exception(10), SpotMoved)
    assert log == []


def test_abort_goes_on_in_place(a, clock, log):
    do(a, lambda room: room.timers.add("slow", 2, room.note, overrun="delay_next"))
    a.ask(CaptureSpot("r"))
    a.tell(SendToSpot("r", "held"))
    clock.advance(2)
    assert log == []
    a.ask(AbortRelocation("r"))
    clock.advance(2.25)
    assert log[0] == "held"
    assert ticks(log) == [("step", 3, 4.5), ("step", 4, 5), ("step", 5, 6), ("slow", 1, 4)]


def test_steps_out_of_order_are_refused(a):
    for command in (CommitRelocation, AbortRelocation):
        with pytest.raises(RelocationError, match="not captured"):
            a.ask(command("r"))
    state = a.ask(CaptureSpot("r"))
    with pytest.raises(RelocationError, match="already captured"):
        a.ask(CaptureSpot("r"))
    with pytest.raises(RelocationError, match="id 'r'"):
        a.ask(RestoreSpot(state))


def test_a_host_that_stops_reports_held_mail_and_does_not_end_the_spot(a, log, events):
    a.ask(CaptureSpot("r"))
    a.tell(SendToSpot("r", "held"))
    a.ask(Shutdown())
    assert [letter.message for letter in events(DeadLetter)] == [SendToSpot("r", "held")]
    assert log == []


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_wall_step_before_the_capture_keeps_the_phase(a, b, clock, log, step):
    clock.step_wall(step)
    move(a, b)
    clock.advance(0.5)
    assert ticks(log) == [("step", 3, 3)]


def test_a_target_whose_wall_clock_is_behind_repeats_no_slot(a, b, clock, log):
    state = a.ask(CaptureSpot("r"))
    clock.step_wall(-3600)
    b.ask(RestoreSpot(state))
    clock.advance(3)
    assert [tick.scheduled_index for tick in log[1:]] == [3]


def timer(**changes):
    return lambda state: state["timers"][0].update(changes)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda state: state.update(version=2, novel=1), "version 2"),
        (lambda state: state.update(spot_type="os.system"), "spot_type"),
        (lambda state: state.pop("fields"), "fields"),
        (lambda state: state["fields"].update(score="7"), "score"),
        (lambda state: state["fields"].update(score=1.5), "score"),
        (lambda state: state["fields"].update(novel=1), "novel"),
        (lambda state: state["fields"].update(extra={"$class": ["Popen", {}]}), "extra"),
        (lambda state: state["fields"].update(extra="cannot resume"), "on_resume"),
        (lambda state: state["timers"].append(state["timers"][0]), "duplicate"),
        (lambda state: state["timers"].clear(), "missing"),
        (lambda state: state["timers"].append(state["timers"][0] | {"name": "x"}), "extra"),
        (timer(handler="note"), "handler"),
        (timer(handler="__init__", declared=False), "handler"),
        (timer(period_ms=500), "period_ms"),
        (timer(period_ms=0), "period_ms"),
        (timer(overrun="catch_up"), "overrun"),
        (timer(max_catch_up=2), "max_catch_up"),
        (timer(stop_on_error=True), "stop_on_error"),
        (timer(delivery_index=-1), "delivery_index"),
        (timer(delivery_index=True), "delivery_index"),
        (timer(last_scheduled_index=-1), "last_scheduled_index"),
        (timer(next_due_at_unix_ms=5), "next_due"),
        (timer(started_at_unix_ms=10**30), "started_at"),
    ],
)
def test_restore_is_all_or_nothing(a, b, clock, log, damage, named):
    state = json.loads(a.ask(CaptureSpot("r")).to_json())
    damage(state)
    with pytest.raises(RelocationError, match=named):
        b.ask(RestoreSpot(SpotState.from_json(json.dumps(state))))
    clock.advance(5)
    assert (b.ask(Tick()).spots, log) == (0, [])


@pytest.mark.parametrize("text", ["", "[]", "{", "null", "[" * 100_000, b"\xff", None])
def test_text_that_is_no_state(text):
    with pytest.raises(RelocationError):
        SpotState.from_json(text)


def test_redefine_takes_the_new_declarations(a, system, clock, log, events):
    @attrs.define
    class Newer(Room):
        spot_type = "Room"
        level: int = 7

        @every(2)
        def step(self, tick):
            self.note(tick)

        @every(1)
        def novel(self, tick):
            self.note(tick)

    b = system.spawn(SpotHost([Newer], resources=log))
    move(a, b, redefine=True)
    clock.advance(1.5)
    assert [(t.name, t.delivery_index, t.scheduled_index) for t in log[1:]] == [
        ("novel", 1, 1),
        ("step", 3, 3),
    ]
    assert do(b, lambda room: (room.score, room.level)) == (2, 7)
    assert len(events(TimersRedefined)[0].changes) == 2


class Suit(enum.Enum):
    HEARTS = "h"


@attrs.define
class Card:
    suit: Suit
    seen: int = attrs.field(default=0, init=False)


def seen_card():
    card = Card(Suit.HEARTS)
    card.seen = 3
    return card


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Any, {"$tuple": (1, {2}, b"\xff"), 3: [Decimal("1.10"), timedelta(1)], "s": "\ud800\0"}),
        (list, [(1, 2.5), None, float("inf")]),
        (float, float("-inf")),
        (float, 0),
        (http.HTTPStatus, http.HTTPStatus.OK),
        (int | str, "5"),
        (dict[int, list[Card]], {1: [seen_card()]}),
        (dict[tuple[int, int], str], {(1, 2): "x"}),
        (dict[str, int], {"$set": 1}),
        (set[str], {"a"}),
        (tuple[int, ...], (1, 2)),
        (collections.deque[int], collections.deque([1])),
        (Card | None, seen_card()),
        (datetime | None, datetime(2040, 1, 1, tzinfo=UTC)),
    ],
)
def test_fields_come_back_as_they_were(system, hint, value):
    holder = attrs.make_class("Holder", {"_value": attrs.field(type=hint)}, (Spot,))
    holder.on_message = lambda self, message: self._value
    a, b = (system.spawn(SpotHost([holder])) for _ in range(2))
    a.ask(StartSpot("r", holder(value)))
    move(a, b)
    assert repr(do(b, None)) == repr(value)


@pytest.mark.parametrize(
    ("field", "value"),
    [("extra", threading.Lock()), ("extra", [Card(Suit.HEARTS)]), ("score", 1.5)],
)
def test_a_field_that_cannot_be_captured_is_named(a, clock, log, field, value):
    do(a, lambda room: setattr(room, field, value))
    with pytest.raises(RelocationError, match=f"field '{field}'"):
        a.ask(CaptureSpot("r"))
    clock.advance(0.5)
    assert ticks(log) == [("step", 3, 3)]


def test_an_attribute_outside_the_fields_is_not_lost_silently(system):
    class Loose(Spot):
        def on_start(self):
            self.cache = {}

    host = system.spawn(SpotHost([Loose]))
    host.ask(StartSpot("r", Loose()))
    with pytest.raises(RelocationError, match="cache"):
        host.ask(CaptureSpot("r"))


def test_commands_act_in_the_order_of_their_sending(a, log):
    with Gate() as gate:
        a.tell(SendToSpot("r", gate))
        gate.wait()
        for command in (CaptureSpot, AbortRelocation) * 2:
            a.tell(command("r"))
        stopping = in_thread(a.ask, StopSpot("r"))
        until(lambda: a.ask(GetStats()).handled == 7)
    assert (stopping.result(), log) == (None, ["stopped"])


def test_what_equality_overlooks_is_kept_or_refused(system, new_system):
    @attrs.define
    class Odd(Room):
        last: collections.deque[int] = attrs.Factory(lambda: collections.deque([1], 3))
        at: datetime = datetime(2040, 10, 28, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
        counts: list[dict[str, int]] = attrs.Factory(list)

    a, b = (each.spawn(SpotHost([Odd], resources=[])) for each in (system, new_system()))
    a.ask(StartSpot("r", Odd()))
    move(a, b)
    kept = do(b, lambda odd: (odd.last.maxlen, odd.at.tzinfo.key, odd.at.fold))
    assert kept == (3, "Europe/Berlin", 1)
    do(b, lambda odd: odd.counts.append(collections.defaultdict(int)))
    with pytest.raises(RelocationError, match=r"'counts'.*defaultdict"):
        b.ask(CaptureSpot("r"))


def test_an_instant_that_could_not_be_restored_is_refused(a):
    with pytest.raises(ValueError, match="100 years"):
        do(a, lambda room: room.timers.at("x", datetime.max.replace(tzinfo=UTC), room.note))
