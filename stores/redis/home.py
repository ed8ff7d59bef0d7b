"""Holds a queue's limits across the lanes of a Cluster.

No script reaches two lanes, so one of them, the queue's home, does all the counting. A claim asks
it what is allowed, claims that much in a lane, and then has the home admit its batches. That last
step decides: a batch that another node's claim has left no room for is handed back unstarted.
"""

import json
from collections.abc import Sequence
from typing import Any

from ..contract.backlog import Claim
from ..contract.queues import WHOLE_QUEUE, Allowance
from ..contract.text import from_bytes
from .server import Server


def home_lane(server: Server, queue: str) -> int:
    return server.layout.lane_of(queue, "")


class Home:
    def __init__(self, server: Server, queue: str) -> None:
        self._server = server
        self._queue = queue

    def allowances(self, tenants: Sequence[str]) -> dict[str, Allowance]:
        """Of these and of the whole queue. It reserves nothing."""
        asked = [WHOLE_QUEUE, *tenants]
        rows = self._run("allow", as_json(asked))
        return dict(zip(asked, map(Allowance._make, rows), strict=True))

    def admit(
        self, lane: int, claims: Sequence[Claim], lease: int, resting: list[str]
    ) -> list[bool]:
        """`resting` are the tenants that the lane now holds back, until it hears from here."""
        batches = as_json([(claim.key, len(claim.tasks)) for claim in claims])
        fence = claims[0].fence if claims else 0
        verdicts, are_open = self._run("admit", lane, fence, lease, batches, as_json(resting))
        self._open(lane, list(map(from_bytes, are_open)))
        return list(map(bool, verdicts))

    def count(self, leases: Sequence[Sequence[Any]]) -> None:
        """A lane's script has renewed or ended these: see `count_leases` in lua/limits.lua."""
        freed: dict[int, list[str]] = {}
        rows = [(from_bytes(key), fence, lasts) for key, fence, lasts in leases]
        for tenant, lanes in self._run("count", as_json(rows)) if rows else ():
            for lane in lanes:
                freed.setdefault(int(lane), []).append(from_bytes(tenant))
        for lane, tenants in freed.items():
            self._open(lane, tenants)

    def _open(self, lane: int, tenants: list[str]) -> None:
        if tenants:
            self._server.run("steer", lane, "open", self._queue, as_json(tenants))

    def _run(self, action: str, *args: Any) -> Any:
        return self._server.run(
            "steer", home_lane(self._server, self._queue), action, self._queue, *args
        )


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
