"""Our own connections to the application's database."""

import sqlite3
from pathlib import Path
from typing import Any

from ...messages import InvalidValue, SourceError
from ...messages.locks import new_reentrant_lock
from .. import forks
from ..contract.text import from_bytes
from ..tables.statements import quoted
from ..url import MEMORY, StoreUrl, parse, scheme_of
from .table import NO_TABLE, POSTGRES, SQLITE, Busy, OutboxTable


def table_at(url: object) -> OutboxTable:
    is_sql = not isinstance(url, str) or scheme_of(url) in ("sqlite", "postgresql")
    place = parse(url, default_schema="") if is_sql else None
    if place and place.scheme == "postgresql":
        return OutboxTable(POSTGRES, place.schema, _PostgresSession(place))
    if place and place.scheme == "sqlite" and place.path != MEMORY:
        return OutboxTable(SQLITE, "", _SqliteSession(place))
    raise InvalidValue(
        "an outbox needs the URL of your PostgreSQL database or of your SQLite file, as in "
        "postgresql://host/app or sqlite:///app.db"
    )


class _SqliteSession:
    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._connection: sqlite3.Connection | None = None
        self._lock = new_reentrant_lock()
        forks.watch(self)

    def run(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        with self._lock:
            try:
                connection = self._connection or self._connect(create=sql.startswith("CREATE"))
                return connection.execute(sql.replace("%s", "?"), values).fetchall()
            except (sqlite3.Error, OSError) as error:
                if is_busy(error):
                    raise Busy(f"{self._url} stayed busy for {self._url.timeout} s") from error
                self.close()
                cause = NO_TABLE if "no such table" in str(error) else error
                raise SourceError(f"{self._url}: {cause}") from error

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    def before_fork(self) -> None:
        self._lock.acquire()
        self.close()

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._lock = new_reentrant_lock()
        else:
            self._lock.release()

    def _connect(self, *, create: bool) -> sqlite3.Connection:
        self._connection = sqlite3.connect(
            f"{Path(self._url.path).as_uri()}?mode={'rwc' if create else 'rw'}",
            timeout=self._url.timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        self._connection.text_factory = from_bytes
        return self._connection


def is_busy(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


class _PostgresSession:
    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._connection: Any = None
        self._inherited: list[Any] = []  # a parent's, which to drop would end for it too
        self._lock = new_reentrant_lock()
        forks.watch(self)

    def run(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        import psycopg

        from ..postgres.connection import Connection, Refusal

        limit = f"SET LOCAL statement_timeout = {round(min(self._url.timeout, 86400) * 1000)}"
        with self._lock:
            try:
                if not (self._connection and self._connection.is_usable):
                    self.close()
                    self._connection = Connection(self._url)
                connection: Connection = self._connection
                statement = connection.bind(sql, values) if values else sql
                beginning = ["BEGIN ISOLATION LEVEL READ COMMITTED", limit]
                if self._url.role:
                    beginning.append(f"SET LOCAL role = {quoted(self._url.role)}")
                answer = connection.send([*beginning, statement, "COMMIT"])[-2]
                return list(map(tuple, connection.rows(answer)))
            except (Refusal, psycopg.Error, OSError) as error:
                self.close()
                is_missing = isinstance(error, Refusal) and error.code == "42P01"
                cause = NO_TABLE if is_missing else " ".join(str(error).split())
                raise SourceError(f"{self._url}: {cause}") from error

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    def before_fork(self) -> None:
        """The parent goes on as it is."""

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._inherited.append(self._connection)
            self._connection, self._lock = None, new_reentrant_lock()
