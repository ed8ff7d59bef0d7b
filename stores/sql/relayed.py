"""The calls of an outbox or a spot, in SQL."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..contract.relayed import Cancel, Numbered
from ..contract.timers import NewTimer
from ..rules.deliveries import by_kind, check_fresh
from .publishing import publish
from .queries import ITS, SKIP_LOCKED, among
from .transaction import Answer, Database, HotStatements, Transaction

SetTimers = Callable[[Any, Sequence[NewTimer]], int]  # in a transaction

_LISTED = "sender = ANY(%(senders)s::text[])"
_LOCK = "ON CONFLICT (sender) DO UPDATE SET until = NULL"
_RAISE = """ON CONFLICT (sender)
DO UPDATE SET number = greatest(sender_receipts.number, excluded.number)"""
_NUMBERS = f"SELECT sender, number FROM sender_receipts WHERE {_LISTED}"
_EXPIRED = f"SELECT ctid FROM sender_receipts WHERE until <= %(now)s LIMIT 2500 {SKIP_LOCKED}"
_CANCEL = f"DELETE FROM waiting_timers WHERE {ITS} AND name = %(name)s"


def lock_receipts(
    transaction: Transaction, senders: Iterable[str], valid_until: int
) -> dict[str, int]:
    names = sorted(senders)
    transaction.insert("sender_receipts", [{"sender": name, "number": 0} for name in names], _LOCK)
    receipts = transaction.ask(_NUMBERS, senders=names)
    check_fresh(transaction.now, valid_until)
    return {row[0]: row[1] for row in receipts.rows}


def raise_receipts(transaction: Transaction, receipts: Mapping[str, int]) -> None:
    rows = [{"sender": sender, "number": number} for sender, number in receipts.items()]
    transaction.insert("sender_receipts", rows, _RAISE)


def cancel_timer(transaction: Transaction, timer: Cancel) -> Answer:
    return transaction.ask(_CANCEL, **timer._asdict())


class SqlRelayed:
    def __init__(self, database: Database, hot: HotStatements, set_timers: SetTimers) -> None:
        self._database = database
        self._set_timers = set_timers
        self._hot = hot

    def now(self) -> int:
        return self._database.peek(lambda transaction: transaction.now)

    def apply(self, sender: str, calls: Sequence[Numbered], valid_until: int) -> None:
        """It locks all timers and then all keys, each in order, as every other writer does."""

        def work(transaction: Transaction) -> None:
            last = lock_receipts(transaction, [sender], valid_until)[sender]
            waves, tasks = by_kind(calls, after=last)
            if waves:
                self._hot.lock_timers(transaction, [call[:3] for some in waves[0] for call in some])
            for timers, cancels in waves:
                for cancel in cancels:
                    cancel_timer(transaction, cancel)
                self._set_timers(transaction, timers)
            if tasks:
                publish(transaction, self._hot, tasks)
            raise_receipts(transaction, {sender: calls[-1].number})

        self._database.write(work)

    def receipt(self, partition: int, sender: str) -> int:
        rows = self._database.peek(lambda tx: tx.ask(_NUMBERS, senders=[sender]).rows)
        return rows[0][1] if rows else 0

    def retire(self, partition: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        last = dict(receipts)

        def work(transaction: Transaction) -> None:
            found = transaction.ask(f"{_NUMBERS} {SKIP_LOCKED}", senders=list(last)).rows
            done = [sender for sender, number in found if number <= last[sender]]
            sql = f"UPDATE sender_receipts SET until = %(now)s + %(keep)s WHERE {_LISTED}"
            transaction.ask(sql, senders=done, keep=keep)
            transaction.ask(f"DELETE FROM sender_receipts WHERE {among(_EXPIRED)}")

        self._database.write(work, sync=False)
