"""The calls of an outbox or a spot, in SQLite."""

from collections.abc import Sequence
from sqlite3 import Connection

from ..contract import NewEntry, NewTimer, Numbered
from ..relayed import in_runs
from ..wakeups import TimerDue, WakeUp, WorkReady
from .backlog import publish
from .database import Database
from .queries import value
from .timers import cancel_timer, set_timers


class SqliteRelayed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def apply(self, sender: str, calls: Sequence[Numbered]) -> None:
        def work(connection: Connection, now: int) -> list[WakeUp]:
            wakeups: list[WakeUp] = []
            last = value(connection, "SELECT number FROM receipts WHERE sender = ?", (sender,)) or 0
            for run in in_runs(calls, after=last):
                if type(run[0]) is NewEntry:
                    wakeups += map(WorkReady, publish(connection, now, run))
                elif type(run[0]) is NewTimer:
                    set_timers(connection, now, run)
                    wakeups.append(TimerDue(0, 0))
                else:
                    for cancel in run:
                        cancel_timer(connection, *cancel)
            receipt = (sender, max(last, calls[-1].number))
            connection.execute("REPLACE INTO receipts VALUES (?, ?, NULL)", receipt)
            return wakeups

        for wakeup in dict.fromkeys(self._database.write(work)):
            self._database.wakeups.send(wakeup)

    def retire(self, lane: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        def work(connection: Connection, now: int) -> None:
            sql = "UPDATE receipts SET until = ? WHERE sender = ? AND number <= ?"
            connection.executemany(sql, [(now + keep, *receipt) for receipt in receipts])
            connection.execute("DELETE FROM receipts WHERE until <= ?", (now,))

        self._database.write(work)
