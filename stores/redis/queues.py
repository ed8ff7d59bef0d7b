"""The settings and pauses of queues, in Redis. Each lane has a copy, and the home lane's counts."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..contract.queues import UNLIMITING, Allowance, Settings, load_settings
from ..contract.text import from_bytes
from .home import Home, home_lane
from .server import Server

_UNTOUCHED = (b"", 0)


class RedisQueues:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._lanes = server.layout.lanes

    def settings(self, queue: str) -> Settings:
        return load_settings(self._read(home_lane(self._server, queue), queue))

    def paused_tenants(self, queue: str) -> list[str]:
        return list(self._paused(home_lane(self._server, queue), queue))

    def allowances(self, queue: str, tenants: Sequence[str]) -> dict[str, Allowance]:
        return Home(self._server, queue).allowances(tenants)

    def names(self) -> list[str]:
        return sorted(self._overview(0))

    def configure(self, queue: str, changes: Mapping[str, Any]) -> Iterator[bool]:
        home, under_lease = home_lane(self._server, queue), None
        while under_lease is None:
            old = self._read(home, queue)
            under_lease = self._run(home, "write", queue, old, self._changed(old, changes))
        yield bool(under_lease)
        yield from self._copy_settings(queue)
        if changes.keys() - UNLIMITING:
            yield from self._apply_limits(queue)

    def pause_tenant(self, queue: str, tenant: str, paused: bool) -> Iterator[bool]:
        for lane in (home_lane(self._server, queue), *self._other_lanes(queue)):
            yield bool(self._run(lane, "pause", queue, tenant, int(paused)))
        yield from self._sort(queue)

    def mend(self) -> None:
        overviews = [self._overview(lane) for lane in self._lanes] if len(self._lanes) > 1 else []
        for queue in {queue for overview in overviews for queue in overview}:
            if len({overview.get(queue, _UNTOUCHED) for overview in overviews}) == 1:
                continue
            paused = self._paused(home_lane(self._server, queue), queue)
            for lane in self._other_lanes(queue):
                for tenant in paused ^ self._paused(lane, queue):
                    self._run(lane, "pause", queue, tenant, int(tenant in paused))
            list(self._copy_settings(queue))
            list(self._apply_limits(queue))

    def _copy_settings(self, queue: str) -> Iterator[bool]:
        home = home_lane(self._server, queue)
        for lane in self._other_lanes(queue):
            under_lease = None
            while under_lease is None:  # in this order, so that a later change is never undone
                old = self._read(lane, queue)
                under_lease = self._run(lane, "write", queue, old, self._read(home, queue))
            yield bool(under_lease)

    def _apply_limits(self, queue: str) -> Iterator[bool]:
        yield from self._go_over(queue, "recount")
        yield from self._sort(queue)
        yield from self._go_over(queue, "place")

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

    def _changed(self, old: str, changes: Mapping[str, Any]) -> str:
        """The new settings, with what the scripts would otherwise have to work out."""
        before, settings = json.loads(old or "{}"), load_settings(old).with_changes(changes)
        data = settings.changed()
        # No lease is counted while a limit is off, so one that comes back needs new sets.
        counted = {
            "running_id": settings.running,
            "tenant_running_id": settings.counts_tenants_leases,
        }
        for name in filter(counted.get, counted):
            data[name] = before.get(name) or os.urandom(4).hex()
        if settings.needs_turns:
            data |= {"needs_turns": True, "start_within": settings.start_within}
        if settings.has_limits and self._server.layout.clustered:
            data["remote"] = True
        return json.dumps(data, ensure_ascii=False) if data else ""

    def _overview(self, lane: int) -> dict[str, tuple[bytes, int]]:
        """For each queue, its settings and how many of its tenants are paused."""
        return {
            from_bytes(queue): (stored, paused)
            for queue, stored, paused in self._run(lane, "overview", "")
        }

    def _paused(self, lane: int, queue: str) -> set[str]:
        cursor, found = None, set[str]()
        while cursor != b"0":
            cursor, some = self._run(lane, "paused", queue, cursor or 0)
            found.update(map(from_bytes, some))
        return found

    def _other_lanes(self, queue: str) -> list[int]:
        return [lane for lane in self._lanes if lane != home_lane(self._server, queue)]

    def _read(self, lane: int, queue: str) -> str:
        return from_bytes(self._run(lane, "read", queue) or b"")

    def _run(self, lane: int, action: str, queue: str, *args: Any) -> Any:
        return self._server.run("steer", lane, action, queue, *args)
