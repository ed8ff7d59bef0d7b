"""What every store does to show single tasks. The conventions are those of `contract`."""

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple, Protocol

from .scope import Scope

MINUTE_US = 60_000_000
HISTORY_US = 7 * 86_400_000_000
ROWS_A_PAGE = 1000  # that one call looks at


class Place(IntEnum):
    QUEUED = 0
    LEASED = 1  # those of the queued that are in a batch
    KEPT = 2
    DEAD = 3


class State(Enum):
    WAITING = "waiting"
    RUNNING = "running"
    RETRYING = "retrying"
    DONE = "done"
    DEAD = "dead"
    CANCELLED = "cancelled"


class TaskRow(NamedTuple):
    key: str
    position: int  # while it is queued
    set_at: int
    due_at: int
    priority: int
    body: str  # with its id
    state: State
    attempts: int
    error: str | None = None
    progress: str | None = None
    result: str | None = None


class TaskRows(NamedTuple):
    rows: list[TaskRow]
    after: Any  # JSON, for the next call; None at the end


class Minute(NamedTuple):
    number: int  # since 1970
    published: int
    done: int
    failed: int
    dead: int


class Cancelled(IntEnum):
    TOO_LATE = 0
    WAITING = 1
    LEASED = 2


class Finished(NamedTuple):
    """A task that was done under a lease which had been taken over by then."""

    position: int
    id: str
    set_at: int
    result: str | None


class KeyProgress(NamedTuple):
    """The fields of a key that say how far its entries are. See `backlog_model.Key`."""

    attempt: int
    held: int
    singly: int
    is_leased: bool

    def of_entry(self, index: int, *, untried: bool) -> tuple[State, int]:
        """Its state, and how many attempts it has had."""
        attempts = (
            self.attempt if index < max(self.held, 1) else index < self.singly and not untried
        )
        if self.is_leased and index < self.held:
            return State.RUNNING, attempts
        return State.RETRYING if attempts else State.WAITING, int(attempts)


class TaskStore(Protocol):
    def page(
        self, queue: str, place: Place, scope: Scope, id: str | None, after: Any, limit: int
    ) -> TaskRows:
        """Up to `limit` tasks, and maybe none although more follow. A key's are in order while
        they are queued. An `id` comes with a key. Raises `ValueError` for a strange `after`.
        """
        ...

    def cancel(self, queue: str, key: str, position: int) -> Cancelled: ...

    def finish(self, queue: str, key: str, task: Finished) -> bool:
        """End it as done, in the way that `cancel` would end it, or in place of its dead letter.

        Returns False if it has gone in any other way.
        """
        ...

    def cancelled_leases(self, queue: str, lane: int) -> Sequence[tuple[str, int]]:
        """The key and fence of each batch that has a cancelled task."""
        ...

    def history(self, queue: str, first: int) -> list[Minute]:
        """From that minute on, those in which something happened, in any order."""
        ...

    def tidy(self) -> int | None:
        """Remove some of what is no longer kept. Returns how long until more can go."""
        ...
