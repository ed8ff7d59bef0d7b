"""Durable spots moving between two processes."""

import contextlib
import multiprocessing
import time

import attrs
from empty import KINDS, empty_store
from harness import p99, side_by_side, under

from tickwright.actors import ActorSystem, Spot, SpotHost, every
from tickwright.messages import DrainNode, RelocateSpot, SendToSpot, StartSpot, Tick


@attrs.define
class Room(Spot):
    score: int = 0
    asked_at: float = 0
    pause: float = 0

    @every(1)
    def step(self, tick):
        self.score += 1

    def on_resume(self):
        self.pause = time.monotonic() - self.asked_at

    def on_message(self, message):
        self.asked_at = time.monotonic()
        return self.pause


@attrs.define
class Lobby(Room):
    @every(60)
    def step(self, tick):
        self.score += 1


def target(store, pipe):
    with ActorSystem(store, node="b") as system:
        host = system.spawn(SpotHost([Room, Lobby], durable=True))
        pipe.send("ready")
        pipe.recv()
        pipe.send(host.ask(Tick()).spots)
        pipe.recv()


@contextlib.contextmanager
def two_nodes(kind, count, spot=Room):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with empty_store(kind) as store:
        (process := context.Process(target=target, args=(store, theirs))).start()
        pipe.recv()
        with ActorSystem(store, node="a") as system:
            host = system.spawn(SpotHost([Room, Lobby], durable=True))
            for number in range(count - 1):
                host.tell(StartSpot(str(number), spot()))
            host.ask(StartSpot(str(count - 1), spot()))
            time.sleep(2)
            yield system, host
            pipe.send("count")
            assert pipe.recv() == count
        pipe.send("stop")
        process.join()


def pause(kind, count=1000):
    """From the spot's last turn at the source to its first at the target."""
    with two_nodes(kind, count) as (system, host):
        for id in map(str, range(count)):
            host.ask(SendToSpot(id, "now"))
            host.ask(RelocateSpot(id, "b"))
        return p99([system.spots.ask(str(number), "pause?") for number in range(count)]) * 1000


def drain(kind, spot, count=10_000):
    with two_nodes(kind, count, spot) as (_, host):
        began = time.perf_counter()
        assert host.ask(DrainNode()).moved == count
        return time.perf_counter() - began


def main():
    for kind, name in KINDS.items():
        pauses, calm, busy = side_by_side((pause, kind), (drain, kind, Lobby), (drain, kind, Room))
        under(f"p99 pause in a move, among 1,000 ticking spots, {name}", pauses, 20, " ms")
        under(f"Draining 10,000 spots that tick every minute, {name}", calm, 3, " s")
        under(f"Draining 10,000 spots that tick every second, {name}", busy, 3, " s")
