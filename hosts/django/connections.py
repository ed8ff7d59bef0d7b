"""Django's database connections, on the threads of handlers and of the relay."""

import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import Error, close_old_connections, connections, reset_queries

from ...messages import SourceError, Work
from ...messages.locks import new_reentrant_lock
from ...stores.outbox.sessions import is_busy
from ...stores.outbox.table import NAME, Busy


class Connections:
    """A middleware that treats each handler as Django treats a request."""

    @contextlib.contextmanager
    def __call__(self, work: Work) -> Generator[None]:
        reset_queries()
        close_old_connections()
        try:
            yield
        finally:
            close_old_connections()

    @contextlib.asynccontextmanager
    async def around_coroutine(self, work: Work) -> AsyncGenerator[None]:
        """Its queries run on a thread of its own, which ends with it."""
        async with ThreadSensitiveContext():
            try:
                yield
            finally:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    await sync_to_async(connections.close_all)()

    def for_our_own_use(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def release(self, alias: str) -> None:
        """Close this thread's, unless a transaction of the project's is open on it."""
        if not connections[alias].in_atomic_block:
            connections[alias].close()


class TestConnections(Connections):
    """Lends the test's own connections to every thread, so that all see its open transaction."""

    def __init__(self) -> None:
        self._lent: list[Any] = list(connections.all())
        self._in_use = new_reentrant_lock()  # or the savepoints of two threads would interleave
        for connection in self._lent:
            connection.inc_thread_sharing()

    def close(self) -> None:
        for connection in self._lent:
            connection.dec_thread_sharing()

    @contextlib.contextmanager
    def __call__(self, work: Work) -> Generator[None]:
        self._lend()
        # A batch may wait for an actor or a spot, so those don't wait for it.
        with self._in_use if work.kind == "batch" else contextlib.nullcontext():
            yield

    @contextlib.asynccontextmanager
    async def around_coroutine(self, work: Work) -> AsyncGenerator[None]:
        async with ThreadSensitiveContext():
            on_its_thread = contextlib.ExitStack()
            await sync_to_async(lambda: on_its_thread.enter_context(self(work)))()
            try:
                yield
            finally:
                await sync_to_async(on_its_thread.close)()

    @contextlib.contextmanager
    def for_our_own_use(self) -> Generator[None]:
        self._lend()
        with self._in_use:
            yield

    def release(self, alias: str) -> None:
        """They are the test's to close."""

    def _lend(self) -> None:
        for connection in self._lent:
            connections[connection.alias] = connection


def run_unlogged(alias: str, sql: str, values: tuple[object, ...]) -> list[tuple[Any, ...]]:
    """Through the driver's own cursor, or a relay's looks would drown the log of queries."""
    connection: Any = connections[alias]
    sql = sql.replace("%s", "?") if connection.vendor == "sqlite" else sql
    try:
        connection.ensure_connection()
        with contextlib.closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql, *[values] * bool(values))
            rows: list[Any] = cursor.fetchall() if cursor.description else []
        if not (connection.in_atomic_block or connection.settings_dict["AUTOCOMMIT"]):
            connection.commit()
        return rows
    except (Error, connection.Database.Error) as error:
        cause = " ".join(str(error).split())
        if is_busy(error):
            raise Busy(f"the database {alias!r}: {cause}") from error
        if not connection.in_atomic_block:
            connection.close()
        hint = ". Have you run `manage.py migrate`?" if NAME in cause else ""
        raise SourceError(f"the database {alias!r}: {cause}{hint}") from error
