"""What every store does to queue, claim and end tasks. The conventions are those of `store.py`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple, Protocol

from ...messages import StoreError
from .notes import Cause
from .scope import Scope
from .tasks import TaskRecord

DEDUPLICATE_US = 600_000_000  # for which an id that its publisher gave is remembered at least
CRASHED = "its lease ran out on a last attempt that ran alone: the process probably died"


class TaskName(NamedTuple):
    """Within a queue."""

    key: str
    id: str


class NewTask(NamedTuple):
    queue: str
    key: str
    priority: int
    id: str
    content: str  # as in a `TaskRecord`
    may_repeat: bool = False  # its id is the caller's own, and adds nothing if the key knows it


# Its id, when it was set and when it was due, and its content. A drain makes one for each task.
ClaimedTask = tuple[str, int, int, str]


class Claim(NamedTuple):
    key: str
    fence: int
    attempt: int
    crashed: bool  # the attempt before ended by its lease running out
    tasks: Sequence[ClaimedTask]
    progress: Mapping[str, str] | None = None  # by id. It is None only if no task has notes.


class Wanted(NamedTuple):
    """What a claim asks for."""

    queue: str
    key: str | None
    keys: int  # at most
    limit: int  # of a batch
    lease: int
    node: str = ""
    after: Mapping[str, int] | None = None  # fences to `acknowledge` first, in one call if it can
    keep: int = 0  # of that `acknowledge`


class Claimed(NamedTuple):
    claims: list[Claim]
    wait: int | None  # until another claim could find something
    buried: list[TaskName]  # that were found to have killed their process
    trouble: StoreError | None = None  # a part of the store could not be asked
    start_within: int | None = None  # see `Settings`
    acknowledged: Collection[str] = ()


class Action(IntEnum):
    ACK_ALL = 0
    ACK = 1  # remove `done`; the lease goes on while the batch has more
    BURY = 2  # the same, to the dead letters
    FAIL = 3  # remove `done`; the rest are retried singly, after `delay`
    RELEASE = 4  # give the attempt back; claimable after `delay`
    TOUCH = 5  # remove `done`; the lease ends `delay` from now, even if all are done
    ISOLATE = 6  # the same, and if it runs out, the task is to blame
    ABANDON = 7  # remove `done`; if the lease runs out, the attempt is given back
    GIVE_UP = 8  # remove `done`; bury a single other, or give the attempt back and try them singly
    WAIT = 9  # its one task waits for `delay`, or for what it `waits_for`; its attempts begin anew


class Settlement(NamedTuple):
    key: str
    fence: int
    action: Action
    done: Sequence[str] = ()  # ids
    delay: int = 0
    error: str = ""
    traceback: str | None = None
    progress: Mapping[str, str] | None = None  # JSON, by id
    results: Mapping[str, str] | None = None  # of those that are done
    keep: int = 0  # those that are done, for so long even if their queue keeps them less
    has_journal: bool = False  # or may have
    is_awaited: bool = False  # by another task
    waits_for: tuple[Cause, ...] = ()


class Settled(NamedTuple):
    """With `trouble`, a part of the store could not be asked, and `left` lacks some keys."""

    left: dict[str, int | None]  # the tasks that each key still has, or None for a stale fence
    trouble: StoreError | None = None


class Finished(NamedTuple):
    """A task that was done under a lease which had been taken over by then."""

    id: str
    set_at: int
    result: str | None
    keep: int = 0


class Signalled(NamedTuple):
    text: str  # for the journal


class ChildEnded(NamedTuple):
    text: str
    token: str  # of a gather
    children: int  # that it has started
    slot: int


News = Signalled | ChildEnded


class Remedy(Enum):
    """For a dead letter. With each of these, it no longer holds its key."""

    RETRY = "retry"
    DISCARD = "discard"
    KEEP = "keep"


class QueueCounts(NamedTuple):
    depth: int
    leased: int
    dead: int
    oldest_age: int  # of a ready key's wait
    oldest_task_age: int


class Purged(NamedTuple):
    tasks: int
    claimed_ago: int | None  # of the newest lease that was revoked
    kept: int = 0  # tasks that were done or cancelled


class BacklogStore(Protocol):
    def publish(self, tasks: Sequence[NewTask]) -> None: ...

    def claim(self, wanted: Wanted) -> Claimed:
        """Lease some keys: those whose lease ran out, then by priority and waiting.

        It obeys the queue's `Settings`, and ends at `CLAIM_BYTES`, even within a key's batch.
        It may take fewer than it could, or none, and then says that there is no need to wait.
        """
        ...

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> Settled:
        """All are of different keys. A lease that a purge has revoked is stale, and still counts
        for a running limit until a settlement ends it or it runs out.
        """
        ...

    def acknowledge(self, queue: str, fences: Mapping[str, int], keep: int = 0) -> Collection[str]:
        """A quicker `ACK_ALL`, for batches that nothing special has happened to. Returns the keys
        that it has taken. It may leave any for `settle`, such as those that it can't reach.
        """
        ...

    def cancel(self, queue: str, key: str, id: str, keep: int = 0) -> bool:
        """Returns whether the task was still to end."""
        ...

    def cancel_many(self, queue: str, names: Sequence[TaskName], keep: int) -> None: ...

    def tell(self, queue: str, name: TaskName, news: Sequence[News]) -> bool:
        """Add a step of it to a task's journal, and wake the task if that is what it waits for.

        Returns whether the task is still to end. A dead letter hears only of its children.
        Raises `MailboxFull` if it has had too many signals.
        """
        ...

    def finish(self, queue: str, key: str, task: Finished) -> bool:
        """End it as done, in the way that `cancel` would end it, or in place of its dead letter.

        Returns False if it has gone in any other way.
        """
        ...

    def cancelled_leases(self, queue: str, keys: Iterable[str]) -> Collection[tuple[str, int]]:
        """The key and fence of the batches that have a cancelled task, among these at least."""
        ...

    def remedy(self, queue: str, dead: Sequence[TaskName], remedy: Remedy) -> int:
        """Returns how many were dead letters. A key's that are retried go first, in this order."""
        ...

    def load(self, records: Sequence[TaskRecord]) -> int:
        """Add those whose ids their keys don't know, as they are. Returns how many."""
        ...

    def queues(self) -> list[str]:
        """Those that have any task, queued or ended."""
        ...

    def counts(self) -> dict[str, QueueCounts]: ...

    def tenants(self, queue: str, limit: int) -> list[tuple[str, int]]:
        """Those that have the most tasks, with how many. Equal ones are in order of name."""
        ...

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        """Remove all tasks, with their leases. The kept are not counted. The scope has a tenant."""
        ...
