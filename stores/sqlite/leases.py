"""Claims and their outcomes, in SQLite. Each function runs inside one transaction."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from ..contract import CLAIM_BYTES, CRASHED, PRIORITY_LOOKAHEAD, Action, Claim, Claimed, Settlement
from .database import array, next_fence, value

WITH_ID = "iif(substr(body, 1, 1) = char(9), printf('%x-0', position) || body, body)"
_LISTED = "queue = :queue AND key IN (SELECT value FROM json_each(:keys))"
_EXPIRED = "fence IS NOT NULL AND until <= :now"
_INLINE = 4096  # a longer body is fetched apart, once it is known to fit into the claim

_WAIT = """
SELECT min(until) - :now FROM (
    SELECT :now AS until WHERE EXISTS (
        SELECT 1 FROM keys INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL)
    UNION ALL SELECT min(until) FROM keys INDEXED BY keys_leased
        WHERE queue = :queue AND fence IS NOT NULL
    UNION ALL SELECT min(until) FROM keys INDEXED BY keys_delayed
        WHERE queue = :queue AND fence IS NULL AND until IS NOT NULL)
"""
_CANDIDATES = f"""
SELECT json_group_array(json_array(key, attempt, singly, crashed, json((
    SELECT json_group_array(json_array(position, set_at, due_at, iif(size > {_INLINE}, size, body)))
    FROM (SELECT position, set_at, due_at, CAST(body AS TEXT) AS body,
                 length(CAST(body AS BLOB)) AS size
          FROM entries WHERE queue = :queue AND key = k.key ORDER BY position LIMIT :limit)))))
FROM ({{}}) AS k
"""
_FIELDS = "SELECT key, attempt, singly, crashed FROM keys"
_READY = _CANDIDATES.format(
    f"{_FIELDS} INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL"
    " ORDER BY priority DESC, since, turn LIMIT :count"
)
_CHOSEN = _CANDIDATES.format(f"{_FIELDS} WHERE {_LISTED} AND until IS NULL")

# The key's batch is done with, and it has more: it goes to the back of its priority.
_NEXT_BATCH = f"""
UPDATE keys SET size = size - held, singly = max(singly - held, 0), attempt = singly > held,
    held = 0, crashed = 0, fence = NULL, until = NULL, since = :now, turn = :turn,
    priority = coalesce((SELECT max(priority) FROM (
        SELECT priority FROM entries WHERE queue = keys.queue AND key = keys.key
        ORDER BY position LIMIT {PRIORITY_LOOKAHEAD})), 0)
