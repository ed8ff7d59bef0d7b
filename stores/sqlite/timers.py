"""Durable timers in SQLite. One index serves all shards, as a file has one writer anyway."""

import itertools
from collections.abc import Iterator, Sequence
from sqlite3 import Connection
from typing import Any

from ..contract.scope import Scope
from ..contract.steps import CLAIM_BYTES, ROW_BYTES, STEP_BYTES
from ..contract.store import LAST_US, Fired, IfExists, NewTimer, StoredTimer, TimerCounts
from ..contract.text import to_bytes
from ..contract.wakeups import TimerDue, WorkReady
from . import payloads
from .backlog import forget_ids, register_entries
from .database import Database
from .queries import Bound, fitting, if_small, one_step, queues_in, value, within

_ROWS = 200  # in one statement
_FIELDS = "due, queue, key, name, set_at, priority, every, cron"
_COLUMNS = f"{_FIELDS}, coalesce(first_set_at, set_at), CAST({payloads.PAYLOAD} AS TEXT)"
_ORDER = "due, queue, key, name"
_SIZE = f"{payloads.SIZE} AS size"
_FEW = 20_000  # timers, which are sorted in a few milliseconds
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
_SAME_PERIOD = "every IS excluded.every AND cron IS excluded.cron"
_SAME_DELAY = f"""{_SAME_PERIOD} AND due < {LAST_US}
    AND (coalesce(every, cron) NOT NULL OR due - set_at = excluded.due - excluded.set_at)"""
_SAME_INSTANT = f"""{_SAME_PERIOD} AND (due = excluded.due
    OR due > excluded.due AND (due - excluded.due) % every = 0
    AND due - every <= excluded.set_at)"""
_UPDATE = """ ON CONFLICT DO UPDATE SET due = iif({0}, due, excluded.due),
    set_at = iif({0}, set_at, excluded.set_at), first_set_at = iif({0}, first_set_at, NULL),
    max_wait = excluded.max_wait, priority = excluded.priority,
    every = excluded.every, cron = excluded.cron, payload = excluded.payload"""
_ON_CONFLICT: dict[int, str] = {
    IfExists.REPLACE: _REPLACE,
    IfExists.KEEP: f"{_REPLACE} WHERE due = {LAST_US}",  # a cron that was parked
    IfExists.EARLIER: _REPLACE + " WHERE excluded.due < due",
    IfExists.UPDATE: _UPDATE.format(_SAME_DELAY),
    IfExists.UPDATE_AT: _UPDATE.format(_SAME_INSTANT),
}
_ROW = "(?,?,?,?,?,?,?,?,?,?)"
_WAIT_IF_NEW = """
SELECT iif(set_at = :now, max(due - :now, 0), NULL) FROM timers ORDER BY due LIMIT 1
"""

