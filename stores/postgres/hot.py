"""The statements that all work passes through, in PostgreSQL's own words. See `HotStatements`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..contract.backlog import DEDUPLICATE_US
from ..contract.journals import Addition, Taken
from ..contract.text import to_bytes
from ..contract.timers import StoredTimer
from ..contract.wakeups import WorkReady
from ..sql.keys import REPLACE_ENDED
from ..sql.queries import TENANT
from ..sql.transaction import Answer, Appended
from .transaction import PostgresTransaction, as_json

_IN_ITS_KEY = 1024  # bytes. Each claim copies the row, and longer content would be compressed anew.

# A task gets its position once its key is locked, so that no later commit can put another before
# it. A row that was inserted, rather than updated, has no `xmax`.
_APPEND = f"""
WITH {{sources}},
numbered AS MATERIALIZED (SELECT *, nextval('numbers') AS number FROM new),
grouped AS (
    SELECT *, row_number() OVER its AS nth, count(*) OVER its AS size,
           max(priority) OVER its AS highest, bool_or(priority != 0) OVER its AS has_priorities,
           coalesce(given_id, to_hex(number) || '-0') AS id,
           repeats IS NULL AND notes IS NULL AND octet_length(content) <= {_IN_ITS_KEY} AS fits
    FROM numbered WINDOW its AS (PARTITION BY queue COLLATE "C", key COLLATE "C" ORDER BY number
                                 ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)),
locked AS (
    INSERT INTO task_keys (queue, key, size, minus_priority, has_priorities, since, turn, tenant,
        first_position, first_set_at, first_due_at, first_priority, first_id, first_content)
    SELECT queue, key, size, -highest, has_priorities, due_at, number,
           CASE WHEN queue IN (SELECT queue FROM queue_settings WHERE sorts) THEN {TENANT} END,
           CASE WHEN fits THEN number END, set_at, due_at, priority,
           CASE WHEN fits THEN id END, CASE WHEN fits THEN content END
    FROM grouped WHERE nth = 1
    ON CONFLICT (queue, key) DO UPDATE SET size = task_keys.size + excluded.size,
        minus_priority = least(task_keys.minus_priority, excluded.minus_priority),
        has_priorities = task_keys.has_priorities OR excluded.has_priorities
    RETURNING queue, key, tenant, xmax = 0 AS is_new),
apart AS (
    INSERT INTO queued_tasks (
        position, queue, key, id, priority, set_at, due_at, repeats, notes, content)
    SELECT nextval('numbers'), queue, key, id, priority, set_at, due_at, repeats, notes, content
    FROM grouped WHERE (SELECT count(*) FROM locked) > 0 AND (nth > 1 OR NOT fits
        OR (queue, key) IN (SELECT queue, key FROM locked WHERE NOT is_new))),
stale AS (
    INSERT INTO stale_tenants (queue, tenant)
    SELECT DISTINCT queue, tenant FROM locked WHERE tenant IS NOT NULL)
SELECT queue, count(*) FROM numbered GROUP BY queue
"""
_GIVEN = """
new AS (
    SELECT queue, key, priority, id AS given_id, coalesce(set_at, %(now)s) AS set_at,
           coalesce(due_at, %(now)s) AS due_at, NULL::text AS repeats, notes, content
    FROM json_to_recordset(%(rows)s) AS (queue text, key text, priority int, id text,
        set_at bigint, due_at bigint, notes text, content bytea))
"""
_SEE = f"""
INSERT INTO seen_ids SELECT digest, %(now)s + {DEDUPLICATE_US}
FROM unnest(%(digests)s::bytea[]) AS digest
ON CONFLICT (digest) DO UPDATE SET until = excluded.until WHERE seen_ids.until <= %(now)s
RETURNING digest
"""
# It is planned each time: while the table is small, the best plan goes through the whole queue.
# The notes are what `Notes.dump` gives for one attempt that has succeeded.
_ACKNOWLEDGE = f"""
WITH gone AS (
    DELETE FROM task_keys
    WHERE queue = %(queue)s AND key = ANY(ARRAY(SELECT jsonb_object_keys(%(fences)s)))
    AND size = 1 AND first_position IS NOT NULL
    AND coalesce(fence, 0) = (%(fences)s::jsonb->key)::bigint
    RETURNING *),
