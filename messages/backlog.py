"""Backlog entries: to publish, as claimed, and as dead letters."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, overload

import attrs

from .errors import InvalidValue
from .instants import from_us


@attrs.frozen
class Entry:
    """The arguments of `system.backlog.publish`, for `publish_many`, which checks them."""

    queue: str
    key: str
    payload: Any = None
    kind: str = attrs.field(default="", kw_only=True)
    seq: int | None = attrs.field(default=None, kw_only=True)
    id: str | None = attrs.field(default=None, kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)
    tenant: str = attrs.field(default="", kw_only=True)


@attrs.frozen(weakref_slot=False)
class Task:
    """A published entry, or a timer that has fired.

    Attributes:
        id: The same over all attempts, so a handler can use it to skip what it has done.
        kind: As published, or the timer's name.
        payload: As published or set.
        seq: As published, or None.
    """

    id: str
    kind: str
    payload: Any = attrs.field(hash=False)
    seq: int | None
    set_at_unix_us: int
    due_at_unix_us: int

    @property
    def set_at(self) -> datetime:
        """When it was published, or its timer was last set."""
        return from_us(self.set_at_unix_us)

    @property
    def due_at(self) -> datetime:
        """When its timer came due. For a published task, the same as `set_at`."""
        return from_us(self.due_at_unix_us)


@attrs.frozen
class DeadTask(Task):
    """A task that ran out of attempts. One that can't be decoded has its bytes as `payload`."""

    queue: str
    tenant: str
    key: str
    attempts: int
    error: str
    died_at: datetime


@attrs.define(eq=False)
class Batch(Sequence[Task]):
    """One key's oldest tasks, under a lease. It is a sequence of `Task`.

    Attributes:
        fence: Rises with each claim of the key. Pass it on, to shut out an earlier holder.
        attempt: Counted from 1.
    """

    queue: str
    tenant: str
    key: str
    fence: int
    attempt: int
    tasks: tuple[Task, ...]
    _lost: bool = False
    _loss_seen: bool = attrs.field(default=False, init=False, repr=False)
    _finished: tuple[Task, ...] = attrs.field(default=(), init=False, repr=False)
    _claim: Any = attrs.field(default=None, init=False, repr=False)  # its terms and its lease

    @property
    def lost(self) -> bool:
        """Whether the lease is gone, the handler's time is up, or its worker has stopped.

        Return then, because the tasks may be running elsewhere. Once a handler has seen it true,
        only the tasks that it marked as `done` count as finished.
        """
        lost = self._lost
        self._loss_seen |= lost
        return lost

    @lost.setter
    def lost(self, lost: bool) -> None:
        self._lost = lost

    def done(self, task: Task) -> None:
        """Mark a `task` as finished, so that it is not retried if a later one fails.

        Raises `InvalidValue` if it is not of this batch.
        """
        if task not in self.tasks:
            raise InvalidValue(f"task {getattr(task, 'id', task)!r} is not of this batch")
        self._finished += (task,)

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | Sequence[Task]:
        return self.tasks[index]


@attrs.frozen
class WorkReport:
    """A `BacklogWorker`'s answer to `Tick`, once the batches that it claimed are settled."""

    batches: int
    tasks: int


@attrs.frozen
class QueueStats:
    """One queue's figures, with ages in seconds.

    `oldest_age` is how long the key that has waited longest has been claimable. `oldest_task_age`
    is how long ago the oldest task came due, whether it waits, runs or is backing off.
    """

    depth: int
    leased_keys: int
    dead: int
    oldest_age: float
    oldest_task_age: float = attrs.field(default=0.0, kw_only=True, eq=False)