# A repeating timer adds no entry while its last one waits outside the key's running batch.
_FIRE = f"""
INSERT INTO entries (queue, key, priority, set_at, due_at, repeats, body)
SELECT queue, key, priority, set_at, min(due, :now), iif(coalesce(every, cron) IS NULL, NULL, name),
       char(9) || name || char(9, 9) || {payloads.PAYLOAD}
FROM timers AS t
WHERE {{}} AND (coalesce(every, cron) IS NULL OR NOT EXISTS (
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
            stored = set_timers(connection, now, timers)
            # A scanner already means to wake for an earlier timer, and will then see these.
            return stored, value(connection, _WAIT_IF_NEW, {"now": now})

        database, half = self._database, len(timers) // 2
        if half and database.run(lambda c, _: payloads.bytes_replaced_by(c, timers)) > CLAIM_BYTES:
            return self.set(timers[:half]) + self.set(timers[half:])
        one_statement = not half and len(timers[0].payload) <= payloads.BIG
        stored, wait = database.write_one(work) if one_statement else database.write(work)
        if wait is not None:
            self._database.wakeups.send(TimerDue(0, wait))
        return stored

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        sql = f"SELECT {_COLUMNS} FROM timers AS t WHERE {_ONE}"
        one = {"queue": queue, "key": key, "name": name}
        rows = self._database.run(lambda connection, _: connection.execute(sql, one).fetchall())
        return _stored(rows[0]) if rows else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        return self._database.write_one(lambda c, _: cancel_timer(c, queue, key, name))

    def flush(self, queue: str, key: str, name: str) -> bool:
        def work(connection: Connection, now: int) -> bool:
            one = {"queue": queue, "key": key, "name": name, "now": now}
            found = value(connection, f"SELECT 1 FROM timers WHERE {_ONE}", one)
            _fire(connection, _ONE, one)
            return found is not None

        if found := self._database.write(work):
            self._database.wakeups.send(WorkReady(queue))
        return found

    def scan(
        self,
        scope: Scope,
        after: tuple[int, str, str, str] | None,
        expected: int,
        shard: int | None = None,
    ) -> Iterator[StoredTimer]:
        # A tenant's timers lie together in each queue, and their names are sorted for each step.
        # Where they are many, it is quicker to go along the index on `due` and pass over the rest.
        if scope.tenant is not None and self._has_few(scope):
            table, (condition, bound) = "timers", _of_tenant(scope)
            order = "+due, +queue, +key, +name"  # the plus keeps that index out of it
        else:
            table, (condition, bound) = "timers INDEXED BY timers_by_due", within(scope)
            order = _ORDER
        names = (
            f"SELECT queue, key, name FROM {table} WHERE {condition}"
            f" AND ({order}) > (:a, :b, :c, :d) ORDER BY {order} LIMIT :expected"
        )
        sql = f"SELECT {_COLUMNS} FROM ({names}) CROSS JOIN timers AS t USING (queue, key, name)"
        last = after or (-1, "", "", "")
        while True:
            bound.update(zip("abcd", last, strict=True), expected=expected)
            rows = self._database.read(lambda c, _: one_step(c, sql, bound))
            if not rows:
                return
            yield from map(_stored, rows)
            last = rows[-1][:4]

    def move(self, timer: StoredTimer, due: int) -> None:
        sql = f"UPDATE timers SET due = :to WHERE {_ONE} AND due = :due"
        bound = timer._asdict() | {"to": due}
        self._database.write_one(lambda connection, _: connection.execute(sql, bound).rowcount)

    def fire(self, shard: int, limit: int) -> Fired:
        def look(connection: Connection, now: int) -> tuple[Fired, bool]:
            stale = value(connection, "SELECT 1 FROM seen WHERE until <= ? LIMIT 1", (now,))
            return Fired(0, _wait(connection, now), now), stale is not None

        def work(connection: Connection, now: int) -> tuple[Fired, list[str]]:
            forget_ids(connection, now)
            due = f"FROM timers AS t WHERE due <= :now ORDER BY {_ORDER}"
            bound: Bound = {"now": now, "limit": limit}
            count = _fitting(connection, f"SELECT {_SIZE} {due} LIMIT :limit", bound)
            last = connection.execute(
                f"SELECT {_ORDER} {due} LIMIT 1 OFFSET :count - 1", bound | {"count": count}
            ).fetchall() or [(now + 1, "", "", "")]
            bound |= zip(("due", "queue", "key", "name"), last[0], strict=True)
            fired, queues = _fire(connection, _UP_TO, bound)
            return Fired(fired, _wait(connection, now), now, limit - count), queues

        idle, stale = self._database.run(look)  # an idle pass takes no write lock
        if not stale and (idle.wait is None or idle.wait > 0):
            return idle
        fired, queues = self._database.write(work)
        for queue in queues:
            self._database.wakeups.send(WorkReady(queue))
        return fired

    def load(self, timers: Sequence[StoredTimer]) -> None:
        remove = "DELETE FROM timers WHERE queue = ? AND key = ? AND name = ?"
        insert = f"REPLACE INTO timers ({_FIELDS}, payload, first_set_at)"
        insert += " VALUES (?, ?, ?, ?, ?, ?, ?, ?, CAST(? AS TEXT), ?)"

        def work(connection: Connection, now: int) -> None:
            connection.executemany(remove, [timer[1:4] for timer in timers])
            rows: list[tuple[Any, ...]] = []
            for timer in timers:
                payload = timer.payload
                if len(payload) > payloads.BIG and payloads.begin_keeping_apart(connection, now):
                    payloads.keep(connection, *timer[1:4], payload)
                    payload = ""
                rows.append((*timer[:8], to_bytes(payload), timer.first_set_at))
            connection.executemany(insert, rows)

        self._database.write(work)
        self._database.wakeups.send(TimerDue(0, 0))

    def overdue_by(self) -> int:
        return max(-(self._database.run(_wait) or 0), 0)

    def counts(self) -> TimerCounts:
        def work(connection: Connection, now: int) -> TimerCounts:
            return TimerCounts(
                value(connection, "SELECT count(*) FROM timers"),
                value(connection, "SELECT count(*) FROM timers WHERE due <= ?", (now,)),
                max(-(_wait(connection, now) or 0), 0),
            )

        return self._database.count(work)

    def purge(self, scope: Scope) -> Iterator[int]:
        condition, bound = _of_tenant(scope)
        some = f"FROM timers AS t WHERE {condition} LIMIT :count"

        def step(connection: Connection, _: int) -> tuple[int, bool]:
            count = fitting(connection, f"SELECT {_SIZE} {some}", bound | {"count": -1})
            sql = f"DELETE FROM timers WHERE (queue, key, name) IN (SELECT queue, key, name {some})"
            return connection.execute(sql, bound | {"count": count or -1}).rowcount, bool(count)

        more = True
        while more:
            gone, more = self._database.write(step)
            yield gone

    def _has_few(self, scope: Scope) -> bool:
        condition, bound = _of_tenant(scope)
        sql = f"SELECT 1 FROM timers WHERE {condition} LIMIT 1 OFFSET {_FEW}"
        return self._database.read(lambda connection, _: value(connection, sql, bound)) is None


def set_timers(connection: Connection, now: int, timers: Sequence[NewTimer]) -> int:
    stored = 0
    for (_, is_big), same in itertools.groupby(timers, _kind):
        if is_big and payloads.begin_keeping_apart(connection, now):
            stored += sum(_set_big(connection, now, timer) for timer in same)
        while chunk := list(itertools.islice(same, _ROWS)):
            stored += _set(connection, now, chunk)
    return stored


def cancel_timer(connection: Connection, queue: str, key: str, name: str) -> bool:
    one = {"queue": queue, "key": key, "name": name}
    return connection.execute(f"DELETE FROM timers WHERE {_ONE}", one).rowcount > 0


def _fitting(connection: Connection, sizes: str, bound: Bound) -> int:
    """How many of up to `:limit` timers make a step. Mostly all do, which is quick to tell."""
    most = min(bound["limit"], STEP_BYTES // ROW_BYTES)
    small = if_small(connection, "size", sizes, bound | {"limit": most})
    if small is not None and sum(small) + len(small) * ROW_BYTES <= STEP_BYTES:
        return most
    return fitting(connection, sizes, bound) or bound["limit"]


def _kind(timer: NewTimer) -> tuple[int, bool]:
    return timer.if_exists, len(timer.payload) > payloads.BIG


def _set(connection: Connection, now: int, timers: Sequence[NewTimer]) -> int:
    """All have the same `if_exists`."""
    values: list[Any] = []
    for queue, key, name, _, priority, payload, relative, due, cap, every, cron, ago in timers:
        due += now - ago if relative else 0
        values += (queue, key, name, due, now - ago, priority, payload, cap, every, cron)
    sql = _INSERT + ",".join([_ROW] * len(timers)) + _ON_CONFLICT[timers[0].if_exists]
    return connection.execute(sql, values).rowcount


def _set_big(connection: Connection, now: int, timer: NewTimer) -> int:
    if stored := _set(connection, now, [timer._replace(payload="")]):
        payloads.keep(connection, timer.queue, timer.key, timer.name, timer.payload)
    return stored


def _of_tenant(scope: Scope) -> tuple[str, Bound]:
    """Like `within`, and so that the primary key finds them even if no queue is given."""
    condition, bound = within(scope)
    if scope.queue is None:
        condition += f" AND queue IN ({queues_in('timers')})"
    return condition, bound


def _stored(row: Sequence[Any]) -> StoredTimer:
    *fields, first_set_at, payload = row
    return StoredTimer._make([*fields, payload, first_set_at])


def _wait(connection: Connection, now: int) -> int | None:
    return value(connection, "SELECT min(due) - ? FROM timers", (now,))


def _fire(connection: Connection, which: str, bound: Bound) -> tuple[int, list[str]]:
    # Positions become ids. By the clock, they don't come again after a backup has been restored.
    sql = "UPDATE sqlite_sequence SET seq = max(seq, :now) WHERE name = 'entries' RETURNING seq"
    before = value(connection, sql, bound)
    fired = connection.execute(_FIRE.format(which), bound).rowcount
    connection.execute(f"DELETE FROM timers WHERE {which} AND coalesce(every, cron) IS NULL", bound)
    connection.execute(_REPEAT.format(which), bound)
    return fired, register_entries(connection, bound["now"], before)
