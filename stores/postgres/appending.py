"""How entries join their keys, whether they are published, fired or retried."""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

from ..contract.store import DEDUPLICATE_US, KeptEntry, NewEntry
from ..contract.tasks import MINUTE_US
from ..contract.text import to_bytes
from ..contract.wakeups import WorkReady
from .transaction import Transaction, as_json

E = TypeVar("E", NewEntry, KeptEntry)

_IN_ITS_KEY = 1024  # bytes. Each claim copies the row, and a longer body would be compressed anew.

# An entry gets its position once its key is locked, so that no later commit can put another before
# it. A row that was inserted, rather than updated, has no `xmax`.
_APPEND = f"""
WITH {{sources}},
numbered AS MATERIALIZED (SELECT *, nextval('numbers') AS number FROM new),
grouped AS (
    SELECT *, row_number() OVER its AS nth, count(*) OVER its AS size,
           max(priority) OVER its AS highest, bool_or(priority != 0) OVER its AS has_priorities,
           repeats IS NULL AND octet_length(body) <= {_IN_ITS_KEY} AS fits
    FROM numbered WINDOW its AS (PARTITION BY queue COLLATE "C", key COLLATE "C" ORDER BY number
                                 ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)),
locked AS (
    INSERT INTO keys (queue, key, size, priority, has_priorities, since, turn, tenant,
                      first_position, first_set_at, first_due_at, first_priority, first_body)
    SELECT queue, key, size, highest, has_priorities, due_at, number,
           CASE WHEN queue IN (SELECT queue FROM queues WHERE sorts)
                THEN split_part(key, chr(9), 1) END,
           CASE WHEN fits THEN number END, set_at, due_at, priority, CASE WHEN fits THEN body END
    FROM grouped WHERE nth = 1
    ON CONFLICT (queue, key) DO UPDATE SET size = keys.size + excluded.size,
        priority = greatest(keys.priority, excluded.priority),
        has_priorities = keys.has_priorities OR excluded.has_priorities
    RETURNING queue, key, tenant, xmax = 0 AS is_new),
apart AS (
    INSERT INTO entries (position, queue, key, priority, set_at, due_at, repeats, body)
    SELECT nextval('numbers'), queue, key, priority, set_at, due_at, repeats, body FROM grouped
    WHERE (SELECT count(*) FROM locked) > 0 AND (nth > 1 OR NOT fits
        OR (queue, key) IN (SELECT queue, key FROM locked WHERE NOT is_new))),
stale AS (
    INSERT INTO stale_turns (queue, tenant)
    SELECT DISTINCT queue, tenant FROM locked WHERE tenant IS NOT NULL)
SELECT queue, count(*) FROM numbered GROUP BY queue
"""
_GIVEN = """
new AS (
    SELECT queue, key, priority, coalesce(set_at, %(now)s) AS set_at,
           coalesce(due_at, %(now)s) AS due_at, NULL::text AS repeats, body
    FROM json_to_recordset(%(rows)s)
    AS (queue text, key text, priority int, set_at bigint, due_at bigint, body bytea))
"""
_COUNT = f"""
INSERT INTO history (queue, minute, published, done, failed, dead)
VALUES (%(queue)s, %(now)s / {MINUTE_US}, %(published)s, %(done)s, %(failed)s, %(dead)s)
ON CONFLICT (queue, minute, writer) DO UPDATE SET
    published = history.published + excluded.published, done = history.done + excluded.done,
    failed = history.failed + excluded.failed, dead = history.dead + excluded.dead
"""
_SEE = f"""
INSERT INTO seen SELECT digest, %(now)s + {DEDUPLICATE_US}
FROM unnest(%(digests)s::bytea[]) AS digest
ON CONFLICT (digest) DO UPDATE SET until = excluded.until WHERE seen.until <= %(now)s
RETURNING digest
"""


def append(transaction: Transaction, sources: str, *, are_new: bool, **values: Any) -> int:
    """Returns how many. `sources` are common table expressions, the last of which is `new`.

    That gives the entries in order, with queue, key, priority, set_at, due_at, repeats and body.
    """
    counts = transaction.ask_prepared(_APPEND.format(sources=sources), **values).rows
    for queue, added in counts:
        transaction.wake(WorkReady(queue))
        count(transaction, queue, published=added * are_new)
    return sum(added for _, added in counts)


def publish(transaction: Transaction, entries: Sequence[NewEntry]) -> None:
    rows = [
        {"queue": queue, "key": key, "priority": priority, "body": to_bytes(body)}
        for queue, key, priority, body, _ in unseen(transaction, entries)
    ]
    append(transaction, _GIVEN, are_new=True, rows=as_json(rows))


def load(transaction: Transaction, entries: Sequence[KeptEntry]) -> None:
    rows = (entry._asdict() | {"body": to_bytes(entry.body)} for entry in entries)
    append(transaction, _GIVEN, are_new=False, rows=as_json(rows))


def count(transaction: Transaction, queue: str, **counts: int) -> None:
    """Add "published", "done", "failed" and "dead" to the queue's history."""
    if any(counts.values()):
        nothing = {"published": 0, "done": 0, "failed": 0, "dead": 0}
        transaction.ask_prepared(_COUNT, queue=queue, **nothing | counts)


def unseen(transaction: Transaction, entries: Sequence[E]) -> Sequence[E]:
    """Those that repeat no recent id. From now on, their ids are recent."""
    digests = [None if entry.unique is None else _digest_of(entry) for entry in entries]
    if not any(digests):
        return entries
    new = set(transaction.ask_prepared(_SEE, digests=sorted(set(filter(None, digests)))).column)
    fresh: list[E] = []
    for entry, digest in zip(entries, digests, strict=True):
        if digest is None or digest in new:
            fresh.append(entry)
            new.discard(digest)
    return fresh


def _digest_of(entry: NewEntry | KeptEntry) -> bytes:
    return hashlib.sha256(to_bytes(f"{entry.queue}\t{entry.key}\t{entry.unique}")).digest()
