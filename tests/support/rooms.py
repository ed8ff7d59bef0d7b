"""The spot of the tests of durable spots."""

import attrs

from tickwright.actors import Spot, every
from tickwright.messages import Refused


@attrs.frozen
class Bid:
    amount: int


@attrs.define
class Room(Spot):
    score: int = 0
    heard: list = attrs.Factory(list)

    def note(self, what):
        self.context.resources.append((self.context.system.node, self.id, what))

    def on_start(self):
        if self.score < 0:
            raise Refused("negative")
        self.note("start")

    @every(1)
    def step(self, tick):
        self.score += 1
        self.note((tick.delivery_index, tick.started_elapsed))

    def on_message(self, message):
        if callable(message):
            return message(self)
        match message:
            case "state":
                return self.score, self.heard
            case "refuse":
                raise Refused("no", data=Bid(1))
            case "crash":
                raise KeyError("oops")
            case "save":
                self.context.save()
            case "ask myself":
                self.context.system.spots.ask(self.id, "state")
        self.heard.append(message)
        return message

    def on_stop(self):
        self.note("stop")


@attrs.define
class Misfit(Spot):
    """Its state has a room's type, and won't decode as one."""

    spot_type = "Room"
    score: str = "no number"
