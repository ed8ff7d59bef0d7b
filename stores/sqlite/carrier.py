"""Has aiosqlite run the statements of a transaction, whose code is a blocking caller's too."""

import asyncio
import threading
from collections.abc import Awaitable, Iterator
from typing import Any, TypeVar, cast

from .transaction import Connection

T = TypeVar("T")


class Carrier:
    """For one thread. To that thread it is a `Connection`, as far as transactions use one."""

    def __init__(self) -> None:
        import aiosqlite

        self._open = aiosqlite.Connection
        self._loop = asyncio.new_event_loop()
        self._connection: Connection | None = None
        self._awaitable: aiosqlite.Connection | None = None
        self._its_thread: threading.Thread | None = None

    def carry(self, connection: Connection) -> Connection:
        """If aiosqlite can't have a thread, the connection runs the statements by itself."""
        if connection is not self._connection:  # as it is at first, and after a fork
            self._let_go()

            def lend() -> Connection:
                self._its_thread = threading.current_thread()
                return connection

            awaitable = self._open(lend, iter_chunk_size=1)
            try:
                self._awaitable = self.wait(awaitable)
            except RuntimeError:
                return connection
            self._connection, self.as_json = connection, connection.as_json
        return cast("Connection", self)

    @property
    def in_transaction(self) -> bool:
        return bool(self._awaitable and self._awaitable.in_transaction)

    def execute(self, sql: str, parameters: Any = ()) -> "_Cursor":
        assert self._awaitable is not None
        return _Cursor(self, self.wait(self._awaitable.execute(sql, parameters)))

    def wait(self, awaitable: Awaitable[T]) -> T:
        return self._loop.run_until_complete(awaitable)

    def close(self) -> None:
        try:
            self._let_go()
        finally:
            self._loop.close()

    def _let_go(self) -> None:
        awaitable, self._awaitable, self._connection = self._awaitable, None, None
        if awaitable and self._its_thread:
            self.wait(awaitable.close())
            self._its_thread.join()


class _Cursor:
    def __init__(self, carrier: Carrier, cursor: Any) -> None:
        self._wait = carrier.wait
        self._cursor = cursor
        self.description, self.rowcount = cursor.description, cursor.rowcount

    def __iter__(self) -> Iterator[Any]:
        return iter(lambda: self._wait(self._cursor.fetchone()), None)

    def fetchall(self) -> list[Any]:
        return self._wait(self._cursor.fetchall()) if self.description else []

    def close(self) -> None:
        self._wait(self._cursor.close())