kept AS (
    INSERT INTO ended_tasks (queue, key, id, state, ended_at, kept_until, priority, set_at, due_at,
        attempts, notes, content)
    SELECT queue, key, first_id, 'done', %(now)s, %(now)s + span, first_priority, first_set_at,
        first_due_at, attempt,
        json_build_object('history', ARRAY[json_build_array(node, claimed_at, %(now)s)])::text,
        first_content
    FROM gone, (SELECT greatest(max((settings::json->>'keep_done')::bigint), %(keep)s) AS span
                FROM queue_settings WHERE queue = %(queue)s) AS settings
    WHERE span > 0 {REPLACE_ENDED})
SELECT key FROM gone
"""
_ADD_STEPS = """
WITH given AS MATERIALIZED (
    SELECT it, (it->>4)::bigint = (
        SELECT fence FROM task_keys WHERE queue = it->>0 AND key = it->>1 AND NOT cancelled
        FOR SHARE) AS fits
    FROM jsonb_array_elements(%(rows)s) AS it),
added AS (
    INSERT INTO journal_entries (at, queue, key, id, content)
    SELECT %(now)s, it->>0, it->>1, it->>3, convert_to(it->>5, 'UTF8') FROM given WHERE fits)
SELECT %(now)s, jsonb_agg(it->2)::text FROM given WHERE fits IS NOT true
"""
_LOCK_TIMERS = """
SELECT count(*) FROM json_to_recordset(%(rows)s) AS wanted (a text, b text, c text), LATERAL (
    SELECT FROM waiting_timers WHERE queue = a AND key = b AND name = c
    ORDER BY queue, key, name FOR UPDATE
) AS locked
"""


def see(transaction: PostgresTransaction, digests: Sequence[bytes]) -> Callable[[], set[bytes]]:
    answer = transaction.ask_prepared(_SEE, digests=list(digests))
    return lambda: set(map(to_bytes, answer.column))


def append(transaction: PostgresTransaction, tasks: Sequence[Appended]) -> None:
    rows: list[dict[str, Any]] = []
    for queue, key, priority, id, content, set_at, due_at, notes, _ in tasks:
        stored = f"\\x{to_bytes(content).hex()}"
        rows.append({"queue": queue, "key": key, "priority": priority, "id": id, "content": stored})
        if set_at is not None:
            rows[-1].update(set_at=set_at, due_at=due_at, notes=notes)
    if rows:
        append_from(transaction, _GIVEN, rows=as_json(rows))
    for queue in dict.fromkeys(task.queue for task in tasks):
        transaction.wake(WorkReady(queue))


def append_from(transaction: PostgresTransaction, sources: str, **values: Any) -> Answer:
    """`sources` are common table expressions, the last of which is `new`, as in `_GIVEN`.

    The answer has each queue with its count.
    """
    return transaction.ask_prepared(_APPEND.format(sources=sources), **values)


def acknowledge(
    transaction: PostgresTransaction, queue: str, fences: Mapping[str, int], keep: int
) -> list[str]:
    return transaction.ask(_ACKNOWLEDGE, queue=queue, fences=json.dumps(fences), keep=keep).column


def add_steps(
    transaction: PostgresTransaction, additions: Sequence[Addition]
) -> Callable[[], Taken]:
    """In the order of their keys, which it locks."""
    rows = sorted(
        (*each.owner[:2], n, each.owner.id, *each[1:3]) for n, each in enumerate(additions)
    )
    answer = transaction.ask_prepared(_ADD_STEPS, rows=json.dumps(rows, ensure_ascii=False))

    def taken() -> Taken:
        ((now, refused),) = answer.rows
        times: Taken = [now] * len(additions)
        for index in json.loads(refused or "[]"):
            times[index] = None
        return times

    return taken


def lock_timers(transaction: PostgresTransaction, which: Iterable[tuple[str, str, str]]) -> None:
    rows = ({"a": queue, "b": key, "c": name} for queue, key, name in sorted(which))
    transaction.ask(_LOCK_TIMERS, rows=as_json(rows))


def load_timers(transaction: PostgresTransaction, timers: Sequence[StoredTimer]) -> None:
    """Just as they are."""
    latest = sorted({timer[1:4]: timer for timer in timers}.items())
    rows = [timer._asdict() | {"content": to_bytes(timer.content)} for _, timer in latest]
    changes = ", ".join(f"{name} = excluded.{name}" for name in StoredTimer._fields)
    transaction.insert(
        "waiting_timers", rows, f"ON CONFLICT (queue, key, name) DO UPDATE SET {changes}"
    )
