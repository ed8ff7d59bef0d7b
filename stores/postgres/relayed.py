"""The calls of an outbox or a spot, in PostgreSQL."""

from collections.abc import Sequence

from ..contract import NewEntry, NewTimer, Numbered
from ..relayed import in_runs
from .appending import publish
from .database import Database
from .queries import among
from .timers import cancel_timer, set_timers
from .transaction import Answer, Transaction, as_json

_LOCK = """
INSERT INTO receipts VALUES (%(sender)s, 0) ON CONFLICT (sender) DO UPDATE SET until = NULL
RETURNING number
"""
_NOTE = "UPDATE receipts SET number = greatest(number, %(last)s) WHERE sender = %(sender)s"
_DONE = """
SELECT receipt.ctid FROM json_to_recordset(%(rows)s) AS done (name text, last bigint), LATERAL (
    SELECT ctid FROM receipts WHERE sender = name AND number <= last FOR UPDATE SKIP LOCKED
) AS receipt
"""
_EXPIRED = "SELECT ctid FROM receipts WHERE until <= %(now)s FOR UPDATE SKIP LOCKED"


def lock_receipt(transaction: Transaction, sender: str) -> Answer:
    return transaction.ask(_LOCK, sender=sender)


def raise_receipt(transaction: Transaction, sender: str, last: int) -> None:
    transaction.ask(_NOTE, sender=sender, last=last)


class PostgresRelayed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def apply(self, sender: str, calls: Sequence[Numbered]) -> None:
        def work(transaction: Transaction) -> None:
            for run in in_runs(calls, after=lock_receipt(transaction, sender).value):
                if type(run[0]) is NewEntry:
                    publish(transaction, run)
                elif type(run[0]) is NewTimer:
                    set_timers(transaction, run)
                else:
                    for cancel in run:
                        cancel_timer(transaction, *cancel)
            raise_receipt(transaction, sender, calls[-1].number)

        self._database.write(work)

    def retire(self, lane: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        rows = as_json({"name": sender, "last": last} for sender, last in receipts)

        def work(transaction: Transaction) -> None:
            sql = f"UPDATE receipts SET until = %(now)s + %(keep)s WHERE {among(_DONE)}"
            transaction.ask(sql, rows=rows, keep=keep)
            transaction.ask(f"DELETE FROM receipts WHERE {among(_EXPIRED)}")

        self._database.write(work)
