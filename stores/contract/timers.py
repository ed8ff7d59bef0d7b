"""What every store does for durable timers. The conventions are those of `store.py`."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from .scope import Scope

LAST_US = 7_258_118_400_000_000  # the year 2200; Redis' scores are exact up to 2255


class IfExists(IntEnum):
    REPLACE = 0
    KEEP = 1
    EARLIER = 2
    # These keep the old due time and `set_at` if the period and the cron are the same, and if:
    UPDATE = 3  # it repeats, or was set with the same delay
    UPDATE_AT = 4  # the new due time is the old one, or an earlier beat of it


class NewTimer(NamedTuple):
    queue: str
    key: str
    name: str
    if_exists: int
    priority: int
    content: str  # its payload and headers: see `text.content_of`
    relative: bool  # `due` counts from now
    due: int
    max_wait: int | None
    every: int | None
    cron: str | None
    ago: int = 0  # it counts as set so long before now, as it has waited in an outbox


class StoredTimer(NamedTuple):
    """The first four fields are the order of a listing."""

    due: int
    queue: str
    key: str
    name: str
    set_at: int
    priority: int
    every: int | None
    cron: str | None
    content: str
    first_set_at: int


class Fired(NamedTuple):
    fired: int
    wait: int | None  # until the shard's next timer: 0 or less if more are due
    now: int
    left: int = 0  # of the limit, if the step was full before that was reached


class TimerCounts(NamedTuple):
    waiting: int
    overdue: int
    latest_by: int  # how long the oldest is overdue


class TimerStore(Protocol):
    shards: int  # that are scanned apart

    def set(self, timers: Sequence[NewTimer]) -> int:
        """Returns how many were stored, rather than giving way to one that exists."""
        ...

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None: ...
    def cancel(self, queue: str, key: str, name: str) -> bool: ...
    def flush(self, queue: str, key: str, name: str) -> bool: ...

    def scan(
        self,
        scope: Scope,
        after: tuple[int, str, str, str] | None,
        expected: int,
        shard: int | None = None,
    ) -> Iterator[StoredTimer]:
        """In the order of a listing. `expected` is about how many the caller will take."""
        ...

    def move(self, timer: StoredTimer, due: int) -> None:
        """Change its due time, unless that has changed since it was read."""

    def fire(self, shard: int, limit: int) -> Fired:
        """Move due timers to the backlog. A repeating one adds no task while its last waits."""
        ...

    def load(self, timers: Sequence[StoredTimer]) -> None:
        """Store them just as they are."""

    def overdue_by(self) -> int: ...
    def counts(self) -> TimerCounts: ...

    def purge(self, scope: Scope) -> Iterator[int]:
        """Yields how many went in each step. The scope has a tenant."""
        ...
