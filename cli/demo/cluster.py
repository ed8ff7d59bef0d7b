"""Durable rooms on three nodes: one is drained, and one is killed."""

import time
from collections import Counter
from pathlib import Path

from ...actors import ActorSystem, SpotHost
from ...messages import DrainNode, GetStats
from .rooms import Room
from .stage import Stage

ROOMS = [f"durable-{number}" for number in range(30)]
LEASE = 1.5


def setup(system: ActorSystem, folder: Path) -> None:
    host = SpotHost([Room], resources=folder, durable=True, checkpoint=0.2, lease=LEASE)
    system.spawn(host, name="rooms")


def show(stage: Stage) -> None:
    def recorded(room: str) -> list[list[str]]:
        path = stage.folder / f"{room}.ticks"
        return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def all_tick_on(*nodes: str) -> bool:
        return all(ticks and ticks[-1][0] in nodes for ticks in map(recorded, ROOMS))

    def slots() -> list[list[int]]:
        return [[int(slot) for _, _, slot in recorded(room)] for room in ROOMS]

    def say_where() -> None:
        homes = Counter(spot.node for spot in system.spots.list())
        stage.say(", ".join(f"{homes[name]:2} rooms on {name}" for name in "xyz"))

    stage.scene("Durable rooms on three nodes, and a drain")
    x, y, z = nodes = [stage.node(name, setup) for name in "xyz"]
    for node in nodes:
        node.ask("rooms", GetStats())
    with ActorSystem(stage.store) as system:
        for room in ROOMS:
            system.spots.start(room, Room())
        stage.wait_for(lambda: all_tick_on(*"xyz"), "the first ticks")
        say_where()
        began = time.perf_counter()
        report = x.ask("rooms", DrainNode())
        stage.say(
            f"x is drained: {report.moved} moved in {(time.perf_counter() - began) * 1000:.0f} ms"
        )
        x.stop()
        stage.wait_for(lambda: all_tick_on(*"yz"), "ticks after the drain")
        say_where()
        indices = ([int(index) for _, index, _ in recorded(room)] for room in ROOMS)
        whole = all(seen == list(range(1, len(seen) + 1)) for seen in indices)
        stage.check(whole, "no index missing or repeated")

        stage.scene("A node is killed, and its rooms come back by themselves")
        y.kill()
        began = time.perf_counter()
        stage.say(f"SIGKILL for y, process {y.pid}, whose lease is {LEASE} s")
        stage.wait_for(lambda: all_tick_on("z"), "the failover")
        took = time.perf_counter() - began
        stage.wait_for(lambda: all(seen[-1] == max(seen) for seen in slots()), "the catching up")
        say_where()
        for room in ROOMS:
            system.spots.stop(room)
        z.stop()
    again = sum(len(seen) - seen[-1] for seen in slots())
    stage.check(
        all(set(seen) == set(range(1, seen[-1] + 1)) for seen in slots()),
        f"every room is back after {took:.1f} s with no slot missing; "
        f"{again} ticks since y's last checkpoint ran again",
    )
