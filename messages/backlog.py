"""Backlog entries: to publish, as claimed, and as dead letters."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, overload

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
    headers: Mapping[str, str] | None = attrs.field(default=None, kw_only=True, hash=False)


@attrs.frozen(weakref_slot=False)
class Task:
    """A published entry, or a timer that has fired.

    Attributes:
        id: The same over all attempts, so a handler can use it to skip what it has done.
        kind: As published, or the timer's name.
        payload: As published or set.
        seq: As published, or None.
        headers: As published or set, with those of the middleware.
        progress: What an earlier attempt last gave to `batch.progress`, or None.
    """

    id: str
    kind: str
    payload: Any = attrs.field(hash=False)
    seq: int | None
    set_at_unix_us: int
    due_at_unix_us: int
    headers: dict[str, str] = attrs.field(factory=dict, kw_only=True, hash=False)  # pyright: ignore[reportUnknownVariableType]
    progress: Any = attrs.field(default=None, kw_only=True, hash=False)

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
    """A task that ran out of attempts, or gave up. If it can't be decoded, `payload` is its bytes.

    `traceback` is the last 8,000 characters of that of its last failure, if that had one.
    """

    queue: str
    tenant: str
    key: str
    attempts: int
    error: str
    died_at: datetime
    traceback: str | None = attrs.field(default=None, kw_only=True, hash=False)


@attrs.frozen
class DeadGroup:
    """The `count` dead letters of a queue that have the same `error`."""

    error: str
    count: int
    first_died_at: datetime
    last_died_at: datetime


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

    @property
    def stopping(self) -> bool:
        """Whether the node or the worker is shutting down. The lease still holds.

        A long handler should then note its progress, and raise `RetryAfter(0)`.
        """
        return self._claim is not None and self._claim.options.is_stopping()

    def done(self, task: Task, *, result: Any = None) -> None:
        """Mark a `task` as finished, so that it is not retried if a later one fails.

        The store has that within about a second. `result` is any JSON value of up to 1 MiB, and is
        kept for the queue's `keep_done`.

        Raises:
            InvalidValue: The task is not of this batch, or the result is too big.
            InvalidType: The result is not JSON.
        """
        index = self._index_of(task)
        if self._claim is not None:
            self._claim.note_result(index, result)
        self._finished += (task,)
        if self._claim is not None:
            self._claim.note_change()

    def progress(self, task: Task, value: Any) -> None:
        """Note how far a `task` is, as any JSON `value` of up to 64 KiB.

        The store has it within about a second, for `backlog.get` and for a later attempt's
        `task.progress`.

        Raises:
            InvalidValue: The task is not of this batch, or the value is too big.
            InvalidType: The value is not JSON.
        """
        index = self._index_of(task)
        if self._claim is not None:
            self._claim.note_progress(index, value)

    def _index_of(self, task: Task) -> int:
        for index, each in enumerate(self.tasks):  # an equal one may have been published twice
            if each is task:
                return index
        if task not in self.tasks:
            raise InvalidValue(f"task {getattr(task, 'id', task)!r} is not of this batch")
        return self.tasks.index(task)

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
class Work:
    """What a middleware is about to be around.

    Attributes:
        name: The batch's queue, the spot's id, the actor's name, or the id of the captured item.
        batch: Only for the kind "batch".
        headers: For a spot's message, those that its sender's middleware has added.
    """

    kind: Literal["batch", "spot", "actor", "capture"]
    name: str
    batch: Batch | None = None
    headers: Mapping[str, str] = attrs.field(factory=dict[str, str], kw_only=True, hash=False)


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
    oldest_task_age: float = attrs.field(default=0.0, kw_only=True)
