import asyncio
import logging
import threading
from datetime import timedelta

import pytest
from helpers import Gate, Probe, in_thread, until

from tickwright.messages import (
    ActorStopped,
    AskTimeout,
    DeadLetter,
    GetStats,
    MailboxFull,
    Pause,
    Resume,
    SetInterval,
    Shutdown,
    Tick,
    TickwrightError,
)


@pytest.fixture
def gate():
    with Gate() as gate:
        yield gate


def busy(system, gate, *mail, **options):
    probe = Probe()
    ref = system.spawn(probe, **options)
    ref.tell(gate)
    gate.wait()
    for message in mail:
        ref.tell(message)
    return ref, probe


def test_the_default_bound_is_64(system, gate):
    ref, _ = busy(system, gate, *range(64))
    with pytest.raises(MailboxFull, match="64"):
        ref.tell("one more", timeout=0.01)


def test_a_blocked_sender_goes_on_when_there_is_room(system, gate):
    ref, probe = busy(system, gate, 1, mailbox=1)
    sender = in_thread(lambda: [ref.tell(n) for n in (2, 3, 4)])
    gate.open()
    sender.result(10)
    ref.ask(5)
    assert probe.log == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("overflow", "raises", "handled", "dead"),
    [
        ("block", True, [1, 2], 3),
        ("reject", True, [1, 2], 3),
        ("drop_newest", False, [1, 2], 3),
        ("drop_oldest", False, [2, 3], 1),
    ],
)
def test_overflow(system, events, gate, overflow, raises, handled, dead):
    ref, probe = busy(system, gate, 1, 2, mailbox=2, overflow=overflow)
    assert isinstance(in_thread(ref.tell, 3, timeout=0.01).exception(10), MailboxFull) == raises
    gate.open()
    assert [letter.message for letter in events(DeadLetter)] == [dead]
    assert probe.log == handled


def test_a_dropped_ask_fails_at_once(system, gate):
    ref, _ = busy(system, gate, mailbox=1, overflow="drop_oldest")
    asked = in_thread(ref.ask, 1, timeout=None)
    until(lambda: ref.ask(GetStats()).mailbox_depth)
    ref.tell(2)
    assert isinstance(asked.exception(10), MailboxFull)


def test_an_ask_times_out_and_may_still_run(system, gate):
    ref, probe = busy(system, gate)
    with pytest.raises(AskTimeout) as caught:
        ref.ask("late", timeout=timedelta(milliseconds=10))
    assert isinstance(caught.value, TimeoutError)
    gate.open()
    ref.ask("next")
    assert probe.log == ["late", "next"]


@pytest.mark.parametrize(("overflow", "dropped"), [("drop_oldest", 1), ("drop_newest", 2)])
def test_a_letter_dropped_as_the_system_stops_is_still_an_event(
    system, gate, monkeypatch, overflow, dropped
):
    dead = []
    system.subscribe(lambda letter: dead.append(letter.message), DeadLetter)
    ref, _ = busy(system, gate, 1, mailbox=1, overflow=overflow)
    with Gate() as slow_log:
        filters = [lambda record: record.levelno == logging.WARNING and slow_log()]
        monkeypatch.setattr(logging.getLogger("tickwright"), "filters", filters)
        sender = in_thread(ref.tell, 2)
        slow_log.wait()
        gate.open()
        system.stop()
    sender.result(10)
    assert dead == [dropped]


@pytest.mark.parametrize("overflow", ["block", "reject", "drop_oldest", "drop_newest"])
def test_control_passes_a_full_mailbox(system, gate, overflow):
    ref, probe = busy(system, gate, 1, mailbox=1, overflow=overflow)
    for message in (Pause(), Resume(), Pause(), SetInterval(5)):
        ref.tell(message, timeout=0)
    stats = ref.ask(GetStats())
    assert (stats.paused, stats.interval, stats.mailbox_depth) == (True, 5, 1)
    ref.tell(Shutdown())
    with pytest.raises(ActorStopped):
        ref.tell(2)
    gate.open()
    assert ref.ask(Shutdown()).abandoned == ()
    assert probe.log == [1]


