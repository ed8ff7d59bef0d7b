"""A table in a host's own PostgreSQL database."""

import functools
import importlib.util
import json
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Literal

from ...messages import InvalidValue, SourceError, checks
from ...messages.instants import from_us
from ..contract.timers import LAST_US
from ..dsn import parse_dsn
from ..rules.cron import is_zone
from .references import ForeignKey, Guards
from .rows import Refusal
from .shape import Row, Shape
from .sql import SqlTable
from .stamps import FIRST_US, LOCAL_PART, OFFSET_PART, SPELLING, in_unit, machine_lag
from .statements import Sql, quoted

# Past `indnkeyatts` come the columns that the key only INCLUDEs.
_COLUMNS = """
SELECT attname,
       CASE WHEN typcategory = 'S' THEN 'text'
            ELSE format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL) END,
       array_position((indkey::int2[])[0:indnkeyatts - 1], attnum)
FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped ORDER BY 3, attnum
"""
_NAMES = """ARRAY(
    SELECT attname::text FROM unnest({1}) WITH ORDINALITY AS key (number, place)
    JOIN pg_attribute ON attrelid = {0} AND attnum = number ORDER BY place)"""
_COLLATIONS = _NAMES.replace("attname::text", "attcollation")
# A join tells what a key keeps unless rows are hidden, collations differ, or a table inherits rows.
_FOREIGN_KEYS = f"""
SELECT format('the constraint %I of %s', conname, conrelid::regclass),
       conrelid::regclass::text, {_NAMES.format("conrelid", "conkey")},
       confrelid::regclass::text, {_NAMES.format("confrelid", "confkey")}, confdeltype = 'c',
       has_table_privilege(conrelid, 'SELECT') AND NOT row_security_active(conrelid)
       AND has_schema_privilege(connamespace, 'USAGE')
       AND {_COLLATIONS.format("conrelid", "conkey")} = {_COLLATIONS.format("confrelid", "confkey")}
       AND (SELECT relkind = 'p' OR NOT relhassubclass FROM pg_class WHERE oid = conrelid)
FROM pg_constraint WHERE contype = 'f' AND confdeltype IN ('a', 'r', 'c') AND conparentid = 0
"""
_TRIGGERED = (
    "SELECT tgrelid::regclass::text FROM pg_trigger WHERE NOT tgisinternal AND tgtype & 8 > 0"
)
# The application's role may have another zone than ours.
_ZONES = """
SELECT DISTINCT substr(setting, 10) FROM pg_db_role_setting, unnest(setconfig) AS setting
WHERE setting ILIKE 'timezone=%'
AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
"""
_OWN_FUNCTIONS = """
SELECT 1 FROM pg_proc WHERE pronamespace != 'pg_catalog'::regnamespace AND (proname = ANY(?)
    OR provolatile != 'i' AND oid IN (SELECT oprcode FROM pg_operator WHERE oprname = ANY(?)))
"""
_BLIND = (
    "Rows that should stay could then be removed, so none is. "
    "Use a role that sees all rows, such as one with BYPASSRLS"
)
_NUMBERS = ("smallint", "integer", "bigint", "numeric", "real", "double precision")
_INERT = r"""'[^']*'|"[^"]*"|--.*|/\*(?s:.*?)\*/"""  # literals, names and comments
_TOKENS = re.compile(rf"{_INERT}|\?\??|%s|%")
_WORDS = re.compile(rf"{_INERT}|\w+|[-+*/<>=~!@#%^&|`?]+|[.(]")


