"""Single tasks and the queues' history, in SQL."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..contract.notes import Cause, load_notes
from ..contract.scope import Scope
from ..contract.steps import ROWS_A_STEP
from ..contract.tasks import (
    BACKOFF_HORIZON_US,
    MOST_PUT_OFF,
    Hold,
    Listing,
    Minute,
    State,
    TaskRecord,
    TaskRecords,
)
from .keys import KEY_COLUMNS, key_of
from .queries import HAS_ID, ID_HASH, IS_THAT_TASK, ITS, within
from .tidying import tidy
from .transaction import Database, Row, Step, Transaction

_WHOLE = Step(("content", "notes"))
_TASK = "id, priority, set_at, due_at, content, notes"
# A key's queued tasks that meet a condition, wherever they lie. Each comes with its key's columns.
_QUEUED = f"""
SELECT its.*, {KEY_COLUMNS} FROM (
    SELECT * FROM (
        SELECT first_position AS position, first_id AS id, first_priority AS priority,
               first_set_at AS set_at, first_due_at AS due_at, first_content AS content,
               NULL AS notes
        FROM task_keys WHERE {ITS} AND first_position IS NOT NULL) AS first WHERE {{0}}
    UNION ALL SELECT * FROM (
        SELECT position, {_TASK} FROM queued_tasks WHERE {{1}}) AS others
) AS its LEFT JOIN (SELECT {KEY_COLUMNS} FROM task_keys WHERE {ITS} OFFSET 0) AS k ON true
"""
_BY_ID = _QUEUED.format("id = %(id)s", IS_THAT_TASK)
_AFTER = _QUEUED.format(
    "position > %(after)s", f"{ITS} AND position > %(after)s ORDER BY position LIMIT %(count)s"
)
_EARLIER = f"""
SELECT (SELECT count(*) FROM task_keys WHERE {ITS} AND first_position < %(position)s) + count(*)
FROM (SELECT 1 FROM queued_tasks WHERE {ITS} AND position < %(position)s
      ORDER BY position LIMIT %(most)s) AS earlier
"""
_KEYS = "SELECT key, size FROM task_keys WHERE {} ORDER BY key LIMIT %(count)s"
_LEASED_KEYS = """
SELECT key, held FROM (
    SELECT key, held FROM task_keys WHERE queue = %(queue)s AND fence IS NOT NULL
    ORDER BY until LIMIT 1000000000) AS leased
WHERE {} ORDER BY key LIMIT %(count)s
"""
_FAILING = f"""
SELECT key FROM (
    SELECT key, attempt, floor FROM task_keys WHERE queue = %(queue)s AND fence IS NULL
    AND until IS NOT NULL AND until < %(now)s + {BACKOFF_HORIZON_US}
    ORDER BY until LIMIT {MOST_PUT_OFF}) AS put_off
WHERE attempt > 0 OR (
    SELECT notes FROM queued_tasks WHERE queue = %(queue)s AND key = put_off.key
    AND position >= put_off.floor ORDER BY position LIMIT 1) LIKE %(of_a_step)s
