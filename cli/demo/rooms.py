"""Control messages, a restart, and rooms that move by captured state."""

import os
import time
from pathlib import Path
from typing import Any

import attrs

from ...actors import Actor, ActorSystem, Spot, SpotHost, every
from ...messages import (
    CaptureSpot,
    CommitRelocation,
    GetStats,
    Pause,
    RestoreSpot,
    Resume,
    SendToSpot,
    SetInterval,
    SpotState,
    SpotTick,
    StartSpot,
    StopSpot,
    Tick,
)
from .stage import Node, Stage

PERIOD = 0.05
ROOMS = [f"room-{number}" for number in range(1, 5)]


@attrs.define
class Room(Spot):
    score: int = 0

    @every(PERIOD, overrun="catch_up", max_catch_up=1000)
    def step(self, tick: SpotTick) -> None:
        self.score += 1
        folder: Path = self.context.resources
        with (folder / f"{self.id}.ticks").open("a") as record:
            print(self.context.system.node, tick.delivery_index, tick.scheduled_index, file=record)

    def on_message(self, message: Any) -> int:
        return self.score


@attrs.define
class Counter(Actor):
    total: int = attrs.field(default=0, init=False)

    def on_receive(self, message: Any) -> int:
        if message == "crash":
            raise RuntimeError("crashed on purpose")
        self.total += isinstance(message, Tick)
        return self.total


def setup(system: ActorSystem, folder: Path) -> None:
    system.spawn(SpotHost([Room], resources=folder), name="rooms")
    system.spawn(Counter(), name="counter", tick=0.1)


def show(stage: Stage) -> None:
    stage.scene("Two processes, with rooms ticking on one")
    a, b = stage.node("a", setup), stage.node("b", setup)
    b.ask("rooms", GetStats())
    for room in ROOMS:
        a.ask("rooms", StartSpot(room, Room()))
    stage.say(f"node a is process {a.pid}, node b is process {b.pid}, and this is {os.getpid()}")
    stage.say(f"{len(ROOMS)} rooms on a tick every {PERIOD * 1000:.0f} ms")
    _control(stage, a)
    _crash(stage, a)
    _move(stage, a, b)
    a.stop()
    b.stop()


def _control(stage: Stage, node: Node) -> None:
    stage.scene("Control messages, to an actor that ticks every 100 ms")
    for message in (Pause(), Resume(), SetInterval(0.02)):
        node.ask("counter", message)
        before = node.ask("counter", "total?")
        time.sleep(0.35)
        stage.say(f"{message!s:28} {node.ask('counter', 'total?') - before:2} ticks in 350 ms")


def _crash(stage: Stage, node: Node) -> None:
    stage.scene("That actor crashes")
    stage.say(f"its count is {node.ask('counter', 'total?')}")
    stage.say(f"the asker gets {node.ask('counter', 'crash')!r}")
    total, stats = node.ask("counter", "total?"), node.ask("counter", GetStats())
    stage.check(
        (stats.state, stats.restarts) == ("running", 1),
        f"{stats.state} under the same reference after {stats.restarts} restart, count {total}",
    )


def _move(stage: Stage, a: Node, b: Node) -> None:
    stage.scene("The rooms move from a to b while they tick")
    pauses: dict[str, float] = {}
    for room in ROOMS:
        began = time.perf_counter()
        text = a.ask("rooms", CaptureSpot(room)).to_json()
        b.ask("rooms", RestoreSpot(SpotState.from_json(text)))
        pauses[room] = (time.perf_counter() - began) * 1000
        a.ask("rooms", CommitRelocation(room))
        time.sleep(0.15)
    whole, count = True, 0
    for room in ROOMS:
        score = b.ask("rooms", SendToSpot(room, "score?"))
        b.ask("rooms", StopSpot(room))
        ticks = [line.split() for line in (stage.folder / f"{room}.ticks").read_text().splitlines()]
        on_a = sum(node == "a" for node, _, _ in ticks)
        expected = [["a" if n <= on_a else "b", str(n), str(n)] for n in range(1, len(ticks) + 1)]
        whole &= ticks == expected and on_a < score <= len(ticks)
        count += len(ticks)
        stage.say(
            f"{room}: ticks 1-{on_a} on a, paused {pauses[room]:4.1f} ms, "
            f"ticks {on_a + 1}-{len(ticks)} on b"
        )
    stage.check(whole, f"{count} recorded ticks, no index missing or repeated")
