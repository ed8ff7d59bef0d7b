"""Single tasks and the queues' history, in PostgreSQL."""

import hashlib
from collections.abc import Sequence
from typing import Any

from ..contract.scope import Scope
from ..contract.tasks import (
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
from ..contract.text import from_bytes, to_bytes
from ..contract.wakeups import LeasesRevoked, WorkReady
from ..rules import backlog as model
from .appending import count
from .database import Database
from .keys import LockedKeys, keeping
from .queries import id_of, one_step, queued, with_id, within
from .tidying import tidy
from .transaction import Transaction
from .turns import ask_settings

_LONGEST_BATCH = 1000

# How many entries are before this one, as far as that matters.
_INDEX = f"""CASE WHEN position = first_position THEN 0
    WHEN held + singly + attempt = 0 THEN {_LONGEST_BATCH}
    ELSE num_nonnulls(first_position) + (SELECT count(*) FROM (
        SELECT FROM entries AS e WHERE e.queue = weighed.queue AND e.key = weighed.key
        AND e.position >= floor AND e.position < weighed.position
        ORDER BY e.position LIMIT {_LONGEST_BATCH}) AS earlier) END"""
_IS_WANTED = f"(%(id)s::bytea IS NULL OR {id_of(with_id())} = %(id)s)"

# Each list begins with the two columns of its order, and ends with the body if the row is wanted.
_QUEUED = f"""key, position, set_at, due_at, priority, error, progress, untried,
    attempt, held, singly,
    held > 0 AND until > %(now)s, CASE WHEN {_IS_WANTED} THEN {_INDEX} END,
    CASE WHEN NOT ended AND {_IS_WANTED} THEN {with_id()} END"""
_KEPT = """key, encode(id_digest, 'hex'), set_at, due_at, priority, state, attempts,
    progress, result, CASE WHEN until > %(now)s THEN body END"""
_DEAD = f"""key, ref, set_at, due_at, priority, attempts, error,
    CASE WHEN %(id)s::bytea IS NULL OR {id_of("body")} = %(id)s THEN body END"""
_LEASED = """
SELECT key FROM (SELECT key FROM keys WHERE queue = %(queue)s AND fence IS NOT NULL
                 ORDER BY until OFFSET 0) AS leased
WHERE key >= %(after_key)s AND {} ORDER BY key LIMIT 2
"""
_KEEP_REVIVED = keeping("""
    SELECT queue, key, 0 AS position, %(now)s + %(span)s AS until, 'done' AS state, priority,
           set_at, due_at, attempts, NULL AS progress, %(result)s::text AS result, body
    FROM revived WHERE %(span)s > 0
""")
_REVIVE = f"""
WITH revived AS (
    DELETE FROM dead WHERE ctid = (
        SELECT ctid FROM dead WHERE queue = %(queue)s AND key = %(key)s AND set_at = %(set_at)s
        AND {id_of("body")} = %(id)s ORDER BY key DESC, ref DESC LIMIT 1)
    RETURNING *),
kept AS ({_KEEP_REVIVED})
SELECT count(*) FROM revived
"""
_HISTORY = """
SELECT minute, sum(published)::bigint, sum(done)::bigint, sum(failed)::bigint, sum(dead)::bigint
FROM history WHERE queue = %(queue)s AND minute >= %(first)s GROUP BY minute
"""


class PostgresTasks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(
        self, queue: str, place: Place, scope: Scope, id: str | None, after: Any, limit: int
    ) -> TaskRows:
        key, last = after or ("", "" if place is Place.KEPT else 0)
        if not (isinstance(key, str) and isinstance(last, str if place is Place.KEPT else int)):
            raise ValueError(after)
        if "\0" in key or (isinstance(last, int) and not 0 <= last < 2**62):
            raise ValueError(after)
        values: dict[str, Any] = {
            "id": id and to_bytes(id),
            "after_key": key,
            "after": bytes.fromhex(last) if isinstance(last, str) else last,
            "rows": limit if id is None else ROWS_A_PAGE,
        }
        read = {Place.QUEUED: _queued, Place.LEASED: _leased, Place.KEPT: _kept, Place.DEAD: _dead}
        scope = scope._replace(queue=queue)
        return self._database.read(lambda transaction: read[place](transaction, scope, values))

    def cancel(self, queue: str, key: str, position: int) -> Cancelled:
        return self._database.write(lambda tx: _end(tx, queue, key, position, State.CANCELLED))

    def finish(self, queue: str, key: str, task: Finished) -> bool:
        def work(transaction: Transaction) -> bool:
            read_settings = ask_settings(transaction, queue)
            found = _end(transaction, queue, key, task.position, State.DONE, task.result)
            is_done = (
                found is not Cancelled.TOO_LATE
                or transaction.ask(
                    _REVIVE,
                    queue=queue,
                    key=key,
                    id=to_bytes(task.id),
                    set_at=task.set_at,
                    result=task.result,
                    span=read_settings().keep_done,
                ).value
            )
            count(transaction, queue, done=int(is_done))
            return bool(is_done)

        return self._database.write(work)

    def cancelled_leases(self, queue: str, lane: int) -> Sequence[tuple[str, int]]:
        sql = "SELECT key, fence FROM keys WHERE queue = %(queue)s AND cancelled"
        return self._database.read(lambda transaction: transaction.ask(sql, queue=queue).rows)

    def history(self, queue: str, first: int) -> list[Minute]:
        rows = self._database.read(lambda tx: tx.ask(_HISTORY, queue=queue, first=first).rows)
        return [Minute(*row) for row in rows]

    def tidy(self) -> int | None:
        return tidy(self._database)


def _queued(transaction: Transaction, scope: Scope, values: dict[str, Any]) -> TaskRows:
    condition, scoped = within(scope)
    sql = one_step(_QUEUED, queued(f"{condition} AND key >= %(after_key)s"))
    rows, tasks = transaction.ask(sql, **values, **scoped).rows, list[TaskRow]()
    for key, position, set_at, due_at, priority, error, progress, untried, *rest in rows:
        *of_key, index, body = rest
        if body is not None:
            state, attempts = KeyProgress(*of_key).of_entry(index, untried=untried)
            task = TaskRow(
                key, position, set_at, due_at, priority, from_bytes(body), state, attempts
            )
            tasks.append(task._replace(error=error, progress=progress))
    return _page(tasks, rows)


def _leased(transaction: Transaction, scope: Scope, values: dict[str, Any]) -> TaskRows:
    """One batch, or the rest of it."""
    condition, scoped = within(scope._replace(queue=None))
    scoped["queue"] = scope.queue
    for key in transaction.ask(_LEASED.format(condition), **values, **scoped).column:
        start = values | {"after_key": key, "after": values["after"] * (key == values["after_key"])}
        sql = f"SELECT position, held FROM ({queued('queue = %(queue)s AND key = %(key)s')}) AS its"
        whole = {"queue": scope.queue, "key": key, "after": 0, "rows": _LONGEST_BATCH}
        found = transaction.ask(sql, **start | whole).rows
        batch = found[: found[0][1]] if found else []
        if rest := sum(position > start["after"] for position, _ in batch):
            some = start | {"rows": min(rest, values["rows"])}
            return _queued(transaction, scope._replace(key=key), some)
    return TaskRows([], None)


def _kept(transaction: Transaction, scope: Scope, values: dict[str, Any]) -> TaskRows:
    its_id = ""
    if values["id"] is not None:
        its_id, values = (
            "AND id_digest = %(id)s",
            values | {"id": hashlib.sha256(values["id"]).digest()},
        )
    rows = _in_order(transaction, scope, values, _KEPT, f"kept WHERE true {its_id}", "id_digest")
    tasks = [
        TaskRow(
            key,
            0,
            set_at,
            due_at,
            priority,
            from_bytes(body),
            State(state),
            attempts,
            None,
            progress,
            result,
        )
        for key, _, set_at, due_at, priority, state, attempts, progress, result, body in rows
        if body is not None
    ]
    return _page(tasks, rows)


def _dead(transaction: Transaction, scope: Scope, values: dict[str, Any]) -> TaskRows:
    rows = _in_order(transaction, scope, values, _DEAD, "dead WHERE true", "ref")
    tasks = [
        TaskRow(key, 0, set_at, due_at, priority, from_bytes(body), State.DEAD, attempts, error)
        for key, _, set_at, due_at, priority, attempts, error, body in rows
        if body is not None
    ]
    return _page(tasks, rows)


def _in_order(
    transaction: Transaction,
    scope: Scope,
    values: dict[str, Any],
    columns: str,
    source: str,
    order: str,
) -> list[Any]:
    condition, scoped = within(scope)
    beyond = f"(key, {order}) > (%(after_key)s, %(after)s)"
    if scope.key is not None:  # an index that is entered by a pair would go on past the key
        beyond = f"{order} > %(after)s"
    some = (
        f"SELECT * FROM {source} AND {condition} AND {beyond} ORDER BY key, {order} LIMIT %(rows)s"
    )
    return transaction.ask(one_step(columns, some), **values, **scoped).rows


def _page(tasks: list[TaskRow], rows: list[Any]) -> TaskRows:
    return TaskRows(tasks, list(rows[-1][:2]) if rows else None)


def _end(
    transaction: Transaction,
    queue: str,
    name: str,
    position: int,
    state: State,
    result: str | None = None,
) -> Cancelled:
    """From outside any lease that it is under."""
    read_settings = ask_settings(transaction, queue)
    keys = LockedKeys(transaction, queue, [name], least=_LONGEST_BATCH)
    found = Cancelled.TOO_LATE
    if name in keys.by_name:
        keys.read_also(name, position)
        key = keys.by_name[name]
        if (changed := model.cancelled(key, position, transaction.now)) is not None:
            index = [entry.position for entry in key.entries].index(position)
            progress = KeyProgress(key.attempt, len(key.batch), key.singly, bool(key.lease))
            _, attempts = progress.of_entry(index, untried=key.entries[index].untried)
            keys.note("result", name, {} if result is None else {position: result})
            keys.keep(name, [position], state, attempts)
            keys.by_name[name], is_leased = changed, index < len(key.batch)
            found = Cancelled.LEASED if is_leased else Cancelled.WAITING
            transaction.wake(LeasesRevoked(queue) if is_leased else WorkReady(queue))
    keys.write(read_settings().keep_done)
    return found
