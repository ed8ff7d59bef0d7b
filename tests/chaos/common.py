"""What the chaos processes share. They all log to one pipe, so the log has one order."""

import json
import os
import time

import attrs

from tickwright.actors import every

from .rooms import BaseRoom

LEASE = 2.0
ROOMS = [f"room-{number}" for number in range(30)]


def log(what, *details, to=1):
    os.write(to, (json.dumps([time.time(), os.getpid(), what, *details]) + "\n").encode())


@attrs.define
class Room(BaseRoom):
    @every(0.25)
    def step(self, tick):
        indices = (tick.delivery_index, tick.scheduled_index, tick.skipped)
        log("tick", self.id, self.context.epoch, *indices)

    def on_message(self, number):
        if number == "poison":
            log("deadly letter", self.id)
            os._exit(70)
        return self.hear(number, os.urandom(6).hex(), log)
