"""The spot whose mail, answers and broadcasts are judged. The simulation shares it."""

import attrs

from tickwright.actors import Spot


@attrs.define
class BaseRoom(Spot):
    """Each turn gets a name that no other has, and logs that of the turn before.

    So the name that a room has in the end leads back through exactly the turns that have counted.
    """

    last_turn: str = ""
    heard: int = 0

    def hear(self, number, name, log):
        if number is not None:
            log("heard", self.id, number, name, self.last_turn)
            self.last_turn, self.heard = name, self.heard + 1
            self.context.broadcast([self.heard, name])
        return self.last_turn


def send(system, room, number, attempt, log, timeout):
    if number % 3:
        outcome, _ = attempt(system.spots.tell, room, number)
    else:
        outcome, turn = attempt(system.spots.ask, room, number, timeout=timeout)
        if outcome == "ok":
            log("answered", room, turn)
    log("told", outcome, room, number)
