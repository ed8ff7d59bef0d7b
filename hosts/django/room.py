"""Handlers open a PostgreSQL connection only while that leaves the site room."""

import contextlib
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import attrs
from django.db import OperationalError

from ...actors.client.backlog import batches
from ...messages import Batch
from ...messages.locks import new_lock

_FULL = 0.75  # of the connections that may be opened. The rest are the site's.
_ROOMY = 0.5
_TRUSTED_FOR = 1.0  # seconds
_LOOK_AGAIN_AFTER = 0.5
_SAY_AFTER = 30.0
_OTHERS_PATIENCE = 5.0  # of a handler that has no batch, and that a batch may be waiting for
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


class NoConnection(OperationalError):
    """A batch was called off as it waited for one."""


@attrs.define
class Handler:
    batch: Batch | None = None
    has_connection: bool = False  # to any database. To wait for a second could deadlock.


running_handler = ContextVar[Handler | None]("running_handler", default=None)


class Room:
    """One node's share of one database's connections.

    No node knows how many others there are, so each asks the server. A node can always have one,
    so that its work goes on however full the server is.
    """

    def __init__(self, alias: str, give_notice: Callable[[str], None], first_look: float) -> None:
        self.is_roomy = False
        self._alias = alias
        self._give_notice = give_notice
        self._holders: set[object] = set()  # of connections, while their handlers run
        self._lock = new_lock()  # for a look, so that no burst overshoots
        self._first_look, self._next_look = first_look, 0.0
        self._most, self._trusted_until = 0, 0.0

    def open(self, holder: object, connect: Callable[[], Any], refusal: type[Exception]) -> Any:
        """A batch waits where it is, as to begin again would repeat what it has done so far."""
        handler, began = running_handler.get() or Handler(), time.monotonic()
        batch = handler.batch
        with batches.held(batch).timeout_put_off() if batch else contextlib.nullcontext():
            while True:
                waited, pause = time.monotonic() - began, 0.02
                is_urgent = handler.has_connection or (not batch and waited > _OTHERS_PATIENCE)
                try:
                    if is_urgent:
                        return self._connect(holder, connect)
                    if connection := self._try(holder, connect, bool(batch and batch.stopping)):
                        handler.has_connection = True
                        return connection
                    if waited > _SAY_AFTER:
                        self._tell(f"over {_FULL:.0%} of its connections are in use")
                except refusal as error:
                    if not batch:
                        raise
                    self._tell(" ".join(str(error).split()))
                    pause = _LOOK_AGAIN_AFTER
                if batch and batches.is_lost(batch):
                    raise NoConnection(f"the database {self._alias!r} had no connection to spare")
                time.sleep(pause)

    def hold(self, holder: object) -> None:
        """For one that has kept its connection."""
        self._holders.add(holder)
        (running_handler.get() or Handler()).has_connection = True

    def release(self, holder: object) -> None:
        self._holders.discard(holder)

    def _tell(self, why: str) -> None:
        self._give_notice(f"work waits for the database {self._alias!r}: {why}")

    def _try(self, holder: object, connect: Callable[[], Any], is_stopping: bool) -> Any:
        self._holders.discard(holder)
        with self._lock:
            now, others = time.monotonic(), len(self._holders)
            is_replacing = now < self._trusted_until and others < self._most
            if not is_replacing:
                is_early = now < self._next_look or (now < self._first_look and not is_stopping)
                return None if others and is_early else self._look(holder, connect)
            self._holders.add(holder)
        return self._connect(holder, connect)

    def _look(self, holder: object, connect: Callable[[], Any]) -> Any:
        connection = connect()
        try:
            with connection.cursor() as cursor:
                cursor.execute(_SHARE_IN_USE)
                (share,) = cursor.fetchone()
            connection.rollback()
        except BaseException:
            connection.close()
            raise
        self.is_roomy = share <= _ROOMY
        if share > _FULL and self._holders:
            connection.close()
            self._most, self._next_look = 0, time.monotonic() + _LOOK_AGAIN_AFTER
            return None
        self._holders.add(holder)
        self._most, self._trusted_until = len(self._holders), time.monotonic() + _TRUSTED_FOR
        return connection

    def _connect(self, holder: object, connect: Callable[[], Any]) -> Any:
        self._holders.add(holder)
        try:
            return connect()
        except BaseException:
            self._holders.discard(holder)
            raise
