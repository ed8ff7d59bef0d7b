"""What the statements of several tables have in common.

sqlite3 gives up the GIL at each row, and beside a busy thread gets it back only 5 ms later. So
statements work on whole sets: rows go in as one JSON array or list of values, and come out as one
JSON array.
"""

import contextlib
import json
from sqlite3 import Connection, OperationalError
from typing import Any

from ..contract.scope import Scope
from ..contract.steps import ROW_BYTES, STEP_BYTES

Bound = dict[str, Any]  # a statement's named parameters

SMALL = 3072  # bytes: as many rows of that size as a claim takes keys make `CLAIM_BYTES`

_OVERFLOW = "abs(size - size - 9223372036854775807 - 1)"


def value(connection: Connection, sql: str, parameters: Any = ()) -> Any:
    """The first column of the only row, or None."""
    rows = connection.execute(sql, parameters).fetchall()
    return rows[0][0] if rows else None


def array(connection: Connection, sql: str, parameters: Any = ()) -> list[Any]:
    """The result of a query for one `json_group_array`."""
    return json.loads(value(connection, sql, parameters))


def bytes_of(column: str) -> str:
    return f"length(CAST({column} AS BLOB))"


def if_small(connection: Connection, column: str, rows: str, bound: Bound) -> list[Any] | None:
    """That column of the query `rows`, or None if one of them has a `size` above `SMALL`.

    It ends at the first such row. SQL has no way to break off but an error, so it has one.
    """
    sql = f"SELECT json_group_array(iif(size > {SMALL}, {_OVERFLOW}, {column})) FROM ({rows})"
    try:
        return array(connection, sql, bound)
    except OperationalError as error:
        if "integer overflow" not in str(error):
            raise
        return None


def fitting(connection: Connection, sizes: str, bound: Bound, room: int = STEP_BYTES) -> int | None:
    """How many rows of the query `sizes` make one step, or None if all do.

    The query has a column `size` and a LIMIT. No more of it is read than fits.
    """
    sql = f"""
        SELECT max(number - 1, 1) FROM (
            SELECT count(*) OVER so_far AS number, sum(size + {ROW_BYTES}) OVER so_far AS weight
            FROM ({sizes}) WINDOW so_far AS (ROWS UNBOUNDED PRECEDING))
        WHERE weight > {room} LIMIT 1
    """
    return value(connection, sql, bound)


def one_step(connection: Connection, sql: str, bound: Bound) -> list[Any]:
    """The first rows of a query, as many as make a step."""
    rows: list[Any] = []
    room = STEP_BYTES
    with contextlib.closing(connection.execute(sql, bound)) as cursor:
        while room > 0 and (row := cursor.fetchone()):
            rows.append(row)
            room -= ROW_BYTES + sum(len(field) for field in row if type(field) is str)
    return rows


def queues_in(table: str) -> str:
    """A query that hops from each queue of the table to the next, and reads nothing between."""
    return f"""
        WITH RECURSIVE hops (name) AS (
            SELECT min(queue) FROM {table} UNION ALL
            SELECT (SELECT min(queue) FROM {table} WHERE queue > hops.name) FROM hops
            WHERE name IS NOT NULL)
        SELECT name FROM hops WHERE name IS NOT NULL
    """


def within(scope: Scope) -> tuple[str, Bound]:
    """A condition on `queue` and `key`, and its parameters."""
    terms = [] if scope.queue is None else ["queue = :queue"]
    if scope.key is not None:
        terms.append("key = :key")
    elif scope.tenant is not None:
        terms.append("key >= :tenant || char(9) AND key < :tenant || char(10)")
    return " AND ".join(terms) or "1", scope._asdict()
