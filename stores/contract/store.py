"""What every store does. Each method is one atomic step for each key that it touches.

Names are in their stored form (see `text`), and `key` is the tenant and the key joined by a tab.
Times are microseconds on the store's clock. A method raises `StoreError` or one of its kinds.

The caller divides what it writes into `steps`. Where only the store knows the sizes, it does so
itself: it stops early and says so, or gives an iterator that takes a step at a time.

A call that fails may have acted, and may yet. One that sets or cancels a timer, publishes, steers a
queue or posts to a spot must land before its sender's next call or never, or it could undo what was
confirmed later. All others carry a fence or an epoch, and may land at any time.

`backlog_model.py` has the backlog's rules, and docs/architecture.md says how a store is added.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from ...messages import StoreError, StoreMismatch
from ..rules.limits import QueueStore
from .cluster import NodeStore, SpotStore
from .feeds import FeedStore
from .records import RecordStore
from .scope import Scope
from .tasks import TaskStore

FORMAT = 2
LAST_US = 7_258_118_400_000_000  # the year 2200; Redis' scores are exact up to 2255
SHARED_US = 86_400_000_000  # after an upgrade, for which format-1 processes can do all they could
DEDUPLICATE_US = 600_000_000
PRIORITY_LOOKAHEAD = 64  # entries that set a key's priority after a batch: see `backlog_model`
CRASHED = "its lease ran out on a last attempt that ran alone: the process probably died"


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
    payload: str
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
    payload: str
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
        """Move due timers to the backlog. A repeating one adds no entry while its last waits."""
        ...

    def load(self, timers: Sequence[StoredTimer]) -> None:
        """Store them just as they are."""

    def overdue_by(self) -> int: ...
    def counts(self) -> TimerCounts: ...

    def purge(self, scope: Scope) -> Iterator[int]:
        """Yields how many went in each step. The scope has a tenant."""
        ...


class NewEntry(NamedTuple):
    queue: str
    key: str
    priority: int
    body: str  # id, kind, seq and payload, joined by tabs
    unique: str | None  # the caller's own id, to deduplicate by


class ClaimedEntry(NamedTuple):
    """A fired timer's body has no id. That is its position in hex, a dash and the lane."""

    position: int
    set_at: int
    due_at: int
    body: str


class Claim(NamedTuple):
    key: str
    lane: int
    fence: int
    attempt: int
    crashed: bool  # the attempt before ended by its lease running out
    entries: Sequence[ClaimedEntry]
    progress: Mapping[int, str] | None = None  # by position


class Claimed(NamedTuple):
    claims: list[Claim]
    wait: int | None  # until another claim could find something
    buried: list[str]  # keys whose first entry was found to have killed its process
    trouble: StoreError | None = None  # a part of the store could not be asked
    start_within: int | None = None  # see `Settings`


class Action(IntEnum):
    ACK_ALL = 0
    ACK = 1  # remove `done`; the lease goes on while the batch has more
    BURY = 2  # the same, to the dead letters
    FAIL = 3  # remove `done`; the rest are retried singly, after `delay`
    RELEASE = 4  # give the attempt back; claimable after `delay`
    TOUCH = 5  # remove `done`; the lease ends `delay` from now, even if all are done
    ISOLATE = 6  # the same, and if it runs out, the entry is to blame
    ABANDON = 7  # remove `done`; if the lease runs out, the attempt is given back
    GIVE_UP = 8  # remove `done`; bury a single other, or give the attempt back and try them singly


class Settlement(NamedTuple):
    key: str
    fence: int
    action: Action
    done: Sequence[int] = ()  # positions
    delay: int = 0
    error: str = ""  # and after a tab, its traceback
    progress: Mapping[int, str] | None = None  # JSON, by position
    results: Mapping[int, str] | None = None  # of those that are done


class DeadEntry(NamedTuple):
    ref: tuple[int, int]  # rises with the time of death
    key: str
    set_at: int
    due_at: int
    died_at: int
    attempts: int
    error: str
    body: str
    priority: int


class Death(NamedTuple):
    at: int
    attempts: int
    error: str


class KeptEntry(NamedTuple):
    """As exported, with the id in its body."""

    queue: str
    key: str
    priority: int
    set_at: int
    due_at: int
    body: str
    death: Death | None = None
    unique: str = ""


class QueueCounts(NamedTuple):
    depth: int
    leased: int
    dead: int
    oldest_age: int  # of a ready key's wait
    oldest_task_age: int


