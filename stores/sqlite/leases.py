"""Claims in SQLite. Each function runs inside one transaction."""

import json
from sqlite3 import Connection

from ..contract.steps import CLAIM_BYTES, ROW_BYTES, STEP_BYTES
from ..contract.store import CRASHED, Action, Claim, Claimed, ClaimedEntry
from ..rules.fairness import tenant_of
from ..rules.limits import Settings
from . import entries, notes, queues
from .entries import LISTED
from .queries import SMALL, Bound, array, bytes_of, fitting, if_small, value
from .settlements import ABANDONED, ALONE, CHANGES
from .turns import SORTED, TENANT, steering_of, turns_of

_EXPIRED = "fence IS NOT NULL AND until <= :now"
_INLINE = 4096  # a longer body is fetched apart, which is quicker than through JSON
_KEYS_A_STEP = STEP_BYTES // ROW_BYTES

_WAIT = f"""
SELECT min(until) - :now FROM (
    SELECT :now AS until WHERE EXISTS (
        SELECT 1 FROM keys INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL)
    UNION ALL SELECT min(until) FROM keys INDEXED BY keys_leased
        WHERE queue = :queue AND fence IS NOT NULL
    UNION ALL SELECT min(until) FROM keys INDEXED BY keys_delayed
        WHERE queue = :queue AND fence IS NULL AND until < {SORTED})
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
_FIELDS = "keys.key, size, attempt, singly, crashed"
_READY = _BATCHES.format(
    f"SELECT {_FIELDS} FROM keys INDEXED BY keys_ready WHERE queue = :queue AND until IS NULL"
    " ORDER BY priority DESC, since, turn LIMIT :count"
)
_CHOSEN = _BATCHES.format(
    f"SELECT {_FIELDS} FROM json_each(:keys) AS chosen CROSS JOIN keys ON queue = :queue"
    f" AND keys.key = chosen.value AND coalesce(until, {SORTED}) = {SORTED} LIMIT :count"
)
_ROW = "json_array(key, attempt, crashed, size, position, set_at, due_at, {})"
_SMALL_ROW = _ROW.format("CAST(body AS TEXT)")
_AS_JSON = "SELECT json_group_array({}) FROM ({{}})".format(
    _ROW.format(f"iif(size > {_INLINE}, NULL, CAST(body AS TEXT))")
)


def wait(connection: Connection, now: int, queue: str) -> int | None:
    """How long until a claim could find something."""
    settings, is_sorted = steering_of(connection, queue)
    if settings.paused:
        return None
    for_keys = value(connection, _WAIT, {"queue": queue, "now": now})
    return turns_of(connection, now, queue, settings).wait(for_keys) if is_sorted else for_keys


def claim(
    connection: Connection,
    now: int,
    queue: str,
    key: str | None,
    count: int,
    limit: int,
    lease: int,
) -> Claimed:
    settings, is_sorted = steering_of(connection, queue)
    if settings.paused:
        return Claimed([], None, [])
    count = min(count, _KEYS_A_STEP)
    bound: Bound = {"queue": queue, "now": now, "count": count, "limit": limit, "key": key}
    which = "INDEXED BY keys_delayed WHERE" if key is None else "WHERE key = :key AND"
    connection.execute(
        "UPDATE keys SET since = until, until = NULL WHERE queue = :queue AND key IN ("
        f"SELECT key FROM keys {which} queue = :queue AND fence IS NULL AND until <= :now"
        f" LIMIT {_KEYS_A_STEP})",
        bound,
    )
    recovered, buried = _recover(
        connection, bound | {"count": _KEYS_A_STEP if is_sorted else count}
    )
    bound |= {
        "fence": _next_fence(connection, now),
        "lease": lease,
        "counted": settings.tenant_running,
    }
    if is_sorted:
        claims = _claim_in_turn(connection, bound, settings, recovered)
    else:
        claims = _claim_in_order(connection, bound, recovered if key is None else [key])
    if progress := notes.progress(connection, queue, (claim.key for claim in claims)):
        claims = [claim._replace(progress=progress.get(claim.key)) for claim in claims]
    return Claimed(claims, wait(connection, now, queue), buried, None, settings.start_within)


def _claim_in_order(connection: Connection, bound: Bound, first: list[str]) -> list[Claim]:
    claims, room = list[Claim](), CLAIM_BYTES
    if first:
        claims, room = _lease(connection, _CHOSEN, bound | {"keys": json.dumps(first)}, room)
    if bound["key"] is None and (count := bound["count"] - len(claims)) and room > 0:
        claims += _lease(connection, _READY, bound | {"count": count}, room)[0]
    return claims


def _claim_in_turn(
    connection: Connection, bound: Bound, settings: Settings, recovered: list[str]
) -> list[Claim]:
    queue, key, limit = bound["queue"], bound["key"], bound["limit"]
    turns = turns_of(connection, bound["now"], queue, settings)
    turns.sort(also=[*map(tenant_of, recovered), *turns.rested()])
    chosen = (
        turns.choose(bound["count"], limit) if key is None else {key: turns.allowed_for(key, limit)}
    )
    keys = {"keys": json.dumps([key for key, size in chosen.items() if size])}
    claims = _lease(connection, _CHOSEN, bound | keys, CLAIM_BYTES)[0] if chosen else []
    for index, claim in enumerate(claims):
        if len(claim.entries) > (size := chosen[claim.key]):  # a rate allows no more
            claims[index] = claim._replace(entries=claim.entries[:size])
            sql = "UPDATE keys SET held = ? WHERE queue = ? AND key = ?"
            connection.execute(sql, (size, queue, claim.key))
    turns.spend({claim.key: len(claim.entries) for claim in claims})
    if not settings.needs_turns:
        queues.save(connection, queue, settings)
    return claims


def _lease(connection: Connection, rows: str, bound: Bound, room: int) -> tuple[list[Claim], int]:
    """Lease as many of those batches as there is room for. Returns the room that is left too.

    A batch is cut short only if it has the whole claim to itself.
    """
    most = room // (SMALL + ROW_BYTES)
    cut, found = None, if_small(connection, _SMALL_ROW, rows, bound | {"rows": most + 1})
    if found is None or len(found) > most:
        cut = fitting(connection, rows, bound | {"rows": -1}, room)
        found = array(connection, _AS_JSON.format(rows), bound | {"rows": cut or -1})
    if cut and (room < CLAIM_BYTES or found[0][0] != found[-1][0]):
        found = [row for row in found if row[0] != found[-1][0]]
    claims: list[Claim] = []
    batch: list[ClaimedEntry] = []
    for key, attempt, crashed, size, position, set_at, due_at, body in found:
        if not claims or claims[-1].key != key:
            batch = []
            claims.append(Claim(key, 0, bound["fence"], attempt + 1, crashed > 0, batch))
        if size > _INLINE:
            sql = "SELECT CAST(body AS TEXT) FROM entries WHERE position = ?"
            body = value(connection, sql, (position,))
        batch.append(ClaimedEntry(position, set_at, due_at, body))
        room -= size + ROW_BYTES
    last = {"last": claims[-1].key if claims else None, "held": len(batch)}
    connection.execute(
        "UPDATE keys SET fence = :fence, until = :now + :lease, attempt = attempt + 1,"
        f" tenant = iif(:counted, {TENANT}, NULL),"
        f" held = iif(key = :last, :held, iif(singly, 1, min(size, :limit))) WHERE {LISTED}",
        bound | last | {"keys": json.dumps([claim.key for claim in claims])},
    )
    return claims, 0 if cut else room


def _next_fence(connection: Connection, now: int) -> int:
    sql = "UPDATE meta SET value = max(value + 1, ?) WHERE name = 'fence' RETURNING value"
    return value(connection, sql, (now,))


def _recover(connection: Connection, bound: Bound) -> tuple[list[str], list[str]]:
    """End up to `count` leases that ran out. Returns those keys, and the ones that were buried."""
    queue, now = bound["queue"], bound["now"]
    which = "INDEXED BY keys_leased WHERE" if bound["key"] is None else "WHERE key = :key AND"
    expired = array(
        connection,
        "SELECT json_group_array(json_array(key, crashed, held)) FROM (SELECT * FROM keys"
        f" {which} queue = :queue AND {_EXPIRED} ORDER BY until LIMIT :count)",
        bound,
    )
    keys = [key for key, _, _ in expired]
    if not keys:
        return [], []
    marks, ended, buried = notes.marks(connection, queue, keys), list[str](), list[str]()
    for key, crashed, held in expired:
        gone = marks[key].ended if key in marks else []
        if crashed == ALONE and not gone:
            gone = entries.first_positions(connection, queue, key, 1)
            entries.bury(connection, now, gone, CRASHED)
            buried.append(key)
        if gone:
            entries.delete(connection, gone)
            ended.append(key) if len(gone) == held else entries.shorten_batch(
                connection, queue, key, len(gone)
            )
    entries.end_batches(connection, now, queue, ended)
    leased = f"{LISTED} AND fence IS NOT NULL"
    bound = bound | {"keys": json.dumps(keys), "delay": 0}
    connection.execute(
        f"UPDATE keys SET {CHANGES[Action.RELEASE]} WHERE {leased} AND crashed >= {ABANDONED}",
        bound,
    )
    failed = connection.execute(
        "UPDATE keys SET singly = max(singly, held), crashed = 1, held = 0, fence = NULL,"
        f" until = NULL WHERE {leased}",
        bound,
    ).rowcount
    entries.count(connection, now, queue, {"failed": failed + len(buried), "dead": len(buried)})
    return keys, buried
