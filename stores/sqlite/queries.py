"""For statements in SQLite's own words."""

import json
import sqlite3
from sqlite3 import Connection
from typing import Any

SMALL = 3072  # bytes: as many rows of that size as a claim takes keys make `CLAIM_BYTES`


def value(connection: Connection, sql: str, parameters: Any = ()) -> Any:
    """The first column of the only row, or None."""
    rows = connection.execute(sql, parameters).fetchall()
    return rows[0][0] if rows else None


def array(connection: Connection, sql: str, parameters: Any = ()) -> list[Any]:
    """The result of a query for one `json_group_array`."""
    return json.loads(value(connection, sql, parameters))


def run_script(connection: Connection, script: str) -> None:
    """One statement at a time, because `executescript` would commit the transaction."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            connection.execute(statement)
            statement = ""
