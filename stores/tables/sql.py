"""Scanning and removing in SQL, for both databases."""

import json
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import attrs

from ...messages import InvalidValue, SourceError, checks
from .. import forks
from ..cron import zone_named
from .hints import likely_cause
from .references import Guards, children_first, held_in_turn
from .shape import Removal, Row, Scan, Shape
from .stamps import UNITS
from .statements import Sql, both, listed, quoted

_IDS = 250  # in one statement
_MOST_WAITS = 40  # for locked rows, before a removal counts as failed
_QUIETLY = "a trigger or a row-level policy that passes over them"


class Refusal(Exception):
    """A removal that may succeed for some of its rows: a constraint, a trigger or another
    transaction stood in its way. The last has no `reason`, as it passes. With `waited`, it has
    cost a lock's timeout.
    """

    def __init__(self, reason: str = "", *, waited: bool = False) -> None:
        self.reason = reason
        self.waited = waited


@attrs.define
class _Tally:
    keys: int = 0
    count: int = 0
    waits: int = 0
    last_reason: str = ""  # of a refusal
    rows: list[Row] = attrs.Factory(list[Row])
    refused: dict[str, str] = attrs.Factory(dict[str, str])  # by id as JSON, with the reason


class SqlTable(ABC):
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
        self._lock = threading.RLock()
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
    def _stamp(self, shape: Shape) -> str:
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

    def _require_full_view(self, shape: Shape) -> None:
        """Raises `SourceError` if rows that the shape's rule depends on may be hidden from us."""
        return

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _reclaim(self) -> int:
        return 0

    def scan(self, shape: Shape, cutoff: int, after: Any, limit: int) -> Scan:
        with self._using():
            self._require_full_view(shape)
            order = f"ORDER BY {listed(self._id)} LIMIT 2 OFFSET {limit - 1}"
            last = self._ids(self._between(after, None), order)
            scan = Scan(start=after, end=last[0] if len(last) == 2 else None)
            span, anchor = self._between(after, scan.end), quoted(self._anchor(shape))
            due, allowed = self._is_due(shape, cutoff), self._allowed(shape)
            # For each row: its size if it is expired, -2 if it can't be read, and otherwise -1.
            verdict = (
                f"CASE {due} WHEN 0 THEN -1 WHEN 1 THEN CASE WHEN {allowed.text}"
                f" THEN {self._size()} ELSE -1 END"
                f" ELSE CASE WHEN {anchor} IS NULL THEN -1 ELSE -2 END END"
            )
            counts = (
                "count(*), count(*) FILTER (WHERE v >= 0), count(*) FILTER (WHERE v = -2),"
                " coalesce(sum(v) FILTER (WHERE v >= 0), 0)"
            )
            rows = f"SELECT {verdict} AS v FROM {self._table} WHERE {span.text} LIMIT {2**62}"
            sql = Sql(
                f"SELECT {counts} FROM ({rows}) AS judged", allowed.parameters + span.parameters
            )
            examined, expired, unreadable, size = map(int, self._query(sql)[0])
            scan = attrs.evolve(
                scan, examined=examined, expired=expired, size=size, unreadable=unreadable
            )
            if unreadable:
                odd = both(span, Sql(f"{anchor} IS NOT NULL AND ({due}) IS NULL"))
                for (value,) in self._select(self._sample(anchor), odd, "LIMIT 1"):
                    zone, now = zone_named(shape.tz), cutoff + round(shape.ttl * 1e6)
                    cause = likely_cause(self._anchor(shape), value, self._unit, zone, now)
                    scan = attrs.evolve(scan, cause=cause)
            return self._detail(shape, cutoff, scan) if expired else scan

    def remove(self, shape: Shape, cutoff: int, scan: Scan) -> Removal:
        with self._using():
            self._require_full_view(shape)
            span, tally = self._between(scan.start, scan.end), _Tally()
            expired = self._expired(shape, cutoff, span)
            links = self._links(expired)
            held = self._held(expired, links)
            in_doubt = held or scan.refused or shape.announce is not None
            if in_doubt or not self._try_remove(shape, cutoff, span, tally):
                found = self._ids(expired) if shape.announce is None else scan.ids
                ids = children_first([*map(json.dumps, found)], links)
                free = [json.loads(id) for id in ids if id not in held and id not in scan.refused]
                self._remove_each(shape, cutoff, free, tally)
            if shape.announce is not None:
                removed = {json.dumps(row.id) for row in tally.rows}
                # A cascade may have taken some of the others first.
                tally.rows += self._absent(
                    [r for r in scan.rows if json.dumps(r.id) not in removed]
                )
            left = [*map(json.dumps, self._ids(expired))] if tally.keys < scan.expired else []
            reasons = (
                held.get(id) or scan.refused.get(id) or tally.refused.get(id, _QUIETLY)
                for id in left
            )
            return Removal(
                expired=tally.keys,
                versions=tally.count if self._key else 0,
                protected=len(left),
                protected_by=dict(Counter(filter(None, reasons))),
                refused={id: reason for id, reason in tally.refused.items() if reason},
                chained=bool(left and self._guards.own),
                reclaimed=self._reclaim() if tally.count else 0,
                rows=tally.rows,
            )

    def _links(self, rows: Sql) -> list[tuple[str, str, str]]:
        """Where one of these rows refers to another of them: their ids, and the key's name."""
        links: list[tuple[str, str, str]] = []
        width = len(self._id)
        for key in self._guards.own:
            ids = f"{self._id_columns('child')}, {self._id_columns('parent')}"
            pairs = key.pairs_among(rows, self._table, self._id)
            for found in self._query(Sql(f"SELECT {ids} FROM {pairs.text}", pairs.parameters)):
                child, parent = self._id_of(found[:width]), self._id_of(found[width:])
                links.append((json.dumps(child), json.dumps(parent), key.name))
        return links

    def _held(self, rows: Sql, links: Sequence[tuple[str, str, str]]) -> dict[str, str]:
        """Those that a foreign key is sure to keep, by id, with its name."""
        held: dict[str, str] = {}
        for key in self._guards.certain:
            ignoring = rows if key in self._guards.own else None
            for id in self._ids(both(rows, key.refers_to(self._table, self._id, ignoring))):
                held.setdefault(json.dumps(id), key.name)
        return held_in_turn(held, links)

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

    def _detail(self, shape: Shape, cutoff: int, scan: Scan) -> Scan:
        expired = self._expired(shape, cutoff, self._between(scan.start, scan.end))
        if self._key:
            totals = f"count(*), coalesce(sum({self._size()}), 0)"
            versions, size = self._select(totals, self._with_versions(expired))[0]
            scan = attrs.evolve(scan, versions=versions, size=int(size))
        if shape.announce is None:
            return scan
        ids, rows = self._ids(expired), list[Row]()
        for start in range(0, len(ids), _IDS):
            rows += self._rows(self._with_versions(self._among(ids[start : start + _IDS])))
        return attrs.evolve(scan, ids=ids, rows=rows)

    def _remove_each(self, shape: Shape, cutoff: int, ids: Sequence[Any], tally: _Tally) -> None:
        """Halves what is refused, until it has found the rows that must stay."""
        if not ids or (
            len(ids) <= _IDS and self._try_remove(shape, cutoff, self._among(ids), tally)
        ):
            return
        if len(ids) == 1:
            tally.refused[json.dumps(ids[0])] = tally.last_reason
        else:
            self._remove_each(shape, cutoff, ids[: len(ids) // 2], tally)
            self._remove_each(shape, cutoff, ids[len(ids) // 2 :], tally)

    def _try_remove(self, shape: Shape, cutoff: int, which: Sql, tally: _Tally) -> bool:
        try:
            self._delete(shape, self._expired(shape, cutoff, which), tally)
        except Refusal as refusal:
            tally.last_reason = refusal.reason
            tally.waits += refusal.waited
            if tally.waits > _MOST_WAITS:
                raise SourceError(f"many rows of {self._table} are locked") from refusal.__cause__
            return False
        return True

    def _delete(self, shape: Shape, expired: Sql, tally: _Tally) -> None:
        where, rows = self._with_versions(expired), list[Row]()
        delete = f"DELETE FROM {self._table} WHERE {where.text}"
        with self._deleting(shape):
            keys = self._select("count(*)", expired)[0][0] if self._key else None
            if shape.announce is None:
                count = self._execute(Sql(delete, where.parameters)).rowcount
            else:
                sql = Sql(f"{delete} RETURNING {self._whole_row()}", where.parameters)
                rows = list(map(self._row_of, self._query(sql)))
                count = len(rows)
        tally.keys += count if keys is None else min(keys, count)
        tally.count += count
        tally.rows += rows

    def _rows(self, where: Sql) -> list[Row]:
        return list(map(self._row_of, self._select(self._whole_row(), where)))

    def _absent(self, rows: Sequence[Row]) -> list[Row]:
        there: set[str] = set()
        width = len(self._id)  # an intent of format 1 may have more columns in its ids
        for start in range(0, len(rows), _IDS):
            ids = [row.id[:width] for row in rows[start : start + _IDS]]
            there.update(map(json.dumps, self._ids(self._among(ids))))
        return [row for row in rows if json.dumps(row.id[:width]) not in there]

    def _anchor(self, shape: Shape) -> str:
        chosen = {"created": self.created, "updated": self.updated, None: None}[shape.anchor]
        return chosen or self.updated or self.created or ""

    def _sample(self, column: str) -> str:
        return column

    def _allowed(self, shape: Shape) -> Sql:
        """Not kept, and in a table with versions the newest, where an unreadable one counts so."""
        condition, parameters = shape.keep or ("FALSE", ())
        text = f"(({self._condition(Sql(condition, parameters))}\n) IS NOT TRUE)"
        if self._version:
            text += f" AND {quoted(self._version)} IS NOT NULL"
        if self._key:
            same = " AND ".join(f"other.{c} = {self._table}.{c}" for c in map(quoted, self._key))
            newest = quoted(self._version) if self._version else self._stamp(shape)
            latest = ", ".join(f"{quoted(column)} DESC" for column in self._id)
            id = listed(self._id)
            text += (
                f" AND ({id}) = (SELECT {id} FROM {self._table} AS other WHERE {same}"
                f" ORDER BY {newest} DESC NULLS FIRST, {latest} LIMIT 1)"
            )
        return Sql(text, parameters)

    def _expired(self, shape: Shape, cutoff: int, which: Sql) -> Sql:
        return both(both(which, Sql(f"({self._is_due(shape, cutoff)}) = 1")), self._allowed(shape))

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

    def __init__(self, table: SqlTable) -> None:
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
        isinstance(first, SqlTable)
        and isinstance(second, SqlTable)
        and first._settings == second._settings  # pyright: ignore[reportPrivateUsage]
    )
