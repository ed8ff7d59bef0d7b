"""Django's database connections, on the threads of handlers and of the relay."""

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any, cast

import django
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import (
    Error,
    InterfaceError,
    OperationalError,
    close_old_connections,
    connections,
    reset_queries,
)

from ...messages import RetryAfter, SourceError, Work
from ...messages.locks import new_reentrant_lock
from ...stores.outbox.sessions import is_busy
from ...stores.outbox.table import NAME, Busy
from .room import Handler, NoConnection, Room, running_handler

_SERVER_STARTS_WITHIN = 5.0  # seconds


class Connections:
    """A middleware that treats each handler as Django treats a request, but lets the site go first.

    On PostgreSQL a handler takes nothing from the site's pool, and connects only if there is room.
    """

    def __init__(self) -> None:
        self.give_notice: Callable[[str], None] = lambda _: None
        self._rooms: dict[str, Room] = {}
        self._first_look = 0.0

    def let_the_site_connect_first(self) -> None:
        """For a server's process, so that a `Room` counts what all the server's processes need."""
        self._first_look = time.monotonic() + _SERVER_STARTS_WITHIN
        for connection in _postgres_connections():
            if pool := getattr(connection, "pool", None):
                pool.open()

    @contextlib.contextmanager
    def __call__(self, work: Work) -> Generator[None]:
        reset_queries()
        close_old_connections()
        running_handler.set(Handler(work.batch))
        self._begin()
        try:
            with _blameless_without_connection():
                yield
        finally:
            self._end()

    @contextlib.asynccontextmanager
    async def around_coroutine(self, work: Work) -> AsyncGenerator[None]:
        """Its queries run on a thread of its own, which ends with it."""
        running_handler.set(Handler(work.batch))
        async with ThreadSensitiveContext():
            await sync_to_async(self._begin)()
            try:
                with _blameless_without_connection():
                    yield
            finally:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    await sync_to_async(self._end)(keep=False)

    def for_children(self) -> Callable[[], object]:
        """What a task's child process calls first. A test run has renamed the databases."""
        names = {each.alias: each.settings_dict["NAME"] for each in connections.all()}
        return functools.partial(_set_up_child, names)

    def for_our_own_use(self) -> contextlib.AbstractContextManager[None]:
        """On a thread of ours that runs no handler."""
        for connection in _postgres_connections():
            _leave_the_pool(connection)
        return contextlib.nullcontext()

    def _begin(self) -> None:
        for connection in _postgres_connections():
            room = self._room_of(connection.alias)
            if "get_new_connection" not in vars(connection):
                _leave_the_pool(connection)
                connection.get_new_connection = functools.partial(_open_within, room, connection)
            if connection.connection is not None:
                room.hold(connection)

    def _end(self, *, keep: bool = True) -> None:
        try:
            close_old_connections() if keep else connections.close_all()
        finally:
            for connection in _postgres_connections():
                room = self._room_of(connection.alias)
                try:
                    if not room.is_roomy:
                        connection.close()
                finally:
                    room.release(connection)

    def _room_of(self, alias: str) -> Room:
        room = self._rooms.get(alias) or Room(alias, self.give_notice, self._first_look)
        return self._rooms.setdefault(alias, room)

    def release(self, alias: str) -> None:
        """Close this thread's, unless a transaction of the project's is open on it."""
        if not connections[alias].in_atomic_block:
            connections[alias].close()


class TestConnections(Connections):
    """Lends the test's own connections to every thread, so that all see its open transaction."""

    def __init__(self) -> None:
        super().__init__()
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


def _set_up_child(names: dict[str, Any]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    django.setup()
    for alias, name in names.items():
        connections[alias].settings_dict["NAME"] = name
    for connection in _postgres_connections():
        _leave_the_pool(connection)
    return _with_connections_of_its_own


@contextlib.contextmanager
def _with_connections_of_its_own() -> Generator[None]:
    """An idle child holds none."""
    reset_queries()
    try:
        yield
    finally:
        connections.close_all()


def got_no_connection(error: BaseException) -> bool:
    return any(isinstance(each, NoConnection) for each in _with_causes(error))


def lost_its_connection(error: BaseException) -> bool:
    """For the thread that has raised it."""
    if not any(isinstance(it, OperationalError | InterfaceError) for it in _with_causes(error)):
        return False
    # After a rollback that failed, Django has closed it, and may have opened another.
    causes = (it for it in _with_causes(error) if type(it).__module__.startswith("psycopg"))
    codes = (getattr(it, "sqlstate", None) or getattr(it, "pgcode", None) for it in causes)
    return any(code is None or code.startswith(("08", "57P")) for code in codes)


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    seen, left = set[int](), [error]
    while left:
        if id(error := left.pop()) not in seen:
            seen.add(id(error))
            yield error
            left += filter(None, (error.__cause__, error.__context__))
            if isinstance(error, BaseExceptionGroup):
                left += cast("BaseExceptionGroup[BaseException]", error).exceptions


@contextlib.contextmanager
def _blameless_without_connection() -> Generator[None]:
    """A batch that has got no connection goes back to its queue, and spends no attempt."""
    try:
        yield
    except Exception as error:
        if got_no_connection(error):
            raise RetryAfter(0) from error
        raise


def _postgres_connections() -> list[Any]:
    return [connection for connection in connections.all() if connection.vendor == "postgresql"]


def _leave_the_pool(connection: Any) -> None:
    """Each thread has an object of its own, so the site's threads keep the pool."""
    if (settings := connection.settings_dict)["OPTIONS"].get("pool"):
        connection.close()
        connection.settings_dict = settings | {"OPTIONS": settings["OPTIONS"] | {"pool": False}}


def _open_within(room: Room, connection: Any, parameters: dict[str, Any]) -> Any:
    connect = functools.partial(connection.__class__.get_new_connection, connection, parameters)
    return room.open(connection, connect, connection.Database.OperationalError)


def run_unlogged(
    alias: str, sql: str, values: tuple[object, ...], *, commit: bool
) -> list[tuple[Any, ...]]:
    """Through the driver's own cursor, or a relay's looks would drown the log of queries.

    Without `commit`, the connection and its transaction are the caller's.
    """
    connection: Any = connections[alias]
    sql = sql.replace("%s", "?") if connection.vendor == "sqlite" else sql
    try:
        connection.ensure_connection()
        with contextlib.closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql, *[values] * bool(values))
            rows: list[Any] = cursor.fetchall() if cursor.description else []
        if commit and not (connection.in_atomic_block or connection.get_autocommit()):
            connection.commit()
        return rows
    except (Error, connection.Database.Error) as error:
        cause = " ".join(str(error).split())
        if is_busy(error):
            raise Busy(f"the database {alias!r}: {cause}") from error
        if not connection.in_atomic_block and (commit or connection.autocommit):
            connection.close()
        hint = ". Have you run `manage.py migrate`?" if NAME in cause else ""
        raise SourceError(f"the database {alias!r}: {cause}{hint}") from error
