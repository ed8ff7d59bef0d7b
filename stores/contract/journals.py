"""What every store does for workflows. The conventions are those of `store.py`.

A task's journal is a list of texts that only grows, and that goes when the task is forgotten.

An outcome is a copy of a task's record. A store makes one in the very step that ends a task which
another waits for, or that cancels a task which has a journal. It stays until it has been acted on.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from .scope import Scope
from .tasks import TaskRecord

OUTCOMES = "\toutcomes"  # no queue has this name, under which they are announced as work
OUTCOME_LEASE_US = 5_000_000


class Owner(NamedTuple):
    queue: str
    key: str
    id: str


class Addition(NamedTuple):
    """With a `fence`, it is refused if that lease has ended, or its task is cancelled."""

    owner: Owner
    fence: int | None
    text: str
    at: int | None = None  # by default now


Taken = list[int | None]  # for each addition the time, or None if it is refused


class Reading(NamedTuple):
    owner: Owner
    after: int = 0


class Written(NamedTuple):
    number: int  # rises within a journal
    at: int
    text: str


class Page(NamedTuple):
    entries: list[Written]
    has_more: bool
    now: int


class Outcomes(NamedTuple):
    records: dict[int, TaskRecord]  # by number
    wait: int | None  # until there may be others to take


class JournalStore(Protocol):
    def add(self, additions: Sequence[Addition]) -> Taken:
        """All are of one partition, and either all have a fence or none."""
        ...

    def read(self, readings: Sequence[Reading]) -> list[Page]:
        """A step of entries in all. So a page may be empty and have more, but not the first."""
        ...

    def end(self, owner: Owner, kept_until: int) -> None:
        """For a task that has ended without an `Edit`."""

    def owners(self) -> Iterator[Owner]: ...

    def purge(self, scope: Scope) -> Iterator[None]:
        """In steps. The scope has a tenant."""
        ...

    def take_outcomes(self, partition: int) -> Outcomes:
        """A step of them, which no other caller then gets for `OUTCOME_LEASE_US`."""
        ...

    def all_outcomes(self, partition: int) -> Iterator[dict[int, TaskRecord]]:
        """In steps, and also those that have been taken."""
        ...

    def forget_outcomes(self, partition: int, numbers: Sequence[int]) -> None: ...


def read_all(journals: JournalStore, owner: Owner) -> Iterator[Written]:
    after, has_more = 0, True
    while has_more:
        ((entries, has_more, _),) = journals.read([Reading(owner, after)])
        yield from entries
        after = entries[-1].number if entries else after
