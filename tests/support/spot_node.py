"""A node in a process of its own: `STORE NAME LEASE FOLDER`. It logs turns, and stops on EOF."""

import os
import sys
import time

import attrs

from tickwright.actors import ActorSystem, Spot, SpotHost, every


@attrs.define
class Room(Spot):
    heard: int = 0

    def record(self, kind, number):
        line = f"{time.monotonic()} {self.id} {self.context.epoch} {kind} {number}\n"
        os.write(self.context.resources, line.encode())

    @every(0.25)
    def step(self, tick):
        self.record("tick", tick.delivery_index)

    def on_message(self, message):
        if message is not None:
            self.heard += 1
            self.record("mail", message)
        return self.heard


if __name__ == "__main__":
    store, name, lease, folder = sys.argv[1:]
    log = os.open(f"{folder}/{name}.turns", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with ActorSystem(store, node=name) as system:
        system.spawn(
            SpotHost([Room], durable=True, lease=float(lease), resources=log), name="spots"
        )
        print("ready", flush=True)
        sys.stdin.read()
    sys.exit(" ".join(system.stop().abandoned) or 0)
