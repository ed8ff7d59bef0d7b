"""A table in a host's own PostgreSQL database."""

import importlib.util
import json
import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Literal

from ...messages import InvalidValue, SourceError, checks
from ...messages.instants import from_us
from ..contract import LAST_US
from .shape import Row, Shape
from .sql import Refusal, Sql, SqlTable, quoted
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
        self._settings += (dsn, self._table)
        self._types: dict[str, str] = {}

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        with self._using():
            return self._absent(rows)

    @contextmanager
    def _connected(self) -> Generator[None]:
        import psycopg

        try:
            if self._connection is None:
                self._connection = psycopg.connect(
                    self._dsn,
                    autocommit=True,
                    connect_timeout=5,
                    prepare_threshold=None,
                    client_encoding="utf8",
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
        if self._connection.info.transaction_status:
            return self._execute(sql).fetchall()
        with self._transaction():
            return self._execute(sql).fetchall()

    @contextmanager
    def _transaction(self, level: str = "READ COMMITTED") -> Generator[None]:
        """The limits are local, as behind a pooler the session is the host's too."""
        with self._connection.transaction():
            self._connection.execute(
                f"SET TRANSACTION ISOLATION LEVEL {level};"
                " SET LOCAL lock_timeout = '2s'; SET LOCAL statement_timeout = '30s'"
            )
            yield

    def _execute(self, sql: Sql) -> Any:
        """Takes `?` and `%s` for parameters, and any other `%` as itself."""
        text = _TOKENS.sub(
            lambda m: "%s" if m[0] in ("?", "%s") else m[0].replace("%", "%%"), sql.text
        )
        return self._connection.execute(text, sql.parameters)

    @contextmanager
    def _deleting(self, shape: Shape) -> Generator[None]:
        from psycopg import IntegrityError, errors

        raced = (errors.SerializationFailure, errors.DeadlockDetected)
        try:
            # PostgreSQL checks a row that changed under a DELETE again, but not a subquery's rows.
            with self._transaction("REPEATABLE READ" if self._key else "READ COMMITTED"):
                # It holds rows while it waits for one, so it soon gives way. SKIP LOCKED would
                # need the right to UPDATE.
                self._connection.execute(
                    f"LOCK {self._table} IN ROW EXCLUSIVE MODE; SET LOCAL lock_timeout = '40ms'"
                )
                try:
                    yield
                except errors.LockNotAvailable as error:
                    raise Refusal(waited=True) from error
        except (IntegrityError, errors.RaiseException, *raced) as error:
            raise Refusal from error

    def _is_numeric(self, shape: Shape) -> bool:
        return self._types[self._anchor(shape)] in _NUMBERS and self._unit not in (None, "iso")

    def _stamp(self, shape: Shape) -> str:
        name = self._anchor(shape)
        column, kind, zone = quoted(name), self._types[name], shape.tz.replace("'", "''")
        local = f"{column}::timestamp AT TIME ZONE '{zone}'"
        if kind.startswith(("timestamp", "date")):
            plausible = f"{column} BETWEEN '{from_us(FIRST_US)}' AND '{from_us(LAST_US)}'"
            return f"CASE WHEN {plausible} THEN {column if 'with ' in kind else local} END"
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

    def _whole_row(self) -> str:
        return f"{self._id_as_text()}, to_jsonb({self._table}.*)::text"

    def _row_of(self, found: Any) -> Row:
        return self._row(found[0], json.loads(found[1], parse_float=_exactly), self._id)


def _exactly(number: str) -> float | str:
    """A `numeric` that no float can hold stays text."""
    return float(number) if Decimal(repr(float(number))) == Decimal(number) else number
