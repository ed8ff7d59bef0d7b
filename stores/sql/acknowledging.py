"""The plain acknowledgement of a batch whose tasks don't all lie in their key's row.

It does what `rules.settled` would, for keys that have no notes, no retries and no priorities.
"""

from collections.abc import Mapping
from typing import Any

from ..contract.wakeups import WorkReady
from .keys import NO_LEASE
from .queries import AT_PLACES, ITS, SKIP_LOCKED
from .settings import mark_stale
from .transaction import Transaction

_PLAIN_KEY = f"""
SELECT key, size, held, held - (first_position IS NOT NULL)::int AS apart, floor, tenant
FROM task_keys WHERE {ITS} AND coalesce(fence, 0) = %(fence)s AND singly = 0 AND blocked = 0
AND NOT cancelled AND (held = size OR NOT has_priorities)
"""
_FIRST_TASKS = f"""
SELECT ctid, position, notes IS NOT NULL FROM queued_tasks WHERE {ITS} AND position >= %(floor)s
ORDER BY position LIMIT %(count)s
"""
_AFTER_A_BATCH = {
    **NO_LEASE,
    **dict.fromkeys(("until", "first_position", "first_id", "first_content")),
    "attempt": 0,
    "crashed": False,
}


def end_batches(
    transaction: Transaction, queue: str, fences: Mapping[str, int], *, holds_keys: bool
) -> tuple[dict[str, int], int]:
    """Returns how many tasks each key that it has taken still has, and how many have ended.

    Writers lock keys in order. A transaction that `holds_keys` already would break that order and
    could deadlock, so it leaves out the keys that another has locked.
    """
    plain = f"{_PLAIN_KEY} {SKIP_LOCKED if holds_keys else 'FOR UPDATE'}"
    given = [{"key": key, "fence": fence} for key, fence in sorted(fences.items())]
    keys = [row for rows in transaction.each(plain, given, queue=queue) for row in rows]
    given = [{"key": row[0], "floor": row[4], "count": row[3] + 1} for row in keys]
    lists = transaction.each(_FIRST_TASKS, given, queue=queue)
    left, done, places = dict[str, int](), 0, list[Any]()
    going_on, tenants = list[dict[str, Any]](), list[str | None]()
    for (key, size, held, apart, _, tenant), tasks in zip(keys, lists, strict=True):
        if any(has_notes for _, _, has_notes in tasks) or len(tasks) < apart + (size > held):
            continue
        left[key], done = size - held, done + held
        places += (place for place, _, _ in tasks[:apart])
        if size > held:
            going_on.append(
                {"queue": queue, "key": key, "size": size - held, "floor": tasks[-1][1]}
            )
            tenants.append(tenant)
    if places:
        transaction.ask(f"DELETE FROM queued_tasks WHERE {AT_PLACES}", places=places)
    emptied = [{"queue": queue, "key": key} for key, size in left.items() if not size]
    transaction.delete("task_keys", emptied)
    if going_on:
        turns = zip(going_on, transaction.numbers(len(going_on)), strict=True)
        rows = [_AFTER_A_BATCH | row | {"since": transaction.now, "turn": n} for row, n in turns]
        transaction.update("task_keys", ("queue", "key"), rows)
        mark_stale(transaction, queue, tenants)
        transaction.wake(WorkReady(queue))
    return left, done
