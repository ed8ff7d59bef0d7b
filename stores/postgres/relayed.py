"""An outbox's calls, in PostgreSQL."""

from collections.abc import Sequence

from ..contract import NewEntry, NewTimer, Numbered
from ..relayed import RECEIPT_US, in_runs
from .appending import publish
from .database import Database
from .timers import cancel_timer, set_timers
from .transaction import Transaction

_LOCK = """
INSERT INTO receipts VALUES (%(sender)s, 0) ON CONFLICT (sender) DO UPDATE SET until = NULL
RETURNING number
"""
_NOTE = "UPDATE receipts SET number = greatest(number, %(last)s) WHERE sender = %(sender)s"
_RETIRE = f"""
UPDATE receipts SET until = %(now)s + {RECEIPT_US} WHERE sender = %(sender)s AND number <= %(last)s
"""


class PostgresRelayed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def apply(self, sender: str, calls: Sequence[Numbered]) -> None:
        def work(transaction: Transaction) -> None:
            for run in in_runs(calls, after=transaction.ask(_LOCK, sender=sender).value):
                if type(run[0]) is NewEntry:
                    publish(transaction, run)
                elif type(run[0]) is NewTimer:
                    set_timers(transaction, run)
                else:
                    for cancel in run:
                        cancel_timer(transaction, *cancel)
            transaction.ask(_NOTE, sender=sender, last=calls[-1].number)

        self._database.write(work)

    def retire(self, sender: str, last: int) -> None:
        def work(transaction: Transaction) -> None:
            transaction.ask(_RETIRE, sender=sender, last=last)
            transaction.ask("DELETE FROM receipts WHERE until <= %(now)s")

        self._database.write(work)
