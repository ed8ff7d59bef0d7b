"""Runs transactions, and tells PostgreSQL's errors in our terms."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg

from ...messages import InvalidValue, StoreError, StoreUnavailable, TickwrightError
from ..contract.wakeups import OnWake, SpotNews, TimerDue, WorkReady
from ..tables.statements import quoted
from ..url import StoreUrl
from .connection import Refusal
from .listener import Channel
from .numbers import keep_up_with_clock
from .opening import open_store, upgrade_store
from .pool import Pool
from .session import Session
from .transaction import PendingAnswer, PostgresTransaction

T = TypeVar("T")
Work = Callable[[PostgresTransaction], T]

log = logging.getLogger("tickwright")

_DEADLOCK, _NO_TABLE, _TOO_BIG, _NOT_ALLOWED = "40P01", "42P01", "54000", "42501"
_DISK_FULL = "53100"
_FULL_FOR = 10.0  # seconds after a write was refused for want of room, unless work is added
# An update needs no new page, and so succeeds on a full disk. But these rows don't fit the memory
# that they are given, and go to a temporary file beside our tables.
_NEEDS_ROOM = """
SELECT set_config('work_mem', '64kB', true), set_config('temp_tablespaces', coalesce((
    SELECT quote_ident(spcname) FROM pg_class JOIN pg_tablespace AS its ON its.oid = reltablespace
    WHERE pg_class.oid = 'task_keys'::regclass), ''), true)
"""
_SPILL = (
    "SELECT count(*) FROM generate_series(1, 10000) WHERE current_setting('temp_file_limit') != '0'"
)
# Read-only, idle for too long, rolled back, out of resources, locked, cancelled, and failed I/O.
_PASSING = ("25006", "25P03", "25P04", "40", "53", "55", "57", "58")


class PostgresDatabase:
    """The shared code's `Database`."""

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
        self._was_full: tuple[float, str] | None = None  # when, and what was said
        self._has_warned = False

    @property
    def is_out_of_room(self) -> bool:
        was_full = self._was_full
        return was_full is not None and time.monotonic() < was_full[0] + _FULL_FOR

    @property
    def has_dead_rows(self) -> bool:
        return self.has_real_clock

    def read(self, work: Work[T], /) -> T:
        """Each of its round trips sees the store anew."""
        return self._run(lambda connection: work(self._begin(connection, only_reads=True)))

    def peek(self, work: Work[T], /) -> T:
        return self.read(work)

    def count(self, work: Work[T], /) -> T:
        return self.read(work)

    def read_locked(self, work: Work[T], /) -> T:
        return self.read(work)

    def sync(self) -> None:
        """Every commit has been."""

    def write(self, work: Work[T], /, *, sync: bool = True, may_land_late: bool = False) -> T:
        """As one transaction, which is always synced. After a deadlock, `work` is run again.

        Unless it `may_land_late`, it holds a lock of its own before the commit is sent. If that
        gets no answer, the next call waits for the lock, and so is not overtaken.
        """

        def write(connection: Session) -> tuple[T, PostgresTransaction]:
            transaction, own_lock = self._begin(connection, only_reads=False), os.urandom(8).hex()
            if connection.may_be_on_new_server:
                keep_up_with_clock(transaction)
            transaction.lock(own_lock)
            result = work(transaction)
            if not (may_land_late or transaction.has_begun):
                transaction.send()
            try:
                refusal = transaction.send("COMMIT", optional=self._notifying(transaction))
            except BaseException:
                self._unanswered.add(own_lock)
                raise
            connection.has_written = True
            if refusal:
                self._go_on_unnotified(connection, refusal)
            return result, transaction

        result, transaction = self._run(write)
        for wakeup in transaction.wakeups:
            if type(wakeup) in (TimerDue, WorkReady, SpotNews):
                self._was_full = None
            self._on_wake(wakeup)
        return result

    def probe(self) -> None:
        def work(transaction: PostgresTransaction) -> PendingAnswer:
            transaction.ask(_NEEDS_ROOM)
            transaction.ask(_SPILL)
            return transaction.ask("UPDATE tickwright_store SET format = format RETURNING id::text")

        if (was_full := self._was_full) and self.is_out_of_room:
            raise StoreUnavailable(was_full[1])
        if self.write(work, may_land_late=True).value != self._id:
            self._run(self._open)
        if self.times_emptied:
            raise StoreError(
                f"{self.url} came back empty, and what it held is lost: "
                "restart this process so that it sets its timers again"
            )

    def close(self) -> None:
        self._pool.close()

    def _begin(self, connection: Session, *, only_reads: bool) -> PostgresTransaction:
        now = self._now and self._now()
        return PostgresTransaction(connection, self.url, now, only_reads=only_reads)

    def _notifying(self, transaction: PostgresTransaction) -> list[str]:
        """NOTIFY holds a lock of the whole database while it commits. So it has a transaction of
        its own, which needs no disk.
        """
        if not (transaction.wakeups and self.has_real_clock):
            return []
        connection = transaction.connection
        settings = [*connection.local_settings, "SET LOCAL synchronous_commit = off"]
        calls = self.channel.statements(connection, transaction.wakeups)
        return ["BEGIN", *settings, *calls, "COMMIT"]

    def _go_on_unnotified(self, connection: Session, refusal: Refusal) -> None:
        """The write has committed, so its caller must hear of no error."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s gives no wake-ups, so work waits for a poll: %s", self.url, refusal)
        with contextlib.suppress(Refusal, psycopg.Error, OSError):  # the pool then closes it
            connection.send(["ROLLBACK"])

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
                return self._pool.use(once_open, deadline)
            except Refusal as refusal:
                if refusal.code == _NO_TABLE and may_reopen:
                    self._is_open = may_reopen = False
                elif refusal.code != _DEADLOCK or time.monotonic() > deadline:
                    error = _explain(self.url, refusal)
                    if refusal.code == _DISK_FULL:
                        self._was_full = (time.monotonic(), str(error))
                    raise error from refusal
            except (psycopg.Error, OSError) as error:
                raise StoreUnavailable(f"{self.url}: {' '.join(str(error).split())}") from error

    def _open(self, connection: Session) -> None:
        def next_step() -> PostgresTransaction:
            connection.deadline = time.monotonic() + self.url.timeout
            return self._begin(connection, only_reads=False)

        id, is_old = open_store(self._begin(connection, only_reads=False), self.url)
        if is_old:
            upgrade_store(next_step, self.url, may_wait=self.has_real_clock)
            connection.deadline = time.monotonic() + self.url.timeout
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
    if refusal.code == _TOO_BIG and refusal.source_file.startswith(("nbt", "indextuple")):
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
