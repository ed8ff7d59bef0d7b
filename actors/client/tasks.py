"""The part of `system.backlog` that shows and cancels single tasks."""

import builtins
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ...messages import (
    ActorStopped,
    AskTimeout,
    InvalidValue,
    QueueMinute,
    TaskInfo,
    TaskNotFound,
    TaskPage,
    checks,
)
from ...messages.instants import from_us, to_us
from ...messages.queues import TaskState
from ...stores.contract import text
from ...stores.contract.scope import Scope
from ...stores.contract.store import Store
from ...stores.contract.tasks import HISTORY_US, MINUTE_US, Cancelled, Place, State, TaskRow
from ..runtime.ref import TIMEOUT
from ..runtime.twins import HasTwins, twin
from ..runtime.waits import Reply
from .arguments import scope_of
from .batches import split_error, task_fields
from .link import StoreLink

_EVERYWHERE = (Place.QUEUED, Place.KEPT, Place.DEAD)  # in the order in which tasks move
_PLACES = {
    State.WAITING: Place.QUEUED,
    State.RETRYING: Place.QUEUED,
    State.RUNNING: Place.LEASED,
    State.DONE: Place.KEPT,
    State.CANCELLED: Place.KEPT,
    State.DEAD: Place.DEAD,
}
_ENDS = (State.DONE, State.DEAD, State.CANCELLED)
_CALLS_A_PAGE = 64  # after which a page ends, however short
_FIRST_LOOK, _LONGEST_PAUSE = 0.005, 0.25  # seconds between the looks of `wait`


