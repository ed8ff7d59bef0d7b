"""Single tasks and the queues' history, in SQLite."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from ..contract.scope import Scope
from ..contract.store import Action
from ..contract.tasks import (
    HISTORY_US,
    MINUTE_US,
    ROWS_A_PAGE,
    Cancelled,
    Finished,
    KeyProgress,
    Minute,
    Place,
    State,
    TaskRow,
    TaskRows,
)
from ..contract.wakeups import LeasesRevoked, WorkReady
from ..rules.fairness import tenant_of
from . import entries, notes
from .database import Database
from .entries import ID, WITH_ID
from .queries import Bound, array, bytes_of, fitting, one_step, value, within
from .settlements import CHANGES
from .turns import steering_of, turns_of

# How many entries are before `e`, as far as that matters: no batch has more than 1,000.
_INDEX = """iif(held OR singly OR attempt, (SELECT count(*) FROM (SELECT 1 FROM entries
    WHERE queue = e.queue AND key = e.key AND position < e.position LIMIT 1000)), 1000)"""
_PROGRESS = f"{_INDEX}, untried, attempt, held, singly, coalesce(fence AND until > :now, 0)"
_WITH_KEY = "CROSS JOIN keys USING (queue, key) LEFT JOIN notes USING (position)"

# Each query begins with its two columns of order, and ends with the body if the row is wanted.
_QUEUED = f"""
SELECT e.key, position, set_at, due_at, e.priority, error, progress,
       iif(wanted, json_array({_PROGRESS}), NULL),
       iif(wanted AND ended IS NULL, CAST({WITH_ID} AS TEXT), '')
FROM (SELECT *, {ID} = coalesce(:id, {ID}) AS wanted FROM entries INDEXED BY entries_by_key
      WHERE {{}} ORDER BY key, position LIMIT :rows) AS e {_WITH_KEY}
"""
_LEASED = """
SELECT json_group_array(json_array(key, held)) FROM (
    SELECT key, held FROM keys INDEXED BY keys_leased WHERE fence IS NOT NULL AND {} AND key >= :a
    ORDER BY key LIMIT :rows)
"""
_KEPT = """
SELECT key, id, set_at, due_at, priority, state, attempts, progress, result,
       iif(until > :now, CAST(body AS TEXT), '')
FROM kept WHERE {} ORDER BY key, id LIMIT :rows
"""
_DEAD = """
SELECT key, ref, set_at, due_at, priority, attempts, error,
       iif(:id IS NULL OR substr(body, 1, length(:id) + 1) = :id || char(9), CAST(body AS TEXT), '')
FROM dead INDEXED BY dead_by_key WHERE {} ORDER BY key, ref LIMIT :rows
"""
_ITS_DEAD_LETTER = """
SELECT ref FROM dead INDEXED BY dead_by_key WHERE queue = :queue AND key = :key AND set_at = :set_at
AND substr(body, 1, length(:id) + 1) = :id || char(9) ORDER BY ref DESC LIMIT 1
"""
_KEEP_DEAD = """
REPLACE INTO kept
SELECT queue, key, :id, :until, 'done', priority, set_at, due_at, attempts, NULL, :result, body
FROM dead WHERE ref = :ref
"""
# A format-1 process leaves the notes of what it ends. Those are the oldest.
_FORGET_ORPHANS = """
DELETE FROM notes WHERE position IN (SELECT position FROM notes ORDER BY position LIMIT :count)
AND NOT EXISTS (SELECT 1 FROM entries WHERE position = notes.position)
"""
_NEXT_TO_GO = f"""
SELECT min(until) - :now FROM (
    SELECT min(until) AS until FROM kept UNION ALL SELECT min(until) FROM starts
    UNION ALL SELECT min(until) FROM revoked
    UNION ALL SELECT (min(minute) + 1) * {MINUTE_US} + {HISTORY_US} FROM history)
