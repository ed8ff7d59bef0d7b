"""The backlog in PostgreSQL: publishing, dead letters, counts and purges."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..contract.scope import Scope
from ..contract.store import (
    Claimed,
    DeadEntry,
    KeptEntry,
    NewEntry,
    Purged,
    QueueCounts,
    Settlement,
)
from ..contract.text import from_bytes, to_bytes
from ..contract.wakeups import LeasesRevoked
from . import appending
from . import settlements as settling
from .claims import Claims
from .database import Database
from .queries import ROWS_A_STEP, among, one_step, queued, queues_in, with_id, within
from .transaction import Transaction, as_json
from .turns import ask_settings, lock_queue, turns_of

_DEAD_COLUMNS = "ref, key, set_at, due_at, died_at, attempts, error, body, priority"
_LOAD_DEAD = """
INSERT INTO dead (queue, key, priority, set_at, due_at, body, died_at, attempts, error)
SELECT * FROM json_to_recordset(%(rows)s) AS (queue text, key text, priority int, set_at bigint,
    due_at bigint, body bytea, at bigint, attempts int, error text)
"""
_REMOVE_DEAD = "DELETE FROM dead WHERE queue = %(queue)s AND ref = ANY(%(refs)s::bigint[])"
_RETRIED = f"""
revived AS ({_REMOVE_DEAD} RETURNING *),
new AS (SELECT queue, key, priority, set_at, due_at, NULL::text AS repeats, body
        FROM revived ORDER BY ref)
"""
_EXPORT = one_step(
    f"queue, key, priority, set_at, due_at, {with_id()}, position",
    queued("queue = %(queue)s AND key >= %(after_key)s"),
)
_FIRST_DUE = """coalesce(CASE WHEN first_position IS NOT NULL THEN first_due_at END, (
    SELECT due_at FROM entries WHERE queue = keys.queue AND key = keys.key AND position >= floor
    ORDER BY position LIMIT 1))"""
_COUNTS = f"""
SELECT queue, sum(depth)::bigint, sum(leased)::bigint, sum(dead)::bigint, max(waited), max(age)
FROM (
    SELECT queue, sum(size) AS depth, count(fence) AS leased, 0 AS dead,
           max(CASE WHEN until IS NULL THEN %(now)s - since ELSE 0 END) AS waited,
           %(now)s - min({_FIRST_DUE}) AS age
    FROM keys GROUP BY queue
    UNION ALL SELECT queue, 0, 0, count(*), 0, 0 FROM dead GROUP BY queue
) AS parts GROUP BY queue
"""
_TENANTS = """
SELECT split_part(key, chr(9), 1), sum(size) FROM keys WHERE queue = %(queue)s
GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT %(limit)s
"""
_ITS_ENTRIES = f"""
SELECT e.* FROM keys AS k, LATERAL (
    SELECT ctid AS place, body FROM entries WHERE queue = k.queue AND key = k.key
    AND position >= k.floor ORDER BY position LIMIT {ROWS_A_STEP}) AS e
WHERE k.ctid = ANY(%(places)s::tid[]) LIMIT {ROWS_A_STEP}
"""
_PURGE_ENTRIES = f"DELETE FROM entries WHERE {among(one_step('place', _ITS_ENTRIES))} RETURNING key"
_KEEP_COUNTING = """
INSERT INTO revoked SELECT queue, key, fence, split_part(key, chr(9), 1), until FROM keys
WHERE ctid = ANY(%(places)s::tid[]) AND coalesce(fence, 0) > 0 AND until + 0 > %(now)s
"""
# What is left of a key after a step of its purge waits a second, so that no worker takes it.
_REVOKE = """
UPDATE keys SET size = rest.size, since = %(now)s + 1000000, until = %(now)s + 1000000,
    fence = NULL,
    held = 0, attempt = 0, singly = 0, crashed = false, alone = false, abandoned = false,
    cancelled = false, first_position = NULL, first_body = NULL
