"""Whose turn it is, in a queue with limits. Each function runs inside a transaction.

Whatever makes a key ready again leaves it in the index `keys_ready`, as in any queue and as a
format-1 process does. From there it is sorted under its tenant. The table `turns` lists the
tenants that may start something, so a claim never looks at one that is paused or at its limit.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from sqlite3 import Connection
from typing import Any, NamedTuple

from .. import limits
from ..limits import WHOLE_QUEUE, Allowance, Bucket, Running, Settings
from . import entries
from .queries import array, value

SORTED = 9_000_000_000_000_000  # as in format-2.sql. To format 1 it is a backoff that never ends.
TENANT = "substr(key, 1, instr(key, char(9)) - 1)"
A_STEP = 1000  # keys or tenants

_MERGED_AT_ONCE = 32  # tenants, whose keys are put in the usual order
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
_LEASES = """SELECT json_array(count(*), min(until))
FROM keys INDEXED BY {} AND fence IS NOT NULL AND until > :now"""
_ALLOWANCES = f"""
SELECT json_group_array(json_array(t.value, quote(tokens), at, json(CASE
    WHEN t.value = char(9) AND :running THEN ({_LEASES.format("keys_leased WHERE queue = :queue")})
    WHEN t.value != char(9) AND :tenant_running THEN (
        {_LEASES.format("keys_running WHERE queue = :queue AND tenant = t.value")})
    ELSE '[]' END)))
