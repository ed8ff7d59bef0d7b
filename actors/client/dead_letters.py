"""The part of `system.backlog` that shows, retries and discards dead letters."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from ...messages import DeadGroup, DeadTask, Task, checks
from ...messages.instants import from_us, to_us
from ...stores.contract import text
from ...stores.contract.scope import Scope
from ...stores.contract.steps import in_steps
from ...stores.contract.store import DeadEntry, Store
from ..runtime.twins import HasTwins, twin
from .arguments import scope_of, size_of
from .batches import dead_task, split_error
from .link import StoreLink

Which = Task | str | Iterable[Task | str] | None
IsWanted = Callable[[DeadEntry], bool]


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
        is_wanted = _matching(queue, None, error, None)

        def read(store: Store) -> list[DeadTask]:
            found = itertools.islice(filter(is_wanted, store.backlog.dead(name, scope)), most)
            return [dead_task(queue, entry) for entry in found]

        return await self._link.calls.read(read)

    @twin
    async def dead_by_error(self, queue: str) -> list[DeadGroup]:
        """The dead letters of a `queue`, counted by their error. The largest group is first."""
        name = text.stored_name("queue", queue)

        def read(store: Store) -> list[DeadGroup]:
            counts, first, last = Counter[str](), dict[str, int](), dict[str, int]()
            for entry in store.backlog.dead(name, Scope()):
                error, at = _error_of(entry), entry.died_at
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
    ) -> int:
        """Put dead letters back behind their keys, with new attempts, and return how many.

        By default these are all of the `queue`. Each other argument narrows that.

        Args:
            tasks: One or several tasks or ids.
            key: Only this key's. Without `tenant`, that is the default tenant's key.
            error: Only those that have just this error.
            died_by: Only those that had died by this instant.
        """
        is_wanted = _matching(queue, tasks, error, died_by)
        return await self._remove_dead(queue, scope_of(queue, key, tenant), is_wanted, retry=True)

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
        is_wanted = _matching(queue, tasks, error, died_by)
        return await self._remove_dead(queue, scope_of(queue, key, tenant), is_wanted, retry=False)

    async def _remove_dead(
        self, queue: str, scope: Scope, is_wanted: IsWanted, *, retry: bool
    ) -> int:
        name, calls = text.stored_name("queue", queue), self._link.calls
        return sum(await calls.steps(lambda s: remove_dead(s, name, scope, is_wanted, retry=retry)))


def remove_dead(
    store: Store, queue: str, scope: Scope, is_wanted: IsWanted, *, retry: bool
) -> Iterator[int]:
    # All are picked first, or a worker could kill them again as fast as they come back.
    picked: list[tuple[tuple[int, int], int]] = []
    for step in in_steps(store.backlog.dead(queue, scope), size_of):
        picked += ((entry.ref, size_of(entry)) for entry in step if is_wanted(entry))
        yield 0
    for some in in_steps(picked, lambda pick: pick[1]):
        yield store.backlog.remove_dead(queue, [ref for ref, _ in some], retry=retry)


def _matching(queue: str, tasks: Which, error: str | None, died_by: datetime | None) -> IsWanted:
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

    def is_wanted(entry: DeadEntry) -> bool:
        if error is not None and _error_of(entry) != error:
            return False
        if latest is not None and entry.died_at > latest:
            return False
        if tasks is None:
            return True
        task = dead_task(queue, entry)
        return task.id in chosen or (task.id, task.tenant, task.key) in chosen

    return is_wanted


def _error_of(entry: DeadEntry) -> str:
    return split_error(entry.error)[0]
