"""The part of `system.backlog` that shows and cancels single tasks."""

from collections.abc import Callable
from datetime import datetime

from ....messages import (
    ActorStopped,
    AskTimeout,
    InvalidValue,
    QueueMinute,
    TaskInfo,
    TaskNotFound,
    checks,
)
from ....messages.instants import from_us, to_us
from ....stores.contract import text
from ....stores.contract.calls import Recipient
from ....stores.contract.store import Store
from ....stores.contract.tasks import HISTORY_US, MINUTE_US, TaskRecord
from ...runtime.supervision.ref import TIMEOUT
from ...runtime.waiting.twins import HasTwins, twin
from ...runtime.waiting.waits import Reply
from ..connection.link import StoreLink
from ..values.stored_tasks import keep_of, task_info, terms_of
from ..workflows.children import deliver_outcomes
from .reasons import explained

_FIRST_LOOK, _LONGEST_PAUSE = 0.005, 0.25  # seconds between the looks of `wait`


class TaskCalls(HasTwins):
    _link: StoreLink

    @twin
    async def get(self, queue: str, key: str, id: str, *, tenant: str = "") -> TaskInfo | None:
        """The task of that `queue`, `key`, `id` and `tenant`, or None.

        One that is done or cancelled is found only for the queue's `keep_done`.
        """
        name = _stored_name(queue, tenant, key, id)

        def read(store: Store) -> TaskInfo | None:
            return (record := store.tasks.get(*name)) and explained(store, [record])[0]

        return await self._link.calls.read(read)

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
        name, patience = _stored_name(queue, tenant, key, id), checks.timeout(timeout)
        settings = await self._link.calls.quick(lambda store: store.queues.settings(name[0]))
        if not settings.keep_done:
            raise InvalidValue(
                f"to wait for a task, first call configure({queue!r}, keep_done=...)"
            )
        row = await watch_until(
            self._link,
            lambda store: store.tasks.get(*name),
            lambda found: found is None or found.state.has_ended,
            timeout,
            id,
            settings.keep_done,
        )
        if row and not row.state.has_ended:
            raise AskTimeout(f"task {id!r} is still {row.state.value} after {patience} s")
        if row is None:
            raise TaskNotFound(f"key {key!r} of queue {queue!r} has no task {id!r}")
        return task_info(row)

    @twin
    async def cancel(self, queue: str, key: str, id: str, *, tenant: str = "") -> bool:
        """Cancel the task of that `queue`, `key`, `id` and `tenant`.

        Returns whether it was still to end. If it is running, `batch.lost` turns true within about
        a second, and the batch's unfinished tasks go back with no attempt spent.
        """
        name = _stored_name(queue, tenant, key, id)

        def cancel(store: Store) -> bool:
            return bool(record := store.tasks.get(*name)) and cancel_record(store, record)

        return await self._link.calls.quick(cancel)

    @twin
    async def history(self, queue: str, *, since: datetime | None = None) -> list[QueueMinute]:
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


def cancel_record(store: Store, record: TaskRecord) -> bool:
    """A function task is kept for a moment at least, or its children would not hear of it."""
    keep = max(terms.keep, 1) if (terms := terms_of(record)) else 0
    was_cancelled = store.backlog.cancel(record.queue, record.key, record.id, keep)
    if was_cancelled and terms and isinstance(terms.reply, Recipient):  # no TaskWorker may run
        deliver_outcomes(store, store.partition(record.queue, record.key))
    return was_cancelled


async def watch_until(
    link: StoreLink,
    find: Callable[[Store], TaskRecord | None],
    is_over: Callable[[TaskRecord | None], bool],
    timeout: checks.Duration | None,
    id: str,
    kept_for: int = 0,
) -> TaskRecord | None:
    """The last that was found, also at the `timeout`. It looks well within the time it is kept."""
    calls, scheduler, patience = link.calls, link.scheduler, checks.timeout(timeout)
    deadline = scheduler.monotonic() + (checks.MAX_SECONDS if patience is None else patience)
    pause, was_open = _FIRST_LOOK, not calls.closed
    while not is_over(record := await calls.read(find)):
        if (left := deadline - scheduler.monotonic()) <= 0:
            break
        await scheduler.answered(Reply(), min(pause, left))
        keep = max(kept_for, keep_of(record) if record else 0)
        pause = min(pause * 1.5, _LONGEST_PAUSE, max(keep / 4e6, _FIRST_LOOK) if keep else pause)
        if was_open and calls.closed:
            raise ActorStopped(f"this system stopped before task {id!r} ended")
    return record


def _stored_name(queue: str, tenant: str, key: str, id: str) -> tuple[str, str, str]:
    return text.stored_identity(queue, tenant, key, id, "id")
