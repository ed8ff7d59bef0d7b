"""What a node and its child process say to each other. Nothing here is ever stored."""

import logging
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from ..client.calls.line import TaskFacts


class Setup(NamedTuple):
    """The first thing that a child is sent."""

    preparations: list[bytes]  # pickled functions, each of which gives a context manager's maker
    warm_up: list[str]  # modules


class Request(NamedTuple):
    module: str
    qualified_name: str
    task_name: str
    payload: Any
    facts: TaskFacts
    variables: list[tuple[str, str, bytes]] = []  # noqa: RUF012 -- a module, a name and a pickle
    levels: dict[str, int] = {}  # noqa: RUF012 -- of the loggers

    @classmethod
    def to_call(
        cls, function: Callable[..., Any], task_name: str, payload: Any, facts: TaskFacts
    ) -> "Request":
        return cls(function.__module__, function.__qualname__, task_name, payload, facts)


class Stopping(NamedTuple):
    """The node is."""


class Ready(NamedTuple):
    """The child has imported what it needs, and its task begins now."""


class Progress(NamedTuple):
    value: Any


class Question(NamedTuple):
    """A coroutine of the task's line. The node sends back what that gives, as an `Answer`."""

    method: str
    args: tuple[Any, ...]


class Answer(NamedTuple):
    value: Any


class Logged(NamedTuple):
    fields: dict[str, Any]

    def hand_on(self) -> None:
        record = logging.makeLogRecord(self.fields)
        logger = logging.getLogger(None if record.name == "root" else record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


class Returned(NamedTuple):
    result: Any  # as JSON


class Raised(NamedTuple):
    pickled: bytes | None
    classes: list[bytes]  # pickled: those that it is an instance of, nearest first
    description: tuple[str, str, str]
    traceback: str


def pickled_or_none(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # which may be anything that a `__reduce__` raises
        return None
