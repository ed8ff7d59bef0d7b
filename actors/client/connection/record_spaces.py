"""A space of records that one actor at a time works on."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Mapping

from ....messages import StoreError, StoreUnavailable
from ....stores.contract import text
from .link import StoreLink

LEASE = 60.0


def machine_of(link: StoreLink, local: bool = True) -> str:
    """What sets apart the records of local things. A SQLite store is one machine's anyway."""
    return "" if not local else "." if link.url.scheme == "sqlite" else socket.gethostname()


def space_name(concern: str, machine: str, *identity: str) -> str:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return f"{concern}:{text.escape(machine)}:{digest}"


def _processes() -> str:
    """Names the set of processes whose ids mean the same here."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _has_died(holder: str) -> bool:
    where, _, rest = holder.partition("/")
    if where != _processes() or os.name != "posix":
        return False
    try:
        os.kill(int(rest.partition("/")[0]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # it lives, under another user
        pass
    return False


class Space:
    """`records` mirrors the store while this holds the lease. The methods raise `StoreError`."""

    def __init__(self, link: StoreLink, name: str) -> None:
        self.records: dict[str, str] = {}
        self.held = False
        self._store = link.store.records
        self._now = link.clock.monotonic_ns
        self._name = name
        self._holder = f"{_processes()}/{os.getpid()}/{os.urandom(4).hex()}"
        self._version: int | None = None
        self._renewed = 0

    def hold(self) -> bool:
        """Take or renew the lease. That of a dead process of this machine is taken at once."""
        if self.held and self._version and self._now() - self._renewed < 10**9:
            return True
        lease, self._renewed = round(LEASE * 1e6), self._now()
        holder, version = self._store.hold(self._name, self._holder, lease)
        if holder != self._holder and _has_died(holder):
            holder, version = self._store.hold(self._name, self._holder, lease, holder)
        self.held = holder == self._holder
        if self.held and version != self._version:
            self._version = None
            self.records, self._version = self._store.read(self._name), version
        return self.held

    def renew(self) -> None:
        """For another thread, while the holder's own is busy."""
        with contextlib.suppress(StoreError):  # if the lease is lost, the next write says so
            self._store.hold(self._name, self._holder, round(LEASE * 1e6))

    def write(self, changes: Mapping[str, str | None]) -> None:
        known, self._version = self._version, None
        versions = self._store.write(self._name, self._holder, changes)
        if versions is None:
            self.held = False
            raise StoreUnavailable("its lease ran out, and another process has taken over")
        self._version = versions[1] if versions[0] == known else None
        for name, value in changes.items():
            self.records.pop(name, None) if value is None else self.records.update({name: value})

    def release(self) -> None:
        held, self.held = self.held, False
        if not self.records:
            self._version = None
        if held:
            with contextlib.suppress(StoreError):  # it runs out by itself
                self._store.release(self._name, self._holder)
