"""The calls of an outbox or a spot, in SQLite."""

from collections.abc import Sequence
from sqlite3 import Connection

from ..contract.store import Numbered
from ..contract.wakeups import TimerDue, WakeUp, WorkReady
from ..rules.deliveries import by_kind, check_fresh
from .backlog import publish
from .database import Database
from .queries import value
from .timers import cancel_timer, set_timers


class SqliteRelayed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def now(self) -> int:
        return self._database.run(lambda _, now: now)

    def apply(self, sender: str, calls: Sequence[Numbered], valid_until: int) -> None:
        def work(connection: Connection, now: int) -> list[WakeUp]:
            check_fresh(now, valid_until)
            wakeups: list[WakeUp] = []
            last = value(connection, "SELECT number FROM receipts WHERE sender = ?", (sender,)) or 0
            waves, entries = by_kind(calls, after=last)
            for timers, cancels in waves:
                if set_timers(connection, now, timers):
                    wakeups.append(TimerDue(0, 0))
                for cancel in cancels:
                    cancel_timer(connection, *cancel)
            if entries:
                wakeups += map(WorkReady, publish(connection, now, entries))
            receipt = (sender, max(last, calls[-1].number))
            connection.execute("REPLACE INTO receipts VALUES (?, ?, NULL)", receipt)
            return wakeups

        for wakeup in dict.fromkeys(self._database.write(work)):
            self._database.wakeups.send(wakeup)

    def retire(self, lane: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        def work(connection: Connection, now: int) -> None:
            sql = "UPDATE receipts SET until = ? WHERE sender = ? AND number <= ?"
            connection.executemany(sql, [(now + keep, *receipt) for receipt in receipts])
            some = "SELECT sender FROM receipts WHERE until <= ? LIMIT 2500"
            connection.execute(f"DELETE FROM receipts WHERE sender IN ({some})", (now,))

        self._database.write(work, sync=False)
