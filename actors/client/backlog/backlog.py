"""`system.backlog`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from ....messages import (
    Batch,
    ClaimLost,
    Entry,
    Event,
    InvalidValue,
    QueueStats,
    Task,
    TaskDead,
    checks,
)
from ....messages.checks import Duration
from ....stores.contract import text
from ....stores.contract.backlog import CRASHED, Action, NewTask, Settlement, Wanted
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ...runtime.waiting.twins import twin
from ..connection.calls import CHECKED_AT_ONCE
from ..connection.link import StoreLink
from ..values.arguments import ID_BYTES, checked_entry, micros, scope_of, size_of
from . import batches
from .batches import ClaimOptions
from .dead_letters import DeadLetterCalls
from .finding import FindingCalls
from .queues import QueueCalls
from .tasks import TaskCalls

MAX_BATCH = 1000


class Emit(Protocol):
    def __call__(self, event: Event, error: BaseException | None, **fields: object) -> None: ...


def claim_options(queue: object, lease: object, attempts: object, backoff: object) -> ClaimOptions:
    name = text.stored_name("queue", queue)
    return ClaimOptions(
        name,
        text.unescape(name),
        micros("lease", lease),
        checks.whole("attempts", attempts, most=10**9),
        checks.seconds("backoff", backoff, zero=True),
    )


class Backlog(QueueCalls, TaskCalls, FindingCalls, DeadLetterCalls):
    """Queues of tasks, ordered and leased by key, as `system.backlog`.

    A `BacklogWorker` does the claiming and settling for you. Each call may raise `InvalidValue` or
    `InvalidType` for an argument, and `StoreUnavailable`, after which a write may or may not have
    happened.
    """

    def __init__(self, link: StoreLink, emit: Emit, node: Callable[[], str]) -> None:
        self._node = node
        self._link = link
        self._calls = link.calls
        self._scheduler = link.scheduler
        self._emit = emit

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
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Append a task to its key, and return its id.

        Args:
            queue: Whose workers get it.
            key: What it is about. The tasks of one key run in order, one batch at a time.
            payload: Any JSON value of up to 1 MiB.
            kind: Your own label, passed through.
            seq: Your own number, passed through. It has no effect on the order.
            id: By default a new one. To repeat an id adds nothing while its key has that task,
                and for ten minutes at least.
            priority: From -32,768 to 32,767. Keys with a higher one go first.
            tenant: Sets apart equal keys, and can be purged as a whole.
            headers: Strings about the task rather than for it, of up to 8 KiB as JSON.
        """
        entry = Entry(
            queue,
            key,
            payload,
            kind=kind,
            seq=seq,
            id=id,
            priority=priority,
            tenant=tenant,
            headers=headers,
        )
        task_id, checked = checked_entry(
            entry, self._scheduler.new_id(ID_BYTES), self._link.headers()
        )
        await self._calls.merged(_publish, checked, size_of(checked))
        return task_id

    @twin
    async def publish_many(self, entries: Iterable[Entry]) -> list[str]:
        """Append these `entries` in order, as `publish` does but far faster, and return their ids.

        They are checked 5,000 at a time and stored in steps, so an error may leave some stored.
        """
        ids: list[str] = []
        rest, headers = checks.several("entries", entries), self._link.headers()

        def publish(store: Store, some: list[Entry]) -> Iterator[None]:
            # One call for the randomness of all, as each call lets go of the GIL.
            new_ids = self._scheduler.new_id(ID_BYTES * len(some))
            checked: list[NewTask] = []
            for start, entry in zip(itertools.count(0, 2 * ID_BYTES), some):
                if type(entry) is not Entry:
                    checks.instance("each entry", entry, Entry)
                task_id, new = checked_entry(entry, new_ids[start : start + 2 * ID_BYTES], headers)
                ids.append(task_id)
                checked.append(new)
            yield from map(store.backlog.publish, in_steps(checked, size_of))

        while some := list(itertools.islice(rest, CHECKED_AT_ONCE)):
            await self._calls.steps(lambda store, some=some: publish(store, some))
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
        """Lease one key's oldest tasks. Returns None if nothing can be claimed now.

        End the lease with `ack` or `fail`.

        Args:
            queue: To claim from.
            key: By default the one whose turn it is, of any tenant.
            tenant: That of `key`.
            lease: After so long without a `touch`, another claim may take over.
            limit: The most tasks in the batch, up to 1,000.
            attempts: How many a task has before `fail` makes it a dead letter.
            backoff: How long the key waits after its first `fail`. It doubles with each attempt.
        """
        options = claim_options(queue, lease, attempts, backoff)
        limit = options.batch_limit(checks.whole("limit", limit, most=MAX_BATCH))
        if key is None and tenant:
            raise InvalidValue("tenant goes with key: without one, a claim takes any tenant's")
        stored_key = None if key is None else text.stored_key(tenant, key)
        wanted = Wanted(options.queue, stored_key, 1, limit, options.lease, self._node())

        def claim(store: Store) -> Batch | None:
            while True:
                got = store.backlog.claim(wanted)
                for buried in got.buried:
                    fields = batches.log_fields_of_dead(store, options.queue, buried)
                    self._emit(
                        TaskDead(queue, *text.split_key(buried.key), CRASHED), None, **fields
                    )
                for claim in got.claims:
                    batch, held = batches.open_batch(store, options, claim)
                    if held.damage:
                        event = TaskDead(queue, batch.tenant, batch.key, held.damage)
                        self._emit(event, None, **batches.log_fields_of_damaged(claim, held))
                    if batch and batches.must_run_alone(options, claim):
                        alone = batches.settlement(batch, Action.ISOLATE, options.lease)
                        batches.settle_one(store, options.queue, alone)
                    if batch:
                        return batch
                if got.trouble:
                    raise got.trouble
                if not (
                    got.claims
                    or got.buried
                    or (key is None and got.wait is not None and got.wait <= 0)
                ):
                    return None

        return await self._calls.quick(claim)

    @twin
    async def touch(self, batch: Batch, *, lease: Duration | None = None) -> None:
        """Make the lease of a `batch` last from now: for `lease`, or as long as at the claim.

        It also stores what `batch.done` and `batch.progress` have marked, and sets `batch.lost`
        if a task has been cancelled.

        Raises:
            ClaimLost: Another claim has taken over, or the batch was already settled or purged.
        """
        length = batches.held(batch).options.lease if lease is None else micros("lease", lease)
        await self._settle(batch, batches.settlement(batch, Action.TOUCH, length), ends=False)
        held = batches.held(batch)
        where = (held.options.queue, [held.key])
        if (held.key, batch.fence) in await self._calls.quick(
            lambda s: s.backlog.cancelled_leases(*where)
        ):
            batch.lost = True

    @twin
    async def ack(self, batch: Batch, tasks: Iterable[Task] | None = None) -> int:
        """Remove these `tasks` of a `batch`, by default all. The lease ends with its last.

        Returns how many tasks the key still has.

        Raises:
            ClaimLost: Another claim has taken over, or the batch was already settled or purged.
        """
        held = batches.held(batch)
        if tasks is None:
            return await self._settle(batch, batches.settlement(batch, Action.ACK_ALL), ends=True)
        done = batches.stored_ids(batch, checks.several("tasks", tasks))
        outcome = batches.settlement(batch, Action.ACK)
        outcome = outcome._replace(done=[*outcome.done, *done])
        so_far = held.acknowledged.union(outcome.done)
        left = await self._settle(batch, outcome, ends=len(so_far) == len(batch))
        held.acknowledged = so_far
        return left

    @twin
    async def fail(
        self, batch: Batch, error: BaseException | str = "failed", *, delay: Duration | None = None
    ) -> int:
        """End the lease of a `batch`, and have the tasks that are not done retried singly.

        They wait for `delay`, by default the backoff. A task that fails alone on its last attempt
        becomes a dead letter, with this `error`, which may also be `RetryAfter` or `GiveUp`.
        Returns how many tasks the key still has.

        Raises:
            ClaimLost: Another claim has taken over, or the batch was already settled or purged.
        """
        batches.held(batch)
        if delay is None:
            delay = batches.retry_delay(batch, self._scheduler.random())
        wait = checks.seconds("delay", delay, zero=True)
        raised = error if isinstance(error, BaseException) else None
        outcome = batches.failure(
            batch, raised if raised is not None else checks.instance("error", error, str), wait
        )
        return await self._settle(batch, outcome, ends=True, cause=raised)

    @twin
    async def purge(
        self, queue: str | None = None, key: str | None = None, *, tenant: str | None = None
    ) -> int:
        """Delete the timers, tasks and dead letters of a `tenant` or `key`, and revoke its leases.

        Without `queue`, that is in all queues. Returns how many went. From then on no batch of them
        starts, and to be sure of that it may wait a second. A handler that is still running counts
        for a running limit until it returns.
        """
        if key is None and tenant is None:
            raise InvalidValue('purge needs a key or a tenant; the default tenant is ""')
        scope = scope_of(queue, key, tenant)
        claimed_ago: list[int] = []

        def purge(store: Store) -> Iterator[int]:
            # In the order in which work moves, so that what moves meanwhile is caught later.
            yield from store.timers.purge(scope)
            for name in store.backlog.queues() if scope.queue is None else [scope.queue]:
                for step in store.backlog.purge(name, scope):
                    claimed_ago.extend([] if step.claimed_ago is None else [step.claimed_ago])
                    yield step.tasks
            yield from (0 for _ in store.journals.purge(scope))

        count = sum(await self._calls.steps(purge))
        if claimed_ago:
            await self._outwait_claims(max(min(claimed_ago), 0) / 1e6)
        return count

    @twin
    async def stats(self) -> dict[str, QueueStats]:
        """The figures of each queue that has entries or dead letters."""
        counts = await self._calls.read(lambda store: store.backlog.counts())
        return {
            text.unescape(queue): QueueStats(
                depth, leased, dead, max(waited, 0) / 1e6, oldest_task_age=max(age, 0) / 1e6
            )
            for queue, (depth, leased, dead, waited, age) in sorted(counts.items())
        }

    @twin
    async def tenants(self, queue: str, *, limit: int = 10) -> dict[str, int]:
        """The `limit` tenants that have the most unfinished tasks in a `queue`, with how many.

        The largest is first. It reads all of the queue's keys, and holds up no worker meanwhile.
        """
        name, most = text.stored_name("queue", queue), checks.whole("limit", limit, most=10_000)
        found = await self._calls.read(lambda store: store.backlog.tenants(name, most))
        return {text.unescape(tenant): depth for tenant, depth in found}

    async def _settle(
        self, batch: Batch, outcome: Settlement, *, ends: bool, cause: BaseException | None = None
    ) -> int:
        held = batches.held(batch)

        def settle(store: Store) -> int | None:
            # Noted first, or a worker's renewal could find the lease gone and not know why.
            before, held.ended_by_hand, left = held.ended_by_hand, held.ended_by_hand or ends, None
            try:
                left = batches.settle_one(store, held.options.queue, outcome)
            finally:
                if left is None:
                    held.ended_by_hand = before
            if left is not None and batches.buries(batch, outcome):
                event = TaskDead(batch.queue, batch.tenant, batch.key, outcome.error)
                self._emit(event, cause, **batches.log_fields(batch))
            return left

        if (left := await self._calls.quick(settle)) is None:
            batch.lost = True
            raise ClaimLost(f"the claim on key {batch.key!r} with fence {batch.fence} has ended")
        return left


def _publish(store: Store, entries: list[NewTask]) -> None:
    store.backlog.publish(entries)
