"""A system's connections, who may use them when, and how their errors are told."""

import logging
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from ...messages import StoreError, StoreMismatch, StoreUnavailable
from ...messages.locks import new_reentrant_lock
from .. import forks
from ..contract.wakeups import OnWake, WakeUp
from ..url import MEMORY, StoreUrl
from .log_file import LogFile
from .opening import open_store, transact
from .pipes import WakePipes
from .transaction import Connection, SqliteTransaction

log = logging.getLogger("tickwright")

T = TypeVar("T")
Work = Callable[[SqliteTransaction], T]
_Written = tuple[T, Iterable[WakeUp]]

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_PASSING = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)
# SQLite's own waiting backs off to 100 ms, and a busy process would starve the others.
_RETRY = (0.0002, 0.002)  # seconds
# Nobody queues for the write lock. So a process that has had it for this long, with next to no
# pause, lets it lie until each who is waiting has tried again.
_STREAK, _REST = 0.025, 0.0025

# A reader's cache is of little use, as each commit of another connection empties it.
_WRITERS_CACHE_KIB, _READERS_CACHE_KIB = 16384, 2048


class _ThisThread(threading.local):
    carry: Callable[[Connection], Connection] | None = None


class _SharedConnection:
    """Opens on first use, and serves one thread at a time."""

    def __init__(self, url: StoreUrl, open: Callable[[], Connection]) -> None:
        self._url = url
        self._open = open
        self._connection: Connection | None = None
        self._closed = False
        self._in_use = False
        self.this_thread = _ThisThread()
        self._lock = new_reentrant_lock()  # which knows its owner, unlike a plain one

    def use(self, work: Callable[[Connection], T]) -> T:
        url = self._url
        deadline = time.monotonic() + url.timeout
        while True:
            try:
                return self._use_once(work, deadline)
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code not in _BUSY or time.monotonic() >= deadline:
                    raise _explain(url, code, error) from error
            time.sleep(random.uniform(*_RETRY))

    def before_fork(self) -> None:
        """A child that inherits an open file believes that it has the parent's locks, even on a
        new connection. So the file is closed for the fork, and opens again at the next call.
        """
        self._lock.acquire()
        if self._url.path != MEMORY:
            self._disconnect()

    def after_fork(self) -> None:
        self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _use_once(self, work: Callable[[Connection], T], deadline: float) -> T:
        # `KeyboardInterrupt` can come right after any call. So the lock is taken inside the
        # `try`, and no other call stands before its release.
        try:
            if not self._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                raise StoreUnavailable(f"{self._url} stayed busy for {self._url.timeout} s")
            if self._in_use:
                raise StoreUnavailable(f"{self._url} is in use by the code that this interrupted")
            try:
                self._in_use = True
                connection, carry = self._connection or self._connect(), self.this_thread.carry
                return work(carry(connection) if carry else connection)
            finally:
                self._in_use = False
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # it was never taken
                pass

    def _connect(self) -> Connection:
        if self._closed:
            raise StoreUnavailable(f"{self._url} has been closed")
        try:
            self._connection = self._open()
        except OSError as error:
            raise StoreUnavailable(f"{self._url}: {error}") from error
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


