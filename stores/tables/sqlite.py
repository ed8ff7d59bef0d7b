"""A table in a host's own SQLite file."""

import base64
import json
import math
import os
import re
import sqlite3
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from ...messages import SourceError
from ..contract.text import from_bytes
from ..contract.timers import LAST_US
from ..paths import absolute
from ..rules.cron import zone_named
from .references import ForeignKey, Guards
from .rows import MOST_IDS, Refusal
from .shape import Row, Shape
from .sql import SqlTable
from .stamps import FIRST_US, in_unit, machine_lag, parse_iso
from .statements import Sql, listed, quoted

# SQLite's busy handler: until a writer has waited so long, it sleeps at most so long between tries.
_BUSY_SLEEPS = ((0.008, 0.005), (0.018, 0.01), (0.033, 0.015), (0.053, 0.02), (0.128, 0.025))
_STINT = 0.014
_VACUUM_PAGES = 256  # in one step
_TOKENS = re.compile(r"""'[^']*'|`[^`]*`|\[[^]]*]|--.*|/\*(?s:.*?)\*/|"((?:[^"]|"")*)\"""")
_FOREIGN_KEYS = """
SELECT lower(child), lower(parent), child, on_delete = 'CASCADE', json_group_array(own),
    json_group_array(
        coalesce(theirs, (SELECT name FROM pragma_table_info(parent) WHERE pk = seq + 1)))
FROM (SELECT t.name AS child, k."table" AS parent, k.id, seq, "from" AS own, "to" AS theirs,
             on_delete
      FROM sqlite_master AS t, pragma_foreign_key_list(t.name) AS k
      WHERE t.type = 'table' AND on_delete NOT LIKE 'SET %' ORDER BY t.name, k.id, seq)
GROUP BY child, id
"""
_TRIGGERED = """
SELECT lower(tbl_name) FROM sqlite_master WHERE type = 'trigger' AND sql LIKE '%DELETE%'
"""


