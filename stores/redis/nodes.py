"""Nodes' leases and boxes in Redis. The leases are all in the first lane."""

from collections.abc import Sequence

from ..contract.nodes import BOX_US, Beat, NodeRecord
from ..contract.steps import in_steps
from ..contract.text import from_bytes
from .server import Server


class RedisNodes:
    def __init__(self, server: Server) -> None:
        self._run = server.run
        self._layout = server.layout

    def beat(
        self, name: str, boot: str, replaces: str | None, lease: int, role: str, status: str
    ) -> Beat:
        joins = "" if replaces is None else f"+{replaces}"
        held, until, now = self._run("nodes", 0, "beat", name, boot, joins, lease, role, status)
        return Beat(held > 0, until, now)

    def leave(self, name: str, boot: str) -> None:
        self._run("nodes", 0, "leave", name, boot)

    def alive(self, *, status: bool = False) -> list[NodeRecord]:
        return [
            NodeRecord(from_bytes(name), from_bytes(boot), left, from_bytes(role), from_bytes(more))
            for name, boot, left, role, more in self._run("nodes", 0, "alive", int(status))
        ]

    def send(self, box: str, bodies: Sequence[str]) -> None:
        for step in in_steps(bodies, len):
            self._run("nodes", self._lane(box), "send", box, BOX_US, *step)

    def receive(self, box: str) -> tuple[list[str], bool]:
        bodies, more = self._run("nodes", self._lane(box), "receive", box)
        return list(map(from_bytes, bodies)), bool(more)

    def sweep(self) -> bool:
        waits = [self._run("tasks", lane, "tidy", "") for lane in self._layout.lanes]
        return any(wait is not None and wait <= 0 for wait in waits)

    def _lane(self, box: str) -> int:
        return self._layout.lane(self._layout.shard("", box))