FROM json_each(:tenants) AS t LEFT JOIN buckets ON queue = :queue AND tenant = t.value
"""
_HEADS = f"""
SELECT json_group_array(json_array(t.value,
    json((SELECT json_array(priority, since, turn) {_OF_TENANT} LIMIT 1)),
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
REPLACE INTO turns SELECT :queue, key, json_extract(value, '$[0]'), json_extract(value, '$[1]'),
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
REPLACE INTO buckets
SELECT :queue, key, json_extract(value, '$[0]'), :now, json_extract(value, '$[1]')
FROM json_each(:rows)
"""


class Steering(NamedTuple):
    settings: Settings
    is_sorted: bool


class _Candidate(NamedTuple):
    order: tuple[int, ...]
    tenant: str
    key: str
    tasks: int


def steering_of(connection: Connection, queue: str) -> Steering:
    rows = connection.execute("SELECT settings, sorted FROM queues WHERE queue = ?", (queue,))
    for settings, is_sorted in rows.fetchall():
        return Steering(Settings.load(settings), bool(is_sorted))
    return Steering(Settings(), is_sorted=False)


def tenant_of(key: str) -> str:
    return key.partition("\t")[0]


class Turns:
    """One sorted queue, in one transaction."""

    def __init__(self, connection: Connection, now: int, queue: str, settings: Settings) -> None:
        self._connection = connection
        self._now = now
        self._settings = settings
        self._bound: dict[str, Any] = {"queue": queue, "now": now}

    def sort(self, also: Iterable[str] = ()) -> bool:
        """Sort some ready keys, and place their tenants and these. Returns whether more wait."""
        tenants = array(self._connection, _ABOUT_TO_BE_SORTED, self._bound)
        if tenants:
            self._connection.execute(_SORT, self._bound)
        self.place(dict.fromkeys([*tenants, *also]))
        return len(tenants) == A_STEP

    def place(self, tenants: Collection[str], *, to_the_back: bool = False) -> None:
        """Bring their rows in `turns` up to date."""
        if not tenants:
            return
        connection, bound = self._connection, self._with(tenants)
        heads = [row for row in array(connection, _HEADS, bound) if row[1]]
        allowed = self._allowances([tenant for tenant, _, _ in heads])
        first = entries.next_turns(connection, len(heads)) if self._settings.fair and heads else 0
        rows: dict[str, list[int | None]] = {}
        for turn, (tenant, order, its_turn) in enumerate(heads, first):
            if self._settings.fair:
                order = [0, 0, turn if to_the_back or its_turn is None else its_turn]
            rows[tenant] = [
                *order,
                None if allowed[tenant].is_open else self._now + allowed[tenant].wait,
            ]
        if gone := [tenant for tenant in tenants if tenant not in rows]:
            connection.execute(_REMOVE, self._with(gone))
        if rows:
            connection.execute(_PUT, bound | {"rows": json.dumps(rows)})

    def rested(self) -> list[str]:
        """Some tenants whose wait is over."""
        some = f"SELECT tenant FROM turns WHERE queue = :queue AND until <= :now LIMIT {A_STEP}"
        return array(
            self._connection, f"SELECT json_group_array(tenant) FROM ({some})", self._bound
        )

    def allowed_for(self, key: str, limit: int) -> int:
        """How many tasks of that key may start."""
        tenant = tenant_of(key)
        sql = "SELECT 1 FROM paused WHERE queue = ? AND tenant = ?"
        allowed = self._allowances([WHOLE_QUEUE, tenant]).values()
        if value(self._connection, sql, (self._bound["queue"], tenant)):
            return 0
        return min(limit, *(each.tasks if each.is_open else 0 for each in allowed))

    def choose(self, count: int, limit: int) -> dict[str, int]:
        """The keys to claim, in order, each with the size of its batch."""
        whole = self._allowances([WHOLE_QUEUE])[WHOLE_QUEUE]
        count = min(count, whole.keys, whole.tasks)
        tenants, candidates = self._candidates(count) if count > 0 else ([], [])
        allowed, chosen = self._allowances(tenants), dict[str, int]()
        # Their rows are stale, as after a change of the settings or by a format-1 process.
        able = {each.tenant for each in candidates if allowed[each.tenant].is_open}
        self.place(
            [tenant for tenant in tenants if tenant not in able][
                : None if self._settings.fair else 1
            ]
        )
        for _, tenant, key, tasks in candidates:
            if len(chosen) < count and whole.is_open and allowed[tenant].is_open:
                size = chosen[key] = min(tasks, limit, whole.tasks, allowed[tenant].tasks)
                whole, allowed[tenant] = whole.after(size), allowed[tenant].after(size)
        return chosen

    def spend(self, batches: Mapping[str, int]) -> None:
        """These keys have been leased, in this order and with so many tasks."""
        tasks = Counter[str]()
        for key, size in batches.items():
            tasks[tenant_of(key)] = tasks.pop(tenant_of(key), 0) + size  # the last served is last
        served, tasks[WHOLE_QUEUE] = list(tasks), tasks.total()
        rated = [tenant for tenant in tasks if self._settings.limits_of(tenant)[0]]
        rows: dict[str, tuple[float, int]] = {}
        for tenant, (bucket, _) in self._usage(rated if batches else []).items():
            if rate := self._settings.limits_of(tenant)[0]:
                left = limits.spent(rate, bucket, self._now, tasks[tenant])
                rows[tenant] = (left.tokens, self._now + rate.period)
        if rows:
            self._connection.execute(_SPEND, self._bound | {"rows": json.dumps(rows)})
        self.place(served, to_the_back=True)

    def wait(self, for_keys: int | None) -> int | None:
        """How long until a claim could find something, given that for the unsorted keys."""
        waits = [for_keys, value(self._connection, _WAIT, self._bound)]
        wait = min((each for each in waits if each is not None), default=None)
        whole = self._allowances([WHOLE_QUEUE])[WHOLE_QUEUE]
        return None if wait is None else wait if whole.is_open else max(wait, whole.wait)

    def _candidates(self, count: int) -> tuple[list[str], list[_Candidate]]:
        """Some tenants, and their next keys as far as the order among all keys is certain."""
        fair = self._settings.fair
        most = count if fair else min(count, _MERGED_AT_ONCE)
        heads = array(self._connection, _NEXT_TENANTS, self._bound | {"count": most + 1})
        tenants = [tenant for *_, tenant in heads[:most]]
        share = min(-(-count * (1 if fair else 4) // max(len(tenants), 1)), count)
        lists = array(self._connection, _NEXT_KEYS, self._with(tenants) | {"share": share})
        candidates = sorted(
            _Candidate((index, place) if fair else tuple(order), tenant, key, tasks)
            for place, (tenant, keys) in enumerate(zip(tenants, lists, strict=True))
            for index, (*order, key, tasks) in enumerate(keys)
        )
        unread = [
            each[:3] for each in heads[most:] + [keys[-1] for keys in lists if len(keys) == share]
        ]
        if fair or not unread:
            return tenants, candidates
        certain = tuple(min(unread))
        return tenants, [each for each in candidates if each.order <= certain]

    def _allowances(self, tenants: list[str]) -> dict[str, Allowance]:
        settings = self._settings
        usage = self._usage([tenant for tenant in tenants if any(settings.limits_of(tenant))])
        free = Allowance(limits.UNLIMITED, limits.UNLIMITED, 0)
        return dict.fromkeys(tenants, free) | {
            tenant: limits.allowance(settings, tenant, *used, self._now)
            for tenant, used in usage.items()
        }

    def _usage(self, tenants: list[str]) -> dict[str, tuple[Bucket | None, Running]]:
        counted = {
            "running": self._settings.running,
            "tenant_running": self._settings.tenant_running,
        }
        rows = (
            array(self._connection, _ALLOWANCES, self._with(tenants) | counted) if tenants else []
        )
        return {
            tenant: (None if at is None else Bucket(float(tokens), at), Running(*running))
            for tenant, tokens, at, running in rows
        }

    def _with(self, tenants: Iterable[str]) -> dict[str, Any]:
        return self._bound | {"tenants": json.dumps(list(tenants))}
