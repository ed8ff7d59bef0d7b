"""Durable timers in PostgreSQL. One index serves all shards: scanners pass over locked rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..contract.scope import Scope
from ..contract.store import LAST_US, Fired, IfExists, NewTimer, StoredTimer, TimerCounts
from ..contract.text import from_bytes, to_bytes
from ..contract.wakeups import TimerDue
from .connection import Row
from .database import Database
from .firing import FIELDS, ORDER, Firing, fire
from .queries import ROWS_A_STEP, one_step, queues_in, within
from .transaction import Answer, Transaction, as_json

_COLUMNS = "due, queue, key, name, set_at, priority, every, cron, payload, first_set_at"
_ONE = "queue = %(queue)s AND key = %(key)s AND name = %(name)s"
_SIZE = "octet_length(payload)"
_FEW = 20_000  # timers, which are sorted in a few milliseconds

_SET = """
INSERT INTO timers AS old (
    queue, key, name, due, set_at, first_set_at, priority, payload, max_wait, every, cron)
SELECT queue, key, name, due + CASE WHEN relative THEN %(now)s - ago ELSE 0 END,
       %(now)s - ago, %(now)s - ago, priority, payload, max_wait, every, cron
FROM json_to_recordset(%(rows)s) AS (queue text, key text, name text, relative bool, due bigint,
    ago bigint, priority int, payload bytea, max_wait bigint, every bigint, cron text)
ON CONFLICT (queue, key, name) DO UPDATE SET max_wait = excluded.max_wait,
    priority = excluded.priority, every = excluded.every, cron = excluded.cron,
    payload = excluded.payload,
"""
_REPLACE = (
    "due = least(excluded.due, old.first_set_at + excluded.max_wait), set_at = excluded.set_at"
)
_SAME_PERIOD = "(old.every, old.cron) IS NOT DISTINCT FROM (excluded.every, excluded.cron)"
_SAME_DELAY = f"""{_SAME_PERIOD} AND old.due < {LAST_US} AND (num_nonnulls(old.every, old.cron) > 0
    OR old.due - old.set_at = excluded.due - excluded.set_at)"""
_SAME_INSTANT = f"""{_SAME_PERIOD} AND (old.due = excluded.due OR old.due > excluded.due
    AND mod(old.due - excluded.due, old.every) = 0 AND old.due - old.every <= excluded.set_at)"""
_UPDATE = ", ".join(
    f"{column} = CASE WHEN {{0}} THEN old.{column} ELSE excluded.{column} END"
    for column in ("due", "set_at", "first_set_at")
)
_ON_CONFLICT: dict[int, str] = {
    IfExists.REPLACE: _REPLACE,
    IfExists.KEEP: f"{_REPLACE} WHERE old.due = {LAST_US}",  # a cron that was parked
    IfExists.EARLIER: f"{_REPLACE} WHERE excluded.due < old.due",
    IfExists.UPDATE: _UPDATE.format(_SAME_DELAY),
    IfExists.UPDATE_AT: _UPDATE.format(_SAME_INSTANT),
}
_LOCK = """
SELECT count(*) FROM json_to_recordset(%(rows)s) AS wanted (a text, b text, c text), LATERAL (
    SELECT FROM timers WHERE queue = a AND key = b AND name = c ORDER BY queue, key, name FOR UPDATE
) AS locked
"""
_LOAD = f"""
INSERT INTO timers ({_COLUMNS})
SELECT * FROM json_to_recordset(%(rows)s) AS (due bigint, queue text, key text, name text,
    set_at bigint, priority int, every bigint, cron text, payload bytea, first_set_at bigint)
ON CONFLICT (queue, key, name) DO UPDATE SET max_wait = NULL,
    ({_COLUMNS}) = (excluded.{_COLUMNS.replace(", ", ", excluded.")})
