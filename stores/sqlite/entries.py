"""How entries leave their key: done, dead or cancelled. Each function runs inside a transaction."""

import json
from collections.abc import Mapping, Sequence
from sqlite3 import Connection

from ..contract.store import PRIORITY_LOOKAHEAD
from ..contract.tasks import MINUTE_US, State
from .queries import array, value

WITH_ID = "iif(substr(body, 1, 1) = char(9), printf('%x-0', position) || body, body)"
ID = (
    "iif(substr(body, 1, 1) = char(9), printf('%x-0', position),"
    " CAST(substr(body, 1, instr(body, char(9)) - 1) AS TEXT))"
)
LISTED = "queue = :queue AND key IN (SELECT value FROM json_each(:keys))"
_CHOSEN = "position IN (SELECT value FROM json_each(:positions))"

# The key's batch is done with, and it has more: it goes to the back of its priority.
_NEXT_BATCH = f"""
UPDATE keys SET size = size - held, singly = max(singly - held, 0),
    attempt = singly > held AND NOT EXISTS (SELECT 1 FROM notes WHERE untried AND position = (
        SELECT min(position) FROM entries WHERE queue = keys.queue AND key = keys.key)),
    held = 0, crashed = 0, fence = NULL, until = NULL, since = :now, turn = :turn,
    priority = coalesce((SELECT max(priority) FROM (
        SELECT priority FROM entries WHERE queue = keys.queue AND key = keys.key
        ORDER BY position LIMIT {PRIORITY_LOOKAHEAD})), 0)
WHERE {LISTED}
"""
_KEEP = f"""
REPLACE INTO kept
SELECT e.queue, e.key, {ID}, :until, :state, e.priority, set_at, due_at,
       coalesce(:attempts, attempt), progress, result, {WITH_ID}
FROM entries AS e CROSS JOIN keys USING (queue, key) LEFT JOIN notes USING (position)
WHERE {_CHOSEN}
"""
_BURY = f"""
INSERT INTO dead (queue, key, priority, set_at, due_at, died_at, attempts, error, body)
SELECT queue, key, e.priority, set_at, due_at, :now, attempt, :error, {WITH_ID}
FROM entries AS e JOIN keys USING (queue, key) WHERE {_CHOSEN} ORDER BY position
"""
_COUNT = """
INSERT INTO history (queue, minute, done, failed, dead)
VALUES (:queue, :minute, :done, :failed, :dead)
ON CONFLICT DO UPDATE SET done = done + :done, failed = failed + :failed, dead = dead + :dead
"""


def first_positions(connection: Connection, queue: str, key: str, count: int) -> list[int]:
    some = "SELECT position FROM entries WHERE queue = ? AND key = ? ORDER BY position LIMIT ?"
    return array(
        connection, f"SELECT json_group_array(position) FROM ({some})", (queue, key, count)
    )


def keep(
    connection: Connection,
    positions: Sequence[int],
    state: State,
    until: int,
    attempts: int | None = None,
) -> None:
    bound = {"until": until, "state": state.value, "attempts": attempts}
    connection.execute(_KEEP, bound | {"positions": json.dumps(positions)})


def bury(connection: Connection, now: int, positions: Sequence[int], error: str) -> None:
    connection.execute(_BURY, {"now": now, "error": error, "positions": json.dumps(positions)})


def delete(connection: Connection, positions: Sequence[int], *, noted: bool = True) -> None:
    """Their keys have yet to be told. Without `noted`, they are known to have no notes."""
    for table in ("entries", "notes") if noted else ("entries",):
        sql = f"DELETE FROM {table} WHERE {_CHOSEN}"
        connection.execute(sql, {"positions": json.dumps(positions)})


def shorten_batch(connection: Connection, queue: str, key: str, by: int) -> None:
    connection.execute(
        "UPDATE keys SET size = size - :n, held = held - :n, singly = max(singly - :n, 0)"
        " WHERE queue = :queue AND key = :key",
        {"queue": queue, "key": key, "n": by},
    )


def end_batches(connection: Connection, now: int, queue: str, keys: Sequence[str]) -> None:
    """The entries that these keys held are gone."""
    bound = {"queue": queue, "now": now, "keys": json.dumps(keys)}
    emptied = connection.execute(f"DELETE FROM keys WHERE {LISTED} AND size = held", bound)
    if emptied.rowcount < len(keys):
        connection.execute(_NEXT_BATCH, bound | {"turn": next_turns(connection, 1)})


def next_turns(connection: Connection, count: int) -> int:
    """The first of so many numbers, which are above all positions and turns so far."""
    sql = "UPDATE sqlite_sequence SET seq = seq + ? WHERE name = 'entries' RETURNING seq"
    return value(connection, sql, (count,)) - count + 1


def count(connection: Connection, now: int, queue: str, counts: Mapping[str, int]) -> None:
    """Add "done", "failed" and "dead" to the queue's history."""
    if any(counts.values()):
        bound = {"queue": queue, "minute": now // MINUTE_US, "done": 0, "failed": 0, "dead": 0}
        connection.execute(_COUNT, bound | dict(counts))
