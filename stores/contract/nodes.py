"""What every store does for nodes' leases and boxes. The conventions are those of `store.py`.

A boot is one unbroken lease of a node. Once it has run out it is never renewed, so whoever has seen
a boot dead may take its spots.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

BOX_US = 600_000_000  # how long unread replies and news are kept


class NodeRecord(NamedTuple):
    name: str
    boot: str
    left: int  # of its lease
    role: str  # JSON, for other nodes
    status: str  # JSON, for people


class Beat(NamedTuple):
    held: bool
    until: int  # when the name's lease ends, whoever has it; or 0
    now: int


class NodeStore(Protocol):
    def beat(
        self, name: str, boot: str, replaces: str | None, lease: int, role: str, status: str
    ) -> Beat:
        """Renew a lease that has not run out. With `replaces`, take a name that is free, or held
        by that boot.
        """
        ...

    def leave(self, name: str, boot: str) -> None: ...

    def alive(self, *, status: bool = False) -> list[NodeRecord]: ...

    def send(self, box: str, bodies: Sequence[str]) -> None: ...

    def receive(self, box: str) -> tuple[list[str], bool]:
        """Takes a step of what the box holds, and tells whether it may have more."""
        ...

    def sweep(self) -> bool:
        """Remove a step of the boxes and feeds that have lapsed. Returns whether more may have."""
        ...