"""
# A scanner already means to wake for an earlier timer, and will then see this one.
_IS_NEXT = """NOT EXISTS (SELECT FROM timers
    WHERE due > (extract(epoch FROM statement_timestamp()) * 1000000)::bigint AND due < {})"""
_LATE = "greatest(%(now)s - (SELECT min(due) FROM timers), 0)"


class PostgresTimers:
    shards = 1

    def __init__(self, database: Database) -> None:
        self._database = database
        self._firing = Firing(database)

    def set(self, timers: Sequence[NewTimer]) -> int:
        return self._database.write(lambda transaction: set_timers(transaction, timers))

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        sql = f"SELECT {_COLUMNS} FROM ({_by_name('*')}) AS timer"
        rows = self._database.read(lambda tx: tx.ask(sql, queue=queue, key=key, name=name).rows)
        return _stored(rows[0]) if rows else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        return self._database.write(lambda tx: cancel_timer(tx, queue, key, name)).count > 0

    def flush(self, queue: str, key: str, name: str) -> bool:
        def work(transaction: Transaction) -> bool:
            sql = f"{_by_name(FIELDS)} FOR UPDATE"
            found = transaction.ask(sql, queue=queue, key=key, name=name).rows
            fire(transaction, found)
            return bool(found)

        return self._database.write(work)

    def scan(
        self,
        scope: Scope,
        after: tuple[int, str, str, str] | None,
        expected: int,
        shard: int | None = None,
    ) -> Iterator[StoredTimer]:
        # A tenant's timers lie together in each queue, and are sorted for each step. Where they are
        # many, it is quicker to go along the index on `due` and pass over the rest.
        condition, values = within(scope)
        table = "timers"
        if scope.tenant is not None and self._has_few(scope):
            table = f"({_of_tenant(scope, '*')} OFFSET 0) AS its"
        some = (
            f"SELECT * FROM {table} WHERE {condition} AND ({ORDER}) > (%(a)s, %(b)s, %(c)s, %(d)s)"
            f" ORDER BY {ORDER} LIMIT {min(expected, ROWS_A_STEP)}"
        )
        sql, last = one_step(_COLUMNS, some, _SIZE), after or (-1, "", "", "")
        while True:
            values.update(zip("abcd", last, strict=True))
            if not (rows := self._database.read(lambda tx: tx.ask(sql, **values).rows)):
                return
            yield from map(_stored, rows)
            last = rows[-1][:4]

    def move(self, timer: StoredTimer, due: int) -> None:
        sql = f"UPDATE timers SET due = %(to)s WHERE {_ONE} AND due + 0 = %(due)s"
        which = {"queue": timer.queue, "key": timer.key, "name": timer.name, "due": timer.due}
        self._database.write(lambda transaction: transaction.ask(sql, to=due, **which))

    def fire(self, shard: int, limit: int) -> Fired:
        return self._firing.fire_due(limit)

    def load(self, timers: Sequence[StoredTimer]) -> None:
        latest = {timer[1:4]: timer for timer in timers}
        rows = as_json(
            timer._asdict() | {"payload": to_bytes(timer.payload)}
            for _, timer in sorted(latest.items())
        )

        def work(transaction: Transaction) -> None:
            transaction.ask(_LOAD, rows=rows)
            transaction.wake(TimerDue(0, 0))

        self._database.write(work)

    def overdue_by(self) -> int:
        return self._database.read(lambda transaction: transaction.ask(f"SELECT {_LATE}").value)

    def counts(self) -> TimerCounts:
        sql = f"SELECT count(*), count(*) FILTER (WHERE due <= %(now)s), {_LATE} FROM timers"
        return TimerCounts(*self._database.read(lambda transaction: transaction.ask(sql).rows[0]))

    def purge(self, scope: Scope) -> Iterator[int]:
        some = f"{_of_tenant(scope, 'ctid AS place, payload', 'FOR UPDATE')} LIMIT {ROWS_A_STEP}"

        def step(transaction: Transaction) -> int:
            places = transaction.ask(one_step("place", some, _SIZE), **scope._asdict()).column
            transaction.ask("DELETE FROM timers WHERE ctid = ANY(%(all)s::tid[])", all=places)
            return len(places)

        while gone := self._database.write(step):
            yield gone

    def _has_few(self, scope: Scope) -> bool:
        sql = f"{_of_tenant(scope, '1')} LIMIT 1 OFFSET {_FEW}"
        return not self._database.read(lambda tx: tx.ask(sql, **scope._asdict()).rows)


def set_timers(transaction: Transaction, timers: Sequence[NewTimer]) -> int:
    """One statement may change a row only once, so a timer that comes again is in a later one."""
    times = Counter[tuple[str, ...]]()
    groups: dict[tuple[int, int], list[NewTimer]] = {}
    for timer in timers:
        times[timer[:3]] += 1
        groups.setdefault((times[timer[:3]], timer.if_exists), []).append(timer)
    answers = [_set(transaction, group) for _, group in sorted(groups.items())]
    stored = [answer.rows[0] for answer in answers if answer.value]
    if stored:
        due = min(due for _, due in stored)
        transaction.wake(TimerDue(0, max(due - transaction.now, 0)), others_if=_IS_NEXT.format(due))
    return sum(count for count, _ in stored)


def lock_timers(transaction: Transaction, which: Iterable[tuple[str, str, str]]) -> None:
    """Those that exist, in order, for a transaction that changes them in several statements."""
    rows = ({"a": queue, "b": key, "c": name} for queue, key, name in sorted(which))
    transaction.ask(_LOCK, rows=as_json(rows))


def cancel_timer(transaction: Transaction, queue: str, key: str, name: str) -> Answer:
    return transaction.ask(f"DELETE FROM timers WHERE {_ONE}", queue=queue, key=key, name=name)


def _set(transaction: Transaction, timers: list[NewTimer]) -> Answer:
    """All have the same `if_exists`. The answer is how many were stored, and the first due time."""
    rows: list[dict[str, Any]] = [
        timer._asdict() | {"payload": to_bytes(timer.payload)} for timer in sorted(timers)
    ]
    upsert = f"{_SET} {_ON_CONFLICT[timers[0].if_exists]} RETURNING due"
    sql = f"WITH stored AS ({upsert}) SELECT count(*), min(due) FROM stored"
    return transaction.ask_prepared(sql, rows=as_json(rows))


def _by_name(columns: str) -> str:
    return f"SELECT {columns} FROM timers WHERE {_ONE} ORDER BY queue, key, name"


def _of_tenant(scope: Scope, columns: str, locking: str = "") -> str:
    """A query that the primary key serves, even if no queue is given."""
    condition, _ = within(scope)
    its = f"SELECT {columns} FROM timers WHERE {condition} AND queue = queues.name"
    queues = queues_in("timers") if scope.queue is None else "SELECT %(queue)s::text AS name"
    return (
        f"SELECT its.* FROM ({queues}) AS queues,"
        f" LATERAL ({its} ORDER BY key, timers.name OFFSET 0 {locking}) AS its"
    )


def _stored(row: Row) -> StoredTimer:
    *fields, payload, first_set_at = row
    return StoredTimer._make([*fields, from_bytes(payload), first_set_at])
