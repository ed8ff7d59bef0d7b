"""Durable timers in SQLite. One index serves all shards, as a file has one writer anyway."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..contract.calls import id_of_delayed
from ..contract.relayed import Cancel
from ..contract.scope import Scope
from ..contract.steps import CLAIM_BYTES, ROWS_A_STEP, in_steps
from ..contract.timers import LAST_US, Fired, IfExists, NewTimer, StoredTimer, TimerCounts
from ..contract.wakeups import TimerDue
from ..sql.queries import ITS, queues_in, within
from ..sql.relayed import cancel_timer
from ..sql.settings import add_to_history
from ..sql.transaction import Appended, Row, Step
from . import big_timers, hot
from .big_timers import BIG, CONTENT, SIZE
from .database import SqliteDatabase
from .queries import value
from .transaction import SqliteTransaction

_ROWS = 200  # in one statement
_COLUMNS = f"""due, queue, key, name, set_at, priority, every, cron, {CONTENT} AS content,
    coalesce(first_set_at, set_at)"""
_WHOLE = Step(["content"])
_ORDER = "due, queue, key, name"
_FEW = 20_000  # timers, which are sorted in a few milliseconds
_ONE = f"{ITS} AND name = %(name)s"
_UP_TO = f"({_ORDER}) <= (%(due)s, %(queue)s, %(key)s, %(name)s)"

_INSERT = (
    "INSERT INTO waiting_timers"
    " (queue, key, name, due, set_at, priority, content, max_wait, every, cron)"
    " VALUES "
)
_REPLACE = """ ON CONFLICT DO UPDATE SET
    due = min(excluded.due,
              coalesce(coalesce(first_set_at, set_at) + excluded.max_wait, excluded.due)),
    first_set_at = coalesce(first_set_at, set_at), set_at = excluded.set_at,
    max_wait = excluded.max_wait, priority = excluded.priority,
    every = excluded.every, cron = excluded.cron, content = excluded.content"""
_SAME_PERIOD = "every IS excluded.every AND cron IS excluded.cron"
_SAME_DELAY = f"""{_SAME_PERIOD} AND due < {LAST_US}
    AND (coalesce(every, cron) NOT NULL OR due - set_at = excluded.due - excluded.set_at)"""
_SAME_INSTANT = f"""{_SAME_PERIOD} AND (due = excluded.due
    OR due > excluded.due AND (due - excluded.due) % every = 0
    AND due - every <= excluded.set_at)"""
_UPDATE = """ ON CONFLICT DO UPDATE SET due = iif({0}, due, excluded.due),
    set_at = iif({0}, set_at, excluded.set_at), first_set_at = iif({0}, first_set_at, NULL),
    max_wait = excluded.max_wait, priority = excluded.priority,
    every = excluded.every, cron = excluded.cron, content = excluded.content"""
_ON_CONFLICT: dict[int, str] = {
    IfExists.REPLACE: _REPLACE,
    IfExists.KEEP: f"{_REPLACE} WHERE due = {LAST_US}",  # a cron that was parked
    IfExists.EARLIER: _REPLACE + " WHERE excluded.due < due",
    IfExists.UPDATE: _UPDATE.format(_SAME_DELAY),
    IfExists.UPDATE_AT: _UPDATE.format(_SAME_INSTANT),
}
_ROW = "(?,?,?,?,?,?,?,?,?,?)"
_WAIT = "SELECT min(due) - %(now)s FROM waiting_timers"
_WAIT_IF_NEW = """
SELECT iif(set_at = :now, max(due - :now, 0), NULL) FROM waiting_timers ORDER BY due LIMIT 1
"""
# A repeating timer adds no task while its last one waits outside the key's running batch.
_LAST_ONE_WAITS = """
SELECT 1 FROM queued_tasks AS q JOIN task_keys AS k USING (queue, key)
WHERE q.queue = t.queue AND q.key = t.key AND q.repeats = t.name
AND k.held <= (k.first_position IS NOT NULL) + (SELECT count(*) FROM (SELECT 1 FROM queued_tasks
    WHERE queue = q.queue AND key = q.key AND position < q.position LIMIT 1000))
"""
_TO_FIRE = f"""
SELECT {_ORDER}, priority, set_at, {CONTENT} AS content, coalesce(every, cron) IS NOT NULL,
       coalesce(every, cron) IS NOT NULL AND EXISTS ({_LAST_ONE_WAITS})
