"""What is known of a few entries besides their content. A queue that has none pays nothing."""

import json
from collections.abc import Mapping, Sequence
from sqlite3 import Connection
from typing import Literal, NamedTuple

from .entries import LISTED
from .queries import array

Column = Literal["untried", "ended", "cancelled_under", "error", "progress", "result"]


class Marks(NamedTuple):
    """Of one key's entries. See `backlog_model`."""

    ended: list[int]
    cancelled_under: set[int]


# The first part is worked out once, and spares a search for each key.
_OF_KEYS = f"EXISTS (SELECT 1 FROM notes WHERE queue = :queue) AND {LISTED}"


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


def marks(connection: Connection, queue: str, keys: Sequence[str]) -> dict[str, Marks]:
    """For those of the keys that have any note."""
    sql = "SELECT json_group_array(json_array(key, position, ended, cancelled_under)) FROM notes"
    found: dict[str, Marks] = {}
    bound = {"queue": queue, "keys": json.dumps(keys)}
    for key, position, ended, fence in array(connection, f"{sql} WHERE {_OF_KEYS}", bound):
        of_key = found.setdefault(key, Marks([], set()))
        of_key.ended.extend([position] if ended else [])
        of_key.cancelled_under.add(fence)
    return found


def progress(connection: Connection, queue: str, keys: Sequence[str]) -> dict[str, dict[int, str]]:
    sql = "SELECT json_group_array(json_array(key, position, progress)) FROM notes"
    found: dict[str, dict[int, str]] = {}
    bound = {"queue": queue, "keys": json.dumps(keys)}
    for key, position, text in array(
        connection, f"{sql} WHERE {_OF_KEYS} AND progress NOT NULL", bound
    ):
        found.setdefault(key, {})[position] = text
    return found