class PostgresTable(SqlTable):
    """One of your PostgreSQL tables, as the source of a `Shape`. It needs a primary key.

    `created`, `updated`, `key` and `version` are those of `SqliteTable`.

    Args:
        dsn: A URL, or libpq's "name=value" pairs.
        table: The table's name.
        schema: It may also stand before the table's name, or in the URL as `?schema=`.
        unit: How the columns hold a time. Native time columns need none.

    Raises:
        InvalidValue: The `postgres` extra is not installed.
    """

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
        self._dsn, url_schema, self._server, _ = parse_dsn(checks.instance("dsn", dsn, str))
        if schema is None and "." not in table:
            schema = url_schema
        if schema is not None:
            self._table = f"{quoted(checks.name('schema', schema))}.{self._table}"
        self.identity = f"{self._server}: {self._table}"
        self._settings += (dsn, self._table)
        self._types: dict[str, str] = {}
        self._zones: list[str] = []  # that the database or one of its roles is set to
        self._partly_hidden = False  # the table itself, by row-level security
        self._sees_all = False  # or else a query fails

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Those `rows` that are no longer there."""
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
        except (psycopg.Error, OSError) as error:
            advice = f". {_BLIND}" if "row-level security" in str(error) else ""
            raise SourceError(f"{self.identity}: {error}{advice}") from error

    def _describe(self) -> None:
        columns = self._query(Sql(_COLUMNS, (self._table,)))
        if not columns and "." in self._name and self._table == quoted(self._name):
            qualified = ".".join(quoted(part.strip('"')) for part in self._name.split(".", 1))
            if columns := self._query(Sql(_COLUMNS, (qualified,))):
                self._table = qualified
        self._types = {name: kind for name, kind, _ in columns}
        self._check_columns(list(self._types), self._server)
        self._id = [name for name, _, place in columns if place is not None]
        if not self._id:
            raise SourceError(f"{self.identity} has no primary key, which the cursor needs")
        about = "SELECT oid::regclass::text, row_security_active(oid) FROM to_regclass(?) AS oid"
        ((name, self._partly_hidden),) = self._query(Sql(about, (self._table,)))
        self._zones = [zone for (zone,) in self._query(Sql(_ZONES)) if is_zone(zone)]
        keys = [ForeignKey(*row) for row in self._query(Sql(_FOREIGN_KEYS))]
        self._guards = Guards.of(name, keys, [table for (table,) in self._query(Sql(_TRIGGERED))])

    def _require_full_view(self, shape: Shape) -> None:
        """Under row-level security a subquery would silently find nothing, and keep nothing."""
        self._sees_all = shape.keep is not None and not self._partly_hidden
        if self._partly_hidden and (self._key or (shape.keep and self._may_query(shape.keep[0]))):
            raise SourceError(
                f"{self.identity} is under row-level security, which may hide rows that "
                f"{'hold newer versions' if self._key else 'keep depends on'}. {_BLIND}"
            )

    def _may_query(self, condition: str) -> bool:
        """Whether it may look beyond its own row, as far as its words tell."""
        words = [word for word in _WORDS.findall(condition) if not word.startswith(("--", "/*"))]
        if any(word.lower() in ("select", "table") or "_to_xml" in word.lower() for word in words):
            return True
        names = ["", *(word[1:-1] if word[0] == '"' else word.lower() for word in words), ""]
        calls = [
            name
            for before, name, after in zip(names, names[1:], names[2:], strict=False)
            if after == "(" or (before == "." and name not in self._types)  # `t.f` means `f(t)`
        ]
        return bool(self._query(Sql(_OWN_FUNCTIONS, (calls, words))))

    def _query(self, sql: Sql) -> list[Any]:
        if self._connection.info.transaction_status:
            return self._execute(sql).fetchall()
        with self._transaction():
            if self._sees_all:  # not in a removal, whose triggers may rightly be under policies
                self._connection.execute("SET LOCAL row_security = off")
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
        """Takes `?` and `%s` for parameters, `??` for `?`, and any other `%` as itself."""
        marks = {"?": "%s", "%s": "%s", "??": "?"}
        text = _TOKENS.sub(lambda token: marks.get(token[0], token[0].replace("%", "%%")), sql.text)
        return self._connection.execute(text, sql.parameters)

    def _condition(self, keep: Sql) -> str:
        """Where there are no parameters, `?` can only be one of jsonb's operators."""
        if not keep.parameters:
            return _TOKENS.sub(lambda token: "??" if token[0] == "?" else token[0], keep.text)
        marks = sum(token in ("?", "%s") for token in _TOKENS.findall(keep.text))
        if marks != len(keep.parameters):
            raise SourceError(
                f"keep has {marks} placeholders and {len(keep.parameters)} parameters. "
                "Beside parameters, write jsonb's operator ? as ??"
            )
        return keep.text

    def _truth(self, condition: Sql) -> Sql:
        return Sql(f"({condition.text} AND TRUE)::int", condition.parameters)

    @contextmanager
    def _deleting(self, shape: Shape) -> Generator[None]:
        from psycopg import IntegrityError, errors

        raced = (errors.SerializationFailure, errors.DeadlockDetected)
        try:
            # PostgreSQL checks a row that changed under a DELETE again, but not a subquery's rows,
            # nor those that a cascade takes.
            looks_further = self._key or self._guards.returning
            with self._transaction("REPEATABLE READ" if looks_further else "READ COMMITTED"):
                # It holds rows while it waits for one, so it soon gives way. SKIP LOCKED would
                # need the right to UPDATE.
                self._connection.execute(
                    f"LOCK {self._table} IN ROW EXCLUSIVE MODE; SET LOCAL lock_timeout = '40ms'"
                )
                try:
                    yield
                except errors.LockNotAvailable as error:
                    raise Refusal(waited=True) from error
        except raced as error:
            raise Refusal from error
        except (IntegrityError, errors.RaiseException) as error:
            told = error.diag
            reason = f"a trigger or constraint that says: {told.message_primary}"
            if told.constraint_name:
                reason = f"the constraint {told.constraint_name} of {told.table_name}"
            raise Refusal(reason) from error

    def _is_numeric(self, shape: Shape) -> bool:
        return self._types[self._anchor(shape)] in _NUMBERS and self._unit not in (None, "iso")

    def _placed(self, shape: Shape, cutoff: int, local: str) -> str:
        """The instant of a `timestamp`."""
        if shape.tz is not None:
            return _in_zone(local, shape.tz)
        on_machine = f"{_in_zone(local, 'UTC')} + interval '{machine_lag(cutoff)} s'"
        readings = [on_machine, f"{local}::timestamptz", *(_in_zone(local, z) for z in self._zones)]
        return f"greatest({', '.join(readings)})"

    def _stamp(self, shape: Shape, cutoff: int) -> str:
        name = self._anchor(shape)
        column, kind = quoted(name), self._types[name]
        placed = functools.partial(self._placed, shape, cutoff)
        local = placed(f"({column} + 1)::timestamp" if kind == "date" else column)
        if kind.startswith(("timestamp", "date")):
            plausible = f"{column} BETWEEN '{from_us(FIRST_US)}' AND '{from_us(LAST_US)}'"
            return f"CASE WHEN {plausible} THEN {column if 'with ' in kind else local} END"
        if self._unit is None:
            raise SourceError(f"column {name!r} of {self.identity} is {kind}, so it needs unit=")
        if self._is_numeric(shape):
            first, last = (in_unit(unix_us, self._unit) for unix_us in (FIRST_US, LAST_US))
            return f"CASE WHEN {column} BETWEEN {first} AND {last} THEN {column} END"
        if self._unit != "iso" or kind != "text":
            return "NULL::timestamptz"
        return _instant_of_text(f"btrim({column}::text)", placed)

    def _is_due(self, shape: Shape, cutoff: int) -> str:
        bound = (
            in_unit(cutoff, self._unit or "") if self._is_numeric(shape) else f"'{from_us(cutoff)}'"
        )
        return f"(({self._stamp(shape, cutoff)}) <= {bound})::int"

    def _sample(self, column: str) -> str:
        return f"to_jsonb({column})"

    def _size(self) -> str:
        sizes = (f"coalesce(pg_column_size({quoted(name)}), 0)::bigint" for name in self._types)
        return " + ".join(sizes)

    def _id_columns(self, table: str) -> str:
        """Under other names, or ORDER BY would take the text for the column."""
        names = enumerate(map(quoted, self._id))
        return ", ".join(f"{table}.{name}::text AS tickwright_id_{n}" for n, name in names)

    def _id_of(self, found: Sequence[Any]) -> list[Any]:
        return list(found)

    def _bind(self, id: Any) -> tuple[Any, ...]:
        return tuple(id)  # psycopg sends text untyped, and the server reads it as the column's type

    def _whole_row(self) -> str:
        return f"{self._id_columns(self._table)}, to_jsonb({self._table}.*)::text"

    def _row_of(self, found: Any) -> Row:
        return self._row(list(found[:-1]), json.loads(found[-1], parse_float=_exactly), self._id)