"""


class SqliteTasks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(
        self, queue: str, place: Place, scope: Scope, id: str | None, after: Any, limit: int
    ) -> TaskRows:
        key, last = after or (scope.key or "", "" if place is Place.KEPT else 0)
        if not (isinstance(key, str) and isinstance(last, str | int)):
            raise ValueError(after)
        scope = scope._replace(queue=queue)

        def read(connection: Connection, now: int) -> TaskRows:
            bound: Bound = {"now": now, "id": id, "a": key, "b": last}
            bound["rows"] = limit if id is None else ROWS_A_PAGE
            if place is Place.LEASED:
                return _leased(connection, scope, bound)
            return _page(connection, place, scope, bound)

        page = self._database.read(read)
        if id is not None and page.rows and place in (Place.KEPT, Place.DEAD):
            self._database.log.sync()  # as its settlement was not, and this confirms it
        return page

    def cancel(self, queue: str, key: str, position: int) -> Cancelled:
        def work(connection: Connection, now: int) -> Cancelled:
            return _end(connection, now, queue, key, position, State.CANCELLED)

        return self._tell_workers(queue, self._database.write(work))

    def finish(self, queue: str, key: str, task: Finished) -> bool:
        def work(connection: Connection, now: int) -> tuple[Cancelled, bool]:
            found = Cancelled.TOO_LATE
            sql = "SELECT 1 FROM entries WHERE position = ? AND set_at = ?"
            if value(connection, sql, (task.position, task.set_at)):  # not another, in a backup
                found = _end(connection, now, queue, key, task.position, State.DONE, task.result)
            is_done = found is not Cancelled.TOO_LATE or _revive(connection, now, queue, key, task)
            entries.count(connection, now, queue, {"done": int(is_done)})
            return found, is_done

        found, is_done = self._database.write(work, sync=False)
        self._tell_workers(queue, found)
        return is_done

    def cancelled_leases(self, queue: str, lane: int) -> Sequence[tuple[str, int]]:
        sql = (
            "SELECT key, cancelled_under FROM notes INDEXED BY notes_cancelled"
            " WHERE queue = ? AND cancelled_under IS NOT NULL"
        )
        return self._database.run(lambda c, _: c.execute(sql, (queue,)).fetchall())

    def history(self, queue: str, first: int) -> list[Minute]:
        sql = (
            "SELECT json_group_array(json_array(minute, published, done, failed, dead))"
            " FROM history WHERE queue = ? AND minute >= ?"
        )
        return [*map(Minute._make, self._database.read(lambda c, _: array(c, sql, (queue, first))))]

    def tidy(self) -> int | None:
        wait = self._database.run(lambda c, now: value(c, _NEXT_TO_GO, {"now": now}))
        return wait if wait is None or wait > 0 else self._database.write(_tidy, sync=False)

    def _tell_workers(self, queue: str, found: Cancelled) -> Cancelled:
        if found is not Cancelled.TOO_LATE:
            kind = LeasesRevoked if found is Cancelled.LEASED else WorkReady
            self._database.wakeups.send(kind(queue))
        return found


def _page(connection: Connection, place: Place, scope: Scope, bound: Bound) -> TaskRows:
    sql, column, decode = {
        Place.QUEUED: (_QUEUED, "position", _queued),
        Place.KEPT: (_KEPT, "id", _kept),
        Place.DEAD: (_DEAD, "ref", _dead),
    }[place]
    if place is Place.KEPT and bound["id"] is not None:
        conditions = ["key = :key AND id = :id AND id > :b"]
    else:  # in two parts, as SQLite can't seek by a pair that has a rowid in it
        conditions = [f"key = :a AND {column} > :b"]
        if scope.key is None:
            beyond = "" if scope.tenant is None else " AND key < :tenant || char(10)"
            conditions.append(f"key > max(:a, coalesce(:tenant, '')) {beyond}")
    for condition in conditions:
        query = sql.format(f"queue = :queue AND {condition}")
        if rows := one_step(connection, query, bound | scope._asdict()):
            found = [
                decode(*row) for row in rows if row[-1] and scope.covers(scope.queue or "", row[0])
            ]
            return TaskRows(found, list(rows[-1][:2]))
    return TaskRows([], None)


def _leased(connection: Connection, scope: Scope, bound: Bound) -> TaskRows:
    """One batch, or the rest of it."""
    condition, scoped = within(scope)
    for key, held in array(connection, _LEASED.format(condition), bound | scoped | {"rows": 2}):
        after = bound["b"] if key == bound["a"] else 0
        batch = entries.first_positions(connection, scope.queue or "", key, held)
        if rest := sum(position > after for position in batch):
            some = {"a": key, "b": after, "rows": min(rest, bound["rows"])}
            return _page(connection, Place.QUEUED, scope._replace(key=key), bound | some)
    return TaskRows([], None)


def _queued(key: str, position: int, *fields: Any) -> TaskRow:
    set_at, due_at, priority, error, progress, of_key, body = fields
    index, untried, *figures = json.loads(of_key)
    state, attempts = KeyProgress(*figures).of_entry(index, untried=untried)
    return TaskRow(key, position, set_at, due_at, priority, body, state, attempts, error, progress)


def _kept(key: str, _: str, *fields: Any) -> TaskRow:
    set_at, due_at, priority, state, attempts, progress, result, body = fields
    return TaskRow(
        key, 0, set_at, due_at, priority, body, State(state), attempts, None, progress, result
    )


def _dead(key: str, _: int, *fields: Any) -> TaskRow:
    set_at, due_at, priority, attempts, error, body = fields
    return TaskRow(key, 0, set_at, due_at, priority, body, State.DEAD, attempts, error)


def _revive(connection: Connection, now: int, queue: str, key: str, task: Finished) -> bool:
    """Returns whether it was a dead letter, which is now done."""
    bound = task._asdict() | {"queue": queue, "key": key}
    if (ref := value(connection, _ITS_DEAD_LETTER, bound)) is None:
        return False
    if keep_done := steering_of(connection, queue).settings.keep_done:
        connection.execute(_KEEP_DEAD, bound | {"ref": ref, "until": now + keep_done})
    connection.execute("DELETE FROM dead WHERE ref = ?", (ref,))
    return True


def _end(
    connection: Connection,
    now: int,
    queue: str,
    key: str,
    position: int,
    state: State,
    result: str | None = None,
) -> Cancelled:
    """From outside any lease that it is under."""
    bound = {
        "queue": queue,
        "key": key,
        "position": position,
        "now": now,
        "keys": json.dumps([key]),
    }
    sql = f"SELECT fence, {_PROGRESS} FROM entries AS e {_WITH_KEY} WHERE position = :position"
    rows = connection.execute(f"{sql} AND ended IS NULL", bound).fetchall()
    if not rows:
        return Cancelled.TOO_LATE
    fence, index, untried, *figures = rows[0]
    of_key, (settings, is_sorted) = KeyProgress(*figures), steering_of(connection, queue)
    if settings.keep_done:
        _, attempts = of_key.of_entry(index, untried=untried)
        notes.write(connection, "result", {} if result is None else {position: result})
        entries.keep(connection, [position], state, now + settings.keep_done, attempts)
    its_key = "WHERE queue = :queue AND key = :key"
    if index < of_key.held:
        notes.write(connection, "ended", {position: 1})
        notes.write(connection, "cancelled_under", {position: fence})
        connection.execute(f"UPDATE keys SET {CHANGES[Action.ABANDON]} {its_key}", bound)
        return Cancelled.LEASED
    entries.delete(connection, [position])
    if index == 0 and of_key.attempt:  # its backoff goes with it
        connection.execute(f"UPDATE keys SET held = 1 {its_key}", bound)
        entries.end_batches(connection, now, queue, [key])
    else:
        fewer = f"size = size - 1, singly = singly - {int(index < of_key.singly)}"
        connection.execute(f"UPDATE keys SET {fewer} {its_key}", bound)
        connection.execute(f"DELETE FROM keys {its_key} AND size = 0", bound)
    if is_sorted:
        turns_of(connection, now, queue, settings).sort(also=[tenant_of(key)])
    return Cancelled.WAITING


def _tidy(connection: Connection, now: int) -> int | None:
    bound = {"now": now, "minute": (now - HISTORY_US) // MINUTE_US, "count": ROWS_A_PAGE}
    old = "FROM kept WHERE until <= :now ORDER BY until LIMIT :count"
    size = f"{bytes_of('body')} + coalesce({bytes_of('result')}, 0) AS size"
    count = fitting(connection, f"SELECT {size} {old}", bound) or ROWS_A_PAGE
    connection.execute(
        f"DELETE FROM kept WHERE rowid IN (SELECT rowid {old})", bound | {"count": count}
    )
    for table, name, is_old in (
        ("starts", "tenant", "until <= :now"),
        ("revoked", "key, fence", "until <= :now"),
        ("history", "minute", "minute < :minute"),
    ):
        some = f"SELECT queue, {name} FROM {table} WHERE {is_old} LIMIT :count"
        connection.execute(f"DELETE FROM {table} WHERE (queue, {name}) IN ({some})", bound)
    if value(connection, "SELECT 1 FROM meta WHERE name = 'shared_until'"):
        connection.execute(_FORGET_ORPHANS, bound)
    return value(connection, _NEXT_TO_GO, bound)
