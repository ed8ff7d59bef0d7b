"""The one connection, its transactions, and how its errors are told.

sqlite3 gives up the GIL at each row, and beside a busy thread gets it back only 5 ms later. So the
statements here work on whole sets: rows go in as one JSON array or list of values, and come out as
one JSON array.
"""

import json
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar

from ...messages import StoreError, StoreMismatch, StoreUnavailable
from .. import forks
from ..contract import FORMAT, OnWake, Scope, check_recorded
from ..cron import next_or_parked
from ..text import from_bytes
from ..url import StoreUrl
from .bell import Bell

T = TypeVar("T")
Work = Callable[[sqlite3.Connection, int], T]

APPLICATION_ID = 0x54775274
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_PASSING = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)


class Connection(sqlite3.Connection):
    def executescript(self, script: Any, /) -> Any:
        """Given a function, calls it. That is how aiosqlite runs a whole transaction in one hop."""
        return script() if callable(script) else super().executescript(script)


class Database:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._url = url
        self._path = url.path if url.path == ":memory:" else os.path.abspath(url.path)
        self._now = now or (lambda: time.time_ns() // 1000)
        self._connection: Connection | None = None
        self._closed = False
        self._lock = threading.Lock()
        forks.watch(self)
        self.bell = Bell(None if now or url.path == ":memory:" else self._path, on_wake)

    def write(self, work: Work[T]) -> T:
        """Run `work(connection, now)` as one transaction."""
        return self.run(work, "BEGIN IMMEDIATE")

    def run(self, work: Work[T], begin: str | None = None) -> T:
        """Without `begin`, for a read or a single statement."""
        deadline = time.monotonic() + self._url.timeout
        while True:
            if not self._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                raise StoreUnavailable(f"{self._url} stayed busy for {self._url.timeout} s")
            try:
                connection = self._connection or self._open()
                if begin is None:
                    return work(connection, self._now())
                return self._transact(connection, work, begin)
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code not in _BUSY or time.monotonic() >= deadline:
                    raise self._explain(code, error) from error
            finally:
                self._lock.release()
            # SQLite's own waiting backs off to 100 ms, and a busy process would starve the others.
            time.sleep(random.uniform(0.0002, 0.002))

    def before_fork(self) -> None:
        """A child that inherits an open file believes that it has the parent's locks, even on a
        new connection. So the file is closed for the fork, and opens again at the next call.
        """
        self._lock.acquire()
        if self._connection and self._path != ":memory:":
            self._connection.close()
            self._connection = None

    def after_fork(self, *, child: bool) -> None:
        self._lock.release()

    def close(self) -> None:
        self.bell.close()
        with self._lock:
            self._closed = True
            if self._connection:
                self._connection.close()
                self._connection = None

    def _transact(self, connection: Connection, work: Work[T], begin: str) -> T:
        try:
            connection.execute(begin)
            result = work(connection, self._now())
            connection.execute("COMMIT")
            return result
        finally:
            if connection.in_transaction:
                connection.execute("ROLLBACK")

    def _explain(self, code: int, error: sqlite3.Error) -> StoreError:
        if code == sqlite3.SQLITE_NOTADB:
            return StoreMismatch(f"{self._url}: {error}")
        hint = ": does its folder exist?" if code == sqlite3.SQLITE_CANTOPEN else ""
        kind = StoreUnavailable if code in (*_BUSY, *_PASSING) else StoreError
        return kind(f"{self._url}: {error}{hint}")

    def _open(self) -> Connection:
        if self._closed:
            raise StoreUnavailable(f"{self._url} has been closed")
        if not self._url.create and not os.path.exists(self._path):
            raise StoreMismatch(f"there is no store at {self._path}")
        connection = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False, factory=Connection
        )
        try:
            connection.text_factory = from_bytes
            connection.create_function("next_cron", 2, next_or_parked)
            if self._is_empty(connection):
                if not self._url.create:
                    raise StoreMismatch(f"there is no store in {self._path}")
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.execute("PRAGMA journal_mode = WAL")
                self._transact(connection, self._create, "BEGIN IMMEDIATE")
            meta = dict(connection.execute("SELECT name, value FROM meta"))
            check_recorded(self._url, FORMAT, meta.get("shards"), self._url.shards)
            connection.execute(f"PRAGMA synchronous = {self._url.synchronous}")
            connection.execute("PRAGMA cache_size = -16384")
            connection.execute("PRAGMA journal_size_limit = 33554432")
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _is_empty(self, connection: sqlite3.Connection) -> bool:
        owner, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner != APPLICATION_ID:
            raise StoreMismatch(f"{self._url} holds other tables: give Tickwright its own file")
        if tables:
            check_recorded(self._url, version, self._url.shards, self._url.shards)
        return not tables

    def _create(self, connection: sqlite3.Connection, now: int) -> None:
        if not self._is_empty(connection):
            return  # another process was quicker
        statement = ""
        for line in (
            resources.files(__name__.rpartition(".")[0])
            .joinpath("schema.sql")
            .read_text()
            .splitlines(True)
        ):
            statement += line
            if sqlite3.complete_statement(statement):
                connection.execute(statement)
                statement = ""
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT}")
        connection.execute(
            "INSERT INTO meta VALUES ('shards', ?), ('fence', 0), ('epoch', 0)", (self._url.shards,)
        )
        # Task ids come from positions, and shouldn't repeat those of a file that this one replaces.
        connection.execute("INSERT INTO sqlite_sequence VALUES ('entries', ?)", (now,))


def value(connection: sqlite3.Connection, sql: str, parameters: Any = ()) -> Any:
    """The first column of the only row, or None."""
    rows = connection.execute(sql, parameters).fetchall()
    return rows[0][0] if rows else None


def array(connection: sqlite3.Connection, sql: str, parameters: Any = ()) -> list[Any]:
    """The result of a query for one `json_group_array`."""
    return json.loads(value(connection, sql, parameters))


def next_fence(connection: sqlite3.Connection, now: int) -> int:
    sql = "UPDATE meta SET value = max(value + 1, ?) WHERE name = 'fence' RETURNING value"
    return value(connection, sql, (now,))


def within(scope: Scope) -> tuple[str, list[Any]]:
    """A condition on `queue` and `key`, and its parameters."""
    terms: dict[str, str | None] = {"queue = ?": scope.queue, "key = ?": scope.key}
    if scope.tenant is not None:
        terms |= {"key >= ?": f"{scope.tenant}\t", "key < ?": f"{scope.tenant}\n"}
    given = {term: text for term, text in terms.items() if text is not None}
    return " AND ".join(given) or "1", list(given.values())


def delete_in_steps(database: Database, sql: str, parameters: list[Any]) -> int:
    """Repeat a bounded DELETE until it finds nothing, letting other writers in between."""
    total = 0
    while count := database.write(
        lambda connection, _: connection.execute(sql, parameters).rowcount
    ):
        total += count
        time.sleep(0.002)
    return total
