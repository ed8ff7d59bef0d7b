"""Keys that are locked and read, changed by `backlog_model`, and written back.

This is for all but the usual, which is one entry that is done at its first attempt.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from ..contract.store import PRIORITY_LOOKAHEAD
from ..contract.tasks import State
from ..rules import backlog as model
from .appending import count
from .queries import id_of, lock_keys, with_id
from .transaction import Transaction, as_json

Note = Literal["ended", "untried", "error", "progress", "result"]

_LOCK = lock_keys(
    "key, ctid, tenant, size, priority, since, attempt, singly, crashed,"
    " fence, until, held, alone, abandoned, cancelled"
)
_MOVE_FIRST = """
INSERT INTO entries (queue, key, position, set_at, due_at, priority, body)
SELECT queue, key, first_position, first_set_at, first_due_at, first_priority, first_body
FROM keys WHERE ctid = ANY(%(places)s::tid[]) AND first_position IS NOT NULL
"""
_READ = f"""
SELECT k.key, e.* FROM keys AS k, LATERAL (
    SELECT position, priority, ended, untried FROM entries
    WHERE queue = k.queue AND key = k.key AND position >= k.floor ORDER BY position
    LIMIT greatest(k.held, %(least)s)
          + CASE WHEN k.has_priorities THEN {PRIORITY_LOOKAHEAD} ELSE 1 END
) AS e WHERE k.ctid = ANY(%(places)s::tid[])
"""
_READ_ONE = """
SELECT position, priority, ended, untried FROM entries
WHERE queue = %(queue)s AND key = %(key)s AND position = %(position)s
"""
_GIVEN = """(
    SELECT given.*, (SELECT ctid FROM entries WHERE queue = %(queue)s AND key = given.key
                     AND position = given.position) AS place
    FROM json_to_recordset(%(rows)s) AS given (
        key text, position bigint, value text, attempts int, state text)
    OFFSET 0) AS given"""
_THOSE = f"{_GIVEN}, LATERAL (SELECT * FROM entries WHERE ctid = given.place OFFSET 0) AS e"
_BODY = with_id("e.position")
_BURY = f"""
INSERT INTO dead (queue, key, priority, set_at, due_at, died_at, attempts, error, body)
SELECT queue, e.key, priority, set_at, due_at, %(now)s, attempts, value, {_BODY} FROM {_THOSE}
"""
_SAVE = """
UPDATE keys SET size = k.size, priority = k.priority, since = k.since, until = k.until,
    turn = CASE WHEN k.to_the_back THEN nextval('numbers') ELSE turn END, floor = k.floor,
    attempt = k.attempt, singly = k.singly, crashed = k.crashed, fence = k.fence, held = k.held,
    alone = k.alone, abandoned = k.abandoned, cancelled = k.cancelled,
    first_position = NULL, first_body = NULL
FROM json_to_recordset(%(rows)s) AS k (place tid, size int, priority int, since bigint,
    until bigint, to_the_back bool, floor bigint, attempt int, singly int, crashed bool,
    fence bigint, held int, alone bool, abandoned bool, cancelled bool)
WHERE keys.ctid = k.place
"""
_NO_LEASE = {"fence": None, "held": 0, "alone": False, "abandoned": False, "cancelled": False}


def keeping(rows: str) -> str:
    """A statement that keeps the tasks of a query, each of which has its id in its `body`."""
    columns = "until, state, priority, set_at, due_at, attempts, progress, result, body"
    return f"""
        INSERT INTO kept (queue, key, id_digest, {columns})
        SELECT DISTINCT ON (key, id_digest) queue, key, sha256({id_of("body")}) AS id_digest,
            {columns}
        FROM ({rows}) AS tasks ORDER BY key, id_digest, position DESC
        ON CONFLICT (queue, key, id_digest)
        DO UPDATE SET ({columns}) = (excluded.{columns.replace(", ", ", excluded.")})
    """


_KEEP = keeping(
    f"SELECT queue, e.key, e.position, %(now)s + %(span)s AS until, state, priority,"
    " set_at, due_at,"
    f" attempts, progress, result, {_BODY} AS body FROM {_THOSE}"
)


def mark_stale(transaction: Transaction, queue: str, tenants: Iterable[str | None]) -> None:
    """Have the next claim look at these tenants' turns. A key that is not sorted has no tenant."""
    if stale := list(dict.fromkeys(tenant for tenant in tenants if tenant is not None)):
        sql = "INSERT INTO stale_turns (queue, tenant) SELECT %(queue)s, unnest(%(all)s::text[])"
        transaction.ask(sql, queue=queue, all=stale)


class _AsRead(NamedTuple):
    place: str
    tenant: str | None
    size: int
    key: model.Key


