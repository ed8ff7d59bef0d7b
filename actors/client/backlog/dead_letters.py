"""The part of `system.backlog` that shows, retries and discards dead letters."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from ....messages import DeadGroup, DeadTask, InvalidValue, Task, checks
from ....messages.instants import from_us, to_us
from ....stores.contract import text
from ....stores.contract.backlog import Remedy, TaskName
from ....stores.contract.scope import Scope
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ....stores.contract.tasks import TaskRecord
from ...runtime.waiting.twins import HasTwins, twin
from ..connection.link import StoreLink
from ..values.arguments import scope_of, size_of
from ..values.stored_tasks import dead_task, last_failure
from ..workflows.outside import prepare_retry

Which = Task | str | Iterable[Task | str] | None
IsWanted = Callable[[TaskRecord], bool]


class DeadLetterCalls(HasTwins):
    _link: StoreLink

    @twin
    async def dead(
        self,
        queue: str,
        key: str | None = None,
        *,
        tenant: str | None = None,
        limit: int | None = None,
        error: str | None = None,
    ) -> list[DeadTask]:
        """Up to `limit` dead letters of a `queue`, oldest first.

        `tenant`, `key` and `error` narrow that, the last to those that have just this error.
        """
        most = None if limit is None else checks.whole("limit", limit)
        name, scope = text.stored_name("queue", queue), scope_of(queue, key, tenant)
        is_wanted = _matching(None, error, None)

        def read(store: Store) -> list[DeadTask]:
            found = itertools.islice(filter(is_wanted, store.tasks.dead(name, scope)), most)
            return list(map(dead_task, found))

        return await self._link.calls.read(read)

    @twin
    async def dead_by_error(self, queue: str) -> list[DeadGroup]:
        """The dead letters of a `queue`, counted by their error. The largest group is first."""
        name = text.stored_name("queue", queue)

        def read(store: Store) -> list[DeadGroup]:
            counts, first, last = Counter[str](), dict[str, int](), dict[str, int]()
            for record in store.tasks.dead(name, Scope()):
                error, at = _error_of(record), record.ended_at or 0
                counts[error] += 1
                first[error] = min(first.get(error, at), at)
                last[error] = max(last.get(error, at), at)
            return [
                DeadGroup(error, count, from_us(first[error]), from_us(last[error]))
                for error, count in counts.most_common()
            ]

        return await self._link.calls.read(read)

    @twin
    async def retry(
        self,
        queue: str,
        tasks: Which = None,
        *,
        key: str | None = None,
        tenant: str | None = None,
        error: str | None = None,
        died_by: datetime | None = None,
        start_over: bool = False,
    ) -> int:
        """Put dead letters back, with new attempts, and return how many.

        Each goes ahead of its key's waiting tasks, and keeps its progress. By default these are
        all of the `queue`. Each other argument narrows that.

        Args:
            tasks: One or several tasks or ids.
            key: Only this key's. Without `tenant`, that is the default tenant's key.
            error: Only those that have just this error.
            died_by: Only those that had died by this instant.
            start_over: Workflows run all their steps again, rather than go on at the failed one.

        Raises:
            InvalidValue: A workflow needs `start_over`. All others have been put back.
        """
        name, scope = text.stored_name("queue", queue), scope_of(queue, key, tenant)
        matches, refusals = _matching(tasks, error, died_by), list[InvalidValue]()

        def retry(store: Store) -> Iterator[int]:
            def is_wanted(record: TaskRecord) -> bool:
                if not matches(record):
                    return False
                try:
                    prepare_retry(store, record, start_over=start_over)
                except InvalidValue as refusal:
                    refusals.append(refusal)
                    return False
                return True

            return remedy_dead(store, name, scope, is_wanted, Remedy.RETRY)

        count = sum(await self._link.calls.steps(retry))
        if refusals:
            raise InvalidValue(f"{refusals[0]} ({len(refusals):,} refused, {count:,} retried)")
        return count

    @twin
    async def discard(
        self,
        queue: str,
        tasks: Which = None,
        *,
        key: str | None = None,
        tenant: str | None = None,
        error: str | None = None,
        died_by: datetime | None = None,
    ) -> int:
        """Delete dead letters, and return how many.

        By default these are all of the `queue`. `tasks`, `key`, `tenant`, `error` and `died_by`
        narrow that, as they do for `retry`.
        """
        is_wanted = _matching(tasks, error, died_by)
        return await self._remedy(queue, scope_of(queue, key, tenant), is_wanted, Remedy.DISCARD)

    async def _remedy(self, queue: str, scope: Scope, is_wanted: IsWanted, remedy: Remedy) -> int:
        name, calls = text.stored_name("queue", queue), self._link.calls
        return sum(await calls.steps(lambda s: remedy_dead(s, name, scope, is_wanted, remedy)))


def remedy_dead(
    store: Store, queue: str, scope: Scope, is_wanted: IsWanted, remedy: Remedy
) -> Iterator[int]:
    # All are picked first, or a worker could kill them again as fast as they come back.
    picked: list[tuple[TaskName, int]] = []
    for step in in_steps(store.tasks.dead(queue, scope), size_of):
        picked += ((TaskName(it.key, it.id), size_of(it)) for it in step if is_wanted(it))
        yield 0
    # The last step goes first, as each puts its tasks ahead of those before it.
    for some in reversed(list(in_steps(picked, lambda pick: pick[1]))):
        yield store.backlog.remedy(queue, [name for name, _ in some], remedy)


def _matching(tasks: Which, error: str | None, died_by: datetime | None) -> IsWanted:
    if error is not None:
        checks.instance("error", error, str)
    latest = None if died_by is None else to_us(checks.instant("died_by", died_by))
    tasks = [tasks] if isinstance(tasks, Task | str) else tasks
    # A caller's own ids are unique only within a key.
    chosen = {
        (task.id, task.tenant, task.key)
        if isinstance(task, DeadTask)
        else getattr(task, "id", task)
        for task in (() if tasks is None else checks.several("tasks", tasks))
    }

    def is_wanted(record: TaskRecord) -> bool:
        if error is not None and _error_of(record) != error:
            return False
        if latest is not None and (record.ended_at or 0) > latest:
            return False
        id = text.unescape(record.id)
        return tasks is None or id in chosen or (id, *text.split_key(record.key)) in chosen

    return is_wanted


def _error_of(record: TaskRecord) -> str:
    return last_failure(record).error or ""
