"""Claims and their outcomes, in SQLite. Each function runs inside one transaction."""

import json
from collections.abc import Sequence
from sqlite3 import Connection

from ..contract import CRASHED, PRIORITY_LOOKAHEAD, Action, Claim, Claimed, ClaimedEntry, Settlement
from ..steps import CLAIM_BYTES, ROW_BYTES, STEP_BYTES
from .queries import Bound, array, bytes_of, fitting, value

WITH_ID = "iif(substr(body, 1, 1) = char(9), printf('%x-0', position) || body, body)"
_LISTED = "queue = :queue AND key IN (SELECT value FROM json_each(:keys))"
_EXPIRED = "fence IS NOT NULL AND until <= :now"
_INLINE = 4096  # a longer body is fetched apart, which is quicker than through JSON
_ALONE, _ABANDONED = 2, 4  # values of `crashed`
_KEYS_A_STEP = STEP_BYTES // ROW_BYTES

_WAIT = """
SELECT min(until) - :now FROM (
    SELECT :now AS until WHERE EXISTS (
        SELECT 1 FROM keys INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL)
    UNION ALL SELECT min(until) FROM keys INDEXED BY keys_leased
        WHERE queue = :queue AND fence IS NOT NULL
    UNION ALL SELECT min(until) FROM keys INDEXED BY keys_delayed
        WHERE queue = :queue AND fence IS NULL AND until IS NOT NULL)
"""
# The next batches of some keys, an entry to a row.
_BATCHES = f"""
SELECT k.key, attempt, crashed, position, set_at, due_at, body, {bytes_of("body")} AS size
FROM ({{}}) AS k CROSS JOIN entries AS e ON e.queue = :queue AND e.key = k.key AND position <= CASE
    WHEN singly THEN (SELECT min(position) FROM entries WHERE queue = :queue AND key = k.key)
    WHEN k.size > :limit THEN (SELECT position FROM entries WHERE queue = :queue AND key = k.key
                               ORDER BY position LIMIT 1 OFFSET :limit - 1)
    ELSE 9223372036854775807 END
LIMIT :rows
"""
_FIELDS = "SELECT key, size, attempt, singly, crashed FROM keys"
_READY = _BATCHES.format(
    f"{_FIELDS} INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL"
    " ORDER BY priority DESC, since, turn LIMIT :count"
)
_CHOSEN = _BATCHES.format(f"{_FIELDS} WHERE {_LISTED} AND until IS NULL LIMIT :count")
_AS_JSON = f"""
SELECT json_group_array(json_array(key, attempt, crashed, size, position, set_at, due_at,
    iif(size > {_INLINE}, NULL, CAST(body AS TEXT)))) FROM ({{}})
"""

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
    Action.ABANDON: f"crashed = {_ABANDONED} + (crashed % {_ABANDONED} > 0)",
    Action.FAIL: "singly = max(singly, held), crashed = 0, held = 0, fence = NULL,"
    " until = :now + :delay",
    Action.RELEASE: f"attempt = attempt - 1, crashed = crashed % {_ABANDONED} > 0, held = 0,"
    " fence = NULL, until = iif(:delay, :now + :delay, NULL)",
    Action.TOUCH: "until = :now + :delay",
    Action.ISOLATE: f"until = :now + :delay, crashed = {_ALONE}",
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
    count = min(count, _KEYS_A_STEP)
    bound: Bound = {"queue": queue, "now": now, "count": count, "limit": limit, "key": key}
    which = "INDEXED BY keys_delayed WHERE" if key is None else "WHERE key = :key AND"
    connection.execute(
        "UPDATE keys SET since = until, until = NULL WHERE queue = :queue AND key IN ("
        f"SELECT key FROM keys {which} queue = :queue AND fence IS NULL AND until <= :now"
        f" LIMIT {_KEYS_A_STEP})",
        bound,
    )
    first, buried = _recover(connection, bound)
    first = first if key is None else [key]
    bound |= {"fence": _next_fence(connection, now), "lease": lease, "keys": json.dumps(first)}
    claims, room = _lease(connection, _CHOSEN, bound, CLAIM_BYTES) if first else ([], CLAIM_BYTES)
    if key is None and len(claims) < count and room > 0:
        claims += _lease(connection, _READY, bound | {"count": count - len(claims)}, room)[0]
    return Claimed(claims, wait(connection, now, queue), buried)


def _lease(connection: Connection, rows: str, bound: Bound, room: int) -> tuple[list[Claim], int]:
    """Lease as many of those batches as there is room for. Returns the room that is left too.

    A batch is cut short only if it has the whole claim to itself.
    """
    cut = fitting(connection, rows, bound | {"rows": -1}, room)
    found = array(connection, _AS_JSON.format(rows), bound | {"rows": cut or -1})
    if cut and (room < CLAIM_BYTES or found[0][0] != found[-1][0]):
        found = [row for row in found if row[0] != found[-1][0]]
    claims: list[Claim] = []
    entries: list[ClaimedEntry] = []
    for key, attempt, crashed, size, position, set_at, due_at, body in found:
        if not claims or claims[-1].key != key:
            entries = []
            claims.append(Claim(key, 0, bound["fence"], attempt + 1, crashed > 0, entries))
        if size > _INLINE:
            sql = "SELECT CAST(body AS TEXT) FROM entries WHERE position = ?"
            body = value(connection, sql, (position,))
        entries.append(ClaimedEntry(position, set_at, due_at, body))
        room -= size + ROW_BYTES
    last = {"last": claims[-1].key if claims else None, "held": len(entries)}
    connection.execute(
        "UPDATE keys SET fence = :fence, until = :now + :lease, attempt = attempt + 1,"
        f" held = iif(key = :last, :held, iif(singly, 1, min(size, :limit))) WHERE {_LISTED}",
        bound | last | {"keys": json.dumps([claim.key for claim in claims])},
    )
    return claims, 0 if cut else room


def _next_fence(connection: Connection, now: int) -> int:
    sql = "UPDATE meta SET value = max(value + 1, ?) WHERE name = 'fence' RETURNING value"
    return value(connection, sql, (now,))


def _recover(connection: Connection, bound: Bound) -> tuple[list[str], list[str]]:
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
    buried = [key for key, crashed in expired if crashed == _ALONE]
    for key in buried:
        sql = "SELECT min(position) FROM entries WHERE queue = ? AND key = ?"
        first = [value(connection, sql, (bound["queue"], key))]
        _bury(connection, bound["now"], first, CRASHED)
        _delete(connection, first)
    _end_batches(connection, bound["now"], bound["queue"], buried)
    keys = [key for key, _ in expired]
    leased = f"{_LISTED} AND fence IS NOT NULL"
    bound = bound | {"keys": json.dumps(keys), "delay": 0}
    connection.execute(
        f"UPDATE keys SET {_CHANGES[Action.RELEASE]} WHERE {leased} AND crashed >= {_ABANDONED}",
        bound,
    )
    connection.execute(
        "UPDATE keys SET singly = max(singly, held), crashed = 1, held = 0, fence = NULL,"
        f" until = NULL WHERE {leased}",
        bound,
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
