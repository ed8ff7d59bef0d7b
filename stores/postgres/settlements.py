"""How batches end or go on, in PostgreSQL."""

import json
from collections.abc import Sequence

from ..contract.store import CRASHED, Action, Settlement
from ..contract.tasks import State
from ..contract.wakeups import WorkReady
from ..rules import backlog as model
from ..rules.fairness import tenant_of
from .appending import count
from .database import Database
from .keys import LockedKeys, keeping, mark_stale
from .queries import with_id
from .transaction import Transaction
from .turns import ask_settings, lock_queue

_KEEP = keeping(f"""
    SELECT queue, key, first_position AS position, %(now)s + span AS until, 'done' AS state,
           first_priority AS priority, first_set_at AS set_at, first_due_at AS due_at,
           attempt AS attempts, NULL AS progress, NULL AS result,
           {with_id("first_position", "first_body")} AS body
    FROM gone, (SELECT (settings->>'keep_done')::bigint AS span FROM queues
                WHERE queue = %(queue)s) AS settings
    WHERE span > 0
""")
# The keys that have nothing but the entry in their own row. It is planned each time: while the
# table is small, the best plan goes through the whole queue.
_ACKNOWLEDGE = f"""
WITH gone AS (
    DELETE FROM keys
    WHERE queue = %(queue)s AND key = ANY(ARRAY(SELECT jsonb_object_keys(%(fences)s)))
    AND size = 1 AND first_position IS NOT NULL
    AND coalesce(fence, 0) = (%(fences)s::jsonb->key)::bigint
    RETURNING *),
kept AS ({_KEEP})
SELECT key, tenant FROM gone
"""


def settle(database: Database, queue: str, settlements: Sequence[Settlement]) -> list[int | None]:
    """In two transactions, as each locks its keys in order."""
    fences = {
        key: fence
        for key, fence, action, done, _, _, progress, results in settlements
        if action is Action.ACK_ALL and len(done) == 1 and not (progress or results)
    }
    left: dict[str, int] = {}
    if fences:
        left |= database.write(lambda transaction: _acknowledge(transaction, queue, fences))
    if rest := [settlement for settlement in settlements if settlement.key not in left]:
        left |= database.write(lambda transaction: _settle(transaction, queue, rest))
    return [left.get(settlement.key) for settlement in settlements]


def recover(transaction: Transaction, queue: str, names: Sequence[str]) -> list[str]:
    """End the leases of these keys, which have run out. Returns those whose entry was buried."""
    if not names:
        return []
    keys, buried = LockedKeys(transaction, queue, names), list[str]()
    for name, key in keys.by_name.items():
        keys.by_name[name], dead = model.recovered(key, transaction.now)
        keys.bury(name, dead, CRASHED)
        buried += [name] * len(dead)
        is_spent = key.lease and not key.lease.abandoned and not all(e.ended for e in key.batch)
        keys.counts["failed"] += bool(is_spent and not dead)
    keys.write(keep_done=0)
    return buried


def _acknowledge(transaction: Transaction, queue: str, fences: dict[str, int]) -> dict[str, int]:
    read_settings = ask_settings(transaction, queue)
    gone = transaction.ask(_ACKNOWLEDGE, queue=queue, fences=json.dumps(fences)).rows
    settings = read_settings()
    if settings.tenant_running:
        mark_stale(transaction, queue, (tenant for _, tenant in gone))
    if gone and settings.counts_leases:
        transaction.wake(WorkReady(queue))
    count(transaction, queue, done=len(gone))
    return {key: 0 for key, _ in gone}


def _settle(transaction: Transaction, queue: str, settlements: list[Settlement]) -> dict[str, int]:
    lock_queue(transaction, queue, shared=True)  # so that no claim is counting leases meanwhile
    read_settings = ask_settings(transaction, queue)
    keys = LockedKeys(transaction, queue, [settlement.key for settlement in settlements])
    settings, now, left = read_settings(), transaction.now, dict[str, int]()
    for settlement in settlements:
        name = settlement.key
        before = keys.by_name.get(name, model.Key())
        settled = model.settled(before, now, settlement, counted=settings.counts_leases)
        if settled is None:
            if settings.counts_leases:
                _settle_revoked(transaction, queue, settlement)
            continue
        keys.by_name[name], dead = settled
        keys.bury(name, dead, settlement.error)
        _note_outcome(keys, settlement, before, keeps=bool(settings.keep_done))
        left[name] = keys.size(name)
        if not keys.by_name[name].lease and (left[name] or settings.counts_leases):
            transaction.wake(WorkReady(queue))
    keys.write(settings.keep_done)
    return left


def _note_outcome(keys: LockedKeys, settlement: Settlement, key: model.Key, *, keeps: bool) -> None:
    """Notes what the model has no field for."""
    assert key.lease is not None
    name, batch = settlement.key, [entry.position for entry in key.batch]
    ended = [entry.position for entry in key.batch if entry.ended]
    outcome = model.outcome(settlement, batch, ended, cancelled=key.lease.cancelled)
    keys.note("progress", name, settlement.progress or {})
    keys.note("result", name, (keeps and settlement.results) or {})
    keys.keep(name, outcome.done, State.DONE, key.attempt)
    keys.counts["done"] += len(outcome.done)
    rest = sorted(set(batch).difference(outcome.gone))
    if rest and outcome.action is Action.FAIL:
        keys.note("error", name, {rest[0]: settlement.error})
        keys.counts["failed"] += 1


def _settle_revoked(transaction: Transaction, queue: str, settlement: Settlement) -> None:
    its = "WHERE queue = %(queue)s AND key = %(key)s AND fence = %(fence)s"
    which = {"queue": queue, "key": settlement.key, "fence": settlement.fence}
    if settlement.action in model.RENEWALS:
        sql = f"UPDATE revoked SET until = %(now)s + %(delay)s {its} AND until + 0 > %(now)s"
        transaction.ask(sql, delay=settlement.delay, **which)
    elif settlement.action is not Action.ABANDON:
        transaction.ask(f"DELETE FROM revoked {its}", **which)
        mark_stale(transaction, queue, [tenant_of(settlement.key)])
        transaction.wake(WorkReady(queue))
