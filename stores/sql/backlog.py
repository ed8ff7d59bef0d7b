"""The backlog in SQL."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ..contract.backlog import Claimed, NewTask, Purged, QueueCounts, Settlement, TaskName, Wanted
from ..contract.scope import Scope
from ..contract.tasks import TaskRecord
from ..contract.text import tenant_of
from ..contract.wakeups import WorkReady
from ..editing import EditedBacklog
from ..rules.edits import Edit, ToRead
from .acknowledging import end_batches
from .claims import Claims
from .journals import end_journals
from .keys import edit_keys
from .publishing import add_records, publish
from .purging import purge_ended, purge_queued
from .queries import TENANT, queues_in
from .settings import add_to_history, ask_settings, lock_queue, mark_stale
from .transaction import Database, HotStatements, Transaction

T = TypeVar("T")

_FIRST_DUE = """CASE WHEN first_position IS NOT NULL THEN first_due_at ELSE (
    SELECT due_at FROM queued_tasks WHERE queue = task_keys.queue AND key = task_keys.key
    AND position >= floor ORDER BY position LIMIT 1) END"""
_COUNTS = f"""
SELECT queue, sum(depth)::bigint, sum(leased)::bigint, sum(dead)::bigint, max(waited), max(age)
FROM (
    SELECT queue, sum(size) AS depth, count(fence) AS leased, 0 AS dead,
           max(CASE WHEN until IS NULL THEN %(now)s - since
                    WHEN until < %(now)s THEN %(now)s - until
                    ELSE 0 END) AS waited,
           coalesce(%(now)s - min({_FIRST_DUE}), 0) AS age
    FROM task_keys GROUP BY queue
    UNION ALL SELECT queue, 0, 0, count(*), 0, 0 FROM ended_tasks
    WHERE state = 'dead' GROUP BY queue
) AS parts GROUP BY queue
"""
_TENANTS = f"""
SELECT {TENANT}, sum(size) FROM task_keys WHERE queue = %(queue)s AND size > 0
GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT %(limit)s
"""
_CANCELLED = "SELECT key, fence FROM task_keys WHERE queue = %(queue)s AND cancelled"


class SqlBacklog(EditedBacklog):
    def __init__(self, database: Database, hot: HotStatements) -> None:
        self._database = database
        self._hot = hot
        self._claims = Claims(database)

    def publish(self, tasks: Sequence[NewTask]) -> None:
        self._database.write(lambda transaction: publish(transaction, self._hot, tasks))

    def _claim(self, wanted: Wanted) -> Claimed:
        return self._claims.claim(wanted)

    def cancelled_leases(self, queue: str, keys: Iterable[str]) -> Collection[tuple[str, int]]:
        rows = self._database.peek(lambda tx: tx.ask(_CANCELLED, queue=queue).rows)
        return {(key, fence) for key, fence in rows}

    def queues(self) -> list[str]:
        tables = ("task_keys", "ended_tasks")
        sql = " UNION ".join(f"SELECT * FROM ({queues_in(table)}) AS its" for table in tables)
        return sorted(self._database.read(lambda transaction: transaction.ask(sql).column))

    def counts(self) -> dict[str, QueueCounts]:
        rows = self._database.count(lambda transaction: transaction.ask(_COUNTS).rows)
        return {queue: QueueCounts(*counts) for queue, *counts in rows}

    def tenants(self, queue: str, limit: int) -> list[tuple[str, int]]:
        rows = self._database.count(lambda tx: tx.ask(_TENANTS, queue=queue, limit=limit).rows)
        return [(tenant, depth) for tenant, depth in rows]

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        scope = scope._replace(queue=queue)
        for purge_some in (purge_queued, purge_ended):
            more = True
            while more:
                purged, more = self._database.write(lambda tx, step=purge_some: step(tx, scope))
                yield purged

    def _edit(
        self, queue: str, wanted: ToRead, change: Callable[[Edit], T], *, sync: bool = True
    ) -> T:
        def work(transaction: Transaction) -> T:
            lock_queue(transaction, queue, shared=True)  # so that no claim is counting leases
            return edit_keys(transaction, queue, wanted, change)

        return self._database.write(work, sync=sync)

    def _acknowledge_workflows(
        self, queue: str, settlements: Sequence[Settlement], keep: int
    ) -> Mapping[str, int]:
        owners = [TaskName(each.key, id) for each in settlements for id in each.done]
        return self._acknowledge(
            queue, {each.key: each.fence for each in settlements}, keep, owners
        )

    def _acknowledge(
        self, queue: str, fences: Mapping[str, int], keep: int, journaled: Sequence[TaskName] = ()
    ) -> Mapping[str, int]:
        def work(transaction: Transaction) -> dict[str, int]:
            read_settings = ask_settings(transaction, queue)
            gone = dict.fromkeys(self._hot.acknowledge(transaction, queue, fences, keep), 0)
            done = len(gone)
            if done < len(fences) and not (keep or read_settings().keep_done):
                others = {key: fences[key] for key in fences.keys() - gone}
                left, more = end_batches(transaction, queue, others, holds_keys=bool(gone))
                gone, done = gone | left, done + more
            if journaled:
                until = transaction.now + max(keep, read_settings().keep_done)
                end_journals(transaction, queue, {it: until for it in journaled if it.key in gone})
            if read_settings().counts_tenants_leases:
                mark_stale(transaction, queue, map(tenant_of, gone))
            if gone and read_settings().counts_leases:
                transaction.wake(WorkReady(queue))
            add_to_history(transaction, queue, {"done": done})
            return gone

        return self._database.write(work, sync=False)

    def _add(self, records: Sequence[TaskRecord]) -> list[TaskRecord]:
        return self._database.write(lambda tx: add_records(tx, self._hot, records))
