"""The tables of `rules.fairness`. Only the holder of the queue's lock uses them.

A key is sorted if it has its `tenant`. Whoever makes such a key ready notes its tenant in
`stale_tenants`, and so needs no lock that a claim holds.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..contract.queues import WHOLE_QUEUE, Allowance, Settings
from ..contract.steps import ROWS_A_STEP
from ..contract.text import tenant_of
from ..rules.fairness import Fairness, Head, NextKey, Order, TurnPlace
from ..rules.limits import Running, Starts, allowance
from .leasing import RANK, READY
from .queries import AT_PLACES, SKIP_LOCKED, TENANT
from .settings import ask_settings
from .transaction import Answer, Row, Transaction

# A queue that needs no turns any more stays sorted until its sorted keys have been claimed.
IS_SORTED = """(EXISTS (SELECT 1 FROM queue_settings WHERE queue = %(queue)s AND sorts)
    OR EXISTS (SELECT 1 FROM tenant_turns WHERE queue = %(queue)s)
    OR EXISTS (SELECT 1 FROM stale_tenants WHERE queue = %(queue)s))"""

_ITS = "queue = %(queue)s AND tenant = %(tenant)s"
_SORTED = f"FROM task_keys WHERE {_ITS} AND until IS NULL ORDER BY {RANK}"
_UNSORTED = f"""
SELECT ctid, key FROM task_keys WHERE {READY} ORDER BY {RANK} LIMIT {ROWS_A_STEP} {SKIP_LOCKED}
"""
_STALE = f"""
SELECT ctid, tenant FROM stale_tenants WHERE queue = %(queue)s ORDER BY number LIMIT {ROWS_A_STEP}
"""
_HEAD = f"""
SELECT *, (SELECT turn FROM tenant_turns WHERE {_ITS} AND since = 0) AS fair_turn
FROM (SELECT {RANK} {_SORTED} LIMIT 1) AS head
WHERE (SELECT true FROM paused_tenants WHERE {_ITS}) IS NULL
"""
_USAGE = f"""
SELECT (SELECT recent FROM rate_starts WHERE {_ITS}) AS recent, count(*), min(until) FROM (
    SELECT until FROM task_keys
        WHERE %(of_queue)s AND queue = %(queue)s AND fence IS NOT NULL AND until > %(now)s
    UNION ALL SELECT until FROM task_keys
        WHERE %(of_tenant)s AND {_ITS} AND held > 0 AND until > %(now)s
    UNION ALL SELECT until FROM revoked_leases WHERE (%(of_queue)s OR %(of_tenant)s)
        AND queue = %(queue)s AND (%(of_queue)s OR tenant = %(tenant)s) AND until + 0 > %(now)s
) AS leases
"""
_NEXT_TENANTS = f"""
SELECT tenant, {RANK} FROM tenant_turns WHERE queue = %(queue)s AND until IS NULL
ORDER BY {RANK} LIMIT %(count)s
"""
_NEXT_KEYS = f"""
SELECT key, CASE WHEN singly > 0 THEN 1 ELSE size END AS tasks, {RANK} {_SORTED} LIMIT %(share)s
"""
_PUT = """ON CONFLICT (queue, tenant) DO UPDATE SET (minus_priority, since, turn, until)
    = (excluded.minus_priority, excluded.since, excluded.turn, excluded.until)
WHERE (tenant_turns.minus_priority, tenant_turns.since, tenant_turns.turn,
       coalesce(tenant_turns.until, 0))
   != (excluded.minus_priority, excluded.since, excluded.turn, coalesce(excluded.until, 0))"""
_SPEND = """ON CONFLICT (queue, tenant)
DO UPDATE SET (recent, until) = (excluded.recent, excluded.until)"""
_WAITING = "FROM tenant_turns WHERE queue = %(queue)s AND until IS NOT NULL"
_WAIT = f"""
SELECT CASE WHEN EXISTS ({_NEXT_TENANTS}) OR EXISTS ({_STALE}) THEN 0
            ELSE (SELECT until - %(now)s {_WAITING} ORDER BY until LIMIT 1) END
