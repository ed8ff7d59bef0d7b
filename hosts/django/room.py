"""Handlers open a PostgreSQL connection only while that leaves the site room."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from django.db import OperationalError

from ...messages.locks import new_lock

FULL = 0.75  # of the connections that may be opened. The rest are the site's.
_ROOMY = 0.5
_TRUSTED_FOR = 1.0  # seconds
_LOOK_AGAIN_AFTER = 0.5
_SAY_AFTER = 30.0
_SHARE_IN_USE = """
SELECT greatest(
    count(*) / (current_setting('max_connections')::float
                - current_setting('superuser_reserved_connections')::float),
    count(*) FILTER (WHERE usename = session_user) / (
        SELECT nullif(greatest(rolconnlimit, 0), 0)::float FROM pg_roles
        WHERE rolname = session_user),
    count(*) FILTER (WHERE datname = current_database()) / (
        SELECT nullif(greatest(datconnlimit, 0), 0)::float FROM pg_database
        WHERE datname = current_database()))
FROM pg_stat_activity WHERE datid IS NOT NULL
"""

# Whether the running handler can wait no longer.
must_give_up = ContextVar[Callable[[], bool]]("must_give_up", default=bool)


class NoConnection(OperationalError):
    """A handler got none. Its work is not to blame."""


class Room:
    """One node's share of one database's connections.

    No node knows how many others there are, so each asks the server. A node can always have one,
    so that its work goes on however full the server is.
    """

    def __init__(self, alias: str, give_notice: Callable[[str], None], first_look: float) -> None:
        self.is_roomy = False
        self._alias = alias
        self._give_notice = give_notice
        self._holders: set[object] = set()  # the running handlers that have a connection
        self._lock = new_lock()  # for a look, so that no burst overshoots
        self._most, self._trusted_until, self._next_look = 0, 0.0, first_look

    def open(self, holder: object, connect: Callable[[], Any]) -> Any:
        """Waits for room. Raises `NoConnection`."""
        began = time.monotonic()
        while not (connection := self._try(holder, connect)):
            if must_give_up.get()():
                raise NoConnection(f"the database {self._alias!r} has no connection to spare")
            if time.monotonic() > began + _SAY_AFTER:
                self._give_notice(
                    f"work waits, as over {FULL:.0%} of the connections of the database "
                    f"{self._alias!r} are in use"
                )
            time.sleep(0.02)
        return connection

    def hold(self, holder: object) -> None:
        """For one that has kept its connection."""
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)

    def _try(self, holder: object, connect: Callable[[], Any]) -> Any:
        self._holders.discard(holder)
        with self._lock:
            now, others = time.monotonic(), len(self._holders)
            is_replacing = now < self._trusted_until and others < self._most
            if not is_replacing:
                return None if others and now < self._next_look else self._look(holder, connect)
            self._holders.add(holder)
        return self._connect(holder, connect)

    def _look(self, holder: object, connect: Callable[[], Any]) -> Any:
        connection = self._connect(holder, connect)
        try:
            with connection.cursor() as cursor:
                cursor.execute(_SHARE_IN_USE)
                (share,) = cursor.fetchone()
            connection.rollback()
        except BaseException:
            connection.close()
            raise
        self.is_roomy = share <= _ROOMY
        if share > FULL and self._holders:
            connection.close()
            self._most, self._next_look = 0, time.monotonic() + _LOOK_AGAIN_AFTER
            return None
        self._holders.add(holder)
        self._most, self._trusted_until = len(self._holders), time.monotonic() + _TRUSTED_FOR
        return connection

    def _connect(self, holder: object, connect: Callable[[], Any]) -> Any:
        try:
            return connect()
        except Exception as error:
            self._holders.discard(holder)
            if type(error).__name__ not in ("OperationalError", "ConnectionTimeout"):
                raise
            cause = " ".join(str(error).split())
            self._give_notice(f"work waits for the database {self._alias!r}: {cause}")
            raise NoConnection(cause) from error
