"""Durable timers in PostgreSQL. One index serves all shards: scanners pass over locked rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..contract.relayed import Cancel
from ..contract.scope import Scope
from ..contract.steps import ROWS_A_STEP
from ..contract.text import to_bytes
from ..contract.timers import LAST_US, Fired, IfExists, NewTimer, StoredTimer, TimerCounts
from ..contract.wakeups import TimerDue
from ..sql.queries import delete_step, queues_in, within
from ..sql.relayed import cancel_timer
from ..sql.transaction import Answer, Step
from .database import PostgresDatabase
from .firing import FIELDS, ORDER, Firing, fire
from .hot import load_timers
from .transaction import PostgresTransaction, as_json

_COLUMNS = "due, queue, key, name, set_at, priority, every, cron, content, first_set_at"
_ONE = "queue = %(queue)s AND key = %(key)s AND name = %(name)s"
_FEW = 20_000  # timers, which are sorted in a few milliseconds

_SET = """
INSERT INTO waiting_timers AS old (
    queue, key, name, due, set_at, first_set_at, priority, content, max_wait, every, cron)
SELECT queue, key, name, due + CASE WHEN relative THEN %(now)s - ago ELSE 0 END,
       %(now)s - ago, %(now)s - ago, priority, content, max_wait, every, cron
FROM json_to_recordset(%(rows)s) AS (queue text, key text, name text, relative bool, due bigint,
    ago bigint, priority int, content bytea, max_wait bigint, every bigint, cron text)
ON CONFLICT (queue, key, name) DO UPDATE SET max_wait = excluded.max_wait,
    priority = excluded.priority, every = excluded.every, cron = excluded.cron,
    content = excluded.content,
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
# A scanner already means to wake for an earlier timer, and will then see this one.
_IS_NEXT = """NOT EXISTS (SELECT FROM waiting_timers
    WHERE due > (extract(epoch FROM statement_timestamp()) * 1000000)::bigint AND due < {})"""
_LATE = "greatest(%(now)s - (SELECT min(due) FROM waiting_timers), 0)"


class PostgresTimers:
    shards = 1

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self._firing = Firing(database)

    def set(self, timers: Sequence[NewTimer]) -> int:
        return self._database.write(lambda transaction: set_timers(transaction, timers))

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        sql = f"SELECT {_COLUMNS} FROM ({_by_name('*')}) AS timer"
        rows = self._database.read(lambda tx: tx.ask(sql, queue=queue, key=key, name=name).rows)
        return StoredTimer._make(rows[0]) if rows else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        return self._database.write(lambda tx: cancel_timer(tx, Cancel(queue, key, name))).count > 0

    def flush(self, queue: str, key: str, name: str) -> bool:
        def work(transaction: PostgresTransaction) -> bool:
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
        table = "waiting_timers"
        if scope.tenant is not None and self._has_few(scope):
            table = f"({_of_tenant(scope, '*')} OFFSET 0) AS its"
        some = (
            f"SELECT {_COLUMNS} FROM {table} WHERE {condition}"
            f" AND ({ORDER}) > (%(a)s, %(b)s, %(c)s, %(d)s)"
            f" ORDER BY {ORDER} LIMIT {min(expected, ROWS_A_STEP)}"
        )
        step, last = Step(["content"]), after or (-1, "", "", "")
        while True:
            values.update(zip("abcd", last, strict=True))
            if not (rows := self._database.read(lambda tx: tx.ask_step(some, step, **values))):
                return
            yield from map(StoredTimer._make, rows)
            last = rows[-1][:4]

    def move(self, timer: StoredTimer, due: int) -> None:
        sql = f"UPDATE waiting_timers SET due = %(to)s WHERE {_ONE} AND due + 0 = %(due)s"
        which = {"queue": timer.queue, "key": timer.key, "name": timer.name, "due": timer.due}
        self._database.write(lambda transaction: transaction.ask(sql, to=due, **which))

    def fire(self, shard: int, limit: int) -> Fired:
        return self._firing.fire_due(limit)

    def load(self, timers: Sequence[StoredTimer]) -> None:
        def work(transaction: PostgresTransaction) -> None:
            load_timers(transaction, timers)
            transaction.wake(TimerDue(0, 0))

        self._database.write(work)

    def overdue_by(self) -> int:
        return self._database.read(lambda transaction: transaction.ask(f"SELECT {_LATE}").value)

    def counts(self) -> TimerCounts:
        sql = (
            f"SELECT count(*), count(*) FILTER (WHERE due <= %(now)s), {_LATE} FROM waiting_timers"
        )
        return TimerCounts(*self._database.read(lambda transaction: transaction.ask(sql).rows[0]))

    def purge(self, scope: Scope) -> Iterator[int]:
        its = _of_tenant(scope, "ctid AS place, octet_length(content)", "FOR UPDATE")
        some = f"{its} LIMIT {ROWS_A_STEP}"

        def step(transaction: PostgresTransaction) -> int:
            return len(delete_step(transaction, "waiting_timers", some, **scope._asdict()))

        while gone := self._database.write(step):
            yield gone

    def _has_few(self, scope: Scope) -> bool:
        sql = f"{_of_tenant(scope, '1')} LIMIT 1 OFFSET {_FEW}"
        return not self._database.read(lambda tx: tx.ask(sql, **scope._asdict()).rows)


def set_timers(transaction: PostgresTransaction, timers: Sequence[NewTimer]) -> int:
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


def _set(transaction: PostgresTransaction, timers: list[NewTimer]) -> Answer:
    """All have the same `if_exists`. The answer is how many were stored, and the first due time."""
    rows: list[dict[str, Any]] = [
        timer._asdict() | {"content": to_bytes(timer.content)} for timer in sorted(timers)
    ]
    upsert = f"{_SET} {_ON_CONFLICT[timers[0].if_exists]} RETURNING due"
    sql = f"WITH stored AS ({upsert}) SELECT count(*), min(due) FROM stored"
    return transaction.ask_prepared(sql, rows=as_json(rows))


def _by_name(columns: str) -> str:
    return f"SELECT {columns} FROM waiting_timers WHERE {_ONE} ORDER BY queue, key, name"


def _of_tenant(scope: Scope, columns: str, locking: str = "") -> str:
    """A query that the primary key serves, even if no queue is given."""
    condition, _ = within(scope)
    its = f"SELECT {columns} FROM waiting_timers WHERE {condition} AND queue = queues.name"
    queues = (
        queues_in("waiting_timers") if scope.queue is None else "SELECT %(queue)s::text AS name"
    )
    return (
        f"SELECT its.* FROM ({queues}) AS queues,"
        f" LATERAL ({its} ORDER BY key, waiting_timers.name OFFSET 0 {locking}) AS its"
    )