class SqliteTable(SqlTable):
    """One of your SQLite tables, as the source of a `Shape`.

    Args:
        path: The database file.
        table: The table's name.
        created: The column that says when a row was made.
        updated: The column that says when it last changed.
        unit: How those columns hold a time.
        key: For a table that keeps several versions of a thing, the columns that they share.
        version: The column that is highest in the newest. By default that has the latest anchor.
    """

    local = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        table: str,
        *,
        created: str | None = None,
        updated: str | None = None,
        unit: Literal["iso", "s", "ms", "us", "ns", "julian"] = "iso",
        key: str | Sequence[str] = (),
        version: str | None = None,
    ) -> None:
        super().__init__(table, created, updated, unit, key, version)
        self._path = Path(absolute(path))
        self.identity = f"{self._path}: {table}"
        self._settings += (self.identity,)
        self._columns: list[str] = []
        self._primary: list[str] = []
        self._reuses_ids = False
        self._pragmas: dict[str, Any] = {}
        self._shrunk = 0
        self._stint_began = self._stint_ended = 0.0

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Those `rows` that are no longer there."""
        with self._using():
            gone = [row for row in rows if not self._is_there(row)]
            return gone if self._primary else list(self._found_nowhere(gone))

    @contextmanager
    def _connected(self) -> Generator[None]:
        try:
            if self._connection is None:
                self._connect()
            yield
        except sqlite3.Error as error:
            raise SourceError(f"{self.identity}: {error}") from error

    def _connect(self) -> None:
        if not self._path.is_file():
            raise SourceError(f"there is no file {self._path}")
        self._connection = connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            timeout=1,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        connection.text_factory = from_bytes
        # These are settings of this connection, not of the file.
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA wal_autocheckpoint = 10000")
        connection.execute("PRAGMA cache_size = -4096")
        connection.create_function("tickwright_time", 2, _time, deterministic=True)
        for name in ("journal_mode", "auto_vacuum", "page_size", "synchronous"):
            self._pragmas[name] = self._pragma(name)
        info = self._query(Sql("SELECT name, pk FROM pragma_table_xinfo(?)", (self._name,)))
        self._columns = [name for name, _ in info]
        self._primary = [name for name, place in sorted(info, key=lambda row: row[1]) if place]
        self._check_columns(self._columns, str(self._path))
        # Only a WITHOUT ROWID table is itself an index. Only a key that isn't the rowid has one.
        without_rowid = self._query(Sql("SELECT 1 FROM pragma_index_info(?)", (self._name,)))
        indexed = self._query(
            Sql("SELECT 1 FROM pragma_index_list(?) WHERE origin = 'pk'", (self._name,))
        )
        taken = [name.lower() for name in self._columns]
        aliases = [name for name in ("rowid", "_rowid_", "oid") if name not in taken]
        self._id = self._primary if without_rowid else aliases[:1] or self._primary
        self._reuses_ids = not indexed
        if self._query(
            Sql("SELECT 1 FROM sqlite_master WHERE name = ? AND type = 'view'", (self._name,))
        ):
            raise SourceError(f"{self.identity} is a view: name the table under it")
        self._guards = self._find_guards()

    def _find_guards(self) -> Guards:
        keys: list[ForeignKey] = []
        for child, parent, name, cascades, own, theirs in self._query(Sql(_FOREIGN_KEYS)):
            own, theirs = json.loads(own), json.loads(theirs)
            words = f"the foreign key {name}({', '.join(own)})"  # SQLite tells no other name
            key = ForeignKey(words, quoted(child), own, quoted(parent), theirs, bool(cascades))
            keys.append(key._replace(visible=None not in theirs and self._can_join(key)))
        ((table,),) = self._query(Sql("SELECT lower(?)", (self._table,)))
        return Guards.of(table, keys, [quoted(name) for (name,) in self._query(Sql(_TRIGGERED))])

    def _can_join(self, key: ForeignKey) -> bool:
        """Not if a column has a collation that only the application knows."""
        referred_to = key.refers_to(key.parent, key.parent_columns, None)
        try:
            self._query(Sql(f"SELECT 1 FROM {key.parent} WHERE {referred_to.text} LIMIT 0"))
        except sqlite3.OperationalError:
            return False  # so its rows are tried, which meets any other cause of this
        return True

    def _query(self, sql: Sql) -> list[Any]:
        return self._execute(sql).fetchall()

    def _execute(self, sql: Sql) -> Any:
        return self._connection.execute(*sql)

    def _condition(self, keep: Sql) -> str:
        """SQLite takes a misspelt "column" for a string, and would keep nothing. Not a `column`."""

        def strictly(token: re.Match[str]) -> str:
            name = token[1] and token[1].replace('""', '"').replace("`", "``")
            return f"`{name}`" if name else token[0]

        return _TOKENS.sub(strictly, keep.text)

    def _truth(self, condition: Sql) -> Sql:
        """To SQLite a word such as 'yes' is false."""
        plain = f"CASE +{condition.text} WHEN 0 THEN 0 WHEN 1 THEN 1 WHEN '0' THEN 0"
        return Sql(f"{plain} ELSE iif({condition.text}, 1, NULL) END", condition.parameters * 2)

    def _pragma(self, name: str) -> Any:
        return self._query(Sql(f"PRAGMA {name}"))[0][0]

    @contextmanager
    def _deleting(self, shape: Shape) -> Generator[None]:
        # In WAL mode a power loss can then only undo a removal, which matters once it is announced.
        level = 1 if self._pragmas["journal_mode"] == "wal" and shape.announce is None else 2
        if self._pragmas["synchronous"] != level:
            self._connection.execute(f"PRAGMA synchronous = {level}")
            self._pragmas["synchronous"] = level
        try:
            with self._writing():
                yield
        except sqlite3.IntegrityError as error:
            reason = f"a trigger or constraint that says: {error}"
            if "FOREIGN KEY" in reason and self._guards.possible:
                reason = " or ".join(key.name for key in self._guards.possible)
            raise Refusal(reason) from error

    def _reclaim(self) -> int:
        """Only a file made with auto_vacuum can shrink without being rewritten."""
        for _ in range(16 if self._pragmas["auto_vacuum"] == 2 else 0):
            if not (free := self._pragma("freelist_count")):
                break
            with self._writing():
                for _ in range(min(free, _VACUUM_PAGES)):  # through `execute`, it frees one page
                    self._query(Sql("PRAGMA incremental_vacuum(1)"))
        shrunk, self._shrunk = self._shrunk, 0
        return shrunk * self._pragmas["page_size"]

    @contextmanager
    def _writing(self) -> Generator[None]:
        connection = self._connection
        self._give_way()
        connection.execute("BEGIN IMMEDIATE")
        began = time.monotonic()
        try:
            pages = self._pragmas["auto_vacuum"] and self._pragma("page_count")
            yield
            connection.execute("COMMIT")
            self._shrunk += pages and max(pages - self._pragma("page_count"), 0)
        finally:
            if connection.in_transaction:
                connection.execute("ROLLBACK")
            self._stint_ended = time.monotonic()
            self._locked += self._stint_ended - began

    def _give_way(self) -> None:
        """After a stint, leave the lock free for longer than a waiting writer sleeps."""
        stint, now = self._stint_ended - self._stint_began, time.monotonic()
        pause = next((sleep for waited, sleep in _BUSY_SLEEPS if stint < waited), 0.1) + 0.0005
        if now - self._stint_ended < pause and now - self._stint_began < _STINT:
            return
        if self._pragmas["journal_mode"] == "wal" and stint > 0:
            self._pragma("wal_checkpoint(PASSIVE)")  # it blocks nobody, so this is the time for it
        time.sleep(max(self._stint_ended + pause - time.monotonic(), 0))
        self._stint_began = time.monotonic()

    def _stamp(self, shape: Shape, cutoff: int) -> str:
        column = quoted(self._anchor(shape))
        if self._unit == "iso":
            zone = (shape.tz or "").replace("'", "''")
            exact = f"tickwright_time({column}, '{zone}')"
            plain = f"typeof({column}) = 'text' AND {column} NOT GLOB '*[^ -~]*'"
            return f"iif({plain}, {exact}, NULL)"
        first, last = (in_unit(unix_us, self._unit or "") for unix_us in (FIRST_US, LAST_US))
        # The plus keeps the column's affinity from turning the bounds into text.
        return f"iif(+{column} BETWEEN {first} AND {last}, +{column}, NULL)"

    def _is_due(self, shape: Shape, cutoff: int) -> str:
        if self._unit != "iso":
            return f"{self._stamp(shape, cutoff)} <= {in_unit(cutoff, self._unit or '')}"
        # SQLite's own parser is quick, but lax and coarse. It decides what is plain and clear.
        column, margin = quoted(self._anchor(shape)), 10**6 if shape.tz in ("UTC", None) else 10**11
        lag = machine_lag(cutoff) * 10**6 if shape.tz is None else 0
        early, late = (in_unit(cutoff + step, "julian") for step in (-margin - lag, margin))
        is_bare_date = f"(instr({column}, ':') = 0)"
        day = f"substr({column}, 1, 10)"
        real_day = f"{column} GLOB '????-??-[012][0-8]*' OR date({day}, '+0 days') = {day}"
        return (
            f"coalesce(CASE WHEN +{column} BETWEEN '1975-01-03' AND '2199-12' AND ({real_day})"
            f" THEN CASE WHEN julianday({column}) + {is_bare_date} < {early} THEN 1"
            f" WHEN julianday({column}) > {late} THEN 0 END END,"
            f" {self._stamp(shape, cutoff)} <= {cutoff})"
        )

    def _size(self) -> str:
        return " + ".join(f"coalesce(length({quoted(name)}), 0)" for name in self._columns[:500])

    def _id_columns(self, table: str) -> str:
        return listed(self._id, table)

    def _id_of(self, found: Sequence[Any]) -> list[Any]:
        return list(map(_to_json, found))

    def _bind(self, id: Any) -> tuple[Any, ...]:
        return tuple(map(_from_json, id))

    def _whole_row(self) -> str:
        return listed([*self._id, *self._columns])

    def _row_of(self, found: Any) -> Row:
        values, width = list(map(_to_json, found)), len(self._id)
        content = dict(zip(self._columns, values[width:], strict=True))
        return self._row(values[:width], content, self._primary)

    def _found_nowhere(self, rows: Sequence[Row]) -> Iterator[Row]:
        """By content, as `VACUUM` gives new rowids to a table that has no primary key."""
        column = self.created or self.updated or ""
        for start in range(0, len(rows), MOST_IDS):
            some = rows[start : start + MOST_IDS]
            times = self._bind(row.content.get(column) for row in some)
            alike = self._rows(Sql(f"{quoted(column)} IN ({','.join('?' * len(some))})", times))
            contents = {json.dumps(row.content) for row in alike}
            yield from (row for row in some if json.dumps(row.content) not in contents)

    def _is_there(self, row: Row) -> bool:
        if not self._reuses_ids:
            same = " AND ".join(f"{quoted(name)} IS ?" for name in self._primary)
            return bool(
                self._select("1", Sql(same, self._bind(row.content[c] for c in self._primary)))
            )
        # SQLite gives the rowid of a removed row to a new one, which differs in time and content.
        for found in self._rows(self._among([row.id])):
            changed = {
                name for name, value in row.content.items() if found.content.get(name) != value
            }
            return not (self.created in changed and changed - {self.created, self.updated})
        return False


def _time(text: str, zone: str) -> int | None:
    return parse_iso(text, zone_named(zone) if zone else None)


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return {"real": str(value)} if isinstance(value, float) and math.isinf(value) else value


def _from_json(value: Any) -> Any:
    match value:
        case {"base64": str(text)}:
            return base64.b64decode(text)
        case {"real": str(text)}:
            return float(text)
        case _:
            return value
