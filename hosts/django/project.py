"""The project's one system and its outbox.

Django has one project in a process, so these are global. They stand for whichever system is
current, because modules import them before a test brings its own.
"""

# pyright: reportPrivateUsage=false

import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs
from asgiref.sync import sync_to_async
from django.db import connections

from ...actors.client.outbox.outbox import Outbox, OutboxCalls
from ...actors.client.outbox.rows import CallTime
from ...actors.runtime.waiting.waits import Wait
from ...actors.system import ActorSystem
from ...messages.locks import new_reentrant_lock
from ...stores.outbox.drivers import Inserter, inserter_for
from ...stores.outbox.sessions import table_at
from ...stores.outbox.table import POSTGRES, OutboxTable
from .connections import Connections, TestConnections, run_unlogged
from .database import postgres_url
from .settings import Settings, is_under_test, read_settings

T = TypeVar("T")


class Project:
    def __init__(
        self,
        settings: Settings,
        connections: Connections,
        **options: Any,
    ) -> None:
        self.settings = settings
        self.connections = connections
        layers = [connections, *settings.load_middleware()]
        self.outbox = ProjectOutbox(self)
        store = settings.store_url()
        self.system = ActorSystem(store, middleware=layers, outbox=self.outbox, **options)
        connections.give_notice = self.system._notices.give


class ProjectOutbox(Outbox, OutboxCalls):
    """The project's `Outbox`. Its own `publish`, `set` and `cancel` join the open transaction."""

    def __init__(self, project: Project) -> None:
        self._project = project
        session = _CallersSession(project.settings.database)
        self._callers_table = OutboxTable(project.settings.dialect(), "", session)
        is_a_test = is_under_test() or isinstance(project.connections, TestConnections)
        has_psycopg = project.settings.dialect() is POSTGRES and importlib.util.find_spec("psycopg")
        self._has_own_connection = bool(has_psycopg) and not is_a_test
        Outbox.__init__(self, "")
        OutboxCalls.__init__(self, self, self._current_inserter)

    def _open(self, url: str) -> OutboxTable:
        """The relay's. On PostgreSQL it has a connection of our own, whose calls have deadlines."""
        project = self._project
        if self._has_own_connection:
            return table_at(postgres_url(project.settings.database))
        return OutboxTable(project.settings.dialect(), "", _Session(project))

    def _current_inserter(self) -> Inserter:
        return inserter_for(self._table, connections[self._project.settings.database])

    def _ask(self, question: Callable[[OutboxTable], T]) -> Wait[T]:
        if self._has_own_connection:
            return super()._ask(question)

        def ask() -> T:
            # It may be a thread of the dashboard's, where no request would close a connection.
            connection = connections[self._project.settings.database]
            was_closed = connection.connection is None and connection.settings_dict["AUTOCOMMIT"]
            try:
                return question(self._callers_table)
            finally:
                if was_closed:
                    connection.close()

        return _Query(ask)

    def _time(self) -> CallTime:
        return super()._time() if self._relays else CallTime.by(self._project.system.clock)

    def _headers(self) -> dict[str, str]:
        return self._project.system._link.headers()


@attrs.define
class _Query(Wait[T]):
    function: Callable[[], T]

    def block(self) -> T:
        return self.function()

    async def aio(self) -> T:
        return await sync_to_async(self.function)()


@attrs.frozen
class _CallersSession:
    """It sees the open transaction, and leaves that open."""

    alias: str

    def run(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        return run_unlogged(self.alias, sql, values, commit=False)

    def close(self) -> None:
        """That is up to the caller."""


class _Session:
    def __init__(self, project: Project) -> None:
        self._connections = project.connections
        self._alias = project.settings.database

    def run(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        with self._connections.for_our_own_use():
            return run_unlogged(self._alias, sql, values, commit=True)

    def close(self) -> None:
        self._connections.release(self._alias)


class _Current:
    def __init__(self) -> None:
        self._project: Project | None = None
        self._lock = new_reentrant_lock()

    def get(self) -> Project:
        if project := self._project:
            return project
        with self._lock:
            self._project = self._project or Project(read_settings(), Connections())
            return self._project

    def replace(self, project: Project | None) -> Project | None:
        """Returns the one before. After None, the next use makes one from the settings."""
        with self._lock:
            before, self._project = self._project, project
            return before


class _StandIn:
    def __init__(self, kind: type, find: Callable[[], object]) -> None:
        vars(self).update(_kind=kind, _find=find)

    @property
    def __class__(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as `inspect` and test runners ask of all that a module holds
            raise AttributeError(name)
        return getattr(self._find(), name)

    def __dir__(self) -> list[str]:
        return dir(self._kind)


current = _Current()
system = cast("ActorSystem", _StandIn(ActorSystem, lambda: current.get().system))
outbox = cast("ProjectOutbox", _StandIn(ProjectOutbox, lambda: current.get().outbox))