WHERE {_LISTED}
"""
_CHANGES = {
    Action.FAIL: "singly = max(singly, held), crashed = 0, held = 0, fence = NULL,"
    " until = :now + :delay",
    Action.RELEASE: "attempt = attempt - 1, crashed = min(crashed, 1), held = 0, fence = NULL,"
    " until = iif(:delay, :now + :delay, NULL)",
    Action.TOUCH: "until = :now + :delay",
    Action.ISOLATE: "until = :now + :delay, crashed = 2",
}


def wait(connection: Connection, now: int, queue: str) -> int | None:
    """How long until a claim could find something."""
    return value(connection, _WAIT, {"queue": queue, "now": now})


def claim(
    connection: Connection,
    now: int,
    queue: str,
    key: str | None,
    count: int,
    limit: int,
    lease: int,
) -> Claimed:
    bound: dict[str, Any] = {"queue": queue, "now": now, "count": count, "limit": limit, "key": key}
    connection.execute(
        "UPDATE keys INDEXED BY keys_delayed SET since = until, until = NULL"
        " WHERE queue = :queue AND fence IS NULL AND until <= :now",
        bound,
    )
    first, buried = _recover(connection, bound)
    first = first if key is None else [key]
    candidates = array(connection, _CHOSEN, bound | {"keys": json.dumps(first)}) if first else []
    if key is None and len(candidates) < count:
        ready = array(connection, _READY, bound)
        candidates += [row for row in ready if row[0] not in first] if first else ready

    claims: list[Claim] = []
    fence, room = next_fence(connection, now), CLAIM_BYTES
    for name, attempt, singly, crashed, entries in candidates[:count]:
        if room <= 0:
            break
        del entries[1 if singly else limit :]
        for entry in entries:
            if type(entry[3]) is int:
                sql = "SELECT CAST(body AS TEXT) FROM entries WHERE position = ?"
                entry[3] = value(connection, sql, entry[:1])
            room -= len(entry[3])
        claims.append(Claim(name, 0, fence, attempt + 1, crashed > 0, entries))
    connection.execute(
        "UPDATE keys SET fence = :fence, until = :now + :lease, attempt = attempt + 1,"
        f" held = iif(singly, 1, min(size, :limit)) WHERE {_LISTED}",
        bound | {"fence": fence, "lease": lease, "keys": json.dumps([c.key for c in claims])},
    )
    return Claimed(claims, wait(connection, now, queue), buried)


def _recover(connection: Connection, bound: dict[str, Any]) -> tuple[list[str], list[str]]:
    """End leases that ran out, as many as this claim takes over. Returns those, and the buried."""
    which = "INDEXED BY keys_leased WHERE" if bound["key"] is None else "WHERE key = :key AND"
    expired = array(
        connection,
        "SELECT json_group_array(json_array(key, crashed)) FROM (SELECT key, crashed FROM keys"
        f" {which} queue = :queue AND {_EXPIRED} ORDER BY until LIMIT :count)",
        bound,
    )
    if not expired:
        return [], []
    buried = [key for key, crashed in expired if crashed == 2]
    for key in buried:
        sql = "SELECT min(position) FROM entries WHERE queue = ? AND key = ?"
        first = [value(connection, sql, (bound["queue"], key))]
        _bury(connection, bound["now"], first, CRASHED)
        _delete(connection, first)
    _end_batches(connection, bound["now"], bound["queue"], buried)
    keys = [key for key, _ in expired]
    connection.execute(
        "UPDATE keys SET singly = max(singly, held), crashed = 1, held = 0, fence = NULL,"
        f" until = NULL WHERE {_LISTED} AND fence IS NOT NULL",
        bound | {"keys": json.dumps(keys)},
    )
    return keys, buried


def settle(
    connection: Connection, now: int, queue: str, settlements: Sequence[Settlement]
) -> tuple[list[int | None], bool]:
    """Returns what `BacklogStore.settle` does, and whether a key was freed for other workers."""
    bound = {"queue": queue, "now": now}
    rows = array(
        connection,
        f"SELECT json_group_array(json_array(key, fence, size, held)) FROM keys WHERE {_LISTED}",
        bound | {"keys": json.dumps([settlement.key for settlement in settlements])},
    )
    states = {row[0]: row for row in rows}
    left: list[int | None] = []
    acknowledged: list[int] = []
    ended: list[str] = []
    changes: dict[tuple[Action, int], list[str]] = {}
    freed = False
    for key, fence, action, done, delay, error in settlements:
        _, current, size, held = states.get(key, (key, None, 0, 0))
        if current != fence:
            left.append(None)
            continue
        removed = 0
        if action is Action.ACK_ALL:
            acknowledged += done
            removed = held
        elif done:
            if action is Action.BURY:
                _bury(connection, now, done, error)
            removed = _delete(connection, done)
        left.append(size - removed)
        if removed == held:
            ended.append(key)
            freed |= size > removed
            continue
        if removed:
            connection.execute(
                "UPDATE keys SET size = size - :n, held = held - :n, singly = max(singly - :n, 0)"
                " WHERE queue = :queue AND key = :key",
                bound | {"key": key, "n": removed},
            )
        if action in _CHANGES:
            changes.setdefault((action, delay), []).append(key)
            freed |= action is Action.RELEASE
    _delete(connection, acknowledged)
    _end_batches(connection, now, queue, ended)
    for (action, delay), keys in changes.items():
        sql = f"UPDATE keys SET {_CHANGES[action]} WHERE {_LISTED}"
        connection.execute(sql, bound | {"delay": delay, "keys": json.dumps(keys)})
    return left, freed


def _end_batches(connection: Connection, now: int, queue: str, keys: list[str]) -> None:
    """The entries that these keys held are gone."""
    bound = {"queue": queue, "now": now, "keys": json.dumps(keys)}
    emptied = connection.execute(f"DELETE FROM keys WHERE {_LISTED} AND size = held", bound)
    if emptied.rowcount < len(keys):
        sql = "UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'entries' RETURNING seq"
        connection.execute(_NEXT_BATCH, bound | {"turn": value(connection, sql)})


def _delete(connection: Connection, positions: Sequence[int]) -> int:
    sql = "DELETE FROM entries WHERE position IN (SELECT value FROM json_each(?))"
    return connection.execute(sql, (json.dumps(positions),)).rowcount


def _bury(connection: Connection, now: int, positions: Sequence[int], error: str) -> None:
    connection.execute(
        "INSERT INTO dead (queue, key, priority, set_at, due_at, died_at, attempts, error, body)"
        " SELECT queue, key, e.priority, set_at, due_at, ?, attempt, ?,"
        f" {WITH_ID}"
        " FROM entries AS e JOIN keys USING (queue, key)"
        " WHERE position IN (SELECT value FROM json_each(?)) ORDER BY position",
        (now, error, json.dumps(positions)),
    )
