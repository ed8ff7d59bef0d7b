"""What is known of a few entries besides their content. A queue that has none pays nothing."""

import json
from collections.abc import Iterable, Mapping
from sqlite3 import Connection
from typing import Any, Literal, NamedTuple

from .entries import LISTED
from .queries import array, value

Column = Literal["untried", "ended", "cancelled_under", "error", "progress", "result"]


class Marks(NamedTuple):
    """Of one key's entries. See `backlog_model`."""

    ended: list[int]
    cancelled_under: set[int]


def write(connection: Connection, column: Column, values: Mapping[int, object]) -> None:
    """By position. An entry that is gone gets none."""
    if values:
        connection.execute(
            f"INSERT INTO notes (position, queue, key, {column})"
            " SELECT position, queue, e.key, given.value FROM json_each(?) AS given"
            " CROSS JOIN entries AS e ON position = CAST(given.key AS INTEGER) WHERE 1"
            f" ON CONFLICT DO UPDATE SET {column} = excluded.{column}",
            (json.dumps(values),),
        )


def marks(connection: Connection, queue: str, keys: Iterable[str]) -> dict[str, Marks]:
    """For those of the keys that have any note."""
    found: dict[str, Marks] = {}
    for key, position, ended, fence in _read(connection, queue, keys, "ended, cancelled_under"):
        of_key = found.setdefault(key, Marks([], set()))
        of_key.ended.extend([position] if ended else [])
        of_key.cancelled_under.add(fence)
    return found


def progress(connection: Connection, queue: str, keys: Iterable[str]) -> dict[str, dict[int, str]]:
    found: dict[str, dict[int, str]] = {}
    for key, position, text in _read(connection, queue, keys, "progress"):
        if text is not None:
            found.setdefault(key, {})[position] = text
    return found


def _read(connection: Connection, queue: str, keys: Iterable[str], columns: str) -> list[Any]:
    if not value(connection, "SELECT 1 FROM notes WHERE queue = ? LIMIT 1", (queue,)):
        return []
    sql = f"SELECT json_group_array(json_array(key, position, {columns})) FROM notes WHERE {LISTED}"
    return array(connection, sql, {"queue": queue, "keys": json.dumps(list(keys))})
