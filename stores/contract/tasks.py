"""A task's record, and what every store does to show single tasks.

The conventions are those of `store.py`. An id names one task of its key.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple, Protocol

from .notes import NO_NOTES, Cause, Notes
from .scope import Scope

MINUTE_US = 60_000_000
MOST_PUT_OFF = 20_000
BACKOFF_HORIZON_US = 120 * MINUTE_US  # twice the longest backoff
HISTORY_US = 7 * 86_400_000_000


class State(Enum):
    WAITING = "waiting"
    RUNNING = "running"
    RETRYING = "retrying"
    DONE = "done"
    DEAD = "dead"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self in (State.DONE, State.DEAD, State.CANCELLED)


class Hold(NamedTuple):
    """What keeps a queued task from being claimed, as far as its key tells."""

    is_behind: bool = False  # an earlier task, or a dead letter
    cause: Cause | None = None  # for which it is put off
    until: int | None = None


class TaskRecord(NamedTuple):
    """All that is known of a task, from its publish until it is forgotten."""

    queue: str
    key: str
    id: str
    priority: int
    set_at: int
    due_at: int
    content: str  # its kind, its seq and `text.content_of`, joined by tabs
    notes: Notes = NO_NOTES
    state: State = State.WAITING
    attempts: int = 0
    ended_at: int | None = None
    kept_until: int | None = None  # if it is done or cancelled
    hold: Hold = Hold()


class Listing(Enum):
    QUEUED = "queued"
    LEASED = "leased"  # those of the queued that are in a batch
    KEPT = "kept"
    DEAD = "dead"


class TaskRecords(NamedTuple):
    records: list[TaskRecord]
    after: Any  # JSON, for the next call; None at the end


class Minute(NamedTuple):
    number: int  # since 1970
    published: int
    done: int
    failed: int
    dead: int


class TaskStore(Protocol):
    def get(self, queue: str, key: str, id: str) -> TaskRecord | None: ...

    def page(
        self, queue: str, listing: Listing, scope: Scope, after: Any, limit: int
    ) -> TaskRecords:
        """Up to `limit` tasks, and maybe none although more follow. A key's are in order while
        they are queued. Raises `ValueError` for a strange `after`.
        """
        ...

    def failing(self, queue: str, limit: int) -> list[TaskRecord]:
        """Up to `limit` tasks that wait after a failed attempt, their own or a step's.

        It looks at the `MOST_PUT_OFF` keys whose waits end first, and within `BACKOFF_HORIZON_US`.
        """
        ...

    def dead(self, queue: str, scope: Scope) -> Iterator[TaskRecord]:
        """Oldest first."""
        ...

    def history(self, queue: str, first: int) -> list[Minute]:
        """From that minute on, those in which something happened, in any order."""
        ...

    def tidy(self) -> int | None:
        """Remove some of what is no longer kept. Returns how long until more can go."""
        ...
