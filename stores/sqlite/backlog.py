"""The backlog in SQLite: publishing, dead letters, counts and purges."""

import json
from collections.abc import Iterator, Sequence
from sqlite3 import Connection
from typing import Any, TypeVar

from ..contract.scope import Scope
from ..contract.store import (
    DEDUPLICATE_US,
    Claimed,
    DeadEntry,
    KeptEntry,
    NewEntry,
    Purged,
    QueueCounts,
    Settlement,
)
from ..contract.tasks import MINUTE_US
from ..contract.text import to_bytes
from ..contract.wakeups import LeasesRevoked, WorkReady
from . import leases
from . import settlements as settling
from .database import Database
from .entries import WITH_ID
from .queries import array, bytes_of, fitting, one_step, queues_in, value, within
from .turns import SORTED, TENANT, steering_of, turns_of

E = TypeVar("E", NewEntry, KeptEntry)

_ROWS = 500  # in one statement
_INSERT = "INSERT INTO entries (queue, key, priority, set_at, due_at, body)"
_LOAD = f"{_INSERT} VALUES (?, ?, ?, ?, ?, CAST(? AS TEXT))"
_LOAD_DEAD = """
INSERT INTO dead (queue, key, priority, set_at, due_at, body, died_at, attempts, error)
VALUES (?, ?, ?, ?, ?, CAST(? AS TEXT), ?, ?, ?)
"""
_NEW = "entries NOT INDEXED WHERE position > :after"
_QUEUES_OF_NEW = (
    f"SELECT queue, sorted FROM (SELECT DISTINCT queue FROM {_NEW}) LEFT JOIN queues USING (queue)"
)
_COUNT_NEW = f"""
INSERT INTO history (queue, minute, published)
SELECT queue, :minute, count(*) FROM {_NEW} GROUP BY queue
ON CONFLICT DO UPDATE SET published = published + excluded.published
RETURNING queue, (SELECT sorted FROM queues WHERE queues.queue = history.queue)
"""
_REGISTER = f"""
INSERT INTO keys (queue, key, size, priority, since, turn, until, tenant)
SELECT queue, key, 1, priority, due_at, position, {{}} FROM {_NEW}
ON CONFLICT DO UPDATE SET size = size + 1, priority = max(priority, excluded.priority)
"""
_AS_SORTED = (
    f"(SELECT {SORTED} FROM queues WHERE queues.queue = entries.queue AND sorted), {TENANT}"
)
_REFS = "queue = ? AND ref IN (SELECT value FROM json_each(?))"

# Until a key's first claim, `since` is when its first entry was due.
_COUNTS = f"""
SELECT json_group_array(json(figures)) FROM (
SELECT json_array(queue, sum(depth), sum(leased), sum(dead), max(waited), max(age)) AS figures
FROM (
    SELECT queue, sum(size) AS depth, count(fence) AS leased, 0 AS dead,
           max(iif(coalesce(until, {SORTED}) = {SORTED}, :now - since, 0)) AS waited,
           :now - min(iif(attempt, coalesce((
               SELECT due_at FROM entries WHERE queue = keys.queue AND key = keys.key
               ORDER BY position LIMIT 1), since), since)) AS age
    FROM keys GROUP BY queue
    UNION ALL SELECT queue, 0, 0, 0, 0, :now - (SELECT due_at FROM entries WHERE position = first)
    FROM (SELECT queue, min(position) AS first FROM entries GROUP BY queue)
    UNION ALL SELECT queue, 0, 0, count(*), 0, 0 FROM dead GROUP BY queue
) GROUP BY queue)
"""
_TENANTS = f"""
SELECT {TENANT}, sum(size) FROM keys WHERE queue = ? GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ?
"""
_KEEP_COUNTING = f"""
INSERT INTO revoked SELECT queue, key, fence, {TENANT}, until FROM keys
WHERE {{}} AND fence IS NOT NULL AND until > :now
"""
# What is left of a key after a step of its purge waits a second, so that no worker takes it.
_REVOKE = """
UPDATE keys SET size = size - gone, fence = NULL, until = :now + 1000000,
    held = 0, attempt = 0, singly = 0, crashed = 0
FROM (SELECT key AS name, count(*) AS gone FROM ({}) GROUP BY key)
WHERE queue = :queue AND key = name
"""


# So far may fences run ahead of the disk: a tenth of a second, as they go by the clock. A new
# process skips as many. So they rise through a power cut, even if that has set the clock back.
_UNSYNCED_FENCES = 100_000


