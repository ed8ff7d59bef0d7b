"""What a running function task may know and say."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol


class TaskFacts(NamedTuple):
    id: str
    attempt: int
    key: str | None
    tenant: str
    headers: Mapping[str, str]
    last_progress: Any


class TaskLine(Protocol):
    """To the worker, from a thread of its own or from a child process."""

    def is_stopping(self) -> bool: ...
    def is_lost(self) -> bool: ...
    def note_progress(self, value: Any) -> None: ...


class TaskContext:
    """The type of a task's first parameter, which the worker fills in and `bind` leaves out.

    Attributes:
        id: The `id` of its `TaskRef`. It is the same over all attempts.
        attempt: Counted from 1.
        key: As it was enqueued, or None.
        tenant: As it was enqueued.
        headers: As it was enqueued, with those of the middleware.
        last_progress: What this or an earlier attempt last gave to `progress`, or None.
    """

    def __init__(self, facts: TaskFacts, line: TaskLine) -> None:
        self.id, self.attempt, self.key, self.tenant, self.headers, self.last_progress = facts
        self._line = line

    @property
    def stopping(self) -> bool:
        """Whether the node is shutting down. Then note the progress, and raise `RetryAfter(0)`."""
        return self._line.is_stopping()

    @property
    def lost(self) -> bool:
        """Whether it was cancelled, its time is up, or its lease is gone. Return then.

        A task that has seen this true doesn't count as done.
        """
        return self._line.is_lost()

    def progress(self, value: Any) -> None:
        """Note how far it is, as any JSON `value` of up to 64 KiB. It is stored within a second."""
        self._line.note_progress(value)
        self.last_progress = value
