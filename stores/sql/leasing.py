"""Locks ready keys, reads their batches, and leases as many as a claim has room for."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..contract.backlog import Claim, Wanted
from ..contract.notes import load_notes
from ..contract.steps import CLAIM_BYTES, ROW_BYTES
from ..contract.tuples import new_tuple
from .queries import AT_PLACES, ITS, SKIP_LOCKED, TENANT
from .transaction import Row, Step, Transaction

RANK = "minus_priority, since, turn"
READY = "queue = %(queue)s AND until IS NULL AND tenant IS NULL"
FROM_RANK = f"({RANK}) >= (%(minus_priority)s, %(since)s, %(turn)s)"

_FIELDS = """key, ctid AS place, attempt, crashed,
    CASE WHEN singly > 0 THEN 1 ELSE least(size, %(limit)s) END AS batch, floor,
    first_id, first_set_at, first_due_at, first_content"""
_NEXT = f"""
SELECT {_FIELDS} FROM task_keys WHERE {READY} AND {FROM_RANK}
ORDER BY {RANK} LIMIT %(count)s {SKIP_LOCKED}
"""
_CHOSEN = f"SELECT {_FIELDS} FROM task_keys WHERE {ITS} AND coalesce(until, 0) = 0 FOR UPDATE"
_TASKS = f"""
SELECT id, set_at, due_at, content, notes FROM queued_tasks WHERE {ITS} AND position >= %(floor)s
ORDER BY position LIMIT %(count)s
"""
_LEASE = f"""
UPDATE task_keys SET fence = %(fence)s, node = %(node)s, claimed_at = %(now)s,
    until = %(now)s + %(lease)s, attempt = attempt + 1, held = %(held)s, tenant = {{}}
WHERE {AT_PLACES}
"""


class ReadyRank(NamedTuple):
    minus_priority: int = -(2**31)
    since: int = 0
    turn: int = 0


class Leasing:
    """One claim. Have it lock keys in the order of their turns, and then `lease` them."""

    def __init__(self, transaction: Transaction, wanted: Wanted) -> None:
        self._transaction = transaction
        self._wanted = wanted
        self._values = {"queue": wanted.queue, "limit": wanted.limit}
        self._locked: list[Row] = []
        self._fence: Callable[[], int] = int

    def lock_chosen(self, sizes: Mapping[str, int]) -> None:
        """Those of these keys that are ready, each for a batch of up to its size."""
        if sizes:
            given = [{"key": key} for key in sorted(sizes)]
            rows = itertools.chain(*self._transaction.each(_CHOSEN, given, **self._values))
            found = {row[0]: (*row[:4], min(row[4], sizes[row[0]]), *row[5:]) for row in rows}
            self._locked += (found[key] for key in sizes if key in found)
            self._take_fence()

    def lock_next(self, first: ReadyRank, count: int) -> None:
        """Until so many are locked. Those that others have locked are passed over."""
        if count > len(self._locked):
            values = self._values | first._asdict()
            answer = self._transaction.ask_prepared(_NEXT, count=count, **values)
            self._take_fence()
            chosen = {row[0] for row in self._locked}
            rows = [row for row in answer.rows if row[0] not in chosen] if chosen else answer.rows
            self._locked += rows[: count - len(chosen)]

    def lease(self, *, is_sorted: bool) -> list[Claim]:
        """A batch is cut short only if it has the whole claim to itself."""
        if not self._locked:
            return []
        apart, fence, claims = self._read_tasks(), self._fence(), list[Claim]()
        places = defaultdict[int, list[Any]](list)  # by the size of the batch

        for key, place, attempt, crashed, held, _, id, set_at, due_at, content in self._locked:
            tasks, progress = () if id is None else ((id, set_at, due_at, content),), None
            if len(tasks) < held:
                rows = apart.get(key, ())
                tasks = (*tasks, *((row[0], row[1], row[2], row[3]) for row in rows))
                if not tasks or (len(tasks) < held and claims):
                    break
                noted = ((row[0], load_notes(row[4]).progress) for row in rows if row[4])
                progress = {id: text for id, text in noted if text is not None}
                progress = progress if any(row[4] for row in rows) else None
            claims.append(
                new_tuple(Claim, (key, fence, attempt + 1, bool(crashed), tasks, progress))
            )
            places[len(tasks)].append(place)
        sql = _LEASE.format(TENANT if is_sorted else "NULL")
        terms = {"fence": fence, "lease": self._wanted.lease, "node": self._wanted.node}
        for held, its_places in places.items():
            self._transaction.ask_prepared(sql, held=held, places=its_places, **terms)
        return claims

    def _take_fence(self) -> None:
        """After the locks, so that it is above the fence of whoever had these keys before."""
        self._fence = self._transaction.next_fence()

    def _read_tasks(self) -> dict[str, list[Row]]:
        """Those that don't lie in their key's row."""
        given = [
            {"key": row[0], "floor": row[5], "count": count}
            for row in self._locked
            if (count := row[4] - (row[6] is not None))
        ]
        if not given:
            return {}
        taken = sum(len(row[9]) + ROW_BYTES for row in self._locked if row[6] is not None)
        step = Step(("content", "notes"), CLAIM_BYTES - taken)
        found = self._transaction.each(_TASKS, given, step, queue=self._wanted.queue)
        return {each["key"]: rows for each, rows in zip(given, found, strict=False)}
