"""The tables of `stores.turns` in SQLite. Each function runs inside a transaction.

Whatever makes a key ready again leaves it in the index `keys_ready`, as in any queue and as a
format-1 process does. From there it is sorted under its tenant.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from ..rules.fairness import A_STEP, Head, NextKey, Order, Place, Turns
from ..rules.limits import Running, Settings, Starts
from . import entries
from .queries import array, value

SORTED = 9_000_000_000_000_000  # as in format-2.sql. To format 1 it is a backoff that never ends.
TENANT = "substr(key, 1, instr(key, char(9)) - 1)"

_OF_TENANT = f"""
FROM keys INDEXED BY keys_sorted WHERE queue = :queue AND tenant = t.value AND until = {SORTED}
ORDER BY priority DESC, since, turn
"""
_SORT = f"""
UPDATE keys SET until = {SORTED}, tenant = {TENANT} WHERE queue = :queue AND key IN (
    SELECT key FROM keys INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL
    ORDER BY priority DESC, since, turn LIMIT {A_STEP})
"""
_ABOUT_TO_BE_SORTED = f"""
SELECT json_group_array({TENANT}) FROM (
    SELECT key FROM keys INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL
    ORDER BY priority DESC, since, turn LIMIT {A_STEP})
"""
_LEASES = """SELECT json_array(count(*), min(until)) FROM (
    SELECT until FROM keys INDEXED BY {0} WHERE {1} AND fence IS NOT NULL AND until > :now
    UNION ALL SELECT until FROM revoked WHERE {1} AND until > :now)"""
_ALLOWANCES = f"""
SELECT json_group_array(json_array(t.value, json(coalesce(recent, '[]')), json(CASE
    WHEN t.value = char(9) AND :running THEN ({_LEASES.format("keys_leased", "queue = :queue")})
    WHEN t.value != char(9) AND :tenant_running THEN (
        {_LEASES.format("keys_running", "queue = :queue AND tenant = t.value")})
    ELSE '[]' END)))
FROM json_each(:tenants) AS t LEFT JOIN starts ON queue = :queue AND tenant = t.value
"""
_HEADS = f"""
SELECT json_group_array(json_array(t.value,
    json((SELECT json_array(-priority, since, turn) {_OF_TENANT} LIMIT 1)),
    (SELECT turn FROM turns WHERE queue = :queue AND tenant = t.value AND since = 0)))
FROM json_each(:tenants) AS t
WHERE NOT EXISTS (SELECT 1 FROM paused WHERE queue = :queue AND tenant = t.value)
"""
_NEXT_TENANTS = """
SELECT json_group_array(json_array(-priority, since, turn, tenant)) FROM (
    SELECT * FROM turns INDEXED BY turns_open WHERE queue = :queue AND until IS NULL
    ORDER BY priority DESC, since, turn LIMIT :count)
"""
_NEXT_KEYS = f"""
SELECT json_group_array(json((
    SELECT json_group_array(json_array(-priority, since, turn, key, iif(singly, 1, size)))
    FROM (SELECT * {_OF_TENANT} LIMIT :share))))
FROM json_each(:tenants) AS t
"""
_PUT = """
REPLACE INTO turns SELECT :queue, key, -json_extract(value, '$[0]'), json_extract(value, '$[1]'),
    json_extract(value, '$[2]'), json_extract(value, '$[3]') FROM json_each(:rows)
"""
_REMOVE = """
DELETE FROM turns WHERE queue = :queue AND tenant IN (SELECT value FROM json_each(:tenants))
"""
_WAIT = """
SELECT iif(
    EXISTS (SELECT 1 FROM turns INDEXED BY turns_open WHERE queue = :queue AND until IS NULL),
    0, (SELECT min(until) - :now FROM turns WHERE queue = :queue AND until IS NOT NULL))
"""
_SPEND = """
REPLACE INTO starts SELECT :queue, key, json_extract(value, '$[0]'), json_extract(value, '$[1]')
FROM json_each(:rows)
"""


class Steering(NamedTuple):
    settings: Settings
    is_sorted: bool


def steering_of(connection: Connection, queue: str) -> Steering:
    rows = connection.execute("SELECT settings, sorted FROM queues WHERE queue = ?", (queue,))
    for settings, is_sorted in rows.fetchall():
        return Steering(Settings.load(settings), bool(is_sorted))
    return Steering(Settings(), is_sorted=False)


def turns_of(connection: Connection, now: int, queue: str, settings: Settings) -> Turns:
    return Turns(_Tables(connection, now, queue), now, settings)


class _Tables:
    def __init__(self, connection: Connection, now: int, queue: str) -> None:
        self._connection = connection
        self._bound: dict[str, Any] = {"queue": queue, "now": now}

    def sort_some(self) -> tuple[list[str], bool]:
        if tenants := array(self._connection, _ABOUT_TO_BE_SORTED, self._bound):
            self._connection.execute(_SORT, self._bound)
        return tenants, len(tenants) == A_STEP

    def heads(self, tenants: Collection[str]) -> list[Head]:
        rows = array(self._connection, _HEADS, self._with(tenants))
        return [Head(tenant, Order(*order), turn) for tenant, order, turn in rows if order]

    def next_turns(self, count: int) -> Sequence[int]:
        first = entries.next_turns(self._connection, count)
        return range(first, first + count)

    def put(self, places: Mapping[str, Place]) -> None:
        rows = {tenant: (*order, until) for tenant, (order, until) in places.items()}
        self._connection.execute(_PUT, self._bound | {"rows": json.dumps(rows)})

    def remove(self, tenants: Collection[str]) -> None:
        self._connection.execute(_REMOVE, self._with(tenants))

    def is_paused(self, tenant: str) -> bool:
        sql = "SELECT 1 FROM paused WHERE queue = ? AND tenant = ?"
        return bool(value(self._connection, sql, (self._bound["queue"], tenant)))

    def rested(self) -> list[str]:
        some = f"SELECT tenant FROM turns WHERE queue = :queue AND until <= :now LIMIT {A_STEP}"
        sql = f"SELECT json_group_array(tenant) FROM ({some})"
        return array(self._connection, sql, self._bound)

    def next_tenants(self, count: int) -> list[Head]:
        rows = array(self._connection, _NEXT_TENANTS, self._bound | {"count": count})
        return [Head(tenant, Order(*order), None) for *order, tenant in rows]

    def next_keys(self, tenants: Sequence[str], share: int) -> list[list[NextKey]]:
        lists = array(self._connection, _NEXT_KEYS, self._with(tenants) | {"share": share})
        return [[NextKey(Order(*row[:3]), row[3], row[4]) for row in keys] for keys in lists]

    def usage(
        self, tenants: Sequence[str], settings: Settings
    ) -> dict[str, tuple[Starts, Running]]:
        counted = {"running": settings.running, "tenant_running": settings.tenant_running}
        rows = array(self._connection, _ALLOWANCES, self._with(tenants) | counted)
        return {tenant: (starts, Running(*running)) for tenant, starts, running in rows}

    def put_starts(self, starts: Mapping[str, tuple[Starts, int]]) -> None:
        self._connection.execute(_SPEND, self._bound | {"rows": json.dumps(starts)})

    def wait(self) -> int | None:
        return value(self._connection, _WAIT, self._bound)

    def _with(self, tenants: Iterable[str]) -> dict[str, Any]:
        return self._bound | {"tenants": json.dumps(list(tenants))}
