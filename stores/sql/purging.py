"""One step of a purge. Each function also returns whether there may be more."""

from collections import Counter

from ..contract.backlog import Purged
from ..contract.scope import Scope
from ..contract.steps import ROWS_A_STEP
from ..contract.tasks import State
from ..contract.wakeups import LeasesRevoked
from .fairness import fairness_of
from .queries import AT_PLACES, ID_HASH, TENANT, delete_step, within
from .settings import ask_settings, lock_queue
from .transaction import Transaction

# By a range alone: with `key =` beside it, SQLite would sort all of that key's tasks at each step.
_TASKS = f"""
SELECT ctid, key, octet_length(content) FROM queued_tasks
WHERE queue = %(queue)s AND key BETWEEN %(first)s AND %(last)s
ORDER BY key, position LIMIT {ROWS_A_STEP}
"""
_KEEP_COUNTING = f"""
INSERT INTO revoked_leases SELECT queue, key, fence, {TENANT}, until FROM task_keys
WHERE {AT_PLACES} AND coalesce(fence, 0) > 0 AND until + 0 > %(now)s
"""
_ENDED = f"""
SELECT ctid, state, octet_length(content) + coalesce(octet_length(notes), 0) FROM ended_tasks
WHERE {{}} ORDER BY key, {ID_HASH} LIMIT {ROWS_A_STEP} FOR UPDATE
"""
_AS_NEW = {
    **dict.fromkeys(("fence", "first_position", "first_id", "first_content")),
    **dict.fromkeys(("held", "attempt", "singly", "blocked"), 0),
    **dict.fromkeys(("crashed", "alone", "abandoned", "cancelled"), False),
}
_PAUSE_US = 1_000_000  # for what is left of a key after a step, so that no worker takes it


def purge_queued(transaction: Transaction, scope: Scope) -> tuple[Purged, bool]:
    (condition, values), queue = within(scope), scope.queue or ""
    lock_queue(transaction, queue)
    read_settings = ask_settings(transaction, queue)
    keys = transaction.ask(
        "SELECT key, ctid, size, first_position, CASE WHEN held > 0 THEN %(now)s - claimed_at END"
        f" FROM task_keys WHERE {condition} ORDER BY key LIMIT {ROWS_A_STEP} FOR UPDATE",
        **values,
    ).rows
    if read_settings().counts_leases:
        transaction.ask(_KEEP_COUNTING, places=[row[1] for row in keys])
    first, last = (keys[0][0], keys[-1][0]) if keys else ("", "")
    tasks = delete_step(transaction, "queued_tasks", _TASKS, queue=queue, first=first, last=last)
    gone = Counter(key for _, key, _ in tasks)
    gone.update(key for key, _, _, first_position, _ in keys if first_position)
    left = {key: size - gone[key] for key, _, size, *_ in keys}
    paused = dict.fromkeys(("since", "until"), transaction.now + _PAUSE_US) | _AS_NEW
    rest = [paused | {"queue": queue, "key": key, "size": n} for key, n in left.items() if n > 0]
    transaction.update("task_keys", ("queue", "key"), rest)
    emptied = [{"queue": queue, "key": key} for key, size in left.items() if size <= 0]
    transaction.delete("task_keys", emptied)
    sql = "DELETE FROM stale_tenants WHERE queue = %(queue)s AND tenant = %(tenant)s"
    transaction.ask(sql, **values)
    fairness_of(transaction, queue, read_settings()).place([scope.tenant or ""])
    ago = min((row[-1] for row in keys if row[-1] is not None), default=None)
    if ago is not None:
        transaction.wake(LeasesRevoked(queue))
    return Purged(gone.total(), ago), bool(rest) or len(keys) == ROWS_A_STEP


def purge_ended(transaction: Transaction, scope: Scope) -> tuple[Purged, bool]:
    condition, values = within(scope)
    rows = delete_step(transaction, "ended_tasks", _ENDED.format(condition), **values)
    dead = sum(state == State.DEAD.value for _, state, _ in rows)
    return Purged(dead, None, len(rows) - dead), bool(rows)