FROM waiting_timers AS t WHERE {{}}
"""
_DUE = _TO_FIRE.format(f"due <= %(now)s ORDER BY {_ORDER} LIMIT %(limit)s")
_END = "DELETE FROM waiting_timers WHERE {} AND coalesce(every, cron) IS NULL"
_REPEAT = """
UPDATE waiting_timers SET first_set_at = NULL, due = iif(
    every > 0, due + ((%(now)s - due) / every + 1) * every, next_cron(coalesce(cron, ''), %(now)s))
WHERE {} AND due <= %(now)s
"""
_COUNTS = f"""
SELECT (SELECT count(*) FROM waiting_timers),
       (SELECT count(*) FROM waiting_timers WHERE due <= %(now)s), max(-coalesce(({_WAIT}), 0), 0)
"""


class SqliteTimers:
    shards = 1

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database

    def set(self, timers: Sequence[NewTimer]) -> int:
        database, half = self._database, len(timers) // 2
        if half and (
            database.peek(lambda tx: big_timers.bytes_replaced_by(tx.connection, timers))
            > CLAIM_BYTES
        ):
            return self.set(timers[:half]) + self.set(timers[half:])
        one_statement = not half and len(timers[0].content) <= BIG
        write = database.write_one if one_statement else database.write
        return write(lambda transaction: set_timers(transaction, timers))

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        sql = f"SELECT {_COLUMNS} FROM waiting_timers AS t WHERE {_ONE}"
        one = {"queue": queue, "key": key, "name": name}
        rows = self._database.peek(lambda transaction: transaction.ask_step(sql, _WHOLE, **one))
        return StoredTimer._make(rows[0]) if rows else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        return (
            self._database.write_one(lambda tx: cancel_timer(tx, Cancel(queue, key, name))).count
            > 0
        )

    def flush(self, queue: str, key: str, name: str) -> bool:
        def work(transaction: SqliteTransaction) -> bool:
            one = {"queue": queue, "key": key, "name": name}
            found = transaction.ask_step(_TO_FIRE.format(_ONE), _WHOLE, **one)
            _fire(transaction, found, _ONE)
            return bool(found)

        return self._database.write(work)

    def scan(
        self,
        scope: Scope,
        after: tuple[int, str, str, str] | None,
        expected: int,
        shard: int | None = None,
    ) -> Iterator[StoredTimer]:
        # A tenant's timers lie together in each queue, and their names are sorted for each step.
        # Where they are many, it is quicker to go along the index on `due` and pass over the rest.
        table, order = "waiting_timers INDEXED BY waiting_timers_by_due", _ORDER
        condition, values = within(scope)
        condition = f"+({condition})"  # or SQLite sorts a queue's timers that are due together
        if scope.tenant is not None and self._has_few(scope):
            table, condition = "waiting_timers", _of_tenant(scope)
            order = "+due, +queue, +key, +name"  # the plus keeps that index out of it
        names = (
            f"SELECT queue, key, name FROM {table} WHERE {condition}"
            f" AND ({order}) > (%(a)s, %(b)s, %(c)s, %(d)s) ORDER BY {order} LIMIT %(count)s"
        )
        rest = "CROSS JOIN waiting_timers AS t USING (queue, key, name)"
        sql, last = f"SELECT {_COLUMNS} FROM ({names}) {rest}", after or (-1, "", "", "")
        while True:
            values.update(zip("abcd", last, strict=True), count=min(expected, ROWS_A_STEP))
            if not (rows := self._database.read(lambda tx: tx.ask_step(sql, _WHOLE, **values))):
                return
            yield from map(StoredTimer._make, rows)
            last = rows[-1][:4]

    def move(self, timer: StoredTimer, due: int) -> None:
        sql = f"UPDATE waiting_timers SET due = %(to)s WHERE {_ONE} AND due = %(due)s"
        self._database.write_one(lambda tx: tx.ask(sql, to=due, **timer._asdict()))

    def fire(self, shard: int, limit: int) -> Fired:
        def look(transaction: SqliteTransaction) -> Fired:
            return Fired(0, transaction.ask(_WAIT).value, transaction.now)

        def work(transaction: SqliteTransaction) -> Fired:
            due = transaction.ask_step(_DUE, _WHOLE, limit=min(limit, ROWS_A_STEP))
            fired = _fire(transaction, due, _UP_TO)
            return look(transaction)._replace(fired=fired, left=limit - len(due) if due else 0)

        idle = self._database.peek(look)  # an idle pass takes no write lock
        return idle if idle.wait is None or idle.wait > 0 else self._database.write(work)

    def load(self, timers: Sequence[StoredTimer]) -> None:
        def work(transaction: SqliteTransaction) -> None:
            big_timers.load(transaction, timers)
            transaction.wake(TimerDue(0, 0))

        self._database.write(work)

    def overdue_by(self) -> int:
        return max(-(self._database.peek(lambda tx: tx.ask(_WAIT).value) or 0), 0)

    def counts(self) -> TimerCounts:
        return TimerCounts(*self._database.count(lambda tx: tx.ask(_COUNTS).rows[0]))

    def purge(self, scope: Scope) -> Iterator[int]:
        some = f"FROM waiting_timers AS t WHERE {_of_tenant(scope)} LIMIT %(count)s"
        those = f"(queue, key, name) IN (SELECT queue, key, name {some})"

        def step(transaction: SqliteTransaction) -> int:
            sizes = transaction.ask(f"SELECT {SIZE} {some}", count=ROWS_A_STEP, **scope._asdict())
            count = len(next(in_steps(sizes.column, int), list[int]()))
            sql = f"DELETE FROM waiting_timers WHERE {those}"
            return transaction.ask(sql, count=count, **scope._asdict()).count

        while gone := self._database.write(step):
            yield gone

    def _has_few(self, scope: Scope) -> bool:
        sql = f"SELECT 1 FROM waiting_timers WHERE {_of_tenant(scope)} LIMIT 1 OFFSET {_FEW}"
        return not self._database.read(lambda tx: tx.ask(sql, **scope._asdict()).rows)


def set_timers(transaction: SqliteTransaction, timers: Sequence[NewTimer]) -> int:
    stored = 0
    for (_, is_big), same in itertools.groupby(timers, _kind):
        if is_big:
            stored += sum(_set_big(transaction, timer) for timer in same)
        while chunk := list(itertools.islice(same, _ROWS)):
            stored += _set(transaction, chunk)
    # A scanner already means to wake for an earlier timer, and will then see these.
    wait = value(transaction.connection, _WAIT_IF_NEW, {"now": transaction.now})
    if wait is not None or any(timer.ago for timer in timers):
        transaction.wake(TimerDue(0, wait or 0))
    return stored


def _kind(timer: NewTimer) -> tuple[int, bool]:
    return timer.if_exists, len(timer.content) > BIG


def _set(transaction: SqliteTransaction, timers: Sequence[NewTimer]) -> int:
    """All have the same `if_exists`."""
    values: list[Any] = []
    now = transaction.now
    for queue, key, name, _, priority, content, relative, due, cap, every, cron, ago in timers:
        due += now - ago if relative else 0
        values += (queue, key, name, due, now - ago, priority, content, cap, every, cron)
    sql = _INSERT + ",".join([_ROW] * len(timers)) + _ON_CONFLICT[timers[0].if_exists]
    return transaction.connection.execute(sql, values).rowcount


def _set_big(transaction: SqliteTransaction, timer: NewTimer) -> int:
    if stored := _set(transaction, [timer._replace(content="")]):
        big_timers.keep_apart(transaction.connection, timer)
    return stored


def _of_tenant(scope: Scope) -> str:
    """Like `within`, and so that the primary key finds them even if no queue is given."""
    any_queue = f" AND queue IN ({queues_in('waiting_timers')})"
    return within(scope)[0] + (any_queue if scope.queue is None else "")


def _fire(transaction: SqliteTransaction, rows: Sequence[Row], which: str) -> int:
    """For rows of `_TO_FIRE`, which the condition names by the last. Returns how many fire."""
    if not rows:
        return 0
    now = transaction.now
    tasks = [
        Appended(
            *(queue, key, priority, "" if repeats else id_of_delayed(name)),
            *(f"{name}\t\t{content}", set_at, min(due, now)),
            repeats=name if repeats else None,
        )
        for due, queue, key, name, priority, set_at, content, repeats, still_waits in rows
        if not still_waits
    ]
    hot.append(transaction, tasks)
    last = dict(zip(("due", "queue", "key", "name"), rows[-1], strict=False))
    transaction.ask(_END.format(which), **last)
    transaction.ask(_REPEAT.format(which), **last)
    for queue, count in Counter(task.queue for task in tasks).items():
        add_to_history(transaction, queue, {"published": count})
    return len(tasks)