class SqliteDatabase:
    """The shared code's `Database`."""

    has_dead_rows = False

    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self.url = url
        self._now = now or (lambda: time.time_ns() // 1000)
        self._has_real_clock = now is None
        self._file: os.stat_result | None = None
        self.log = LogFile(url)
        self._writer = self._reader = self._counter = _SharedConnection(url, self._open_writer)
        self._checkpointer = self._other_connection()
        if url.path != MEMORY:
            self._reader, self._counter = self._other_connection(), self._other_connection()
        self._connections = (self._writer, self._checkpointer, self._reader, self._counter)
        self.fences_to_skip = 0
        self._streak = self._last_commit = 0.0
        self.wakeups = WakePipes(None if now or url.path == MEMORY else url.path, on_wake)
        forks.watch(self)

    def peek(self, work: Work[T], /) -> T:
        return self._writer.use(lambda connection: work(self._begin(connection)))

    def read(self, work: Work[T], /) -> T:
        return self._reader.use(lambda connection: work(self._begin(connection)))

    def count(self, work: Work[T], /) -> T:
        return self._counter.use(lambda connection: work(self._begin(connection)))

    def read_locked(self, work: Work[T], /) -> T:
        return self.write(work, sync=False)

    def write(self, work: Work[T], /, *, sync: bool = True, may_land_late: bool = False) -> T:
        def write(connection: Connection) -> tuple[_Written[T], bool]:
            began = time.monotonic()
            self._checkpoint_if_due(connection)
            written = transact(connection, lambda: self._run(work, connection))
            return written, self._rest_if_due(began)

        written, rested = self._writer.use(write)
        if rested:
            time.sleep(_RETRY[0])  # and now it is the turn of this process's other threads
        return self._finish(written, sync)

    def write_one(self, work: Work[T], *, sync: bool = True) -> T:
        """Like `write`, for a single statement, which needs no transaction."""

        def write(connection: Connection) -> _Written[T]:
            self._checkpoint_if_due(connection)
            return self._run(work, connection)

        return self._finish(self._writer.use(write), sync)

    def write_through(self, carry: Callable[[Connection], Connection]) -> None:
        """From now on, this thread uses what `carry` gives in place of the writing connection."""
        self._writer.this_thread.carry = carry

    def sync(self) -> None:
        if not self.log.is_open:  # as in a process that has only read so far
            self._writer.use(bool)
        self.log.sync()

    @property
    def replaced(self) -> bool:
        """Whether the file that was opened is no longer the one at its path."""
        try:
            return bool(self._file) and not os.path.samestat(self._file, os.stat(self.url.path))
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def before_fork(self) -> None:
        for connection in self._connections:
            connection.before_fork()

    def after_fork(self, *, child: bool) -> None:
        for connection in reversed(self._connections):
            connection.after_fork()

    def close(self) -> None:
        self.wakeups.close()
        for connection in reversed(self._connections):
            connection.close()
        self.log.close()

    def _begin(self, connection: Connection) -> SqliteTransaction:
        return SqliteTransaction(connection, self._now(), self.fences_to_skip)

    def _run(self, work: Work[T], connection: Connection) -> _Written[T]:
        transaction = self._begin(connection)
        return work(transaction), transaction.wakeups

    def _finish(self, written: _Written[T], sync: bool) -> T:
        result, wakeups = written
        if sync:
            self.log.sync()
        for wakeup in wakeups:
            self.wakeups.send(wakeup)
        return result

    def _other_connection(self) -> _SharedConnection:
        return _SharedConnection(self.url, lambda: self._open(_READERS_CACHE_KIB))

    def _open_writer(self) -> Connection:
        connection = self._open(_WRITERS_CACHE_KIB)
        try:
            self.log.open(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _open(self, cache_kib: int) -> Connection:
        connection = open_store(self.url, self._now, cache_kib, self._has_real_clock)
        if self._file is None and self.url.path != MEMORY:
            self._file = os.stat(self.url.path)
        return connection

    def _checkpoint_if_due(self, writer: Connection) -> None:
        """Under the write lock, which SQLite's own checkpoints don't take.

        Before 3.51.3, a checkpoint that starts just as another connection begins the log anew can
        corrupt the file: see "The WAL-Reset Bug" in https://sqlite.org/wal.html.
        """

        def checkpoint() -> None:
            try:
                self._checkpointer.use(lambda c: c.execute("PRAGMA wal_checkpoint").fetchall())
            except StoreError as error:  # as on a full disk, which the write may yet make room on
                log.info("a checkpoint is put off: %s", error)

        if self.log.is_long and not self.replaced:
            transact(writer, checkpoint)

    def _rest_if_due(self, began: float) -> bool:
        ended, pause = time.monotonic(), began - self._last_commit
        self._streak = max(self._streak - pause * _STREAK / _REST, 0) + ended - began
        self._last_commit = ended
        if self._streak < _STREAK:
            return False
        self._streak = 0
        time.sleep(_REST)
        return True


def _explain(url: StoreUrl, code: int, error: sqlite3.Error) -> StoreError:
    if code == sqlite3.SQLITE_NOTADB:
        return StoreMismatch(f"{url}: {error}")
    hint = ""
    if code == sqlite3.SQLITE_CANTOPEN:
        hint = ": does its folder exist?"
        if os.path.isdir(os.path.dirname(url.path)):
            hint = ": check its permissions, and the limit on open files"
    kind = StoreUnavailable if code in (*_BUSY, *_PASSING) else StoreError
    return kind(f"{url}: {error}{hint}")
