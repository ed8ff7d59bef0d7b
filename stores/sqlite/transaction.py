"""The shared code's `Transaction`, on a SQLite connection.

sqlite3 gives up the GIL at each row, and beside a busy thread gets it back only 5 ms later. So
statements work on whole sets: rows go in as one list of values, and come out as one JSON array.
"""

import contextlib
import functools
import itertools
import json
import re
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..contract.steps import CLAIM_BYTES, ROW_BYTES
from ..contract.text import from_bytes
from ..contract.wakeups import WakeUp
from ..sql.transaction import Row, Rows, Step
from .dialect import translated
from .queries import SMALL

_VALUE = re.compile(r"%\((\w+)\)s")
_BLOBS = frozenset({"content", "first_content", "body", "payload", "state", "name", "value"})
_ROWS = 500  # in one statement
_QUERIES = 128  # in one statement of `each`


class _Answer(NamedTuple):
    rows: list[Row]
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]

    @property
    def column(self) -> list[Any]:
        return [row[0] for row in self.rows]

    @property
    def value(self) -> Any:
        return self.rows[0][0] if self.rows else None


class _Statement(NamedTuple):
    """Its values are numbered."""

    text: str
    names: tuple[str, ...]
    is_query: bool


class Connection(sqlite3.Connection):
    @functools.cached_property
    def as_json(self) -> dict[tuple[str, bool], str]:
        """For each query, and whether it is for a step, the one that gives its rows as JSON."""
        return {}


class SqliteTransaction:
    def __init__(self, connection: Connection, now: int, fences_to_skip: int = 0) -> None:
        self.connection = connection
        self.now = now
        self.wakeups: dict[WakeUp, None] = {}
        self._fences_to_skip = fences_to_skip

    def ask(self, sql: str, **values: Any) -> _Answer:
        text, names, is_query = _statement(sql)
        bound = self._bound(names, values)
        if is_query:
            return _Answer(self._all_rows(text, bound), 0)
        cursor = self.connection.execute(text, bound)
        return _Answer(cursor.fetchall() if cursor.description else [], cursor.rowcount)

    ask_prepared = ask

    def ask_step(self, sql: str, step: Step, /, **values: Any) -> list[Row]:
        text, names, _ = _statement(sql)
        return self._some_rows(text, self._bound(names, values), step.room)[0]

    def each(
        self, sql: str, given: Rows, step: Step | None = None, /, **values: Any
    ) -> list[list[Row]]:
        found: list[list[Row]] = []
        room = step.room if step else 0
        for start in range(0, len(given), _QUERIES):
            some = given[start : start + _QUERIES]
            # So that there are few statements to compile, their sizes are powers of two.
            count = 1 << (len(some) - 1).bit_length()
            text, common, own = _union(sql, tuple(some[0]), count, step is not None)
            bound = [len(some), *self._bound(common, values)]
            for each in (*some, *[some[0]] * (count - len(some))):
                bound += map(each.__getitem__, own)
            rows, room = self._some_rows(text, bound, room) if step else (None, 1)
            rows = self._all_rows(text, bound) if rows is None else rows
            lists: list[list[Row]] = [[] for _ in range(len(some) if room > 0 else rows[-1][0] + 1)]
            for row in rows:
                lists[int(row[0])].append(row[1:])
            found += lists
            if room <= 0:
                break
        return found

    def insert(self, table: str, rows: Rows, otherwise: str = "") -> None:
        if rows:
            sql = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES {{}}"
            self.with_values(f"{sql} {_statement(otherwise).text}", _in_order(rows))

    def update(self, table: str, key: Sequence[str], rows: Rows) -> None:
        if rows:
            pairs = {name: f"{name} = column{n}" for n, name in enumerate(rows[0], 1)}
            where = " AND ".join(map(pairs.pop, key))
            sql = f"UPDATE {table} SET {', '.join(pairs.values())} FROM (VALUES {{}}) WHERE {where}"
            self.with_values(sql, _in_order(rows))

    def delete(self, table: str, rows: Rows) -> None:
        if rows:
            same = " AND ".join(f"{name} = column{n}" for n, name in enumerate(rows[0], 1))
            those = f"SELECT {table}.rowid FROM (VALUES {{}}) CROSS JOIN {table} ON {same}"
            self.with_values(f"DELETE FROM {table} WHERE rowid IN ({those})", _in_order(rows))

    def with_values(self, sql: str, rows: Sequence[Sequence[Any]], *first: Any) -> int:
        """The `rows` stand for its `{}`, after the `first` values. Returns how many it changed."""
        changed = 0
        for start in range(0, len(rows), _ROWS):
            some = rows[start : start + _ROWS]
            marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            bound = [*first, *itertools.chain.from_iterable(some)]
            changed += self.connection.execute(sql.format(marks), bound).rowcount
        return changed

    def numbers(self, count: int) -> Sequence[int]:
        last = self._raise("numbers", count, self.now + count) if count else 0
        return range(last - count + 1, last + 1)

    def next_fence(self) -> Callable[[], int]:
        return lambda: self._raise("fence", 1 + self._fences_to_skip, self.now)

    def lock(self, name: str, *, shared: bool = False) -> None:
        """A writer has the whole file."""

    def waive_durability(self) -> None:
        """Here that is up to the `sync` of a write."""

    def wake(self, wakeup: WakeUp) -> None:
        self.wakeups[wakeup] = None

    def _raise(self, name: str, by: int, least: int) -> int:
        sql = "UPDATE meta SET value = max(value + ?, ?) WHERE name = ? RETURNING value"
        return self.connection.execute(sql, (by, least, name)).fetchall()[0][0]

    def _bound(self, names: Iterable[str], values: dict[str, Any]) -> list[Any]:
        values["now"] = self.now
        given = map(values.__getitem__, names)
        return [json.dumps(value) if type(value) is list else value for value in given]

    def _all_rows(self, query: str, bound: Sequence[Any], *, if_small: bool = False) -> list[Row]:
        connection = self.connection
        if (sql := connection.as_json.get((query, if_small))) is None:
            described = connection.execute(f"SELECT * FROM ({query}) LIMIT 0", bound).description
            sql = _as_json(query, [column[0] for column in described], if_small=if_small)
            connection.as_json[query, if_small] = sql
        return json.loads(connection.execute(sql, bound).fetchall()[0][0])

    def _some_rows(self, query: str, bound: Sequence[Any], room: int) -> tuple[list[Row], int]:
        """Until the room is used up, and the room that is left. Most rows are small."""
        try:
            return _fitting(self._all_rows(query, bound, if_small=True), room)
        except sqlite3.OperationalError as error:
            if "integer overflow" not in str(error):
                raise
        with contextlib.closing(self.connection.execute(query, bound)) as cursor:
            texts = ([from_bytes(it) if type(it) is bytes else it for it in row] for row in cursor)
            return _fitting(texts, room)


