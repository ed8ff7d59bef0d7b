"""The spot of the tests of what spots send, broadcast and run beside their turns."""

import attrs

from tickwright.actors import Spot
from tickwright.messages import SendToSpot


@attrs.define
class Account(Spot):
    heard: list = attrs.Factory(list)
    last_words: list = attrs.Factory(list)  # for `on_stop` to send

    def on_message(self, message):
        match message:
            case "heard":
                return self.heard
            case "stop":
                self.context.stop()
            case ["send", target, *values]:
                for value in values:
                    self.context.send(target, value)
            case ["open", target, value]:
                self.context.send(target, value, start=Account())
            case ["publish", *keys]:
                return [self.context.publish("q", key, key) for key in keys]
            case ["say", *values]:
                for value in values:
                    self.context.broadcast(value)
            case _ if callable(message):
                return message(self)
            case _:
                self.heard.append(message)

    def on_stop(self):
        for target, value in self.last_words:
            self.context.send(target, value)


def run_in(node, id, function):
    return node.host.ask(SendToSpot(id, function))


def payloads(system, queue):
    return [task.payload for task in system.backlog.list(queue).tasks]
