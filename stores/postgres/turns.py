"""The tables of `stores.turns` in PostgreSQL. Only the holder of the queue's lock uses them.

A key is sorted if it has its `tenant`. Whoever makes such a key ready notes its tenant in
`stale_turns`, and so needs no lock that a claim holds.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..rules.fairness import A_STEP, Head, NextKey, Order, Place, Turns
from ..rules.limits import Running, Settings, Starts
from .leasing import RANK, READY
from .queries import among
from .transaction import Answer, Transaction, as_json

# A queue that needs no turns any more stays sorted until its sorted keys have been claimed.
IS_SORTED = """(EXISTS (SELECT FROM queues WHERE queue = %(queue)s AND sorts)
    OR EXISTS (SELECT FROM turns WHERE queue = %(queue)s)
    OR EXISTS (SELECT FROM stale_turns WHERE queue = %(queue)s))"""

_EACH = "unnest(%(tenants)s::text[]) AS t (tenant)"
_ITS = "queue = %(queue)s AND tenant = t.tenant"
_SORTED = f"FROM keys WHERE {_ITS} AND until IS NULL ORDER BY {RANK}"
_UNSORTED = (
    f"SELECT ctid FROM keys WHERE {READY} ORDER BY {RANK} LIMIT {A_STEP} FOR UPDATE SKIP LOCKED"
)
_SORT = f"""
UPDATE keys SET tenant = split_part(key, chr(9), 1) WHERE {among(_UNSORTED)} RETURNING turn, tenant
"""
_STALE = f"SELECT ctid FROM stale_turns WHERE queue = %(queue)s ORDER BY number LIMIT {A_STEP}"
_TAKE_STALE = f"DELETE FROM stale_turns WHERE {among(_STALE)} RETURNING number, tenant"
_HEADS = f"""
SELECT t.tenant, head.*, (SELECT turn FROM turns WHERE {_ITS} AND since = 0)
FROM {_EACH}, LATERAL (SELECT {RANK} {_SORTED} LIMIT 1) AS head
WHERE (SELECT true FROM paused WHERE {_ITS}) IS NULL
"""
_USAGE = f"""
SELECT t.tenant, recent, count, first_end FROM {_EACH}
LEFT JOIN LATERAL (SELECT recent FROM starts WHERE {_ITS} OFFSET 0) AS its ON true,
LATERAL (SELECT count(*), min(until) AS first_end FROM (
    SELECT until FROM keys WHERE t.tenant = chr(9) AND %(running)s
        AND queue = %(queue)s AND fence IS NOT NULL AND until > %(now)s
    UNION ALL SELECT until FROM keys WHERE t.tenant != chr(9) AND %(tenant_running)s
        AND {_ITS} AND held > 0 AND until > %(now)s
    UNION ALL SELECT until FROM revoked WHERE (%(running)s OR %(tenant_running)s)
        AND queue = %(queue)s AND t.tenant IN (chr(9), tenant) AND until > %(now)s
    ) AS leases) AS running
"""
_NEXT_TENANTS = """
SELECT tenant, minus_priority, since, turn FROM turns WHERE queue = %(queue)s AND until IS NULL
ORDER BY minus_priority, since, turn LIMIT %(count)s
"""
_NEXT_KEYS = f"""
SELECT t.tenant, next.* FROM {_EACH}, LATERAL (
    SELECT key, CASE WHEN singly > 0 THEN 1 ELSE size END, {RANK} {_SORTED} LIMIT %(share)s) AS next
"""
_PUT = """
INSERT INTO turns SELECT %(queue)s, * FROM json_to_recordset(%(rows)s)
    AS (tenant text, minus_priority int, since bigint, turn bigint, until bigint)
ON CONFLICT (queue, tenant) DO UPDATE SET (minus_priority, since, turn, until)
    = (excluded.minus_priority, excluded.since, excluded.turn, excluded.until)
WHERE turns IS DISTINCT FROM excluded
"""
_SPEND = """
INSERT INTO starts SELECT %(queue)s, * FROM json_to_recordset(%(rows)s)
    AS (tenant text, recent json, until bigint)