"""


def fairness_of(transaction: Transaction, queue: str, settings: Settings) -> Fairness:
    return Fairness(_Tables(transaction, queue), transaction.now, settings)


def allowances_of(
    transaction: Transaction, queue: str, tenants: Sequence[str]
) -> dict[str, Allowance]:
    """It only reads, and so needs no lock."""
    settings = ask_settings(transaction, queue)()
    usage = _Tables(transaction, queue).usage([WHOLE_QUEUE, *tenants], settings)
    return {name: allowance(settings, name, *its, transaction.now) for name, its in usage.items()}


class _Tables:
    def __init__(self, transaction: Transaction, queue: str) -> None:
        self._transaction = transaction
        self._queue = queue

    def sort_some(self) -> tuple[list[str], bool]:
        asked = self._ask(_STALE), self._ask(_UNSORTED)
        stale, unsorted = (answer.rows for answer in asked)
        for sql, rows in (
            (f"DELETE FROM stale_tenants WHERE {AT_PLACES}", stale),
            (f"UPDATE task_keys SET tenant = {TENANT} WHERE {AT_PLACES}", unsorted),
        ):
            if rows:
                self._ask(sql, places=[place for place, _ in rows])
        tenants = [tenant_of(name) for _, name in (*stale, *unsorted)]
        return tenants, ROWS_A_STEP in (len(stale), len(unsorted))

    def heads(self, tenants: Collection[str]) -> list[Head]:
        found = zip(tenants, self._each(_HEAD, tenants), strict=True)
        return [Head(tenant, Order(*row[:3]), row[3]) for tenant, rows in found for row in rows]

    def next_turns(self, count: int) -> Sequence[int]:
        return self._transaction.numbers(count)

    def put(self, places: Mapping[str, TurnPlace]) -> None:
        rows = [self._row(t, **at.order._asdict(), until=at.until) for t, at in places.items()]
        self._transaction.insert("tenant_turns", rows, _PUT)

    def remove(self, tenants: Collection[str]) -> None:
        self._transaction.delete("tenant_turns", [*map(self._row, tenants)])

    def rested(self) -> list[str]:
        sql = f"SELECT tenant {_WAITING} AND until <= %(now)s ORDER BY until LIMIT {ROWS_A_STEP}"
        return self._ask(sql).column

    def is_paused(self, tenant: str) -> bool:
        return bool(self._ask(f"SELECT 1 FROM paused_tenants WHERE {_ITS}", tenant=tenant).rows)

    def next_tenants(self, count: int) -> list[Head]:
        rows = self._ask(_NEXT_TENANTS, count=count).rows
        return [Head(tenant, Order(*order), None) for tenant, *order in rows]

    def next_keys(self, tenants: Sequence[str], share: int) -> list[list[NextKey]]:
        return [
            [NextKey(Order(*order), key, tasks) for key, tasks, *order in rows]
            for rows in self._each(_NEXT_KEYS, tenants, share=share)
        ]

    def usage(
        self, tenants: Sequence[str], settings: Settings
    ) -> dict[str, tuple[Starts, Running]]:
        given: list[dict[str, Any]] = []
        for tenant in tenants:
            counts, is_queue = bool(settings.limits_of(tenant).running), tenant == WHOLE_QUEUE
            whose = {"of_queue": counts and is_queue, "of_tenant": counts and not is_queue}
            given.append({"tenant": tenant} | whose)
        found = self._transaction.each(_USAGE, given, queue=self._queue)
        return {
            tenant: (json.loads(starts or "[]"), Running(*running))
            for tenant, ((starts, *running),) in zip(tenants, found, strict=True)
        }

    def put_starts(self, starts: Mapping[str, tuple[Starts, int]]) -> None:
        rows = [self._row(t, recent=json.dumps(its), until=end) for t, (its, end) in starts.items()]
        self._transaction.insert("rate_starts", rows, _SPEND)

    def wait(self) -> int | None:
        return self._ask(_WAIT, count=1).value

    def _row(self, tenant: str, **others: Any) -> dict[str, Any]:
        return {"queue": self._queue, "tenant": tenant, **others}

    def _each(self, sql: str, tenants: Iterable[str], **values: Any) -> list[list[Row]]:
        given = [{"tenant": tenant} for tenant in tenants]
        return self._transaction.each(sql, given, queue=self._queue, **values)

    def _ask(self, sql: str, **values: Any) -> Answer:
        return self._transaction.ask(sql, queue=self._queue, **values)
