"""Durable timers in SQLite. One index serves all shards, as a file has one writer anyway."""

import itertools
import operator
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from ..contract import LAST_US, Fired, IfExists, NewTimer, Scope, StoredTimer, TimerCounts
from ..text import to_bytes
from .backlog import forget_ids, last_position, register_entries
from .database import Database, delete_in_steps, value, within

_ROWS = 200  # in one statement
_FIELDS = "due, queue, key, name, set_at, priority, every, cron"
_COLUMNS = f"{_FIELDS}, CAST(payload AS TEXT), coalesce(first_set_at, set_at)"
_ONE = "queue = :queue AND key = :key AND name = :name"
_UP_TO = "(due, queue, key, name) <= (:due, :queue, :key, :name)"

_INSERT = (
    "INSERT INTO timers (queue, key, name, due, set_at, priority, payload, max_wait, every, cron)"
    " VALUES "
)
_REPLACE = """ ON CONFLICT DO UPDATE SET
    due = min(excluded.due,
              coalesce(coalesce(first_set_at, set_at) + excluded.max_wait, excluded.due)),
    first_set_at = coalesce(first_set_at, set_at), set_at = excluded.set_at,
    max_wait = excluded.max_wait, priority = excluded.priority,
    every = excluded.every, cron = excluded.cron, payload = excluded.payload"""
_ON_CONFLICT: dict[int, str] = {
    IfExists.REPLACE: _REPLACE,
    IfExists.KEEP: f"{_REPLACE} WHERE due = {LAST_US}",  # a cron that was parked
    IfExists.EARLIER: _REPLACE + " WHERE excluded.due < due",
}
_ROW = "(?,?,?,?,?,?,?,?,?,?)"
_WAIT_IF_NEW = "SELECT iif(set_at = ?1, max(due - ?1, 0), NULL) FROM timers ORDER BY due LIMIT 1"

# A repeating timer adds no entry while its last one waits outside the key's running batch.
_FIRE = """
INSERT INTO entries (queue, key, priority, set_at, due_at, repeats, body)
SELECT queue, key, priority, set_at, min(due, :now), iif(coalesce(every, cron) IS NULL, NULL, name),
       char(9) || name || char(9, 9) || payload
FROM timers AS t
WHERE {} AND (coalesce(every, cron) IS NULL OR NOT EXISTS (
    SELECT 1 FROM entries AS e JOIN keys AS k USING (queue, key)
    WHERE e.queue = t.queue AND e.key = t.key AND e.repeats = t.name AND k.held <= (
        SELECT count(*) FROM (SELECT 1 FROM entries
            WHERE queue = e.queue AND key = e.key AND position < e.position LIMIT 1000))))
ORDER BY due
"""
_REPEAT = """
UPDATE timers SET first_set_at = NULL, due = iif(
    every > 0, due + ((:now - due) / every + 1) * every, next_cron(coalesce(cron, ''), :now))
WHERE {} AND due <= :now
"""


