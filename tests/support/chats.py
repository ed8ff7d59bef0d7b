"""A conversation, for the tests of logs, remote calls, replies and erasure."""

from decimal import Decimal
from uuid import UUID

import attrs

from tickwright.actors import Log, Spot, remote, task
from tickwright.messages import GiveUp, Refused, TaskFinished


@attrs.frozen
class Turn:
    role: str
    text: str


@task(queue="models")
def complete(text: str) -> Turn:
    if text == "fail":
        raise GiveUp("no answer")
    return Turn("model", text.upper())


@attrs.define
class Chat(Spot):
    history: Log[Turn] = attrs.Factory(Log)
    errors: list[str] = attrs.Factory(list)

    @remote
    def say(self, text: str) -> int:
        self.history.append(Turn("user", text))
        if text == "refuse":
            raise Refused("no", len(self.history))
        if text == "crash":
            raise KeyError(len(self.history))
        return len(self.history)

    @remote
    def fill(self, count: int, size: int = 0) -> int:
        for number in range(len(self.history), len(self.history) + count):
            self.history.append(Turn("user", str(number) + " " * size))
        return len(self.history)

    @remote
    def texts(self, start: int = 0, stop: int | None = None) -> list[str]:
        return [turn.text.strip() for turn in self.history.read(start, stop)]

    @remote
    async def last(self, n: int) -> list[Turn]:
        return await self.history.tail.aio(n)

    @remote
    def trim(self, n: int) -> int:
        self.history.trim(n)
        return len(self.history)

    @remote
    def price(self, order: UUID, *, each: Decimal = Decimal(2)) -> dict[UUID, tuple[Decimal, int]]:
        return {order: (each * 2, 2)}

    @remote
    def prompt(self, text: str, delay: float | None = None) -> str:
        return self.context.enqueue(complete.bind(text), reply="answer", delay=delay).id

    @remote
    def failures(self) -> list[str]:
        return self.errors

    def secret(self):
        raise AssertionError("a message has reached a method that is not remote")

    def on_message(self, message):
        match message:
            case TaskFinished("answer", Turn() as turn, None):
                self.history.append(turn)
            case TaskFinished(_, _, error):
                self.errors.append(f"{type(error).__name__}: {error}")
            case _:
                return message(self) if callable(message) else message