class SqliteBacklog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._synced_fence = 0  # the last that this store is known to have on its disk

    def publish(self, entries: Sequence[NewEntry]) -> None:
        for queue in self._database.write(
            lambda connection, now: publish(connection, now, entries)
        ):
            self._database.wakeups.send(WorkReady(queue))

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        # An idle worker takes no write lock.
        wait = self._database.run(lambda connection, now: leases.wait(connection, now, queue))
        if wait is None or wait > 0:
            return Claimed([], wait, [])

        def work(connection: Connection, now: int) -> tuple[Claimed, bool]:
            if not self._synced_fence:
                sql = "UPDATE meta SET value = value + ? WHERE name = 'fence'"
                connection.execute(sql, (_UNSYNCED_FENCES,))
            claimed = leases.claim(connection, now, queue, key, keys, limit, lease)
            is_limited = bool(claimed.claims) and claimed.start_within is not None
            return claimed, is_limited and steering_of(connection, queue).settings.has_rate

        claimed, counts_for_rate = self._database.write(work, sync=False)
        fence = claimed.claims[0].fence if claimed.claims else 0
        if counts_for_rate or fence > self._synced_fence + _UNSYNCED_FENCES:
            self._database.log.sync()
            self._synced_fence = fence
        return claimed

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> list[int | None]:
        left, freed = self._database.write(
            lambda connection, now: settling.settle(connection, now, queue, settlements), sync=False
        )
        if freed:
            self._database.wakeups.send(WorkReady(queue))
        return left

    def dead(self, queue: str, scope: Scope) -> Iterator[DeadEntry]:
        condition, bound = within(scope._replace(queue=queue))
        sql = (
            "SELECT ref, priority, key, set_at, due_at, died_at, attempts, error,"
            f" CAST(body AS TEXT) FROM dead WHERE {condition} AND ref > :after ORDER BY ref"
        )
        for ref, priority, *rest in self._walk(sql, bound):
            yield DeadEntry._make([(ref, 0), *rest, priority])

    def remove_dead(self, queue: str, refs: Sequence[tuple[int, int]], *, retry: bool) -> int:
        def work(connection: Connection, now: int) -> int:
            which = (queue, json.dumps([ref for ref, _ in refs]))
            if retry:
                before = last_position(connection)
                columns = "queue, key, priority, set_at, due_at, body"
                connection.execute(
                    f"{_INSERT} SELECT {columns} FROM dead WHERE {_REFS} ORDER BY ref", which
                )
                register_entries(connection, now, before, are_new=False)
            return connection.execute(f"DELETE FROM dead WHERE {_REFS}", which).rowcount

        count = self._database.write(work)
        if retry:
            self._database.wakeups.send(WorkReady(queue))
        return count

    def entries(self) -> Iterator[KeptEntry]:
        sql = (
            f"SELECT position, queue, key, priority, set_at, due_at, CAST({WITH_ID} AS TEXT)"
            " FROM entries WHERE position > :after ORDER BY position"
        )
        return (KeptEntry(*row[1:]) for row in self._walk(sql, {}))

    def load(self, entries: Sequence[KeptEntry]) -> int:
        def work(connection: Connection, now: int) -> tuple[int, list[str]]:
            before, fresh = last_position(connection), _unseen(connection, now, entries)
            for entry in fresh:
                row = (*entry[:5], to_bytes(entry.body), *(entry.death or ()))
                connection.execute(_LOAD_DEAD if entry.death else _LOAD, row)
            return len(fresh), register_entries(connection, now, before, are_new=False)

        added, queues = self._database.write(work)
        for queue in queues:
            self._database.wakeups.send(WorkReady(queue))
        return added

    def queues(self) -> list[str]:
        tables = ("keys", "dead", "kept")
        names = " UNION ".join(f"SELECT * FROM ({queues_in(table)})" for table in tables)
        sql = f"SELECT json_group_array(name) FROM ({names})"
        return self._database.read(lambda connection, _: array(connection, sql))

    def counts(self) -> dict[str, QueueCounts]:
        rows = self._database.count(lambda c, now: array(c, _COUNTS, {"now": now}))
        return {queue: QueueCounts(*counts) for queue, *counts in rows}

    def tenants(self, queue: str, limit: int) -> list[tuple[str, int]]:
        return self._database.count(lambda c, _: c.execute(_TENANTS, (queue, limit)).fetchall())

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        condition, scoped = within(scope._replace(queue=queue))
        some = f"FROM entries WHERE {condition} ORDER BY key, position LIMIT :count"
        its_keys = f"queue = :queue AND key IN (SELECT key {some})"

        def step(connection: Connection, now: int) -> tuple[Purged, bool]:
            sizes = f"SELECT {bytes_of('body')} AS size {some}"
            count = fitting(connection, sizes, scoped | {"count": -1})
            bound = scoped | {"count": count or -1, "now": now}
            ago = value(connection, f"SELECT :now - max(fence) FROM keys WHERE {its_keys}", bound)
            settings, is_sorted = steering_of(connection, queue)
            if settings.counts_leases:
                connection.execute(_KEEP_COUNTING.format(its_keys), bound)
            connection.execute(_REVOKE.format(f"SELECT key {some}"), bound)
            connection.execute(f"DELETE FROM keys WHERE {its_keys} AND size <= 0", bound)
            those = f"WHERE position IN (SELECT position {some})"
            connection.execute(f"DELETE FROM notes {those}", bound)
            gone = connection.execute(f"DELETE FROM entries {those}", bound).rowcount
            if is_sorted:
                turns_of(connection, now, queue, settings).place([scope.tenant or ""])
            return Purged(gone, ago), bool(count)

        def forget_kept(connection: Connection, _: int) -> int:
            some = f"SELECT rowid FROM kept WHERE {condition} LIMIT 100"
            return connection.execute(f"DELETE FROM kept WHERE rowid IN ({some})", scoped).rowcount

        more = True
        while more:
            purged, more = self._database.write(step)
            if purged.claimed_ago is not None:
                self._database.wakeups.send(LeasesRevoked(queue))
            yield purged
        while self._database.write(forget_kept):
            yield Purged(0, None)

    def _walk(self, sql: str, bound: dict[str, Any]) -> Iterator[Any]:
        """All rows of a query that goes on `:after` a value of its first column."""
        bound = bound | {"after": 0}
        while rows := self._database.read(lambda c, _: one_step(c, sql, bound)):
            yield from rows
            bound["after"] = rows[-1][0]


