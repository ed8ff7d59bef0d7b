"""Connections to one Redis server."""

import contextlib
from typing import Any, cast

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..url import StoreUrl

Address = tuple[str, int]


def options_of(url: StoreUrl, timeout: float) -> dict[str, Any]:
    """Nothing is retried, because a script whose reply was lost would silently run twice."""
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "encoding_errors": "surrogateescape",
        **url.credentials,
        **({} if url.tls is None else {"ssl": True, **url.tls}),
    }


class Connections:
    """Keeps its own idle ones, as the bookkeeping of redis-py's pool costs about a round trip."""

    def __init__(self, url: StoreUrl, address: Address, timeout: float | None = None) -> None:
        self._client: Any = redis.Redis(
            *address,
            cast("int", url.db and str(url.db)),  # as text, for the reason given at `_pack`
            unix_socket_path=url.path if url.scheme == "unix" else None,
            **options_of(url, timeout or url.timeout),
        )
        self._idle: list[Any] = []
        self._closed = False

    def execute(self, *command: Any) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.new()
        try:
            if _is_stale(connection):
                connection.disconnect()
            connection.send_packed_command([_pack(command)])
            reply = connection.read_response()
        except redis.ReadOnlyError:
            # A primary that was demoted keeps its connections, while its address may have moved on.
            connection.disconnect()
            self._drop_idle()
            raise
        except redis.ResponseError:
            self._keep(connection)
            raise
        except BaseException:
            connection.disconnect()  # or the next caller would read this one's reply
            raise
        self._keep(connection)
        return reply

    def info(self) -> dict[str, Any]:
        try:
            return self._client.info()
        finally:
            self._client.connection_pool.disconnect()

    def new(self) -> Any:
        pool = self._client.connection_pool
        return pool.connection_class(**pool.connection_kwargs)

    def close(self) -> None:
        self._closed = True
        self._drop_idle()
        self._client.close()

    def _drop_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().disconnect()

    def _keep(self, connection: Any) -> None:
        self._idle.append(connection)
        if self._closed:
            connection.disconnect()


def _pack(command: tuple[Any, ...]) -> bytes:
    """redis-py ends in the same call, after three looks at each argument.

    hiredis would format a number itself, and crashes if a signal's handler raises meanwhile.
    """
    words = [
        word
        if type(word) is bytes
        else word.encode("utf-8", "surrogateescape")  # as `to_bytes`, which would be a call more
        if type(word) is str
        else b"%d" % word
        for word in command
    ]
    return cast("Any", hiredis).pack_command(tuple(words))


def _is_stale(connection: Any) -> bool:
    """Whether the server has closed it since its last use."""
    try:
        return connection.can_read()
    except redis.ConnectionError:
        return True
