"""What the shared code needs of a database.

Its SQL is PostgreSQL's, as far as `sqlite/dialect.py` can translate it. A value is `%(name)s`, and
`%(now)s` is the store's time. Content goes in as bytes, so that damaged bytes are kept, and comes
out as text. Rows are locked in this order, and within a table by their keys: a receipt, timers,
seen ids, a queue's lock, keys, ended tasks, history.

PostgreSQL's planner is told to use an index for everything, and each statement is written for one.
So rows are matched with a list by `= ANY`, or by the methods below, and never by a join.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ..contract.journals import Addition, Taken
from ..contract.steps import STEP_BYTES
from ..contract.wakeups import WakeUp

T = TypeVar("T")
Row = Sequence[Any]
Rows = Sequence[Mapping[str, Any]]  # each with the same names


class Answer(Protocol):
    """To look at it sends all that has been asked so far."""

    @property
    def rows(self) -> list[Row]: ...

    @property
    def count(self) -> int:
        """Of the rows that it has changed."""
        ...

    @property
    def column(self) -> list[Any]: ...

    @property
    def value(self) -> Any:
        """The first column of the only row, or None."""


class Step(NamedTuple):
    """Read rows only until the sizes of these columns have used up the room."""

    columns: Sequence[str]
    room: int = STEP_BYTES


class Transaction(Protocol):
    @property
    def now(self) -> int: ...

    def ask(self, sql: str, **values: Any) -> Answer: ...

    def ask_prepared(self, sql: str, **values: Any) -> Answer:
        """For a frequent one whose plan stays good for any values, however the tables grow."""
        ...

    def ask_step(self, sql: str, step: Step, /, **values: Any) -> list[Row]:
        """The first rows of a query with a LIMIT. No other row's content is read."""
        ...

    def each(
        self, sql: str, given: Rows, step: Step | None = None, /, **values: Any
    ) -> list[list[Row]]:
        """The rows of a query, for each set of `given` values, none of which is None.

        Where a `step` ends, the last list may be incomplete, and the following are left out.
        """
        ...

    def insert(self, table: str, rows: Rows, otherwise: str = "") -> None:
        """In their order. `otherwise` is what follows, such as ON CONFLICT."""

    def update(self, table: str, key: Sequence[str], rows: Rows) -> None:
        """Set the other columns of the rows that have these values of the primary `key`."""

    def delete(self, table: str, rows: Rows) -> None:
        """Each has the columns of the primary key."""

    def numbers(self, count: int) -> Sequence[int]:
        """Rising, above all so far, and never far below the time."""
        ...

    def next_fence(self) -> Callable[[], int]:
        """A function, so that the fence needs no round trip of its own."""
        ...

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Until the transaction ends. The statements after it see all that its last holder did."""

    def waive_durability(self) -> None:
        """Nobody relies on this transaction being kept through a crash."""

    def wake(self, wakeup: WakeUp) -> None:
        """Once it has committed."""


class Database(Protocol):
    """Each method calls `work`, and may have to call it again."""

    @property
    def has_dead_rows(self) -> bool:
        """Whether a search must pass over rows that were deleted: see `frontier.py`."""
        ...

    def peek(self, work: Callable[[Transaction], T], /) -> T:
        """For a quick read. Each statement may see the store anew."""
        ...

    def read(self, work: Callable[[Transaction], T], /) -> T:
        """For a read of up to a step. It holds up no writer."""
        ...

    def count(self, work: Callable[[Transaction], T], /) -> T:
        """For a read of a whole table. It holds up no other read."""
        ...

    def read_locked(self, work: Callable[[Transaction], T], /) -> T:
        """For a read that calls `lock`."""
        ...

    def write(
        self, work: Callable[[Transaction], T], /, *, sync: bool = True, may_land_late: bool = False
    ) -> T:
        """As one transaction. Without `sync` a power cut may undo it, so it confirms nothing.

        Unless it `may_land_late`, it lands before this store's next call or never.
        """
        ...

    def sync(self) -> None:
        """From now on, no power cut undoes what has been read."""


class HotStatements(Protocol):
    """What each database does in its own words, as all work passes through it. It is a module."""

    def see(self, transaction: Any, digests: Sequence[bytes], /) -> Callable[[], Collection[bytes]]:
        """Remember these ids for `DEDUPLICATE_US`. The function gives those that were not known."""
        ...

    def append(self, transaction: Any, tasks: Sequence["Appended"], /) -> None:
        """As `rules.published`. A sorted queue's new keys get their tenants, which become stale."""

    def acknowledge(
        self, transaction: Any, queue: str, fences: Mapping[str, int], keep: int, /
    ) -> list[str]:
        """As `EditedBacklog._acknowledge`. It also reads the queue's `keep_done`."""
        ...

    def add_steps(self, transaction: Any, additions: Sequence[Addition], /) -> Callable[[], Taken]:
        """As `JournalStore.add`, for ASCII texts that all have a fence."""
        ...

    def lock_timers(self, transaction: Any, which: Iterable[tuple[str, str, str]], /) -> None:
        """For a transaction that changes them in several statements."""


class Appended(NamedTuple):
    """The times are None for now."""

    queue: str
    key: str
    priority: int
    id: str
    content: str
    set_at: int | None = None
    due_at: int | None = None
    notes: str | None = None
    repeats: str | None = None  # the name of the repeating timer that it came from
