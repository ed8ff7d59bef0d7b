import asyncio
import tracemalloc
from datetime import datetime, timedelta

import attrs
import pytest
from helpers import Gate, Probe, in_thread, until

from tickwright.actors import ActorSystem, Spot, SpotHost, every
from tickwright.messages import (
    CaptureSpot,
    DeadLetter,
    Deadlock,
    GetStats,
    MailboxFull,
    Pause,
    Refused,
    RelocationError,
    Resume,
    SendToSpot,
    Shutdown,
    SpotExists,
    SpotHandlerFailed,
    SpotHostReport,
    SpotNotFound,
    StartSpot,
    StopSpot,
    Tick,
    TimerHandlerFailed,
    TimerStopped,
)


@attrs.define
class Room(Spot):
    """Logs to the host's resources, and calls a callable message."""

    def note(self, what):
        self.context.resources.append(what)

    def on_start(self):
        self.note(f"start {self.id}")

    def on_message(self, message):
        return message(self) if callable(message) else self.note(message)

    def fail(self, tick):
        raise KeyError(tick.name)

    def on_stop(self):
        self.note(f"stop {self.id}")


class Ticking(Room):
    @every(1)
    def beat(self, tick):
        self.note(tick)


@pytest.fixture
def log():
    return []


@pytest.fixture
def host(system, log):
    host = system.spawn(SpotHost([Room, Ticking], resources=log, mailbox=3))
    host.ask(StartSpot("r", Room()))
    log.clear()
    return host


def do(host, action, id="r"):
    return host.ask(SendToSpot(id, action))


def test_a_spots_life(host, log):
    with pytest.raises(SpotExists):
        host.ask(StartSpot("r", Room()))
    host.ask(StartSpot("s", Room()))
    assert host.ask(Tick()) == SpotHostReport(spots=2, captured=0)
    host.tell(SendToSpot("s", "mail"))
    host.ask(StopSpot("s"))
    with pytest.raises(SpotNotFound):
        do(host, "late", "s")
    host.ask(Shutdown())
    assert log == ["start s", "mail", "stop s", "stop r"]


def test_a_spot_can_end_itself(host, log, events):
    with Gate() as gate:
        host.tell(SendToSpot("r", lambda room: (gate(), room.context.stop())))
        host.tell(SendToSpot("r", "too late"))
        host.ask(Tick())
    assert [letter.message for letter in events(DeadLetter)] == [SendToSpot("r", "too late")]
    assert log == ["stop r"]


def test_a_failing_start_leaves_no_spot(system, clock, log):
    class Broken(Ticking):
        def on_start(self):
            raise OSError("no")

    host = system.spawn(SpotHost([Broken], resources=log))
    with pytest.raises(OSError, match="no"):
        host.ask(StartSpot("b", Broken()))
    clock.advance(5)
    assert (log, host.ask(Tick()).spots) == ([], 0)
    with pytest.raises(OSError, match="no"):
        system.spawn(SpotHost([], entry=Broken()))


def test_an_exception_goes_to_the_asker_and_the_spot_runs_on(host, events):
    def refuse(room):
        raise Refused("closed", data={"until": 9})

    with pytest.raises(Refused) as caught:
        do(host, refuse)
    assert (caught.value.reason, caught.value.data) == ("closed", {"until": 9})
    with pytest.raises(ZeroDivisionError):
        do(host, lambda room: 1 / 0)
    assert [event.error_type for event in events(SpotHandlerFailed)] == ["ZeroDivisionError"]
    assert do(host, lambda room: room.id) == "r"
    assert host.ask(GetStats()).restarts == 0


def test_all_that_a_tick_says(host, clock, log):
    start = clock.now()
    host.ask(StartSpot("t", Ticking()))
    clock.step_wall(-3600)
    clock.jump(10**9 + 0.25)
    clock.advance(0)
    tick = log[-1]
    assert (tick.name, tick.period, tick.delay) == ("beat", 1, pytest.approx(0.25))
    assert (tick.delivery_index, tick.scheduled_index, tick.skipped) == (1, 10**9, 10**9 - 1)
    assert (tick.scheduled_elapsed, tick.started_elapsed) == (10**9, 10**9 + 0.25)
    assert tick.scheduled_at == start + timedelta(seconds=10**9)
    assert tick.started_at == tick.scheduled_at + timedelta(seconds=0.25)


def test_timers_added_replaced_and_cancelled(host, clock, log):
    start = clock.now()
    do(host, lambda room: room.timers.add("often", 2, room.note))
    do(host, lambda room: room.timers.after("once", 1, room.note))
    do(host, lambda room: room.timers.after("once", 3, "note"))
    do(host, lambda room: room.timers.at("then", start + timedelta(seconds=4.5), Room.note))
    clock.advance(5)
    assert [do(host, lambda room: room.timers.cancel("often")) for _ in range(2)] == [True, False]
    clock.advance(10)
    assert [(tick.name, (tick.started_at - start).total_seconds()) for tick in log] == [
        ("often", 2),
        ("once", 3),
        ("often", 4),
        ("then", 4.5),
    ]


@pytest.mark.parametrize("replace", [False, True])
def test_a_queued_tick_of_an_ended_timer_never_runs(new_system, log, replace):
    host = new_system(clock=None).spawn(SpotHost([Room], resources=log))
    host.ask(StartSpot("r", Room()))
    host.ask(StartSpot("witness", Room()))

    def turn(room):
        room.timers.add("t", 0.001, room.note)
        do(host, lambda other: other.timers.after("later", 0.005, other.note), "witness")
        until(lambda: len(log) == 3)
        room.timers.add("t", 3600, room.note) if replace else room.timers.cancel("t")

    do(host, turn)
    do(host, "end")
    assert [getattr(entry, "name", entry) for entry in log[2:]] == ["later", "end"]