class Purged(NamedTuple):
    entries: int
    claimed_ago: int | None  # of the newest lease that was revoked


class BacklogStore(Protocol):
    def publish(self, entries: Sequence[NewEntry]) -> None: ...

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        """Lease up to `keys` keys: those whose lease ran out, then by priority and waiting.

        It obeys the queue's `Settings`, and ends at `CLAIM_BYTES`, even within a key's batch.
        It may take fewer than it could, or none, and then says that there is no need to wait.
        """
        ...

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> list[int | None]:
        """For each, the entries that its key still has, or None if the fence is stale.

        All must be of one lane, and of different keys. A lease that a purge has revoked is stale,
        and still counts for a running limit until a settlement ends it or it runs out.
        """
        ...

    def dead(self, queue: str, scope: Scope) -> Iterator[DeadEntry]:
        """Oldest first."""
        ...

    def remove_dead(self, queue: str, refs: Sequence[tuple[int, int]], *, retry: bool) -> int:
        """With `retry`, they go to the back of their keys."""
        ...

    def entries(self) -> Iterator[KeptEntry]:
        """Those of all queues, each key's in order."""
        ...

    def load(self, entries: Sequence[KeptEntry]) -> int:
        """Like `publish`, with their times, and the dead as dead letters. Counts those added."""
        ...

    def queues(self) -> list[str]:
        """Those that have entries, dead letters or kept tasks."""
        ...

    def counts(self) -> dict[str, QueueCounts]: ...

    def tenants(self, queue: str, limit: int) -> list[tuple[str, int]]:
        """Those that have the most entries, with how many. Equal ones are in order of name."""
        ...

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        """Remove entries with their leases, and kept tasks. The scope has a tenant."""
        ...


class Cancel(NamedTuple):
    queue: str
    key: str
    name: str


class Numbered(NamedTuple):
    number: int
    call: NewTimer | NewEntry | Cancel


class RelayStore(Protocol):
    """Calls of an outbox or a spot. They take effect once, however often they come."""

    def now(self) -> int: ...

    def apply(self, sender: str, calls: Sequence[Numbered], valid_until: int) -> None:
        """A step of them, in order. If it raises, some may have taken effect.

        Past `valid_until` it raises `StoreUnavailable`: see `relayed`.
        """

    def retire(self, lane: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        """Each sender is done up to that number. Unless more follow, its receipt lasts `keep`."""


class Offloaded(Protocol):
    """An awaited call, in two parts, so that the calls of many callers can share one sync."""

    def run(self) -> None: ...

    def report(self, error: StoreError | None) -> None:
        """Tell the callers its outcome, or the error with which the sync has failed."""


class Store(Protocol):
    """Making one does no I/O. It connects on first use, and any thread may call it."""

    @property
    def timers(self) -> TimerStore: ...
    @property
    def backlog(self) -> BacklogStore: ...
    @property
    def queues(self) -> QueueStore: ...
    @property
    def tasks(self) -> TaskStore: ...
    @property
    def nodes(self) -> NodeStore: ...
    @property
    def spots(self) -> SpotStore: ...
    @property
    def feeds(self) -> FeedStore: ...
    @property
    def records(self) -> RecordStore: ...
    @property
    def relayed(self) -> RelayStore: ...

    @property
    def lanes(self) -> int: ...

    def lane(self, queue: str, key: str) -> int:
        """Writes to the keys of one lane go to one server, in one call."""
        ...

    @property
    def troubled(self) -> bool:
        """Whether what it has seen so far gives a reason to `probe`. This does no I/O."""
        ...

    @property
    def times_emptied(self) -> int:
        """How often it has seen a part of the store come back empty. This does no I/O."""
        ...

    def probe(self) -> None:
        """Try a write. Raises if that is refused, or if the store has lost what it held."""

    def listen(self) -> None:
        """From now on, also hear of what other processes do. This is a best effort."""

    def offload(self, job: Offloaded) -> bool:
        """Run an awaiting caller's job on the store's own thread. False if any thread will do."""
        ...

    def close(self) -> None: ...


def check_recorded(where: object, format: object, shards: object, wanted_shards: int) -> None:
    if str(format) not in map(str, range(1, FORMAT + 1)):
        raise StoreMismatch(
            f"{where} has format {format}, and this Tickwright reads up to {FORMAT}: upgrade it"
        )
    if str(shards) != str(wanted_shards):
        raise StoreMismatch(
            f"{where} was made with {shards} shards, not {wanted_shards}: "
            f"put shards={shards} in its URL"
        )
