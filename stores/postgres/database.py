"""Runs transactions, and tells PostgreSQL's errors in our terms."""

import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg

from ...messages import InvalidValue, StoreError, StoreUnavailable, TickwrightError
from ..tables.statements import quoted
from ..url import StoreUrl
from ..wakeups import OnWake
from .connection import Refusal
from .listener import Channel
from .opening import open_store
from .pool import Pool
from .session import Session
from .transaction import Transaction

T = TypeVar("T")
Work = Callable[[Transaction], T]

log = logging.getLogger("tickwright")

_DEADLOCK, _NO_TABLE, _TOO_BIG, _NOT_ALLOWED = "40P01", "42P01", "54000", "42501"
# Read-only, idle for too long, rolled back, out of resources, locked, cancelled, and failed I/O.
_PASSING = ("25006", "25P03", "25P04", "40", "53", "55", "57", "58")


class Database:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self.url = url
        self.channel = Channel(url)
        self.has_real_clock = now is None
        self.times_emptied = 0
        self._now = now
        self._on_wake = on_wake
        self._pool = Pool(url)
        self._id: str | None = None
        self._is_open = False
        self._unanswered: set[str] = set()  # the locks of writes that may yet commit

    def read(self, work: Work[T]) -> T:
        """Each of its round trips sees the store anew."""
        return self._run(lambda connection: work(self._begin(connection, only_reads=True)))

    def write(self, work: Work[T], *, may_land_late: bool = False) -> T:
        """As one transaction. After a deadlock, `work` is run again.

        Unless it `may_land_late`, it holds a lock of its own before the commit is sent. If that
        gets no answer, the next call waits for the lock, and so is not overtaken.
        """

        def write(connection: Session) -> tuple[T, Transaction]:
            transaction, own_lock = self._begin(connection, only_reads=False), os.urandom(8).hex()
            transaction.lock(own_lock)
            result = work(transaction)
            if not (may_land_late or transaction.has_begun):
                transaction.send()
            try:
                transaction.send("COMMIT", *self._notifying(transaction))
            except BaseException:
                self._unanswered.add(own_lock)
                raise
            return result, transaction

        result, transaction = self._run(write)
        for wakeup in transaction.wakeups:
            self._on_wake(wakeup)
        return result

    def probe(self) -> None:
        sql = "UPDATE tickwright_store SET format = format RETURNING id::text"
        if self.write(lambda tx: tx.ask(sql), may_land_late=True).value != self._id:
            self._run(self._open)
        if self.times_emptied:
            raise StoreError(
                f"{self.url} came back empty, and what it held is lost: "
                "restart this process so that it sets its timers again"
            )

    def close(self) -> None:
        self._pool.close()

    def _begin(self, connection: Session, *, only_reads: bool) -> Transaction:
        now = self._now and self._now()
        return Transaction(connection, self.url, now, only_reads=only_reads)

    def _notifying(self, transaction: Transaction) -> list[str]:
        """NOTIFY holds a lock of the whole database while it commits. So it has a transaction of
        its own, which needs no disk.
        """
        if not (transaction.wakeups and self.has_real_clock):
            return []
        connection = transaction.connection
        settings = [*connection.local_settings, "SET LOCAL synchronous_commit = off"]
        calls = self.channel.statements(connection, transaction.wakeups)
        return ["BEGIN", *settings, *calls, "COMMIT"]

    def _run(self, work: Callable[[Session], T]) -> T:
        def once_open(connection: Session) -> T:
            if not self._is_open:
                self._open(connection)
            if self._unanswered:
                self._outwait(connection)
            return work(connection)

        deadline, may_reopen = time.monotonic() + self.url.timeout, True
        while True:
            try:
                return self._pool.use(once_open)
            except Refusal as refusal:
                if refusal.code == _NO_TABLE and may_reopen:
                    self._is_open = may_reopen = False
                elif refusal.code != _DEADLOCK or time.monotonic() > deadline:
                    raise _explain(self.url, refusal) from refusal
            except (psycopg.Error, OSError) as error:
                raise StoreUnavailable(f"{self.url}: {' '.join(str(error).split())}") from error

    def _open(self, connection: Session) -> None:
        id = open_store(self._begin(connection, only_reads=False), self.url)
        if self._id not in (None, id):
            self.times_emptied += 1
            log.error("%s came back empty: what it held is lost", self.url)
        self._id, self._is_open = id, True

    def _outwait(self, connection: Session) -> None:
        transaction, locks = self._begin(connection, only_reads=True), tuple(self._unanswered)
        for lock in locks:
            transaction.lock(lock, shared=True)
        transaction.send()
        self._unanswered.difference_update(locks)


def _explain(url: StoreUrl, refusal: Refusal) -> TickwrightError:
    if refusal.code == _TOO_BIG and "index" in str(refusal):
        return InvalidValue(
            "on PostgreSQL, a queue, tenant, key and name must fit in about 2,500 bytes together"
        )
    hint = ""
    if refusal.code == _NOT_ALLOWED:
        schema = quoted(url.schema)
        hint = (
            f". Have its owner run: GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO the_role;"
            f" GRANT ALL ON ALL SEQUENCES IN SCHEMA {schema} TO the_role"
        )
    kind = StoreUnavailable if refusal.code.startswith(_PASSING) else StoreError
    return kind(f"{url}: {refusal}{hint}")