ON CONFLICT (queue, tenant) DO UPDATE SET (recent, until) = (excluded.recent, excluded.until)
"""
_WAITING = "FROM turns WHERE queue = %(queue)s AND until IS NOT NULL"
_WAIT = f"""
SELECT CASE WHEN EXISTS ({_NEXT_TENANTS}) OR EXISTS ({_STALE}) THEN 0
            ELSE (SELECT until - %(now)s {_WAITING} ORDER BY until LIMIT 1) END
"""


def lock_queue(transaction: Transaction, queue: str, *, shared: bool = False) -> None:
    transaction.lock(f"queue\t{queue}", shared=shared)


def ask_settings(transaction: Transaction, queue: str) -> Callable[[], Settings]:
    """Returns a function that gives them, so that they need no round trip of their own."""
    sql = "SELECT settings::text FROM queues WHERE queue = %(queue)s"
    answer = transaction.ask_prepared(sql, queue=queue)
    return lambda: Settings.load(answer.value)


def turns_of(transaction: Transaction, queue: str, settings: Settings) -> Turns:
    return Turns(_Tables(transaction, queue), transaction.now, settings)


class _Tables:
    def __init__(self, transaction: Transaction, queue: str) -> None:
        self._transaction = transaction
        self._queue = queue

    def sort_some(self) -> tuple[list[str], bool]:
        answers = (self._ask(_TAKE_STALE), self._ask(_SORT))
        tenants = [tenant for answer in answers for _, tenant in sorted(answer.rows)]
        return tenants, any(len(answer.rows) == A_STEP for answer in answers)

    def heads(self, tenants: Collection[str]) -> list[Head]:
        rows = self._ask(_HEADS, tenants=list(tenants)).rows
        return [Head(tenant, Order(*order), turn) for tenant, *order, turn in rows]

    def next_turns(self, count: int) -> Sequence[int]:
        return self._ask(f"SELECT nextval('numbers') FROM generate_series(1, {count})").column

    def put(self, places: Mapping[str, Place]) -> None:
        rows = ({"tenant": t, **at.order._asdict(), "until": at.until} for t, at in places.items())
        self._ask(_PUT, rows=as_json(rows))

    def remove(self, tenants: Collection[str]) -> None:
        sql = "DELETE FROM turns WHERE queue = %(queue)s AND tenant = ANY(%(tenants)s::text[])"
        self._ask(sql, tenants=list(tenants))

    def rested(self) -> list[str]:
        sql = f"SELECT tenant {_WAITING} AND until <= %(now)s ORDER BY until LIMIT {A_STEP}"
        return self._ask(sql).column

    def is_paused(self, tenant: str) -> bool:
        sql = "SELECT 1 FROM paused WHERE queue = %(queue)s AND tenant = %(tenant)s"
        return bool(self._ask(sql, tenant=tenant).rows)

    def next_tenants(self, count: int) -> list[Head]:
        rows = self._ask(_NEXT_TENANTS, count=count).rows
        return [Head(tenant, Order(*order), None) for tenant, *order in rows]

    def next_keys(self, tenants: Sequence[str], share: int) -> list[list[NextKey]]:
        found: dict[str, list[NextKey]] = {tenant: [] for tenant in tenants}
        for tenant, key, tasks, *order in self._ask(_NEXT_KEYS, tenants=[*found], share=share).rows:
            found[tenant].append(NextKey(Order(*order), key, tasks))
        return list(found.values())

    def usage(
        self, tenants: Sequence[str], settings: Settings
    ) -> dict[str, tuple[Starts, Running]]:
        counted = {name: bool(getattr(settings, name)) for name in ("running", "tenant_running")}
        rows = self._ask(_USAGE, tenants=list(tenants), **counted).rows
        return {tenant: (starts or (), Running(*running)) for tenant, starts, *running in rows}

    def put_starts(self, starts: Mapping[str, tuple[Starts, int]]) -> None:
        rows = ({"tenant": t, "recent": its, "until": until} for t, (its, until) in starts.items())
        self._ask(_SPEND, rows=as_json(rows))

    def wait(self) -> int | None:
        return self._ask(_WAIT, count=1).value

    def _ask(self, sql: str, **values: Any) -> Answer:
        return self._transaction.ask(sql, queue=self._queue, **values)
