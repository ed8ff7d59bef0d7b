"""`system.backlog`."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ...messages import (
    Batch,
    ClaimLost,
    DeadTask,
    Entry,
    InvalidValue,
    QueueStats,
    Task,
    checks,
)
from ...messages.checks import Duration
from ...stores import text
from ...stores.contract import Action, DeadEntry, NewEntry, Settlement, Store
from ..runtime.events import in_words
from ..runtime.waits import twin
from . import batches
from .batches import Terms
from .link import STEP, StoreLink
from .timers import checked_priority, micros, scope_of

MAX_BATCH = 1000
_PAGE = 200  # dead letters in one

Which = Task | str | Iterable[Task | str] | None


def terms_of(queue: object, lease: object, attempts: object, backoff: object) -> Terms:
    return Terms(
        text.stored_name("queue", queue),
        micros("lease", lease),
        checks.whole("attempts", attempts, most=10**9),
        checks.seconds("backoff", backoff, zero=True),
    )


class Backlog:
    """Queues of entries, ordered and leased by key.

    Each call may raise `StoreUnavailable`, after which a write may or may not have happened.
    """

    def __init__(self, link: StoreLink) -> None:
        self._link = link

    @twin
    async def publish(
        self,
        queue: str,
        key: str,
        payload: Any = None,
        *,
        kind: str = "",
        seq: int | None = None,
        id: str | None = None,
        priority: int = 0,
        tenant: str = "",
    ) -> str:
        """Append an entry to its key, and return its task's id.

        To repeat it with the same `id` within ten minutes adds nothing.
        """
        entry = Entry(
            queue, key, payload, kind=kind, seq=seq, id=id, priority=priority, tenant=tenant
        )
        task_id, checked = _checked(entry)
        await self._link.merged(_publish, checked)
        return task_id

    @twin
    async def publish_many(self, entries: Iterable[Entry]) -> list[str]:
        """Returns the ids. The entries are checked and stored 5,000 at a time, in order."""
        ids: list[str] = []
        rest = checks.several("entries", entries)

        def publish(store: Store, step: list[Entry]) -> list[str]:
            pairs = [_checked(checks.instance("each entry", entry, Entry)) for entry in step]
            store.backlog.publish([checked for _, checked in pairs])
            return [task_id for task_id, _ in pairs]

        while step := list(itertools.islice(rest, STEP)):
            ids += await self._link.call(lambda store, step=step: publish(store, step))
        return ids

    @twin
    async def claim(
        self,
        queue: str,
        key: str | None = None,
        *,
        tenant: str = "",
        lease: Duration = 120.0,
        limit: int = 32,
        attempts: int = 4,
        backoff: Duration = 5.0,
    ) -> Batch | None:
        """Lease the oldest entries of that key, or else of the next key of any tenant."""
        terms = terms_of(queue, lease, attempts, backoff)
        checks.whole("limit", limit, most=MAX_BATCH)
        if key is None and tenant:
            raise InvalidValue("tenant goes with key: without one, a claim takes any tenant's")
        wanted = None if key is None else text.stored_key(tenant, key)

        def claim(store: Store) -> Batch | None:
            while True:
                got = store.backlog.claim(terms.queue, wanted, 1, limit, terms.lease)
                for claim in got.claims:
                    batch, _ = batches.open_batch(store, terms, claim)
                    if batch and batches.must_run_alone(terms, claim):
                        alone = batches.settlement(batch, Action.ISOLATE, terms.lease)
                        store.backlog.settle(terms.queue, [alone])
                    if batch:
                        return batch
                if got.trouble:
                    raise got.trouble
                if not got.claims and not got.buried:
                    return None

        return await self._link.call(claim)

    @twin
    async def touch(self, batch: Batch, *, lease: Duration | None = None) -> None:
        """Make the lease last from now. Raises `ClaimLost` once another claim has taken over."""
        length = batches.terms_of(batch).lease if lease is None else micros("lease", lease)
        await self._settle(batch, batches.settlement(batch, Action.TOUCH, length))

    @twin
    async def ack(self, batch: Batch, tasks: Iterable[Task] | None = None) -> int:
        """Remove all or some of the tasks, and return how many entries the key still has.

        The lease ends with the batch's last task. Raises `ClaimLost`.
        """
        batches.terms_of(batch)
        outcome = batches.settlement(batch, Action.ACK_ALL)
        if tasks is not None:
            done = batches.positions(batch, checks.several("tasks", tasks))
            outcome = outcome._replace(action=Action.ACK, done=done)
        return await self._settle(batch, outcome)

    @twin
    async def fail(
        self, batch: Batch, error: BaseException | str = "failed", *, delay: Duration | None = None
    ) -> int:
        """End the lease, and have the tasks that are not done retried singly, after a backoff.

        Returns how many entries the key still has. Raises `ClaimLost`.
        """
        batches.terms_of(batch)
        wait = None if delay is None else checks.seconds("delay", delay, zero=True)
        if isinstance(error, BaseException):
            error = in_words(error)
        return await self._settle(
            batch, batches.failure(batch, checks.instance("error", error, str), wait)
        )

    @twin
    async def dead(
        self,
        queue: str,
        key: str | None = None,
        *,
        tenant: str | None = None,
        limit: int | None = None,
    ) -> list[DeadTask]:
        """The dead letters of a queue, or of its tenant or key, oldest first."""
        most = None if limit is None else checks.whole("limit", limit)

        def read(store: Store) -> list[DeadTask]:
            found = itertools.islice(dead_entries(store, queue, key, tenant), most)
            return [batches.dead_task(queue, entry) for entry in found]

        return await self._link.call(read)

    @twin
    async def retry(
        self, queue: str, tasks: Which = None, *, key: str | None = None, tenant: str | None = None
    ) -> int:
        """Put dead letters (all, or these tasks or ids) back behind their keys, and count them."""
        return await self._remove_dead(queue, tasks, key, tenant, retry=True)

    @twin
    async def discard(
        self, queue: str, tasks: Which = None, *, key: str | None = None, tenant: str | None = None
    ) -> int:
        """Delete dead letters (all, or these tasks or ids), and count them."""
        return await self._remove_dead(queue, tasks, key, tenant, retry=False)

    @twin
    async def purge(
        self, queue: str | None = None, key: str | None = None, *, tenant: str | None = None
    ) -> int:
        """Delete a tenant's or key's timers, entries and dead letters, and revoke its leases.

        Without `queue`, in all queues. Returns how many went.
        """
        if key is None and tenant is None:
            raise InvalidValue('purge needs a key or a tenant; the default tenant is ""')
        scope = scope_of(queue, key, tenant)
        # Timers first, so that one which fires meanwhile is caught as an entry.
        return await self._link.call(lambda s: s.timers.purge(scope) + s.backlog.purge(scope))

    @twin
    async def stats(self) -> dict[str, QueueStats]:
        """The figures of each queue that has entries or dead letters."""
        counts = await self._link.call(lambda store: store.backlog.counts())
        return {
            text.unescape(queue): QueueStats(depth, leased, dead, max(age, 0) / 1e6)
            for queue, (depth, leased, dead, age) in sorted(counts.items())
        }

    async def _settle(self, batch: Batch, outcome: Settlement) -> int:
        queue = batches.terms_of(batch).queue
        (left,) = await self._link.call(lambda store: store.backlog.settle(queue, [outcome]))
        if left is None:
            batch.lost = True
            raise ClaimLost(f"the claim on key {batch.key!r} with fence {batch.fence} has ended")
        return left

    async def _remove_dead(
        self, queue: str, tasks: Which, key: str | None, tenant: str | None, *, retry: bool
    ) -> int:
        tasks = [tasks] if isinstance(tasks, Task | str) else tasks
        chosen = None if tasks is None else [*checks.several("tasks", tasks)]
        # A caller's own ids are unique only within a key.
        wanted = {
            (task.id, task.tenant, task.key)
            if isinstance(task, DeadTask)
            else getattr(task, "id", task)
            for task in chosen or ()
        }

        def is_wanted(entry: DeadEntry) -> bool:
            task = batches.dead_task(queue, entry)
            return task.id in wanted or (task.id, task.tenant, task.key) in wanted

        def remove(store: Store) -> int:
            # All are picked first, or a worker could kill them again as fast as they come back.
            refs = [
                e.ref
                for e in dead_entries(store, queue, key, tenant)
                if chosen is None or is_wanted(e)
            ]
            return sum(
                store.backlog.remove_dead(
                    text.escape(queue), refs[start : start + _PAGE], retry=retry
                )
                for start in range(0, len(refs), _PAGE)
            )

        return await self._link.call(remove)


def _publish(store: Store, entries: list[NewEntry]) -> None:
    store.backlog.publish(entries)


def _checked(entry: Entry) -> tuple[str, NewEntry]:
    if entry.id == "":
        raise InvalidValue("id must not be empty: leave it out to have one made")
    unique = None if entry.id is None else text.stored_name("id", entry.id)
    id = entry.id or os.urandom(12).hex()
    seq = None if entry.seq is None else checks.whole("seq", entry.seq, -(2**63), 2**64)
    body = batches.body_of(
        unique or id, text.stored_name("kind", entry.kind), seq, text.dump(entry.payload)
    )
    queue, key = text.stored_name("queue", entry.queue), text.stored_key(entry.tenant, entry.key)
    return id, NewEntry(queue, key, checked_priority(entry.priority), body, unique)


def dead_entries(
    store: Store, queue: str, key: str | None, tenant: str | None
) -> Iterator[DeadEntry]:
    name, scope = text.stored_name("queue", queue), scope_of(queue, key, tenant)
    after = (0, 0)
    while page := store.backlog.dead(name, after, _PAGE):
        yield from (entry for entry in page if scope.covers(name, entry.key))
        after = page[-1].ref