class TaskCalls(HasTwins):
    _link: StoreLink

    @twin
    async def get(self, queue: str, key: str, id: str, *, tenant: str = "") -> TaskInfo | None:
        """The task of that `queue`, `key`, `id` and `tenant`, or None.

        One that is done or cancelled is found only for the queue's `keep_done`.
        """
        wanted = _Wanted(queue, tenant, key, id)
        row = await self._link.calls.read(wanted.find)
        return row and _info(queue, row)

    @twin
    async def wait(
        self,
        queue: str,
        key: str,
        id: str,
        *,
        tenant: str = "",
        timeout: checks.Duration | None = TIMEOUT,
    ) -> TaskInfo:
        """Like `get`, once the task of that `queue`, `key`, `id` and `tenant` has ended.

        Its state is then "done", "dead" or "cancelled".

        Raises:
            InvalidValue: The queue has no `keep_done`, so nothing would tell how the task ended.
            TaskNotFound: There is no such task.
            AskTimeout: It has not ended within `timeout`.
            ActorStopped: This system has stopped meanwhile.
        """
        wanted, patience = _Wanted(queue, tenant, key, id), checks.timeout(timeout)
        calls, scheduler = self._link.calls, self._link.scheduler
        deadline = scheduler.monotonic() + (checks.MAX_SECONDS if patience is None else patience)
        settings = await calls.quick(lambda store: store.queues.settings(wanted.queue))
        if not settings.keep_done:
            raise InvalidValue(
                f"to wait for a task, first call configure({queue!r}, keep_done=...)"
            )
        pause, was_open = _FIRST_LOOK, not calls.closed
        while (row := await calls.read(wanted.find)) and row.state not in _ENDS:
            if (left := deadline - scheduler.monotonic()) <= 0:
                raise AskTimeout(f"task {id!r} is still {row.state.value} after {patience} s")
            await scheduler.answered(Reply(), min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE, settings.keep_done / 4e6)
            if was_open and calls.closed:
                raise ActorStopped(f"this system stopped before task {id!r} ended")
        if row is None:
            raise TaskNotFound(f"key {key!r} of queue {queue!r} has no task {id!r}")
        return _info(queue, row)

    @twin
    async def cancel(self, queue: str, key: str, id: str, *, tenant: str = "") -> bool:
        """Cancel the task of that `queue`, `key`, `id` and `tenant`.

        Returns whether it was still to end. If it is running, `batch.lost` turns true within about
        a second, and the batch's unfinished tasks go back with no attempt spent.
        """
        wanted = _Wanted(queue, tenant, key, id)
        row = await self._link.calls.read(lambda store: wanted.find(store, queued_only=True))
        if row is None:
            return False
        where = (wanted.queue, row.key, row.position)
        result = await self._link.calls.quick(lambda store: store.tasks.cancel(*where))
        return result is not Cancelled.TOO_LATE

    @twin
    async def history(
        self, queue: str, *, since: datetime | None = None
    ) -> builtins.list[QueueMinute]:
        """The minutes in which anything happened in a `queue`, oldest first.

        They begin with the one that `since` lies in, and go back seven days at most.
        """
        name = text.stored_name("queue", queue)
        first = self._link.clock.time_ns() // 1000 - HISTORY_US
        if since is not None:
            first = max(first, to_us(checks.instant("since", since)))
        minutes = await self._link.calls.read(
            lambda store: store.tasks.history(name, first // MINUTE_US)
        )
        return [
            QueueMinute(from_us(number * MINUTE_US), *rest) for number, *rest in sorted(minutes)
        ]

    @twin
    async def list(
        self,
        queue: str,
        *,
        state: TaskState | None = None,
        tenant: str | None = None,
        key: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> TaskPage:
        """A page of a `queue`'s tasks. A key's unfinished ones are in order, and keys are in none.

        A page may be short, or empty, and still have a `next`. It is no snapshot: a task that
        moves on between two pages may show on both.

        Args:
            state: Only the tasks in this state.
            tenant: Only this tenant's.
            key: Only this key's. Without `tenant`, that is the default tenant's key.
            after: The `next` of the page before.
            limit: The most on a page, up to 1,000.
        """
        name, scope = text.stored_name("queue", queue), scope_of(queue, key, tenant)
        wanted = state and State(checks.choice("state", state, [each.value for each in State]))
        places = _EVERYWHERE if state is None else (_PLACES[State(state)],)
        checks.whole("limit", limit, most=1000)

        def page(store: Store) -> TaskPage:
            rows: builtins.list[TaskRow] = []
            index, cursor = (0, None) if after is None else json.loads(after)
            for _ in range(_CALLS_A_PAGE):
                found, cursor = store.tasks.page(
                    name, places[index], scope, None, cursor, limit - len(rows)
                )
                rows += (row for row in found if wanted in (None, row.state))
                index += cursor is None
                if index == len(places) or len(rows) == limit:
                    break
            following = None if index == len(places) else json.dumps([index, cursor])
            return TaskPage(tuple(_info(queue, row) for row in rows), following)

        try:
            return await self._link.calls.read(page)
        except (ValueError, TypeError, LookupError, RecursionError):
            if after is None:
                raise
            raise InvalidValue(
                "after must be the `next` of an earlier page of this listing"
            ) from None


class _Wanted:
    """One task, by its stored names."""

    def __init__(self, queue: str, tenant: str, key: str, id: str) -> None:
        self.queue = text.stored_name("queue", queue)
        self._scope: Scope = scope_of(queue, checks.name("key", key), checks.name("tenant", tenant))
        self._id = text.stored_name("id", id)

    def find(self, store: Store, *, queued_only: bool = False) -> TaskRow | None:
        """Of several that have had this id, the one that is queued, or else the latest."""
        if queued := self._id and next(self._rows(store, Place.QUEUED), None):
            return queued
        ended = (row for place in (Place.KEPT, Place.DEAD) for row in self._rows(store, place))
        return (
            max(ended, key=lambda row: row.set_at, default=None)
            if self._id and not queued_only
            else None
        )

    def _rows(self, store: Store, place: Place) -> Iterator[TaskRow]:
        cursor: Any = ()
        while cursor is not None:
            rows, cursor = store.tasks.page(self.queue, place, self._scope, self._id, cursor, 100)
            yield from rows


def _info(queue: str, row: TaskRow) -> TaskInfo:
    tenant, key = text.split_key(row.key)
    error, traceback = (None, None) if row.error is None else split_error(row.error)
    fields = task_fields(row.set_at, row.due_at, row.body, "damaged")
    fields["progress"] = row.progress and text.load_or_bytes(row.progress)
    return TaskInfo(
        **fields,
        queue=queue,
        tenant=tenant,
        key=key,
        state=row.state.value,
        priority=row.priority,
        attempts=row.attempts,
        error=error,
        traceback=traceback,
        result=row.result and text.load_or_bytes(row.result),
    )