class SqliteTimers:
    shards = 1

    def __init__(self, database: Database) -> None:
        self._database = database

    def set(self, timers: Sequence[NewTimer]) -> int:
        def work(connection: Connection, now: int) -> tuple[int, int | None]:
            stored = 0
            for if_exists, same in itertools.groupby(timers, operator.itemgetter(3)):
                while chunk := list(itertools.islice(same, _ROWS)):
                    values: list[Any] = []
                    for queue, key, name, _, priority, payload, relative, due, *rest in chunk:
                        due += now if relative else 0
                        values += (queue, key, name, due, now, priority, payload, *rest)
                    sql = _INSERT + ",".join([_ROW] * len(chunk)) + _ON_CONFLICT[if_exists]
                    stored += connection.execute(sql, values).rowcount
            # A scanner already means to wake for an earlier timer, and will then see these.
            return stored, value(connection, _WAIT_IF_NEW, (now,))

        stored, wait = self._database.run(work, "BEGIN IMMEDIATE" if len(timers) > 1 else None)
        if wait is not None:
            self._database.bell.ring("t0", wait)
        return stored

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        found = self._select(_ONE, {"queue": queue, "key": key, "name": name})
        return found[0] if found else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        sql, one = f"DELETE FROM timers WHERE {_ONE}", {"queue": queue, "key": key, "name": name}
        return self._database.run(lambda connection, _: connection.execute(sql, one).rowcount > 0)

    def flush(self, queue: str, key: str, name: str) -> bool:
        def work(connection: Connection, now: int) -> bool:
            one = {"queue": queue, "key": key, "name": name, "now": now}
            found = value(connection, f"SELECT 1 FROM timers WHERE {_ONE}", one)
            _fire(connection, _ONE, one)
            return found is not None

        if found := self._database.write(work):
            self._database.bell.ring(f"q{queue}")
        return found

    def page(
        self, scope: Scope, after: tuple[int, str, str, str] | None, limit: int
    ) -> list[StoredTimer]:
        condition, parameters = within(scope)
        if after:
            condition += " AND (due, queue, key, name) > (?, ?, ?, ?)"
        order = "ORDER BY due, queue, key, name LIMIT ?"
        # Without a tenant the index on `due` is the way: the other would sort a queue per page.
        table = "timers" if scope.key or scope.tenant else "timers INDEXED BY timers_by_due"
        return self._select(f"{condition} {order}", [*parameters, *(after or ()), limit], table)

    def fire(self, shard: int, limit: int) -> Fired:
        def look(connection: Connection, now: int) -> tuple[int | None, bool]:
            stale = value(connection, "SELECT 1 FROM seen WHERE until <= ? LIMIT 1", (now,))
            return _wait(connection, now), stale is not None

        def work(connection: Connection, now: int) -> tuple[Fired, list[str]]:
            forget_ids(connection, now)
            last = connection.execute(
                "SELECT due, queue, key, name FROM timers WHERE due <= ?"
                " ORDER BY due, queue, key, name LIMIT 1 OFFSET ?",
                (now, limit - 1),
            ).fetchall() or [(now + 1, "", "", "")]
            bound = dict(zip(("due", "queue", "key", "name"), last[0], strict=True), now=now)
            fired, queues = _fire(connection, _UP_TO, bound)
            return Fired(fired, _wait(connection, now)), queues

        wait, stale = self._database.run(look)  # an idle pass takes no write lock
        if not stale and (wait is None or wait > 0):
            return Fired(0, wait)
        fired, queues = self._database.write(work)
        for queue in queues:
            self._database.bell.ring(f"q{queue}")
        return fired

    def load(self, timers: Sequence[StoredTimer]) -> None:
        sql = f"REPLACE INTO timers ({_FIELDS}, payload, first_set_at)"
        sql += " VALUES (?, ?, ?, ?, ?, ?, ?, ?, CAST(? AS TEXT), ?)"
        rows = [(*timer[:8], to_bytes(timer.payload), timer.first_set_at) for timer in timers]
        self._database.write(lambda connection, _: connection.executemany(sql, rows).rowcount)
        self._database.bell.ring("t0")

    def overdue_by(self) -> int:
        return max(-(self._database.run(_wait) or 0), 0)

    def counts(self) -> TimerCounts:
        def work(connection: Connection, now: int) -> TimerCounts:
            return TimerCounts(
                value(connection, "SELECT count(*) FROM timers"),
                value(connection, "SELECT count(*) FROM timers WHERE due <= ?", (now,)),
                max(-(_wait(connection, now) or 0), 0),
            )

        return self._database.run(work)

    def purge(self, scope: Scope) -> int:
        condition, parameters = within(scope)
        sql = (
            "DELETE FROM timers WHERE (queue, key, name) IN"
            f" (SELECT queue, key, name FROM timers WHERE {condition} LIMIT 5000)"
        )
        return delete_in_steps(self._database, sql, parameters)

    def _select(self, rest: str, parameters: Any, table: str = "timers") -> list[StoredTimer]:
        sql = f"SELECT {_COLUMNS} FROM {table} WHERE {rest}"
        rows = self._database.run(
            lambda connection, _: connection.execute(sql, parameters).fetchall()
        )
        return [StoredTimer(*row) for row in rows]


def _wait(connection: Connection, now: int) -> int | None:
    return value(connection, "SELECT min(due) - ? FROM timers", (now,))


def _fire(connection: Connection, which: str, bound: dict[str, Any]) -> tuple[int, list[str]]:
    before = last_position(connection)
    fired = connection.execute(_FIRE.format(which), bound).rowcount
    connection.execute(f"DELETE FROM timers WHERE {which} AND coalesce(every, cron) IS NULL", bound)
    connection.execute(_REPEAT.format(which), bound)
    return fired, register_entries(connection, before)
