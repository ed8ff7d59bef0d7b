"""Waits that can't end are refused, and no others."""

import asyncio

import attrs
import pytest
from helpers import Gate, Probe, in_thread, until

from tickwright.actors import Actor, ActorSystem, Spot, SpotHost
from tickwright.messages import Deadlock, GetStats, SendToSpot, Shutdown, StartSpot


@attrs.define
class Room(Spot):
    def on_message(self, call):
        return call(self)


@pytest.mark.parametrize("ring", ["actor spot", "spot actor", "spot spot", "actor spot actor"])
def test_a_ring_of_actors_and_spots(system, ring):
    def member(kind):
        if kind == "actor":
            return system.spawn(Probe()).ask
        (host := system.spawn(SpotHost([Room]))).ask(StartSpot("r", Room()))
        return lambda call: host.ask(SendToSpot("r", call))

    asks = [member(kind) for kind in ring.split()]

    def around(index):
        return asks[index % len(asks)](lambda _: around(index + 1))

    with pytest.raises(Deadlock):
        around(0)


def test_to_ask_back_one_who_has_been_answered_is_no_ring(system):
    a, b = system.spawn(Probe()), system.spawn(Probe())
    for _ in range(20):
        with Gate() as gate:
            first = in_thread(a.ask, lambda _: b.ask(gate))
            gate.wait()
            back = in_thread(b.ask, lambda _: a.ask(lambda _: "fine"))
            until(lambda: b.ask(GetStats()).mailbox_depth)
        assert (first.result(), back.result()) == (None, "fine")


def test_blocking_the_loop_that_on_stop_needs():
    class Closer(Actor):
        async def on_stop(self):
            pass

    async def main():
        async with ActorSystem() as system:
            ref = await system.spawn.aio(Closer())
            for call in (system.stop, lambda: ref.ask(Shutdown())):
                with pytest.raises(Deadlock):
                    call()

    asyncio.run(main())