FROM json_to_recordset(%(rows)s) AS rest (place tid, size int) WHERE keys.ctid = rest.place
"""


class PostgresBacklog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._claims = Claims(database)

    def publish(self, entries: Sequence[NewEntry]) -> None:
        self._database.write(lambda transaction: appending.publish(transaction, entries))

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        return self._claims.claim(queue, key, keys, limit, lease)

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> list[int | None]:
        return settling.settle(self._database, queue, settlements)

    def dead(self, queue: str, scope: Scope) -> Iterator[DeadEntry]:
        condition, values = within(scope._replace(queue=queue))
        some = f"SELECT * FROM dead WHERE {condition} AND ref > %(after)s ORDER BY ref"
        sql, values["after"] = one_step(_DEAD_COLUMNS, f"{some} LIMIT {ROWS_A_STEP}"), 0
        while rows := self._database.read(lambda tx: tx.ask(sql, **values).rows):
            for ref, *fields, body, priority in rows:
                yield DeadEntry._make([(ref, 0), *fields, from_bytes(body), priority])
            values["after"] = rows[-1][0]

    def remove_dead(self, queue: str, refs: Sequence[tuple[int, int]], *, retry: bool) -> int:
        def work(transaction: Transaction) -> int:
            numbers = [ref for ref, _ in refs]
            if retry:
                return appending.append(
                    transaction, _RETRIED, are_new=False, queue=queue, refs=numbers
                )
            return transaction.ask(_REMOVE_DEAD, queue=queue, refs=numbers).count

        return self._database.write(work)

    def entries(self) -> Iterator[KeptEntry]:
        for queue in self.queues():
            values = {"queue": queue, "after_key": "", "after": 0, "rows": ROWS_A_STEP}
            while rows := self._database.read(lambda tx, at=values: tx.ask(_EXPORT, **at).rows):
                for _, key, priority, set_at, due_at, body, *_ in rows:
                    yield KeptEntry(queue, key, priority, set_at, due_at, from_bytes(body))
                values.update(after_key=rows[-1][1], after=rows[-1][-1])

    def load(self, entries: Sequence[KeptEntry]) -> int:
        def work(transaction: Transaction) -> int:
            fresh = appending.unseen(transaction, entries)
            appending.load(transaction, [entry for entry in fresh if not entry.death])
            dead = (
                entry._asdict() | entry.death._asdict() | {"body": to_bytes(entry.body)}
                for entry in fresh
                if entry.death
            )
            transaction.ask(_LOAD_DEAD, rows=as_json(dead))
            return len(fresh)

        return self._database.write(work)

    def queues(self) -> list[str]:
        sql = " UNION ".join(f"({queues_in(table)})" for table in ("keys", "dead", "kept"))
        return sorted(self._database.read(lambda transaction: transaction.ask(sql).column))

    def counts(self) -> dict[str, QueueCounts]:
        rows = self._database.read(lambda transaction: transaction.ask(_COUNTS).rows)
        return {queue: QueueCounts(*counts) for queue, *counts in rows}

    def tenants(self, queue: str, limit: int) -> list[tuple[str, int]]:
        rows = self._database.read(lambda tx: tx.ask(_TENANTS, queue=queue, limit=limit).rows)
        return [(tenant, depth) for tenant, depth in rows]

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        scope = scope._replace(queue=queue)
        condition, values = within(scope)
        some = f"SELECT ctid FROM kept WHERE {condition} ORDER BY key LIMIT 100"
        more = True
        while more:
            purged, more = self._database.write(lambda tx: _purge_some(tx, queue, scope))
            yield purged
        sql = f"DELETE FROM kept WHERE {among(some)}"
        while self._database.write(lambda transaction: transaction.ask(sql, **values)).count:
            yield Purged(0, None)


def _purge_some(transaction: Transaction, queue: str, scope: Scope) -> tuple[Purged, bool]:
    condition, values = within(scope)
    lock_queue(transaction, queue)
    read_settings = ask_settings(transaction, queue)
    keys = transaction.ask(
        "SELECT key, ctid, size, first_position, CASE WHEN held > 0 THEN %(now)s - claimed_at END"
        f" FROM keys WHERE {condition} ORDER BY key LIMIT {ROWS_A_STEP} FOR UPDATE",
        **values,
    ).rows
    places = [row[1] for row in keys]
    if read_settings().counts_leases:
        transaction.ask(_KEEP_COUNTING, places=places)
    gone = Counter(transaction.ask(_PURGE_ENTRIES, places=places).column)
    gone.update(key for key, _, _, first_position, _ in keys if first_position)
    left = {place: size - gone[key] for key, place, size, *_ in keys}
    rest = [{"place": place, "size": size} for place, size in left.items() if size]
    transaction.ask(_REVOKE, rows=as_json(rest))
    emptied = [place for place, size in left.items() if not size]
    transaction.ask("DELETE FROM keys WHERE ctid = ANY(%(all)s::tid[])", all=emptied)
    transaction.ask(
        "DELETE FROM stale_turns WHERE queue = %(queue)s AND tenant = %(tenant)s", **values
    )
    turns_of(transaction, queue, read_settings()).place([scope.tenant or ""])
    ago = min((row[-1] for row in keys if row[-1] is not None), default=None)
    if ago is not None:
        transaction.wake(LeasesRevoked(queue))
    return Purged(gone.total(), ago), bool(rest) or len(keys) == ROWS_A_STEP