def _fitting(rows: Iterable[Row], room: int) -> tuple[list[Row], int]:
    taken: list[Row] = []
    for row in rows:
        taken.append(row)
        if (room := room - ROW_BYTES - sum([len(it) for it in row if type(it) is str])) <= 0:
            break
    return taken, room if taken else max(room, 1)


def _in_order(rows: Rows) -> list[list[Any]]:
    names = list(rows[0])
    return [[row[name] for name in names] for row in rows]


@functools.lru_cache(maxsize=512)
def _statement(sql: str) -> _Statement:
    text = translated(sql).strip()
    names = tuple(dict.fromkeys(_VALUE.findall(text)))
    numbered = _VALUE.sub(lambda found: f"?{names.index(found[1]) + 1}", text)
    return _Statement(numbered, names, text.startswith(("SELECT", "WITH")))


@functools.lru_cache(maxsize=256)
def _union(
    sql: str, given: tuple[str, ...], count: int, is_step: bool
) -> tuple[str, list[str], list[str]]:
    """The query so many times, of which the first `?1` count. Each row begins with its number.

    Also returns the names of the values that all share, and of those that each has.
    """
    text = translated(sql)
    names = list(dict.fromkeys(_VALUE.findall(text)))
    common, own = [n for n in names if n not in given], [n for n in names if n in given]
    parts: list[str] = []
    for part in range(count):
        numbers = dict(zip(common, itertools.count(2)))
        numbers |= zip(own, itertools.count(2 + len(common) + part * len(own)))
        its = _VALUE.sub(lambda found, numbers=numbers: f"?{numbers[found[1]]}", text)
        parts.append(f"SELECT {part}, * FROM ({its}) WHERE {part} < ?1")
    most = CLAIM_BYTES // ROW_BYTES + 1 if is_step else -1
    return f"{' UNION ALL '.join(parts)} LIMIT {most}", common, own


def _as_json(query: str, columns: Sequence[str], *, if_small: bool) -> str:
    """With `if_small` it ends at the first big row. SQL can break off only by an error."""
    names = [f"c{n}" for n in range(len(columns))]
    pairs = list(zip(names, columns, strict=True))
    fields = (f"CAST({name} AS TEXT)" if column in _BLOBS else name for name, column in pairs)
    row = f"json_array({', '.join(fields)})"
    sizes = [f"coalesce(length({n}), 0)" for n, column in pairs if column in {*_BLOBS, "notes"}]
    if if_small and sizes:
        size = " + ".join(sizes)
        row = f"iif({size} > {SMALL}, abs(0 * ({size}) - 9223372036854775807 - 1), {row})"
    return f"WITH found ({', '.join(names)}) AS ({query}) SELECT json_group_array({row}) FROM found"