class LockedKeys:
    """`by_name` has those that exist, each with its batch and the entries that set its next one's
    priority. Put changed ones there, and then call `write`.
    """

    def __init__(
        self, transaction: Transaction, queue: str, names: Collection[str], *, least: int = 0
    ) -> None:
        self.counts = Counter[str]()  # for the history
        self._transaction = transaction
        self._queue = queue
        self._read = self._lock(names, least)
        self._notes: dict[Note, list[dict[str, Any]]] = {}
        self._kept: list[dict[str, Any]] = []
        self._dead: list[dict[str, Any]] = []
        self.by_name = {name: read.key for name, read in self._read.items()}

    def read_also(self, name: str, position: int) -> None:
        """One more entry of that key, however far back it is."""
        read = self._read[name]
        if position > read.key.entries[-1].position:
            answer = self._transaction.ask(
                _READ_ONE, queue=self._queue, key=name, position=position
            )
            entries = (*read.key.entries, *(model.Entry(*row) for row in answer.rows))
            self.by_name[name] = read.key._replace(entries=entries)
            self._read[name] = read._replace(key=self.by_name[name])

    def size(self, name: str) -> int:
        read = self._read[name]
        return read.size - len(read.key.entries) + len(self.by_name[name].entries)

    def note(self, column: Note, name: str, values: Mapping[int, str]) -> None:
        rows = ({"key": name, "position": at, "value": value} for at, value in values.items())
        self._notes.setdefault(column, []).extend(rows)

    def keep(self, name: str, positions: Iterable[int], state: State, attempts: int) -> None:
        how = {"key": name, "state": state.value, "attempts": attempts}
        self._kept += (how | {"position": position} for position in positions)

    def bury(self, name: str, dead: Collection[model.Dead], error: str) -> None:
        self._dead += ({"key": name, "value": error, **each._asdict()} for each in dead)
        self.counts.update(dead=len(dead), failed=int(bool(dead)))

    def write(self, keep_done: int) -> None:
        transaction, queue = self._transaction, self._queue
        gone = [row for name in self._read for row in self._compare_entries(name)]
        for column, rows in self._notes.items():
            value = "value::bool" if column in ("ended", "untried") else "value"
            sql = f"UPDATE entries SET {column} = {value} FROM {_GIVEN} WHERE entries.ctid = place"
            self._ask(sql, rows)
        self._ask(_KEEP, self._kept if keep_done else [], span=keep_done)
        self._ask(_BURY, self._dead)
        self._ask(f"DELETE FROM entries USING {_GIVEN} WHERE entries.ctid = place", gone)
        self._ask(_SAVE, [self._row_of(name) for name in self._read if self.size(name)])
        if emptied := [read.place for name, read in self._read.items() if not self.size(name)]:
            transaction.ask("DELETE FROM keys WHERE ctid = ANY(%(all)s::tid[])", all=emptied)
        unleased = (read for name, read in self._read.items() if not self.by_name[name].lease)
        mark_stale(transaction, queue, (read.tenant for read in unleased))
        count(transaction, queue, **self.counts)

    def _lock(self, names: Collection[str], least: int) -> dict[str, _AsRead]:
        transaction = self._transaction
        rows = transaction.ask(_LOCK, queue=self._queue, keys=sorted(set(names))).rows
        if not rows:
            return {}
        places = [row[1] for row in rows]
        transaction.ask(_MOVE_FIRST, places=places)
        entries: dict[str, list[model.Entry]] = {row[0]: [] for row in rows}
        for name, *fields in transaction.ask(_READ, places=places, least=least).rows:
            entries[name].append(model.Entry(*fields))
        found: dict[str, _AsRead] = {}
        for name, place, tenant, size, priority, since, attempt, singly, crashed, *lease in rows:
            its_lease = None if lease[0] is None else model.Lease(*lease)
            its = tuple(sorted(entries[name]))
            key = model.Key(its, priority, since, its_lease, attempt, singly, crashed)
            found[name] = _AsRead(place, tenant, size, key)
        return found

    def _compare_entries(self, name: str) -> list[dict[str, Any]]:
        """Notes their new marks, and returns those that are gone."""
        before, after = self._read[name].key.entries, self.by_name[name].entries
        for entry in set(after).difference(before):
            self.note("ended", name, {entry.position: str(entry.ended)})
            self.note("untried", name, {entry.position: str(entry.untried)})
        left = {entry.position for entry in after}
        return [{"key": name, "position": e.position} for e in before if e.position not in left]

    def _row_of(self, name: str) -> dict[str, Any]:
        read, key, now = self._read[name], self.by_name[name], self._transaction.now
        first = key.entries[0].position if key.entries else 0
        moved_on = first != read.key.entries[0].position and key.since == now
        backing_off = {"until": key.since if key.since > now else None}
        return (
            key._replace(entries=(), lease=None)._asdict()
            | (key.lease._asdict() if key.lease else _NO_LEASE | backing_off)
            | {"place": read.place, "size": self.size(name), "floor": first}
            | {"to_the_back": moved_on or key.since != read.key.since}
        )

    def _ask(self, sql: str, rows: list[dict[str, Any]], **values: int) -> None:
        if rows:
            self._transaction.ask(sql, queue=self._queue, rows=as_json(rows), **values)
