"""Finds the server for a call: the only one, Sentinel's primary, or the owner of a slot.

redis-py's own clients for the last two won't do. Depending on its version, they repeat a call whose
reply was lost, forget the URL's hosts after an outage, or dial `localhost`.
"""

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from typing import Any

import redis
from redis import exceptions
from redis.crc import key_slot
from redis.sentinel import Sentinel

from ..url import StoreUrl
from .connections import Address, Connections, options_of

_LOOK_AGAIN = 0.5  # seconds between asking who the primaries are, or probing a silent one
_PROBE_TIMEOUT = 0.1
_MIGRATION_TRIES, _MIGRATION_PAUSE = 8, 0.05
_UNREACHABLE = (redis.ConnectionError, redis.TimeoutError)


class Client(ABC):
    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._servers: dict[Address, Connections] = {}
        self._turns = itertools.count()

    @abstractmethod
    def execute(self, root: bytes, *command: Any) -> Any:
        """Run a command on the server that has `root`."""

    @abstractmethod
    def _primaries(self) -> list[Address]: ...

    def infos(self) -> list[dict[str, Any]]:
        """What each primary says of itself. Of several, those that answer."""
        infos, primaries = list[dict[str, Any]](), self._primaries()
        for address in primaries:
            with contextlib.suppress(*_UNREACHABLE if len(primaries) > 1 else ()):
                infos.append(self._server(address).info())
        return infos

    def new_connection(self) -> Any:
        """To each primary in turn."""
        primaries = self._primaries()
        return self._server(primaries[next(self._turns) % len(primaries)]).new()

    def close(self) -> None:
        for server in list(self._servers.values()):
            server.close()

    def _server(self, address: Address) -> Connections:
        known = self._servers.get(address)
        return known or self._servers.setdefault(address, Connections(self._url, address))


class Standalone(Client):
    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        self._only = self._server(self._primaries()[0])

    def execute(self, root: bytes, *command: Any) -> Any:
        try:
            return self._only.execute(*command)
        except exceptions.ReadOnlyError:  # it has not run, and a new connection may find a primary
            return self._only.execute(*command)

    def _primaries(self) -> list[Address]:
        return list(self._url.addresses) or [("", 0)]  # a socket's URL has none


class Watched(Client):
    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        asking = options_of(url, min(url.timeout, 0.5))
        asking.update(username=url.sentinel_username, password=url.sentinel_password)
        self._sentinel: Any = Sentinel(url.addresses, sentinel_kwargs=asking)
        self._primary: Address | None = None
        self._next_look = 0.0

    def execute(self, root: bytes, *command: Any) -> Any:
        server = self._server(self._primaries()[0])
        try:
            return server.execute(*command)
        except (*_UNREACHABLE, exceptions.ReadOnlyError):
            self._next_look = 0.0
            raise

    def close(self) -> None:
        super().close()
        for sentinel in self._sentinel.sentinels:
            sentinel.close()

    def _primaries(self) -> list[Address]:
        """It asks again and again, as a deposed primary goes on taking writes for many seconds."""
        if self._primary is None:
            self._primary = self._discover()
        elif time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 10 * _LOOK_AGAIN
            with contextlib.suppress(*_UNREACHABLE):  # without Sentinels, the primary stands
                self._primary = self._discover()
        return [self._primary]

    def _discover(self) -> Address:
        try:
            host, port = self._sentinel.discover_master(self._url.path)
        except redis.ResponseError as error:
            raise redis.ConnectionError("it does not answer as a Sentinel") from error
        self._next_look = time.monotonic() + _LOOK_AGAIN
        return host, port


class Clustered(Client):
    """Fails at once for a node that has gone silent, so that it holds up no call to the others."""

    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        self._slots: list[tuple[range, Address]] = []
        self._silent: dict[Address, float] = {}  # and when to probe it next
        self._next_look = 0.0

    def execute(self, root: bytes, *command: Any) -> Any:
        for tries in itertools.count(1):
            address = self._owner(key_slot(root))
            if address in self._silent and not self._answers(address):
                raise redis.TimeoutError("{}:{} does not answer".format(*address))
            try:
                return self._ask(address, *command)
            except redis.ConnectionError:
                self._look_again()
                raise
            except redis.ResponseError as error:
                if not _is_redirect(error):
                    raise
                if tries == _MIGRATION_TRIES:
                    moving = f"slot {key_slot(root)} is being moved to another node of the Cluster"
                    raise redis.ResponseError(moving) from error
            time.sleep(
                _MIGRATION_PAUSE * (tries > 1)
            )  # the call has not run, so it may be repeated
            self._read_slots(address)

    def _primaries(self) -> list[Address]:
        if not self._slots:
            self._read_slots()
        return sorted({address for _, address in self._slots}) or list(self._url.addresses)

    def _owner(self, slot: int) -> Address:
        for _ in range(2):
            for slots, address in self._slots:
                if slot in slots:
                    return address
            self._look_again()
        raise redis.ConnectionError(f"no primary has slot {slot}")

    def _ask(self, address: Address, *command: Any) -> Any:
        try:
            return self._server(address).execute(*command)
        except redis.TimeoutError:
            self._silent[address] = time.monotonic() + _LOOK_AGAIN
            raise

    def _answers(self, address: Address) -> bool:
        if time.monotonic() < self._silent.get(address, 0):
            return False
        self._silent[address] = time.monotonic() + 2 * _LOOK_AGAIN
        probe = Connections(self._url, address, _PROBE_TIMEOUT)
        with contextlib.closing(probe), contextlib.suppress(redis.TimeoutError):
            with contextlib.suppress(redis.ConnectionError):  # a refusal holds up nobody
                probe.execute("PING")
            self._silent.pop(address, None)
            return True
        self._look_again()
        return False

    def _look_again(self) -> None:
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_AGAIN
            with contextlib.suppress(*_UNREACHABLE):  # the caller has an error of its own to tell
                self._read_slots()

    def _read_slots(self, *first: Address) -> None:
        """From the first node that answers. The URL's hosts may outlive all other addresses."""
        known = [*first, *(address for _, address in self._slots), *self._url.addresses]
        failure: Exception = redis.TimeoutError("no node answers")
        for asked in dict.fromkeys(known):
            if self._slots and asked in self._silent:
                continue
            try:
                rows = self._ask(asked, "CLUSTER", "SLOTS")
            except _UNREACHABLE as error:
                failure = error
                continue
            self._slots = [
                (range(low, high + 1), (host.decode() if host else asked[0], port))
                for low, high, (host, port, *_), *_ in rows
            ]
            return
        raise failure


def _is_redirect(error: redis.ResponseError) -> bool:
    """Only newer versions of redis-py have a type for these on a plain connection."""
    typed = isinstance(error, exceptions.AskError | exceptions.TryAgainError)
    return typed or str(error).startswith(("MOVED ", "ASK ", "TRYAGAIN "))


def connect(url: StoreUrl) -> Client:
    kind = url.scheme.partition("+")[2]
    return {"": Standalone, "sentinel": Watched, "cluster": Clustered}[kind](url)
