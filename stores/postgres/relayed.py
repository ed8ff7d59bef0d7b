"""The calls of an outbox or a spot, in PostgreSQL."""

from collections.abc import Iterable, Mapping, Sequence

from ..contract.store import Numbered
from ..rules.deliveries import by_kind, check_fresh
from .appending import publish
from .database import Database
from .queries import among
from .timers import cancel_timer, lock_timers, set_timers
from .transaction import Transaction, as_json

_LOCK = """
INSERT INTO receipts SELECT unnest(%(senders)s::text[]), 0
ON CONFLICT (sender) DO UPDATE SET until = NULL RETURNING sender, number
"""
_RAISE = """
INSERT INTO receipts SELECT * FROM json_to_recordset(%(rows)s) AS (sender text, number bigint)
ON CONFLICT (sender) DO UPDATE SET number = greatest(receipts.number, excluded.number)
"""
_DONE = """
SELECT receipt.ctid FROM json_to_recordset(%(rows)s) AS done (name text, last bigint), LATERAL (
    SELECT ctid FROM receipts WHERE sender = name AND number <= last FOR UPDATE SKIP LOCKED
) AS receipt
"""
_EXPIRED = "SELECT ctid FROM receipts WHERE until <= %(now)s LIMIT 2500 FOR UPDATE SKIP LOCKED"


def lock_receipts(
    transaction: Transaction, senders: Iterable[str], valid_until: int
) -> dict[str, int]:
    receipts = transaction.ask(_LOCK, senders=sorted(senders))
    check_fresh(transaction.now, valid_until)
    return dict(receipts.rows)


def raise_receipts(transaction: Transaction, receipts: Mapping[str, int]) -> None:
    if rows := [{"sender": sender, "number": number} for sender, number in receipts.items()]:
        transaction.ask(_RAISE, rows=as_json(rows))


class PostgresRelayed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def now(self) -> int:
        return self._database.read(lambda transaction: transaction.now)

    def apply(self, sender: str, calls: Sequence[Numbered], valid_until: int) -> None:
        """It locks all timers and then all keys, each in order, as every other writer does."""

        def work(transaction: Transaction) -> None:
            last = lock_receipts(transaction, [sender], valid_until)[sender]
            waves, entries = by_kind(calls, after=last)
            if waves:
                lock_timers(transaction, [call[:3] for some in waves[0] for call in some])
            for timers, cancels in waves:
                for cancel in cancels:
                    cancel_timer(transaction, *cancel)
                set_timers(transaction, timers)
            if entries:
                publish(transaction, entries)
            raise_receipts(transaction, {sender: calls[-1].number})

        self._database.write(work)

    def retire(self, lane: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        rows = as_json({"name": sender, "last": last} for sender, last in receipts)

        def work(transaction: Transaction) -> None:
            sql = f"UPDATE receipts SET until = %(now)s + %(keep)s WHERE {among(_DONE)}"
            transaction.ask(sql, rows=rows, keep=keep)
            transaction.ask(f"DELETE FROM receipts WHERE {among(_EXPIRED)}")

        self._database.write(work)