def publish(connection: Connection, now: int, entries: Sequence[NewEntry]) -> list[str]:
    """Returns their queues."""
    before, fresh = last_position(connection), _unseen(connection, now, entries)
    for start in range(0, len(fresh), _ROWS):
        values: list[Any] = []
        for queue, key, priority, body, _ in fresh[start : start + _ROWS]:
            values += (queue, key, priority, now, now, body)
        rows = ",".join(["(?,?,?,?,?,?)"] * (len(values) // 6))
        connection.execute(f"{_INSERT} VALUES {rows}", values)
    return register_entries(connection, now, before)


def last_position(connection: Connection) -> int:
    return value(connection, "SELECT seq FROM sqlite_sequence WHERE name = 'entries'")


def register_entries(
    connection: Connection, now: int, after: int, *, are_new: bool = True
) -> list[str]:
    """Count the entries past that position into their keys, and return their queues."""
    bound = {"after": after, "minute": now // MINUTE_US}
    queues = connection.execute(_COUNT_NEW if are_new else _QUEUES_OF_NEW, bound).fetchall()
    any_sorted = any(is_sorted for _, is_sorted in queues)
    connection.execute(_REGISTER.format(_AS_SORTED if any_sorted else "NULL, NULL"), bound)
    for queue in (queue for queue, is_sorted in queues if is_sorted):
        sql = f"SELECT json_group_array(DISTINCT {TENANT}) FROM {_NEW} AND +queue = :queue"
        turns = turns_of(connection, now, queue, steering_of(connection, queue).settings)
        turns.sort(also=array(connection, sql, bound | {"queue": queue}))
    return [queue for queue, _ in queues]


def forget_ids(connection: Connection, now: int) -> None:
    sql = "DELETE FROM seen WHERE id IN (SELECT id FROM seen WHERE until <= ? LIMIT 2500)"
    connection.execute(sql, (now,))


def _unseen(connection: Connection, now: int, entries: Sequence[E]) -> Sequence[E]:
    ids = [None if e.unique is None else f"{e.queue}\t{e.key}\t{e.unique}" for e in entries]
    if not any(ids):
        return entries
    forget_ids(connection, now)
    given = json.dumps(list(filter(None, ids)))
    sql = (
        "SELECT json_group_array(value) FROM json_each(?)"
        " CROSS JOIN seen ON seen.id = value WHERE until > ?"
    )
    seen = set(array(connection, sql, (given, now)))
    connection.execute(
        "INSERT INTO seen SELECT value, :now + :span FROM json_each(:ids) WHERE 1"
        " ON CONFLICT DO UPDATE SET until = excluded.until WHERE until <= :now",
        {"ids": given, "now": now, "span": DEDUPLICATE_US},
    )
    fresh: list[E] = []
    for entry, id in zip(entries, ids, strict=True):
        if id is None or id not in seen:
            fresh.append(entry)
            seen.add(id)
    return fresh
