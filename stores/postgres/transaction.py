"""A transaction that sends its statements only once an answer is needed, and then all together."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from psycopg.pq.abc import PGresult

from ..contract.steps import CLAIM_BYTES, ROW_BYTES
from ..contract.text import to_bytes
from ..contract.wakeups import WakeUp
from ..sql.queries import among
from ..sql.transaction import Row, Rows, Step
from ..url import StoreUrl
from .connection import Refusal
from .session import Session

_READ_CLOCK = (
    "SELECT set_config('tickwright.now',"
    " (extract(epoch FROM clock_timestamp()) * 1000000)::bigint::text, true)"
)
_CLOCK = "current_setting('tickwright.now')::bigint"
_GIVEN = "json_populate_recordset(NULL::{}, %(rows)s) AS given"
_TYPES = {str: "text", int: "bigint", bool: "bool"}


def as_json(rows: Iterable[Mapping[str, Any]]) -> str:
    """For `json_to_recordset`. Bytes are for a column of bytea."""
    return json.dumps(list(rows), ensure_ascii=False, default=lambda raw: f"\\x{raw.hex()}")


def lock_number(url: StoreUrl, name: str) -> int:
    """Advisory locks are the whole database's, so their numbers must not be guessed by chance."""
    digest = hashlib.sha256(to_bytes(f"tickwright\t{url.schema}\t{name}")).digest()
    return int.from_bytes(digest[:7])


class PendingAnswer:
    """To one statement. To look at it sends all that were asked so far."""

    def __init__(self, transaction: "PostgresTransaction") -> None:
        self.result: PGresult | None = None
        self._rows: list[Row] | None = None
        self._transaction = transaction

    @property
    def rows(self) -> list[Row]:
        if self._rows is None:
            self._rows = self._transaction.connection.rows(self._received())
        return self._rows

    @property
    def count(self) -> int:
        """Of the rows that it has changed."""
        return self._received().command_tuples or 0

    @property
    def column(self) -> list[Any]:
        return [row[0] for row in self.rows]

    @property
    def value(self) -> Any:
        """The first column of the only row, or None."""
        return self.rows[0][0] if self.rows else None

    def _received(self) -> PGresult:
        if self.result is None:
            self._transaction.send()
        assert self.result is not None
        return self.result


