"""A table in a host's own PostgreSQL database."""

import importlib.util
import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from ...messages import InvalidValue, SourceError, checks
from ...messages.instants import from_us
from ..contract import LAST_US
from .shape import Row, Shape
from .sql import Protected, Sql, SqlTable, quoted
from .stamps import FIRST_US, ISO_DATE, ISO_TIME, ISO_ZONE, in_unit

_COLUMNS = """
SELECT attname, format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL),
       array_position(indkey::int2[], attnum)
FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped ORDER BY 3, attnum
"""
_NUMBERS = ("smallint", "integer", "bigint", "numeric", "real", "double precision")
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|\?|%s|%""")


class PostgresTable(SqlTable):
    """Like `SqliteTable`, for a table with a primary key. Native time columns need no `unit`."""

    local = False

    def __init__(
        self,
        dsn: str,
        table: str,
        *,
        schema: str | None = None,
        created: str | None = None,
        updated: str | None = None,
        unit: Literal["iso", "s", "ms", "us", "ns", "julian"] | None = None,
        key: str | Sequence[str] = (),
        version: str | None = None,
    ) -> None:
        super().__init__(table, created, updated, unit, key, version)
        if importlib.util.find_spec("psycopg") is None:
            raise InvalidValue("PostgresTable needs psycopg: pip install 'tickwright[postgres]'")
        from psycopg import ProgrammingError, conninfo

        try:
            parts = conninfo.conninfo_to_dict(checks.instance("dsn", dsn, str))
        except ProgrammingError:  # its text may hold a piece of the password
            raise InvalidValue("dsn is no PostgreSQL URL or connection string") from None
        if "@" in f"{parts.get('host')}{parts.get('port')}{parts.get('dbname')}":
            raise InvalidValue("dsn can't be read. In a password, write @ and / as %40 and %2F")
        if schema is not None:
            self._table = f"{quoted(checks.name('schema', schema))}.{self._table}"
        self._dsn = dsn
        self._server = "PostgreSQL at {}:{}/{}".format(
            *(parts.get(p, "") for p in ("host", "port", "dbname"))
        )
        self.identity = f"{self._server}: {self._table}"
        self._connection: Any = None
        self._types: dict[str, str] = {}

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        with self._using():
            there: set[tuple[str, ...]] = set()
            for start in range(0, len(rows), 250):
                ids = [row.id for row in rows[start : start + 250]]
                there.update(map(tuple, self._ids(self._among(ids))))
            return [row for row in rows if tuple(row.id) not in there]

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    @contextmanager
    def _connected(self) -> Generator[None]:
        import psycopg

        try:
            if self._connection is None:
                self._connection = psycopg.connect(
                    self._dsn, autocommit=True, connect_timeout=5, prepare_threshold=None
                )
                self._describe()
            yield
        except psycopg.Error as error:
            raise SourceError(f"{self.identity}: {error}") from error

    def _describe(self) -> None:
        columns = self._query(Sql(_COLUMNS, (self._table,)))
        self._types = {name: kind for name, kind, _ in columns}
        self._check_columns(list(self._types), self._server)
        self._id = [name for name, _, place in columns if place is not None]
        if not self._id:
            raise SourceError(f"{self.identity} has no primary key, which the cursor needs")

    def _query(self, sql: Sql) -> list[Any]:
        return self._execute(sql).fetchall()

    def _execute(self, sql: Sql) -> Any:
        """Takes `?` and `%s` for parameters, and any other `%` as itself."""
        text = _TOKENS.sub(
            lambda m: "%s" if m[0] in ("?", "%s") else m[0].replace("%", "%%"), sql.text
        )
        return self._connection.execute(text, sql.parameters)

    def _delete(self, shape: Shape, where: Sql, deciders: Sql | None) -> tuple[int, int]:
        from psycopg import IntegrityError, errors

        # PostgreSQL checks a row that changed under a DELETE again, but not a subquery's rows.
        level = "REPEATABLE READ" if deciders else "READ COMMITTED"
        try:
            with self._connection.transaction():
                self._connection.execute(
                    f"SET TRANSACTION ISOLATION LEVEL {level};"
                    " SET LOCAL lock_timeout = '2s'; SET LOCAL statement_timeout = '30s'"
                )
                keys = deciders and self._select("count(*)", deciders)[0][0]
                delete = Sql(f"DELETE FROM {self._table} WHERE {where.text}", where.parameters)
                rows = self._execute(delete).rowcount
        except (IntegrityError, errors.RaiseException) as error:
            raise Protected from error
        return rows if keys is None else keys, rows

    def _is_numeric(self, shape: Shape) -> bool:
        return self._types[self._anchor(shape)] in _NUMBERS and self._unit not in (None, "iso")

    def _stamp(self, shape: Shape) -> str:
        name = self._anchor(shape)
        column, kind, zone = quoted(name), self._types[name], shape.tz.replace("'", "''")
        local = f"{column}::timestamp AT TIME ZONE '{zone}'"
        if kind.startswith(("timestamp", "date")):
            return f"CASE WHEN isfinite({column}) THEN {column if 'with ' in kind else local} END"
        if self._unit is None:
            raise SourceError(f"column {name!r} of {self.identity} is {kind}, so it needs unit=")
        if self._is_numeric(shape):
            first, last = (in_unit(unix_us, self._unit) for unix_us in (FIRST_US, LAST_US))
            return f"CASE WHEN {column} BETWEEN {first} AND {last} THEN {column} END"
        if self._unit != "iso" or kind not in ("text", "character varying"):
            return "NULL::timestamptz"
        # A cast that fails ends the statement, so the text is checked first, down to the day.
        day = f"substr({column}, 9, 2)::int"
        real = f"extract(day FROM (left({column}, 8) || '01')::date + {day} - 1) = {day}"
        return (
            f"CASE WHEN {column} !~ '^{ISO_DATE}({ISO_TIME}({ISO_ZONE})?)?$' THEN NULL"
            f" WHEN left({column}, 4)::int NOT BETWEEN 1975 AND 2199 THEN NULL"
            f" WHEN NOT {real} THEN NULL"
            f" WHEN {column} ~ '{ISO_TIME}{ISO_ZONE}$' THEN {column}::timestamptz ELSE {local} END"
        )

    def _is_due(self, shape: Shape, cutoff: int) -> str:
        bound = (
            in_unit(cutoff, self._unit or "") if self._is_numeric(shape) else f"'{from_us(cutoff)}'"
        )
        return f"(({self._stamp(shape)}) <= {bound})::int"

    def _sample(self, column: str) -> str:
        return f"to_jsonb({column})"

    def _size(self) -> str:
        sizes = (f"coalesce(pg_column_size({quoted(name)}), 0)::bigint" for name in self._types)
        return " + ".join(sizes)

    def _id_as_text(self) -> str:
        return f"ARRAY[{', '.join(f'{quoted(name)}::text' for name in self._id)}] AS tickwright_id"

    def _ids(self, where: Sql, rest: str = "") -> list[Any]:
        return [id for (id,) in self._select(self._id_as_text(), where, rest)]

    def _bind(self, id: Any) -> tuple[Any, ...]:
        return tuple(id)  # psycopg sends text untyped, and the server reads it as the column's type

    def _rows(self, where: Sql) -> list[Row]:
        found = self._select(f"{self._id_as_text()}, to_jsonb({self._table}.*)", where)
        return [self._row(id, content, self._id) for id, content in found]