def test_shutdown_turns_away_blocked_senders(system, gate):
    ref, _ = busy(system, gate, 1, mailbox=1)
    sender = in_thread(ref.tell, 2, timeout=None)
    ref.tell(Shutdown())
    assert isinstance(sender.exception(10), ActorStopped)


def test_shutdown_gives_up_at_its_deadline(system, events, gate):
    ref, probe = busy(system, gate, name="stuck")
    asked = in_thread(ref.ask, 1, timeout=None)
    until(lambda: ref.ask(GetStats()).mailbox_depth)
    assert ref.ask(Shutdown(0.01)).abandoned == (
        "stuck: 1 waiting message",
        "stuck: handling Gate (thread tickwright-stuck)",
    )
    assert isinstance(asked.exception(10), ActorStopped)
    gate.open()
    assert [letter.message for letter in events(DeadLetter)] == [1]
    assert probe.log == []


def test_an_actor_is_not_blocked_by_its_own_full_mailbox(system):
    ref = system.spawn(Probe(), mailbox=1)
    with pytest.raises(MailboxFull):
        ref.ask(lambda _: [ref.tell(n, timeout=None) for n in range(2)])


def test_a_cancelled_send_leaves_nothing_behind(system, gate):
    ref, probe = busy(system, gate, 1, mailbox=1)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ref.tell.aio(2), 0.01)
        gate.open()
        return await ref.ask.aio(3)

    assert asyncio.run(main()) == 2
    assert probe.log == [1, 3]


def test_many_senders_keep_their_order(system):
    probe = Probe()
    ref = system.spawn(probe, mailbox=3)
    senders = [in_thread(lambda s=s: [ref.tell((s, n)) for n in range(500)]) for s in range(4)]
    for sender in senders:
        sender.result(60)
    assert ref.ask(("end", 0)) == 2001
    for sender in range(4):
        assert [n for s, n in probe.log if s == sender] == list(range(500))


def test_ticks_carry_the_time_and_do_not_drift(system, clock):
    probe, start = Probe(), clock.now()
    system.spawn(probe, tick=1)
    clock.advance(2.5)
    clock.jump(10)
    clock.advance(1)
    assert [(tick.now - start).total_seconds() for tick in probe.ticks] == [1, 2, 12.5, 13]


def test_pause_resume_and_a_new_interval(system, clock):
    probe = Probe()
    ref = system.spawn(probe, tick=1)
    ref.ask(Pause())
    clock.advance(10)
    assert ref.ask(Tick()) == 1
    assert probe.ticks == [Tick(clock.now())]
    ref.ask(Resume())
    clock.advance(2)
    ref.ask(SetInterval(0.25))
    clock.advance(1)
    assert ref.ask(GetStats()).ticks == 7


def test_ticks_coalesce_and_outlast_a_full_mailbox(new_system, gate):
    system = new_system(clock=None)
    ref, probe = busy(system, gate, 1, mailbox=1, tick=0.001)
    beat = Probe()
    system.spawn(beat, tick=0.001)
    until(lambda: len(beat.ticks) > 20)
    ref.tell(SetInterval(3600))
    gate.open()
    ref.ask(2)
    assert [type(message) for message in probe.log[-3:]] == [Tick, int, int]
    assert len(probe.ticks) < 10
    before = len(probe.ticks)
    ref.tell(SetInterval(0.001))
    until(lambda: len(probe.ticks) > before)


def test_a_tick_that_is_always_due_does_not_starve_mail(new_system):
    class Slow(Probe):
        def on_receive(self, message):
            threading.Event().wait(0.003)
            return message

    ref = new_system(clock=None).spawn(Slow(), tick=0.001)
    assert [ref.ask(n) for n in range(5)] == list(range(5))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"mailbox": 0}, ValueError),
        ({"mailbox": "64"}, TypeError),
        ({"overflow": "drop"}, ValueError),
        ({"tick": float("nan")}, ValueError),
        ({"tick": "1s"}, TypeError),
        ({"restart": "always"}, ValueError),
        ({"backoff": -1}, ValueError),
        ({"name": 5}, TypeError),
    ],
)
def test_a_bad_option_is_named(system, options, error):
    with pytest.raises(error, match=next(iter(options))) as caught:
        system.spawn(Probe(), **options)
    assert isinstance(caught.value, TickwrightError)
    assert system.stats() == {}
