"""Durable spots moving between two processes."""

import contextlib
import multiprocessing
import time

import attrs
from empty import empty_store
from harness import on_each_store, p99, table_of_stores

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


def target(store, pipe):
    with ActorSystem(store, node="b") as system:
        host = system.spawn(SpotHost([Room], durable=True))
        pipe.send("ready")
        pipe.recv()
        pipe.send(host.ask(Tick()).spots)
        pipe.recv()


@contextlib.contextmanager
def two_nodes(kind, count):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with empty_store(kind) as store:
        (process := context.Process(target=target, args=(store, theirs))).start()
        pipe.recv()
        with ActorSystem(store, node="a") as system:
            host = system.spawn(SpotHost([Room], durable=True))
            for number in range(count - 1):
                host.tell(StartSpot(str(number), Room()))
            host.ask(StartSpot(str(count - 1), Room()))
            time.sleep(1.5)
            yield system, host
            pipe.send("count")
            assert pipe.recv() == count
        pipe.send("stop")
        process.join()


def pause(kind, count=300):
    """From the spot's last turn at the source to its first at the target."""
    with two_nodes(kind, count) as (system, host):
        for id in map(str, range(count)):
            host.ask(SendToSpot(id, "now"))
            host.ask(RelocateSpot(id, "b"))
        return p99([system.spots.ask(str(number), "pause?") for number in range(count)]) * 1000


def drain(kind, count=10_000):
    with two_nodes(kind, count) as (_, host):
        began = time.perf_counter()
        assert host.ask(DrainNode()).moved == count
        return time.perf_counter() - began


def main():
    table_of_stores()
    on_each_store("A spot's pause in a move, among 300 that tick, p99 ms", pause)
    on_each_store("Draining 10,000 spots that tick every second, s", drain)
