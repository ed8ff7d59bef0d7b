"""Start, stop, restart and ask at once, with mailboxes of one and constant thread switches."""

import asyncio
import contextlib
import os
import random
import sys
import threading

import attrs
import pytest
from helpers import Probe, in_thread

from tickwright.actors import ActorSystem, Spot, SpotHost, every
from tickwright.messages import (
    AbortRelocation,
    CaptureSpot,
    DeadLetter,
    Pause,
    Resume,
    SendToSpot,
    Shutdown,
    StartSpot,
    StopSpot,
    TickwrightError,
)


@attrs.define
class Room(Spot):
    @every(0.001)
    def step(self, tick):
        pass

    async def on_message(self, message):
        return message


@pytest.fixture(autouse=True)
def constant_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("seed", range(40))
def test_every_ask_ends_and_nothing_is_left(seed, caplog):
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    system, handled, dead, accepted = ActorSystem(), [], [], []
    system.subscribe(lambda letter: dead.append(letter.message), DeadLetter)
    group = system.supervisor("g", strategy="one_for_all", backoff=0.001)
    overflow = ["block", "reject", "drop_oldest", "drop_newest"][seed % 4]
    options = {
        "mailbox": 1,
        "overflow": overflow,
        "backoff": 0.001,
        "max_backoff": 0.01,
        "max_restarts": 20,
        "tick": 0.001,
    }
    refs = [group.spawn(Probe(handled), **options) for _ in range(2)]
    host = group.spawn(SpotHost([Room], mailbox=1), mailbox=1)

    def act(chance, token):
        ref, roll = chance.choice(refs), chance.random()
        if roll < 0.4:
            ref.tell(token, timeout=None)
            accepted.append(token)
        elif roll < 0.6:
            ref.ask(chance.choice([token, RuntimeError(), Pause(), Resume()]), timeout=None)
        elif roll < 0.65:
            asyncio.run(ref.ask.aio(token, timeout=None))
        elif roll < 0.96:
            commands = [
                StartSpot("r", Room()),
                StopSpot("r"),
                CaptureSpot("r"),
                AbortRelocation("r"),
            ]
            command = chance.choice([*commands, SendToSpot("r", 1)])
            host.tell(command) if isinstance(command, SendToSpot) else host.ask(
                command, timeout=None
            )
        elif roll < 0.98:
            refs.append(group.spawn(Probe(handled), **options))
        elif roll < 0.997:
            ref.ask(Shutdown(), timeout=None)
        else:
            ref.ask(lambda _: system.stop(), timeout=None)

    def hammer(number):
        chance = random.Random(seed * 10 + number)
        for step in range(100):
            with contextlib.suppress(TickwrightError, RuntimeError):
                act(chance, f"{number}.{step}")
        return system.stop()

    hammers = [in_thread(hammer, number) for number in range(4)]
    assert {hammer.result(30).abandoned for hammer in hammers} == {()}
    assert [token for token in accepted if (handled + dead).count(token) != 1] == []
    assert [t.name for t in set(threading.enumerate()) - threads if "tickwright" in t.name] == []
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert [record.message for record in caplog.records if record.message.endswith(" failed")] == []


def test_an_alarm_that_is_due_in_microseconds_does_not_stop_the_ticker():
    chance, rung = random.Random(1), threading.Semaphore(0)
    with ActorSystem() as system:
        context = system.spawn(Probe()).ask(lambda actor: actor.context)

        def ring(left):
            due = context.clock.monotonic_ns() + chance.randrange(20_000)
            context.call_at(due, (lambda: ring(left - 1)) if left else rung.release)

        for _ in range(5000):
            ring(2)
            assert rung.acquire(timeout=10)
