"""The statements that all work passes through, in SQLite's own words. See `HotStatements`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..contract.backlog import DEDUPLICATE_US
from ..contract.journals import Addition, Taken
from ..contract.steps import ROWS_A_STEP
from ..contract.text import tenant_of
from ..contract.wakeups import WorkReady
from ..editing import keys_by_fence
from ..sql.keys import REPLACE_ENDED
from ..sql.settings import ask_settings, mark_stale
from ..sql.transaction import Appended
from .queries import array, value
from .transaction import SqliteTransaction

_IN_ITS_KEY = 512  # bytes. Each claim writes the row anew.

_SEEN = """
SELECT json_group_array(hex(digest)) FROM (VALUES {}) CROSS JOIN seen_ids ON digest = column1
WHERE until > ?
"""
_SEE = "ON CONFLICT (digest) DO UPDATE SET until = excluded.until"
_LISTED = "queue = %(queue)s AND key = ANY(%(keys)s::text[])"
_EXISTING = f"SELECT key, tenant FROM task_keys WHERE {_LISTED}"
_NEW_KEYS = """
INSERT INTO task_keys (queue, tenant, key, size, minus_priority, has_priorities, since, turn,
    first_position, first_set_at, first_due_at, first_priority, first_id, first_content)
SELECT ?, iif(?, substr(column1, 1, instr(column1, char(9)) - 1), NULL), column1, 1, -column3,
    column3 != 0, column5, column2, column2, column4, column5, column3, column6, column7
FROM (VALUES {})
"""
_OTHERS = """
INSERT INTO queued_tasks (
    queue, key, position, priority, set_at, due_at, id, content, notes, repeats)
SELECT ?, * FROM (VALUES {})
"""
_GROW_KEYS = """
INSERT INTO task_keys (queue, key, size, minus_priority, has_priorities, since, turn, tenant)
SELECT queue, key, 1, -priority, priority != 0, due_at, position,
       iif(?, substr(key, 1, instr(key, char(9)) - 1), NULL)
FROM queued_tasks NOT INDEXED WHERE rowid > ?
ON CONFLICT (queue, key) DO UPDATE SET size = size + 1,
    minus_priority = min(minus_priority, excluded.minus_priority),
    has_priorities = has_priorities OR excluded.has_priorities
"""
_PLAIN = f"task_keys WHERE {_LISTED} AND fence + 0 = %(fence)s AND size = 1 AND first_position > 0"
# Its notes are what `Notes.dump` gives for one attempt that has succeeded.
_KEEP = f"""
INSERT INTO ended_tasks (
    queue, key, id, state, ended_at, kept_until, priority, set_at, due_at, attempts, notes, content)
SELECT queue, key, first_id, 'done', %(now)s, %(now)s + %(span)s, first_priority, first_set_at,
    first_due_at, attempt,
    json_object('history', json_array(json_array(node, claimed_at, %(now)s))), first_content
FROM {_PLAIN} {REPLACE_ENDED}
"""


_ADD_STEP = """
INSERT INTO journal_entries (queue, key, id, content, at) SELECT ?1, ?2, ?3, ?5, ?6
FROM task_keys WHERE queue = ?1 AND key = ?2 AND fence + 0 = ?4 AND NOT cancelled
"""


def see(transaction: SqliteTransaction, digests: Sequence[bytes]) -> Callable[[], set[bytes]]:
    unseen, now = set(digests), transaction.now
    for start in range(0, len(digests), ROWS_A_STEP):
        some = digests[start : start + ROWS_A_STEP]
        sql = _SEEN.format(",".join(["(?)"] * len(some)))
        unseen -= set(map(bytes.fromhex, array(transaction.connection, sql, (*some, now))))
    rows = [{"digest": it, "until": now + DEDUPLICATE_US} for it in digests if it in unseen]
    transaction.insert("seen_ids", rows, _SEE)
    return lambda: unseen


def append(transaction: SqliteTransaction, tasks: Sequence[Appended]) -> None:
    """One without an id gets it from its position."""
    by_queue = defaultdict[str, list[Appended]](list)
    for task in tasks:
        by_queue[task.queue].append(task)
    for queue, its_tasks in by_queue.items():
        _append(transaction, queue, its_tasks)
        transaction.wake(WorkReady(queue))


def acknowledge(
    transaction: SqliteTransaction, queue: str, fences: Mapping[str, int], keep: int
) -> list[str]:
    span, ended = max(ask_settings(transaction, queue)().keep_done, keep), list[str]()
    for fence, keys in keys_by_fence(fences).items():
        which = {"queue": queue, "fence": fence, "keys": keys}
        if span:
            transaction.ask(_KEEP, span=span, **which)
        # Most often all of them go, and then the count tells which.
        transaction.ask("SAVEPOINT all_of_them")
        if 0 < (count := transaction.ask(f"DELETE FROM {_PLAIN}", **which).count) < len(keys):
            transaction.ask("ROLLBACK TO all_of_them")
            keys = transaction.ask(f"SELECT key FROM {_PLAIN}", **which).column
            transaction.ask(f"DELETE FROM {_PLAIN}", **which)
        transaction.ask("RELEASE all_of_them")
        ended += keys if count else ()
    return ended


def add_steps(transaction: SqliteTransaction, additions: Sequence[Addition]) -> Callable[[], Taken]:
    now, rows = (
        transaction.now,
        [(*owner, fence, text.encode()) for owner, fence, text, _ in additions],
    )
    taken: Taken = [
        now if transaction.connection.execute(_ADD_STEP, (*row, now)).rowcount else None
        for row in rows
    ]
    return lambda: taken


def lock_timers(transaction: SqliteTransaction, which: Iterable[tuple[str, str, str]]) -> None:
    """A writer has the whole file."""


def _append(transaction: SqliteTransaction, queue: str, tasks: Sequence[Appended]) -> None:
    now, connection = transaction.now, transaction.connection
    sorts = value(connection, "SELECT sorts FROM queue_settings WHERE queue = ?", (queue,))
    existing = transaction.ask(_EXISTING, queue=queue, keys=[task.key for task in tasks]).rows
    known = {key for key, _ in existing}
    first, others = list[Sequence[Any]](), list[Sequence[Any]]()
    for position, task in zip(transaction.numbers(len(tasks)), tasks, strict=True):
        _, key, priority, id, content, set_at, due_at, notes, repeats = task
        raw = content.encode("utf-8", "surrogateescape")
        set_at, due_at = now if set_at is None else set_at, now if due_at is None else due_at
        row = (key, position, priority, set_at, due_at, id or f"{position:x}-0", raw)
        if key in known or notes or repeats is not None or len(raw) > _IN_ITS_KEY:
            others.append((*row, notes, repeats))
        else:
            first.append(row)
        known.add(key)
    transaction.with_values(_NEW_KEYS, first, queue, sorts)
    if others:
        before = value(connection, "SELECT coalesce(max(rowid), 0) FROM queued_tasks")
        transaction.with_values(_OTHERS, others, queue)
        connection.execute(_GROW_KEYS, (sorts, before))
    tenants = [tenant for _, tenant in existing]
    mark_stale(transaction, queue, [tenant_of(task.key) for task in tasks] if sorts else tenants)
