"""The settings and pauses of queues, in Redis. Each lane has a copy, and the home lane's counts."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ..limits import Settings
from ..text import from_bytes
from .home import Home, home_lane
from .server import Server


class RedisQueues:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._lanes = server.layout.lanes

    def settings(self, queue: str) -> Settings:
        return Settings.load(self._read(home_lane(self._server, queue), queue))

    def paused_tenants(self, queue: str) -> list[str]:
        lane, cursor, found = home_lane(self._server, queue), None, set[bytes]()
        while cursor != b"0":
            cursor, some = self._run(lane, "paused", queue, cursor or 0)
            found.update(some)
        return list(map(from_bytes, found))

    def names(self) -> list[str]:
        return sorted({from_bytes(field).rstrip("\t") for field in self._run(0, "names", "")})

    def configure(self, queue: str, changes: Mapping[str, Any]) -> Iterator[bool]:
        home, under_lease = home_lane(self._server, queue), None
        while under_lease is None:
            old = self._read(home, queue)
            under_lease = self._run(
                home, "write", queue, old, self._dump(Settings.load(old)._replace(**changes))
            )
        yield bool(under_lease)
        for lane in (lane for lane in self._lanes if lane != home):
            under_lease = None
            while under_lease is None:  # in this order, so that a later change is never undone
                old = self._read(lane, queue)
                under_lease = self._run(lane, "write", queue, old, self._read(home, queue))
            yield bool(under_lease)
        if changes.keys() - {"paused", "keep_done"}:
            yield from self._sort(queue)
            yield from self._go_over(queue, "recount")
            yield from self._go_over(queue, "place")

    def pause_tenant(self, queue: str, tenant: str, paused: bool) -> Iterator[bool]:
        for lane in self._lanes:
            yield bool(self._run(lane, "pause", queue, tenant, int(paused)))
        yield from self._sort(queue)

    def _sort(self, queue: str) -> Iterator[bool]:
        for lane in self._lanes:
            while self._run(lane, "sort", queue):
                yield False

    def _go_over(self, queue: str, action: str) -> Iterator[bool]:
        for lane in self._lanes:
            cursor = None
            while cursor != b"0":
                cursor, leases = self._run(lane, action, queue, cursor or 0)
                Home(self._server, queue).count(leases)
                yield False

    def _dump(self, settings: Settings) -> str:
        """With what the scripts would otherwise have to work out."""
        data = settings.changed()
        for name, rate in (("rate", settings.rate), ("tenant_rate", settings.tenant_rate)):
            if rate:
                data[name] |= {"capacity": rate.capacity, "least_pause": rate.least_pause}
        if settings.needs_turns:
            data |= {"needs_turns": True, "start_within": settings.start_within}
        if settings.has_limits and self._server.layout.clustered:
            data["remote"] = True
        return json.dumps(data) if data else ""

    def _read(self, lane: int, queue: str) -> str:
        return from_bytes(self._run(lane, "read", queue) or b"")

    def _run(self, lane: int, action: str, queue: str, *args: Any) -> Any:
        return self._server.run("steer", lane, action, queue, *args)
