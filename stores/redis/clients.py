"""redis-py's three kinds of client, behind one face. None of them retries by itself, because a
script whose reply was lost would silently run twice.
"""

import contextlib
import time
from typing import Any, cast

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.exceptions import SlotNotCoveredError
from redis.retry import Retry
from redis.sentinel import Sentinel

from ..text import to_bytes
from ..url import StoreUrl

_LOOK_AGAIN = 0.5  # seconds between asking Sentinel for the primary, or probing a silent node
_PROBE_TIMEOUT = 0.1


def _options(url: StoreUrl, timeout: float) -> dict[str, Any]:
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "encoding_errors": "surrogateescape",
        "max_connections": 2**20,
        **url.credentials,
        **({} if url.tls is None else {"ssl": True, **url.tls}),
    }


def _words(args: tuple[Any, ...]) -> list[bytes]:
    """hiredis would format a number itself, and crashes if a signal's handler raises meanwhile."""
    return [
        arg if type(arg) is bytes else to_bytes(arg) if type(arg) is str else b"%d" % arg
        for arg in args
    ]


def _connection_like(client: Any) -> Any:
    pool = client.connection_pool
    return pool.connection_class(**pool.connection_kwargs)


def _database(url: StoreUrl) -> Any:
    return str(url.db) if url.db else 0  # as text, for the reason given at `_words`


class Client:
    _client: Any

    def execute(self, root: bytes, *command: Any) -> Any:
        """Run a command on the server that has `root`."""
        return self._client.execute_command(command[0], *_words(command[1:]))

    def infos(self) -> list[dict[str, Any]]:
        """What each primary that answers says of itself."""
        return [self._client.info()]

    def new_connection(self) -> Any:
        return _connection_like(self._client)

    def close(self) -> None:
        self._client.close()
        self._client.connection_pool.disconnect()


class Standalone(Client):
    """Keeps its own idle connections, as the pool's bookkeeping costs about a round trip."""

    def __init__(self, url: StoreUrl) -> None:
        host, port = url.addresses[0] if url.addresses else ("", 0)
        socket = url.path if url.scheme == "unix" else None
        self._client = redis.Redis(
            host, port, _database(url), unix_socket_path=socket, **_options(url, url.timeout)
        )
        self._idle: list[Any] = []
        self._closed = False

    def execute(self, root: bytes, *command: Any) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.new_connection()
        try:
            if _is_stale(connection):
                connection.disconnect()
            connection.send_packed_command([_pack(command)])
            return connection.read_response()
        except redis.ResponseError:
            raise
        except BaseException:
            connection.disconnect()  # or the next caller would read this one's reply
            raise
        finally:
            self._idle.append(connection)
            if self._closed:
                connection.disconnect()

    def close(self) -> None:
        self._closed = True
        for connection in self._idle[:]:
            connection.disconnect()
        super().close()


def _pack(command: tuple[Any, ...]) -> bytes:
    """redis-py ends in the same call, after three looks at each argument."""
    return cast("Any", hiredis).pack_command(tuple(_words(command)))


def _is_stale(connection: Any) -> bool:
    """Whether the server has closed it since its last use."""
    try:
        return connection.can_read()
    except redis.ConnectionError:
        return True


class Watched(Client):
    def __init__(self, url: StoreUrl) -> None:
        asking = _options(url, min(url.timeout, 0.5))
        asking.update(username=None, password=url.sentinel_password)
        self._sentinel: Any = Sentinel(url.addresses, sentinel_kwargs=asking)
        self._options = _options(url, url.timeout) | {"db": _database(url)}
        self._client = self._sentinel.master_for(url.path, **self._options)
        self._next_look = 0.0

    def execute(self, root: bytes, *command: Any) -> Any:
        # A pooled connection would go on writing to a deposed primary for many seconds.
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 60  # for other threads, while this one looks
            wait = 10 * _LOOK_AGAIN
            with contextlib.suppress(redis.RedisError):  # without Sentinels, the primary stands
                self._client.connection_pool.get_master_address()
                wait = _LOOK_AGAIN
            self._next_look = time.monotonic() + wait
        return super().execute(root, *command)

    def new_connection(self) -> Any:
        """Not one of the pool's kind: outside the pool, that dials redis-py's default address."""
        host, port = self._client.connection_pool.get_master_address()
        with redis.Redis(host, port, **self._options) as primary:
            return _connection_like(primary)

    def close(self) -> None:
        super().close()
        for sentinel in self._sentinel.sentinels:
            sentinel.close()


class Clustered(Client):
    """Fails at once for a node that has gone silent, so that it holds up no call to the others."""

    def __init__(self, url: StoreUrl) -> None:
        nodes = [ClusterNode(host, port) for host, port in url.addresses]
        self._client = RedisCluster(
            startup_nodes=nodes,
            dynamic_startup_nodes=False,  # the URL's hosts may outlive every address behind them
            require_full_coverage=False,
            **_options(url, url.timeout),
        )
        self._probing = _options(url, _PROBE_TIMEOUT)
        self._silent: dict[str, float] = {}  # and when to probe it next
        self._turn = 0
        self._next_look = 0.0

    def execute(self, root: bytes, *command: Any) -> Any:
        try:
            node = self._client.get_node_from_key(root)
        except SlotNotCoveredError:
            self._look_again()
            raise
        if node.name in self._silent and not self._answers(node):
            raise redis.TimeoutError(f"{node.name} does not answer")
        try:
            return super().execute(root, *command)
        except redis.TimeoutError:
            self._silent[node.name] = time.monotonic() + _LOOK_AGAIN
            raise

    def infos(self) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = []
        for node in self._client.get_primaries():
            with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
                infos.append(self._client.get_redis_connection(node).info())
        return infos

    def new_connection(self) -> Any:
        nodes = self._client.get_primaries()
        self._turn += 1
        return _connection_like(self._client.get_redis_connection(nodes[self._turn % len(nodes)]))

    def close(self) -> None:
        self._client.disconnect_connection_pools()
        self._client.close()

    def _answers(self, node: Any) -> bool:
        if time.monotonic() < self._silent.get(node.name, 0):
            return False
        self._silent[node.name] = time.monotonic() + 2 * _LOOK_AGAIN
        probe: Any = redis.Redis(node.host, node.port, **self._probing)
        with probe, contextlib.suppress(redis.TimeoutError):
            # A refusal is quick, and makes redis-py look for the node's successor.
            with contextlib.suppress(redis.ConnectionError):
                probe.ping()
            self._silent.pop(node.name, None)
            return True
        self._look_again(node.name)
        return False

    def _look_again(self, silent: str | None = None) -> None:
        """redis-py reads the slots again only within a call, and these failures come before one."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_AGAIN
            self._client.nodes_manager.initialize(
                disconnect_startup_nodes_pools=False, last_failed_node_name=silent
            )


def connect(url: StoreUrl) -> Client:
    kind = url.scheme.partition("+")[2]
    return {"": Standalone, "sentinel": Watched, "cluster": Clustered}[kind](url)