def _in_zone(local: str, zone: str) -> str:
    # Without the colon, a name such as CET is taken for a fixed offset, with no summer time.
    name = (":" * (zone != "UTC") + zone).replace("'", "''")
    return f"({local} AT TIME ZONE '{name}')"


def _instant_of_text(text: str, placed: Callable[[str], str]) -> str:
    """`parse_iso` in SQL. A cast that fails ends the statement, so the text is checked first."""
    day, month = f"substr({text}, 9, 2)::int", f"translate(left({text}, 8), '/', '-')"
    local = f"translate(substring({text} FROM '{LOCAL_PART}'), '/,Tt', '-.  ')"
    offset = f"coalesce(substring({text} FROM '{OFFSET_PART}'), 'Z')"
    return (
        f"CASE WHEN {text} !~ '^{SPELLING}$' THEN NULL"
        f" WHEN left({text}, 4)::int NOT BETWEEN 1975 AND 2199 THEN NULL"
        f" WHEN extract(day FROM ({month} || '01')::date + {day} - 1) != {day} THEN NULL"
        f" WHEN length({text}) = 10 THEN {placed(f'({local}::date + 1)::timestamp')}"
        f" WHEN {text} ~ '{LOCAL_PART}$' THEN {placed(f'{local}::timestamp')}"
        f" ELSE ({local} || {offset})::timestamptz END"
    )


def _exactly(number: str) -> float | str:
    """A `numeric` that no float can hold stays text."""
    return float(number) if Decimal(repr(float(number))) == Decimal(number) else number