class PostgresTransaction:
    """The shared code's `Transaction`.

    With `only_reads`, each round trip is a transaction by itself, so that none has to end it.
    """

    def __init__(
        self, connection: Session, url: StoreUrl, fixed_now: int | None, *, only_reads: bool
    ) -> None:
        self.connection = connection
        self.wakeups: dict[WakeUp, str] = {}  # each with a condition, for other processes
        self.has_begun = False
        self._url = url
        self._beginning = ["BEGIN ISOLATION LEVEL READ COMMITTED", *connection.local_settings]
        self._fixed_now = fixed_now
        self._only_reads = only_reads
        self._waiting: list[tuple[str, PendingAnswer]] = []
        self._clock: PendingAnswer | None = None

    @property
    def now(self) -> int:
        """The store's time, as of the first use since the last `lock`. In SQL it is `%(now)s`."""
        return int(self.read_clock().value) if self._fixed_now is None else self._fixed_now

    def ask(self, sql: str, **values: Any) -> PendingAnswer:
        """For one statement."""
        if "%(now)s" in sql:
            sql = sql.replace("%(now)s", self._now_in_sql())
        answer = PendingAnswer(self)
        self._waiting.append((self.connection.bind(sql, values) if values else sql, answer))
        return answer

    def ask_prepared(self, sql: str, **values: Any) -> PendingAnswer:
        """For a frequent one whose plan stays good for any values, however the tables grow."""
        return self.ask(self.connection.prepared(sql, values), **values)

    def ask_step(self, sql: str, step: Step, /, **values: Any) -> list[Row]:
        return [row[:-1] for row in self.ask(_one_step(sql, step), room=step.room, **values).rows]

    def each(
        self, sql: str, given: Rows, step: Step | None = None, /, **values: Any
    ) -> list[list[Row]]:
        if not given:
            return []
        for name in given[0]:
            sql = sql.replace(f"%({name})s", f"given_{name}")
        columns = ", ".join(f"given_{name} {_TYPES[type(it)]}" for name, it in given[0].items())
        sql = (
            f"SELECT nth, found.* FROM json_to_recordset(%(given)s) AS (nth int, {columns}),"
            f" LATERAL (SELECT * FROM ({sql}) AS its OFFSET 0) AS found"
        )
        values["given"] = as_json(
            {f"given_{name}": it for name, it in each.items()} | {"nth": nth}
            for nth, each in enumerate(given)
        )
        count, width = len(given), None
        if step is None:
            rows = self.ask(sql, **values).rows
        else:
            sql = _one_step(f"{sql} LIMIT {CLAIM_BYTES // ROW_BYTES + 1}", step)
            rows, width = self.ask_prepared(sql, room=step.room, **values).rows, -1
            count = rows[-1][0] + 1 if rows and rows[-1][-1] >= step.room else count
        lists: list[list[Row]] = [[] for _ in range(count)]
        for row in rows:
            lists[int(row[0])].append(row[1:width])
        return lists

    def insert(self, table: str, rows: Rows, otherwise: str = "") -> None:
        if rows:
            columns = ", ".join(rows[0])
            sql = f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {_GIVEN.format(table)}"
            self.ask_prepared(f"{sql} {otherwise}", rows=as_json(rows))

    def update(self, table: str, key: Sequence[str], rows: Rows) -> None:
        if rows:
            changes = ", ".join(f"{name} = new.{name}" for name in rows[0] if name not in key)
            new = f"SELECT *, {_place_in(table, key)} AS place FROM {_GIVEN.format(table)} OFFSET 0"
            sql = f"UPDATE {table} SET {changes} FROM ({new}) AS new WHERE {table}.ctid = place"
            self.ask(sql, rows=as_json(rows))

    def delete(self, table: str, rows: Rows) -> None:
        if rows:
            places = f"SELECT {_place_in(table, rows[0])} FROM {_GIVEN.format(table)}"
            self.ask_prepared(f"DELETE FROM {table} WHERE {among(places)}", rows=as_json(rows))

    def numbers(self, count: int) -> Sequence[int]:
        sql = f"SELECT nextval('numbers') FROM generate_series(1, {count})"
        return self.ask(sql).column if count else ()

    def next_fence(self) -> Callable[[], int]:
        answer = self.ask("SELECT nextval('numbers')")
        return lambda: answer.value

    def waive_durability(self) -> None:
        self.ask("SET LOCAL synchronous_commit = off")

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Until the transaction ends. The statements after it see all that its last holder did."""
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        self.ask(f"SELECT {function}({self.lock_number(name)})")
        self._clock = None

    def lock_number(self, name: str) -> int:
        return lock_number(self._url, name)

    def wake(self, wakeup: WakeUp, *, others_if: str = "true") -> None:
        """Once it has committed."""
        self.wakeups[wakeup] = others_if

    def send(self, *ending: str, optional: Sequence[str] = ()) -> Refusal | None:
        """The `optional` statements come last. If one of them is refused, that is returned."""
        waiting, self._waiting = self._waiting, []
        beginning = [] if self.has_begun else self._beginning
        if self._only_reads:
            ending = ("COMMIT",)
        else:
            self.has_begun = True
        statements, refused = [*beginning, *(sql for sql, _ in waiting), *ending], None
        try:
            results = self.connection.send([*statements, *optional])
        except Refusal as refusal:
            if not optional or len(refusal.results) < len(statements):
                raise
            results, refused = refusal.results, refusal
        for (_, answer), result in zip(waiting, results[len(beginning) :], strict=False):
            answer.result = result
        return refused

    def _now_in_sql(self) -> str:
        if self._fixed_now is None and self.read_clock().result is None:
            return _CLOCK
        return f"{self.now}::bigint"

    def read_clock(self) -> PendingAnswer:
        self._clock = self._clock or self.ask(_READ_CLOCK)
        return self._clock


def _place_in(table: str, key: Iterable[str]) -> str:
    """The row that has the `given` primary key, found so that the planner has no choice."""
    same = " AND ".join(f"its.{name} = given.{name}" for name in key)
    return f"(SELECT ctid FROM {table} AS its WHERE {same})"


def _one_step(query: str, step: Step) -> str:
    """Its rows up to the `room`, each with the room that is used after it."""
    size = " + ".join(f"coalesce(octet_length({column}), 0)" for column in step.columns)
    used = f"sum({size} + {ROW_BYTES}) OVER (ROWS UNBOUNDED PRECEDING)"
    return f"""
        SELECT * FROM (SELECT *, {used} AS used FROM ({query}) AS found) AS weighed
        WHERE used - ({size} + {ROW_BYTES}) < greatest(%(room)s, 1)
    """