def test_a_failing_timer_goes_on_or_stops(host, clock, events):
    do(host, lambda room: room.timers.add("on", 1, room.fail))
    do(host, lambda room: room.timers.add("off", 1.5, room.fail, stop_on_error=True))
    clock.advance(3)
    assert events(TimerHandlerFailed)[1] == TimerHandlerFailed(
        "r", "off", "fail", 1, 1, "KeyError", "'off'"
    )
    assert [event.timer for event in events(TimerHandlerFailed)] == ["on", "off", "on", "on"]
    assert events(TimerStopped) == [TimerStopped("r", "off")]


def test_a_paused_host_takes_mail_and_holds_ticks(host, clock, log):
    host.ask(StartSpot("t", Ticking()))
    host.ask(Pause())
    clock.advance(5)
    do(host, "mail", "t")
    host.ask(Resume())
    clock.advance(0)
    assert log[1] == "mail"
    assert [(tick.scheduled_index, tick.skipped) for tick in log[2:]] == [(5, 4)]


def test_a_slow_spot_has_bounded_mail_and_delays_no_other(host, log):
    host.ask(StartSpot("other", Room()))
    with Gate() as gate:
        for message in (gate, 1, 2, 3):
            host.tell(SendToSpot("r", message))
        with pytest.raises(MailboxFull, match="'r'"):
            do(host, 4)
        do(host, "prompt", "other")
    host.ask(StopSpot("r"))
    assert log[1:] == ["prompt", 1, 2, 3, "stop r"]


def test_stop_names_a_stuck_spot(system, host):
    with Gate() as gate:
        host.tell(SendToSpot("r", gate))
        gate.wait()
        asked = in_thread(do, host, "waiting")
        until(lambda: host.ask(GetStats()).handled == 3)
        waiting, running = system.stop(0.05).abandoned
        assert asked.exception(10)
    assert waiting == "spot 'r': 1 waiting message"
    assert running.startswith("spot 'r': on_message (thread ")


def test_turns_never_overlap(new_system):
    @attrs.define
    class Busy(Spot):
        inside: int = 0
        most: int = 0
        turns: int = 0

        def enter(self):
            self.inside += 1
            self.turns += 1
            self.most = max(self.most, self.inside)

        @every(0.001)
        def plain(self, tick):
            self.enter()
            self.inside -= 1

        @every(0.001, overrun="catch_up")
        async def awaiting(self, tick):
            await self.on_message(None)

        async def on_message(self, message):
            self.enter()
            await asyncio.sleep(0.001)
            self.inside -= 1
            return self.turns

    host, spot = new_system(clock=None).spawn(SpotHost([Busy])), Busy()
    host.ask(StartSpot("r", spot))
    until(lambda: do(host, None) > 150)
    assert spot.most == 1


def test_a_spot_cannot_wait_for_itself(host):
    host.ask(StartSpot("s", Room()))
    for action in (
        lambda room: do(host, 1),
        lambda room: host.ask(CaptureSpot("r")),
        lambda room: host.ask(StopSpot("r")),
        lambda room: host.ask.aio(SendToSpot("r", 1)),
        lambda room: do(host, lambda other: do(host, 1), "s"),
    ):
        with pytest.raises(Deadlock):
            do(host, action)
    assert do(host, lambda room: do(host, lambda other: other.id, "s")) == "s"


def test_blocking_the_loop_that_a_spot_needs(log):
    async def which_loop(room):
        return asyncio.get_running_loop()

    async def main():
        async with ActorSystem() as system:
            host = system.spawn(SpotHost([Room], resources=log))
            host.ask(StartSpot("r", Room()))
            with pytest.raises(Deadlock):
                do(host, which_loop)
            assert await host.ask.aio(SendToSpot("r", which_loop)) is asyncio.get_running_loop()

    asyncio.run(main())


def test_the_entry_spot_starts_with_its_host_and_stays(system, log):
    host = system.spawn(SpotHost([], resources=log, entry=Room()))
    assert log == ["start entry"]
    with pytest.raises(RelocationError, match="entry"):
        host.ask(CaptureSpot("entry"))


def test_spots_outlive_a_restart_of_their_host(system, clock, log):
    group = system.supervisor("group", strategy="one_for_all")
    host = group.spawn(SpotHost([], resources=log, entry=Ticking()))
    group.spawn(Probe()).tell(RuntimeError())
    clock.advance(2)
    assert host.ask(GetStats()).restarts == 1
    assert [getattr(entry, "delivery_index", entry) for entry in log] == ["start entry", 1, 2]


def test_replacing_a_timer_leaks_nothing(host):
    def debounce(room):
        for _ in range(30_000):
            room.timers.after("idle", 3600, room.note)

    tracemalloc.start()
    do(host, debounce)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 1_000_000


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda room: every(0.0005), "whole milliseconds"),
        (lambda room: every(1 / 60), "try 0.017"),
        (lambda room: every(1, overrun="skip"), "overrun"),
        (lambda room: every(1, max_catch_up=0), "max_catch_up"),
        (lambda room: room.timers.after("t", 1, lambda tick: None), "own methods"),
        (lambda room: room.timers.after("t", 1, Room().note), "own methods"),
        (lambda room: room.timers.at("t", datetime(2040, 1, 1), room.note), "naive"),
        (lambda room: SpotHost([attrs.make_class("R", ["id"], (Spot,))]), "reserves"),
        (lambda room: SpotHost([Room, type("Room", (Spot,), {})]), "spot_type"),
        (lambda room: Room().id, "started"),
    ],
)
def test_mistakes(host, mistake, message):
    with pytest.raises(ValueError, match=message):
        do(host, mistake)
