"""The settings and pauses of queues, in SQL."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..contract.queues import UNLIMITING, Allowance, Settings
from ..contract.steps import ROWS_A_STEP
from ..contract.wakeups import LeasesRevoked, WorkReady
from .fairness import IS_SORTED, allowances_of, fairness_of
from .queries import TENANT, among
from .settings import ask_settings, lock_queue
from .transaction import Database, Transaction

_LEASED = "FROM task_keys WHERE queue = %(queue)s AND fence IS NOT NULL ORDER BY until"
_SORT_LEASED = f"""
UPDATE task_keys SET tenant = {TENANT} WHERE {among(f"SELECT ctid {_LEASED} FOR UPDATE")}
AND tenant IS NULL
"""
_SAVE = """
INSERT INTO queue_settings VALUES (%(queue)s, %(settings)s,
    %(needs_turns)s OR EXISTS (SELECT 1 FROM paused_tenants WHERE queue = %(queue)s))
ON CONFLICT (queue) DO UPDATE SET settings = excluded.settings, sorts = excluded.sorts
"""
_FORGET = "DELETE FROM queue_settings WHERE queue = %(queue)s AND NOT sorts AND settings = '{}'"
_TENANTS = f"""
SELECT tenant FROM tenant_turns WHERE queue = %(queue)s AND tenant >= %(first)s
ORDER BY tenant LIMIT {ROWS_A_STEP}
"""
_PAUSE = "INSERT INTO paused_tenants VALUES (%(queue)s, %(tenant)s) ON CONFLICT DO NOTHING"
_RESUME = "DELETE FROM paused_tenants WHERE queue = %(queue)s AND tenant = %(tenant)s"


class SqlQueues:
    def __init__(self, database: Database) -> None:
        self._database = database

    def settings(self, queue: str) -> Settings:
        return self._database.peek(lambda transaction: ask_settings(transaction, queue)())

    def paused_tenants(self, queue: str) -> list[str]:
        sql = "SELECT tenant FROM paused_tenants WHERE queue = %(queue)s"
        return self._database.read(lambda transaction: transaction.ask(sql, queue=queue).column)

    def allowances(self, queue: str, tenants: Sequence[str]) -> dict[str, Allowance]:
        return self._database.read(lambda transaction: allowances_of(transaction, queue, tenants))

    def names(self) -> list[str]:
        return self._database.read(lambda tx: tx.ask("SELECT queue FROM queue_settings").column)

    def configure(self, queue: str, changes: Mapping[str, Any]) -> Iterator[bool]:
        def change(transaction: Transaction, old: Settings) -> bool:
            new = old.with_changes(changes)
            save_settings(transaction, queue, new)
            return new != old

        yield from self._change(queue, change)
        first: str | None = "" if changes.keys() - UNLIMITING else None
        while first is not None:
            first = self._database.write(lambda tx, at=first: _place_again(tx, queue, at))
            yield False

    def pause_tenant(self, queue: str, tenant: str, paused: bool) -> Iterator[bool]:
        def change(transaction: Transaction, settings: Settings) -> bool:
            changed = transaction.ask(_PAUSE if paused else _RESUME, queue=queue, tenant=tenant)
            save_settings(transaction, queue, settings)
            fairness_of(transaction, queue, settings).place([tenant])
            return changed.count > 0

        yield from self._change(queue, change)

    def mend(self) -> None:
        """A change is one step here, and claims sort what it has left."""

    def _change(
        self, queue: str, change: Callable[[Transaction, Settings], bool]
    ) -> Iterator[bool]:
        def first_step(transaction: Transaction) -> tuple[bool, bool]:
            changed = change(transaction, _lock(transaction, queue))
            leased = transaction.ask(f"SELECT key {_LEASED} LIMIT 1", queue=queue)
            if under_lease := changed and bool(leased.rows):
                transaction.wake(LeasesRevoked(queue))
            return under_lease, sort(transaction)

        def sort(transaction: Transaction) -> bool:
            settings = _lock(transaction, queue)
            transaction.wake(WorkReady(queue))
            is_sorted = transaction.ask(f"SELECT {IS_SORTED}", queue=queue).value
            return bool(is_sorted) and fairness_of(transaction, queue, settings).sort()

        under_lease, more = self._database.write(first_step)
        yield under_lease
        while more:
            more = self._database.write(sort)
            yield False


def _lock(transaction: Transaction, queue: str) -> Settings:
    lock_queue(transaction, queue)
    return ask_settings(transaction, queue)()


def save_settings(transaction: Transaction, queue: str, settings: Settings) -> None:
    stored = json.dumps(settings.changed())
    transaction.ask(_SAVE, queue=queue, settings=stored, needs_turns=settings.needs_turns)
    transaction.ask(_FORGET, queue=queue)
    if settings.counts_tenants_leases:
        transaction.ask(_SORT_LEASED, queue=queue)


def _place_again(transaction: Transaction, queue: str, first: str) -> str | None:
    """Some tenants, from that one on. Returns where to go on."""
    settings = _lock(transaction, queue)
    if tenants := transaction.ask(_TENANTS, queue=queue, first=first).column:
        fairness_of(transaction, queue, settings).place(tenants)
        transaction.wake(WorkReady(queue))
    return tenants[-1] if len(tenants) == ROWS_A_STEP else None
