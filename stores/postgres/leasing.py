"""Locks ready keys, reads their batches, and leases as many as a claim has room for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..contract.steps import CLAIM_BYTES, ROW_BYTES
from ..contract.store import Claim, ClaimedEntry
from ..contract.text import from_bytes
from .connection import Row
from .queries import lock_keys
from .transaction import Transaction, as_json

RANK = "-priority, since, turn"
READY = "queue = %(queue)s AND until IS NULL AND tenant IS NULL"
FROM_RANK = f"({RANK}) >= (%(minus_priority)s, %(since)s, %(turn)s)"

_FIELDS = """key, ctid, attempt, crashed,
    CASE WHEN singly > 0 THEN 1 ELSE least(size, %(limit)s) END,
    first_position, first_set_at, first_due_at, first_body"""
_NEXT = f"""
SELECT {_FIELDS} FROM keys WHERE {READY} AND {FROM_RANK} AND key != ALL(%(but)s::text[])
ORDER BY {RANK} LIMIT %(count)s FOR UPDATE SKIP LOCKED
"""
_CHOSEN = lock_keys(_FIELDS, "until IS NULL")
_ENTRIES = f"""
SELECT key, position, set_at, due_at, progress, body FROM (
    SELECT *, sum(octet_length(body) + {ROW_BYTES}) OVER (ROWS UNBOUNDED PRECEDING) AS weight
    FROM (SELECT e.* FROM json_to_recordset(%(rows)s) AS wanted (place tid, count int),
          LATERAL (SELECT * FROM keys WHERE ctid = wanted.place OFFSET 0) AS k,
          LATERAL (SELECT * FROM entries WHERE queue = k.queue AND key = k.key
                   AND position >= k.floor ORDER BY position LIMIT wanted.count) AS e
          LIMIT {CLAIM_BYTES // ROW_BYTES}) AS found) AS weighed
WHERE weight <= %(room)s OR weight = octet_length(body) + {ROW_BYTES}
"""
_LEASE = """
UPDATE keys SET fence = %(fence)s, claimed_at = %(now)s, until = %(now)s + %(lease)s,
    attempt = attempt + 1, held = %(held)s, tenant = {}
WHERE ctid = ANY(%(places)s::tid[])
"""


class Rank(NamedTuple):
    minus_priority: int = -(2**31)
    since: int = 0
    turn: int = 0


class Leasing:
    """One claim. Have it lock keys in the order of their turns, and then `lease` them."""

    def __init__(self, transaction: Transaction, queue: str, limit: int) -> None:
        self._transaction = transaction
        self._values = {"queue": queue, "limit": limit}
        self._locked: list[Row] = []
        self._fence = 0

    def lock_chosen(self, sizes: Mapping[str, int]) -> None:
        """Those of these keys that are ready, each for a batch of up to its size."""
        if sizes:
            rows = self._lock(_CHOSEN, keys=sorted(sizes))
            found = {row[0]: (*row[:4], min(row[4], sizes[row[0]]), *row[5:]) for row in rows}
            self._locked += (found[key] for key in sizes if key in found)

    def lock_next(self, first: Rank, count: int) -> None:
        """Until so many are locked. Those that others have locked are passed over."""
        but = [row[0] for row in self._locked]
        if count > len(but):
            self._locked += self._lock(_NEXT, count=count - len(but), but=but, **first._asdict())

    def lease(self, lease: int, *, is_sorted: bool) -> list[Claim]:
        """A batch is cut short only if it has the whole claim to itself."""
        transaction = self._transaction
        if not self._locked:
            return []
        apart, progress = self._read_entries()
        fence, claims = self._fence, list[Claim]()
        places: dict[int, list[str]] = {}  # by the size of the batch
        for key, place, attempt, crashed, held, position, set_at, due_at, body in self._locked:
            batch = [ClaimedEntry(position, set_at, due_at, from_bytes(body))] if position else []
            if len(batch) < held:
                batch += apart.get(key, ())
                if len(batch) < held and claims:
                    break
            claims.append(Claim(key, 0, fence, attempt + 1, crashed, batch, progress.get(key)))
            places.setdefault(len(batch), []).append(place)
        sql = _LEASE.format("split_part(key, chr(9), 1)" if is_sorted else "NULL")
        for held, its_places in places.items():
            transaction.ask_prepared(sql, fence=fence, lease=lease, held=held, places=its_places)
        return claims

    def _lock(self, sql: str, **values: Any) -> list[Row]:
        locked = self._transaction.ask_prepared(sql, **self._values, **values)
        # After the locks, so that it is above the fence of whoever had these keys before.
        self._fence = self._transaction.ask("SELECT nextval('numbers')").value
        return locked.rows

    def _read_entries(self) -> tuple[dict[str, list[ClaimedEntry]], dict[str, dict[int, str]]]:
        """Those that don't lie in their key's row, and their progress."""
        entries: dict[str, list[ClaimedEntry]] = {}
        progress: dict[str, dict[int, str]] = {}
        wanted = [
            {"place": row[1], "count": count}
            for row in self._locked
            if (count := row[4] - (row[5] is not None))
        ]
        if wanted:
            room = CLAIM_BYTES - sum(len(row[8]) + ROW_BYTES for row in self._locked if row[5])
            found = self._transaction.ask_prepared(_ENTRIES, rows=as_json(wanted), room=room).rows
            for key, position, set_at, due_at, noted, body in found:
                entry = ClaimedEntry(position, set_at, due_at, from_bytes(body))
                entries.setdefault(key, []).append(entry)
                if noted is not None:
                    progress.setdefault(key, {})[position] = noted
        return entries, progress