LIMIT %(count)s
"""
_ENDED = f"key, {_TASK}, state, attempts, ended_at, kept_until"
_HISTORY = """
SELECT minute, sum(published)::bigint, sum(done)::bigint, sum(failed)::bigint, sum(dead)::bigint
FROM queue_history WHERE queue = %(queue)s AND minute >= %(first)s GROUP BY minute
"""


class SqlTasks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, queue: str, key: str, id: str) -> TaskRecord | None:
        def read(transaction: Transaction) -> TaskRecord | None:
            its = {"queue": queue, "key": key, "id": id}
            for row in transaction.ask_step(_BY_ID, _WHOLE, **its):
                index = _index_of(transaction, queue, key, row)
                if record := _queued(queue, key, row, index, transaction.now):
                    return record
            sql = f"SELECT {_ENDED} FROM ended_tasks WHERE {ITS} AND {HAS_ID}"
            ended = _kept_or_dead(queue, transaction.ask_step(sql, _WHOLE, **its), transaction.now)
            return ended[0] if ended else None

        record = self._database.read(read)
        if record and record.state.has_ended:
            self._database.sync()  # as its settlement was not, and this confirms it
        return record

    def page(
        self, queue: str, listing: Listing, scope: Scope, after: Any, limit: int
    ) -> TaskRecords:
        if after:
            key, last = after
            is_number = isinstance(last, int) and -(2**63) <= last < 2**63
            if not (isinstance(key, str) and (is_number or isinstance(last, str))):
                raise ValueError(after)
            if "\0" in f"{key}{last}":
                raise ValueError(after)
        read = _page_queued if listing in (Listing.QUEUED, Listing.LEASED) else _page_ended
        scope = scope._replace(queue=queue)
        return self._database.read(lambda tx: read(tx, listing, scope, after or None, limit))

    def failing(self, queue: str, limit: int) -> list[TaskRecord]:
        def read(transaction: Transaction) -> Iterator[TaskRecord | None]:
            wanted = {"queue": queue, "count": limit, "of_a_step": f'%"{Cause.BACKOFF}"%'}
            keys = transaction.ask(_FAILING, **wanted).column
            given = [{"key": key, "after": 0, "count": 1} for key in keys]
            found = transaction.each(_AFTER, given, _WHOLE, queue=queue) if given else []
            for key, rows in zip(keys, found, strict=False):
                yield _queued(queue, key, rows[0], 0, transaction.now) if rows else None

        return self._database.read(lambda transaction: [*filter(None, read(transaction))])

    def dead(self, queue: str, scope: Scope) -> Iterator[TaskRecord]:
        condition, values = within(scope._replace(queue=queue))
        sql = (
            f"SELECT {_ENDED}, number FROM ended_tasks WHERE {condition} AND state = 'dead'"
            f" AND number > %(after)s ORDER BY number LIMIT {ROWS_A_STEP}"
        )
        values["after"] = 0
        while rows := self._database.read(lambda tx: tx.ask_step(sql, _WHOLE, **values)):
            yield from _kept_or_dead(queue, rows, 0)
            values["after"] = rows[-1][-1]

    def history(self, queue: str, first: int) -> list[Minute]:
        rows = self._database.read(lambda tx: tx.ask(_HISTORY, queue=queue, first=first).rows)
        return [Minute(*row) for row in rows]

    def tidy(self) -> int | None:
        return tidy(self._database)


def _page_queued(
    transaction: Transaction, listing: Listing, scope: Scope, after: Any, limit: int
) -> TaskRecords:
    first, position = after or ("", 0)
    queue, now, only_leased = scope.queue or "", transaction.now, listing is Listing.LEASED
    condition, values = within(scope._replace(queue=None) if only_leased else scope, first)
    sql = (_LEASED_KEYS if only_leased else _KEYS).format(condition)
    values |= {"queue": queue, "count": limit + 1}
    given: list[dict[str, Any]] = []
    room = limit
    for key, size in (keys := transaction.ask(sql, **values).rows):
        if room > 0:
            given.append({"key": key, "after": int(position) * (key == first)})
            given[-1]["count"] = min(room, size) if only_leased else room
            room -= 0 if given[-1]["after"] else size
    records, last, room = list[TaskRecord](), None, limit
    found = transaction.each(_AFTER, given, _WHOLE, queue=queue)
    for each, rows in zip(given, found, strict=False):
        key, rows = each["key"], rows[:room]
        start = _index_of(transaction, queue, key, rows[0]) if rows and each["after"] else 0
        for index, row in enumerate(rows, start):
            if only_leased and index >= (lease.held if (lease := key_of(row[7:]).lease) else 0):
                break
            records += filter(None, [_queued(queue, key, row, index, now)])
            last, room = [key, row[0]], room - 1
    if last is None and len(keys) > len(given):  # they hold no task, as a dead letter's key does
        last = [keys[len(given)][0], 0]
    elif last is None and len(keys) > limit:
        last = [keys[-1][0], 2**62]
    return TaskRecords(records, last)


def _page_ended(
    transaction: Transaction, listing: Listing, scope: Scope, after: Any, limit: int
) -> TaskRecords:
    order = "number" if listing is Listing.DEAD else ID_HASH
    rows = f"SELECT {_ENDED}, {order} AS place FROM ended_tasks WHERE"
    rows += " state = 'dead' AND" if listing is Listing.DEAD else ""
    # In two parts, as an index that is entered by a pair would go on past the key.
    key, place = after or ("", None)
    parts = [within(scope, first=f"{key}\x01" if after else "")]  # no key has a NUL
    if after and scope.covers(scope.queue or "", key):
        condition, values = within(scope._replace(key=key))
        parts.insert(0, (f"{condition} AND {order} > %(place)s", values | {"place": place}))
    for condition, values in parts:
        sql = f"{rows} {condition} ORDER BY key, {order} LIMIT %(count)s"
        if found := transaction.ask_step(sql, _WHOLE, count=limit, **values):
            records = _kept_or_dead(scope.queue or "", found, transaction.now)
            wanted = [r for r in records if (r.state is State.DEAD) == (listing is Listing.DEAD)]
            return TaskRecords(wanted, [found[-1][0], found[-1][-1]])
    return TaskRecords([], None)


def _index_of(transaction: Transaction, queue: str, name: str, row: Row) -> int:
    """Of a row of `_QUEUED` among its key's tasks, as far as that matters."""
    key = key_of(row[7:])
    most = max(key.lease.held if key.lease else 1, key.singly)
    return transaction.ask(_EARLIER, queue=queue, key=name, position=row[0], most=most).value


def _queued(queue: str, name: str, row: Row, index: int, now: int) -> TaskRecord | None:
    """From a row of `_QUEUED`. None for a placeholder."""
    if (notes := load_notes(row[6])).is_placeholder:
        return None
    id, priority, set_at, due_at, content = row[1:6]
    record = TaskRecord(queue, name, id, priority, set_at, due_at, content, notes)
    return key_of(row[7:]).placing(record, index, now)


def _kept_or_dead(queue: str, rows: Iterable[Row], now: int) -> list[TaskRecord]:
    """From rows that begin with `_ENDED`, less those that are no longer kept."""
    return [
        TaskRecord._make((queue, *row[:6], load_notes(row[6]), State(row[7]), *row[8:11], Hold()))
        for row in rows
        if row[10] is None or row[10] > now
    ]
