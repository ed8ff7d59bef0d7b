"""How to insert through each kind of connection that an application may have.

No driver is imported here: one that the application hasn't loaded can't have made its connection.
"""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from ...messages import InvalidType, InvalidValue
from .table import POSTGRES, SQLITE, OutboxTable


@attrs.frozen
class Inserter:
    """Each takes a JSON array of calls. A connection may have only one of the two."""

    plain: Callable[[str], object] | None
    awaited: Callable[[str], Awaitable[object]] | None


def inserter_for(table: OutboxTable, connection: Any) -> Inserter:
    if _is(connection, "sqlite3", "Connection", "Cursor"):
        sql = _insertion(table, SQLITE.name, "?")
        # Never through the caller's cursor, whose rows and `lastrowid` that would replace.
        owner = connection.connection if _is(connection, "sqlite3", "Cursor") else connection
        return Inserter(lambda calls: owner.execute(sql, [calls]), None)
    if _is(connection, "aiosqlite", "Connection"):
        sql = _insertion(table, SQLITE.name, "?")
        return Inserter(None, lambda calls: connection.execute(sql, [calls]))
    if _is(connection, "psycopg", "Connection", "Cursor", "AsyncConnection", "AsyncCursor"):
        return _for_psycopg(table, connection.connection)
    if _is(connection, "sqlalchemy.engine", "Connection") or _is(
        connection, "sqlalchemy.orm", "Session", "scoped_session"
    ):
        return _for_sqlalchemy(table, connection, is_async=False)
    async_kinds = ("AsyncConnection", "AsyncSession", "async_scoped_session")
    if _is(connection, "sqlalchemy.ext.asyncio", *async_kinds):
        return _for_sqlalchemy(table, connection, is_async=True)
    if _is(connection, "django.db.backends.base.base", "BaseDatabaseWrapper") or _is(
        connection, "django.utils.connection", "ConnectionProxy"
    ):
        return _for_django(table, connection)
    kind: Any = connection.__class__
    raise InvalidType(
        "within takes the connection of your transaction, from psycopg 3, sqlite3, aiosqlite, "
        f"Django or SQLAlchemy, or a session of SQLAlchemy, not a {kind.__module__}.{kind.__name__}"
    )


def _is(connection: object, module: str, *kinds: str) -> bool:
    loaded = sys.modules.get(module)
    return isinstance(connection, tuple(getattr(loaded, kind, ()) for kind in kinds))


def _insertion(table: OutboxTable, dialect: str, placeholder: str) -> str:
    if dialect != table.dialect.name:
        raise InvalidValue(
            f"this outbox is in {table.dialect.name}, and the connection is to {dialect}: "
            "give Outbox the URL of the application's own database"
        )
    special, escaped = {"%": ("%", "%%"), ":": (":", "\\:")}.get(placeholder[0], ("", ""))
    return table.insertion(table.name.replace(special, escaped), placeholder)


def _for_psycopg(table: OutboxTable, connection: Any) -> Inserter:
    import psycopg

    sql: Any = _insertion(table, POSTGRES.name, "%s")
    # The connection's own kind of cursor may write its placeholders otherwise.
    if _is(connection, "psycopg", "AsyncConnection"):
        return Inserter(None, lambda calls: psycopg.AsyncCursor(connection).execute(sql, [calls]))
    return Inserter(lambda calls: psycopg.Cursor(connection).execute(sql, [calls]), None)


def _for_sqlalchemy(table: OutboxTable, connection: Any, *, is_async: bool) -> Inserter:
    from sqlalchemy import text
    from sqlalchemy.exc import UnboundExecutionError

    try:
        bind = connection if hasattr(connection, "dialect") else connection.get_bind()
    except UnboundExecutionError as error:
        raise InvalidValue(
            "this session has no one database: give within the session's connection to the "
            'outbox\'s, as in session.connection({"mapper": Order})'
        ) from error
    statement = text(_insertion(table, bind.dialect.name, ":calls"))

    def insert(calls: str) -> Any:
        return connection.execute(statement, {"calls": calls})

    return Inserter(None, insert) if is_async else Inserter(insert, None)


def _for_django(table: OutboxTable, connection: Any) -> Inserter:
    from asgiref.sync import sync_to_async
    from django.db import connections

    sql, alias = _insertion(table, connection.vendor, "%s"), connection.alias

    def insert(calls: str, through: Any = connection) -> None:
        with through.cursor() as cursor:
            cursor.execute(sql, [calls])

    def insert_for_coroutine(calls: str) -> None:
        """Its queries run on another thread, which has a connection of its own."""
        insert(calls, connections[alias])

    return Inserter(insert, sync_to_async(insert_for_coroutine))
