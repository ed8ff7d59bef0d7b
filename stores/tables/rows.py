"""A table's rows in SQL: the connection, the conditions, and what each database must supply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...messages import InvalidValue, SourceError, checks
from ...messages.locks import new_reentrant_lock
from .. import forks
from .references import Guards
from .shape import Row, Shape
from .stamps import UNITS
from .statements import Sql, both, listed, quoted

MOST_IDS = 250  # in one statement


class Refusal(Exception):
    """A removal that may succeed for some of its rows: a constraint, a trigger or another
    transaction stood in its way. The last has no `reason`, as it passes. With `waited`, it has
    cost a lock's timeout.
    """

    def __init__(self, reason: str = "", *, waited: bool = False) -> None:
        self.reason = reason
        self.waited = waited


class SqlRows(ABC):
    """`_id` lists the columns that order the rows and tell them apart, once it is connected."""

    def __init__(
        self,
        table: str,
        created: str | None,
        updated: str | None,
        unit: str | None,
        key: str | Sequence[str],
        version: str | None,
    ) -> None:
        self.created, self.updated = created, updated
        self._name = checks.name("table", table)
        self._unit = None if unit is None else checks.choice("unit", unit, UNITS)
        self._key = [key] if isinstance(key, str) else list(key)
        self._version = version
        self._named = [name for name in (created, updated, version, *self._key) if name is not None]
        if any("\0" in checks.name("a column", name) for name in (table, *self._named)):
            raise InvalidValue("no name of a table or column holds a NUL")
        if created is None and updated is None:
            raise InvalidValue("a table needs the column of its time, as created= or updated=")
        if version is not None and not self._key:
            raise InvalidValue("version goes with key, the columns that a row's versions share")
        self._table = quoted(table)
        self._id: list[str] = []
        self._guards = Guards()
        self._connection: Any = None
        self._lock = new_reentrant_lock()
        self._settings: tuple[object, ...] = (
            type(self),
            created,
            updated,
            unit,
            self._key,
            version,
        )
        self._fork_hooks = _ForkHooks(self)

    @abstractmethod
    def _connected(self) -> AbstractContextManager[None]:
        """Connects if need be, and turns the driver's errors into `SourceError`."""

    @abstractmethod
    def _query(self, sql: Sql) -> list[Any]: ...

    @abstractmethod
    def _execute(self, sql: Sql) -> Any:
        """Returns the cursor."""

    @abstractmethod
    def _deleting(self, shape: Shape) -> AbstractContextManager[None]:
        """One transaction. Raises `Refusal`."""

    @abstractmethod
    def _stamp(self, shape: Shape, cutoff: int) -> str:
        """The anchor as something that can be ordered, or NULL where it can't be read."""

    @abstractmethod
    def _is_due(self, shape: Shape, cutoff: int) -> str:
        """1 or 0, or NULL where the anchor can't be read."""

    @abstractmethod
    def _size(self) -> str: ...

    @abstractmethod
    def _id_columns(self, table: str) -> str:
        """For a SELECT, from which `_id_of` makes an id of JSON values."""

    @abstractmethod
    def _id_of(self, found: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def _bind(self, id: Any) -> tuple[Any, ...]: ...

    @abstractmethod
    def _whole_row(self) -> str:
        """The columns from which `_row_of` makes a `Row`."""

    @abstractmethod
    def _row_of(self, found: Any) -> Row: ...

    @abstractmethod
    def _condition(self, keep: Sql) -> str:
        """The host's own SQL, made fit for `_execute`."""

    @abstractmethod
    def _truth(self, condition: Sql) -> Sql:
        """1 or 0, or NULL where the host's condition is neither true nor false."""

    def _require_full_view(self, shape: Shape) -> None:
        """Raises `SourceError` if rows that the shape's rule depends on may be hidden from us."""
        return

    def close(self) -> None:
        """Let go of the connection until the next call."""
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _reclaim(self) -> int:
        return 0

    def _ids(self, where: Sql, rest: str = "") -> list[Any]:
        return list(map(self._id_of, self._select(self._id_columns(self._table), where, rest)))

    @contextmanager
    def _using(self) -> Generator[None]:
        with self._lock:
            try:
                with self._connected():
                    yield
            except SourceError:
                self.close()  # the next call looks at the table anew
                raise

    def _rows(self, where: Sql) -> list[Row]:
        return list(map(self._row_of, self._select(self._whole_row(), where)))

    def _absent(self, rows: Sequence[Row]) -> list[Row]:
        there: set[str] = set()
        width = len(self._id)  # an intent of format 1 may have more columns in its ids
        for start in range(0, len(rows), MOST_IDS):
            ids = [row.id[:width] for row in rows[start : start + MOST_IDS]]
            there.update(map(json.dumps, self._ids(self._among(ids))))
        return [row for row in rows if json.dumps(row.id[:width]) not in there]

    def _anchor(self, shape: Shape) -> str:
        chosen = {"created": self.created, "updated": self.updated, None: None}[shape.anchor]
        return chosen or self.updated or self.created or ""

    def _sample(self, column: str) -> str:
        return column

    def _is_kept(self, shape: Shape) -> Sql:
        """As `_truth`, of the shape's `keep`."""
        if shape.keep is None:
            return Sql("0")
        return self._truth(Sql(f"({self._condition(Sql(*shape.keep))}\n)", shape.keep[1]))

    def _is_newest(self, shape: Shape, cutoff: int) -> str:
        """Of its key's versions, where an unreadable one counts as the newest."""
        text = "TRUE"
        if self._version:
            text += f" AND {quoted(self._version)} IS NOT NULL"
        if self._key:
            same = " AND ".join(f"other.{c} = {self._table}.{c}" for c in map(quoted, self._key))
            newest = quoted(self._version) if self._version else self._stamp(shape, cutoff)
            latest = ", ".join(f"{quoted(column)} DESC" for column in self._id)
            id = listed(self._id)
            text += (
                f" AND ({id}) = (SELECT {id} FROM {self._table} AS other WHERE {same}"
                f" ORDER BY {newest} DESC NULLS FIRST, {latest} LIMIT 1)"
            )
        return text

    def _expired(self, shape: Shape, cutoff: int, which: Sql) -> Sql:
        due, kept = self._is_due(shape, cutoff), self._is_kept(shape)
        rule = f"({due}) = 1 AND ({kept.text}) = 0 AND {self._is_newest(shape, cutoff)}"
        return both(which, Sql(rule, kept.parameters))

    def _with_versions(self, where: Sql) -> Sql:
        if not self._key:
            return where
        key = listed(self._key)
        return Sql(
            f"({key}) IN (SELECT {key} FROM {self._table} WHERE {where.text})", where.parameters
        )

    def _between(self, after: Any, until: Any) -> Sql:
        where, marks = Sql("TRUE"), ",".join("?" * len(self._id))
        for sign, id in ((">", after), ("<=", until)):
            if id is not None:
                where = both(where, Sql(f"({listed(self._id)}) {sign} ({marks})", self._bind(id)))
        return where

    def _among(self, ids: Sequence[Any]) -> Sql:
        one = f"({listed(self._id)}) = ({','.join('?' * len(self._id))})"
        values = tuple(value for id in ids for value in self._bind(id))
        if len(self._id) == 1:
            return Sql(f"{listed(self._id)} IN ({','.join('?' * len(ids))})", values)
        return Sql(f"({' OR '.join([one] * len(ids))})", values)

    def _select(self, what: str, where: Sql, rest: str = "") -> list[Any]:
        return self._query(
            Sql(f"SELECT {what} FROM {self._table} WHERE {where.text} {rest}", where.parameters)
        )

    def _row(self, id: Any, content: dict[str, Any], primary: Sequence[str]) -> Row:
        values = [content[column] for column in self._key or primary] or id
        key = ",".join(value if isinstance(value, str) else json.dumps(value) for value in values)
        return Row(id, key[:256], content)

    def _check_columns(self, columns: Sequence[str], where: str) -> None:
        if not columns:
            raise SourceError(f"{where} has no table {self._name!r}")
        for name in self._named:
            if name not in columns:
                have = ", ".join(columns)
                raise SourceError(f"table {self._name!r} has no column {name!r}, only: {have}")


class _ForkHooks:
    """A child must inherit neither a held lock nor a connection, which opens again by itself."""

    def __init__(self, table: SqlRows) -> None:
        self._table = table
        forks.watch(self)

    def before_fork(self) -> None:
        self._table._lock.acquire()  # pyright: ignore[reportPrivateUsage]
        self._table.close()

    def after_fork(self, *, child: bool) -> None:
        self._table._lock.release()  # pyright: ignore[reportPrivateUsage]


def same_table(first: object, second: object) -> bool:
    """Whether one can stand in for the other, with its connection and its pace."""
    return (
        isinstance(first, SqlRows)
        and isinstance(second, SqlRows)
        and first._settings == second._settings  # pyright: ignore[reportPrivateUsage]
    )
