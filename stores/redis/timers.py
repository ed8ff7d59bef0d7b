"""Durable timers in Redis."""

import heapq
import struct
from collections.abc import Sequence
from typing import Any

from ..contract import Fired, NewTimer, Scope, StoredTimer, TimerCounts
from ..cron import next_or_parked
from ..text import from_bytes, to_bytes
from .server import Server

# The shard's place in KEYS, if_exists, relative, due, max_wait and priority.
_NEW = struct.Struct(">BBBddh")
_RECORD = struct.Struct(">ddddh")  # see lua/shard.lua
_CALL = 1000  # timers in one script call


class RedisTimers:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout
        self.shards = server.layout.shards

    def set(self, timers: Sequence[NewTimer]) -> int:
        shard_of, clustered, stored = self._layout.shard, self._layout.clustered, 0
        calls: dict[int, tuple[dict[int, int], list[bytes]]] = {}
        for timer in timers:
            queue, key, name, if_exists, priority, payload, relative, due, cap, every, cron = timer
            shard = shard_of(queue, key)
            lane = shard if clustered else 0
            shards, args = calls.get(lane) or calls.setdefault(lane, ({}, []))
            place = shards.setdefault(shard, len(shards))
            args += (
                f"{queue}\t{key}\t{name}".encode(),
                _NEW.pack(place, if_exists, relative, due, -1 if cap is None else cap, priority)
                + _tail(every, cron, payload),
            )
            if len(args) == 2 * _CALL:
                stored += self._set(lane, *calls.pop(lane))
        return stored + sum(self._set(lane, *call) for lane, call in calls.items())

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        found = self._one("get", queue, key, name)
        return _decode(*found) if found else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        return self._one("cancel", queue, key, name) > 0

    def flush(self, queue: str, key: str, name: str) -> bool:
        return self.fire(self._layout.shard(queue, key), 0, f"{queue}\t{key}\t{name}").fired > 0

    def page(
        self, scope: Scope, after: tuple[int, str, str, str] | None, limit: int
    ) -> list[StoredTimer]:
        start = (after[0], "\t".join(after[1:])) if after else ("", "")
        found: list[StoredTimer] = []
        for shard in self._shards(scope):
            cursor, mine = start, list[StoredTimer]()
            while cursor and len(mine) < limit:
                cursor, rows = self._run("timers", shard, "page", *_match(scope), *cursor, limit)
                mine += (_decode(*row) for row in rows)
            found = heapq.nsmallest(limit, found + mine, _order)
        return found

    def fire(self, shard: int, limit: int, flushed: str = "") -> Fired:
        fired, wait, now, crons = self._run("fire", shard, limit, flushed)
        # Lua can't work out a cron's next time. A second call brings it, and fires the timer in
        # the same step, if it is still due and unchanged. A flush can't leave it to the next pass.
        while crons:
            plans = [(cron, next_or_parked(from_bytes(cron), now)) for cron in crons]
            more, wait, now, crons = self._run("fire", shard, limit, flushed, *sum(plans, ()))
            fired, crons = fired + more, flushed and crons
        return Fired(fired, wait)

    def load(self, timers: Sequence[StoredTimer]) -> None:
        shards: dict[int, list[Any]] = {}
        for due, queue, key, name, set_at, priority, every, cron, payload, first in timers:
            record = _RECORD.pack(due, set_at, first, 0, priority) + _tail(every, cron, payload)
            args = shards.setdefault(self._layout.shard(queue, key), [])
            args += (f"{queue}\t{key}\t{name}", due, record)
        for shard, args in shards.items():
            self._run("timers", shard, "load", shard, *args)

    def overdue_by(self) -> int:
        return self.counts().latest_by

    def counts(self) -> TimerCounts:
        layout = self._layout
        lanes = [
            self._server.run(
                "timers", lane, "count", shards=[lane] if layout.clustered else range(self.shards)
            )
            for lane in layout.lanes
        ]
        waiting, overdue, latest = zip(*lanes, strict=True)
        return TimerCounts(sum(waiting), sum(overdue), max(latest))

    def purge(self, scope: Scope) -> int:
        total = 0
        for shard in self._shards(scope):
            cursor = None
            while cursor != b"0":
                cursor, count = self._run("timers", shard, "purge", *_match(scope), cursor or 0)
                total += count
        return total

    def _set(self, lane: int, shards: dict[int, int], args: list[bytes]) -> int:
        return self._server.run("set", lane, bytes(shards), *args, shards=list(shards))

    def _one(self, action: str, queue: str, key: str, name: str) -> Any:
        return self._run(
            "timers", self._layout.shard(queue, key), action, f"{queue}\t{key}\t{name}"
        )

    def _run(self, script: str, shard: int, *args: Any) -> Any:
        return self._server.run(script, self._layout.lane(shard), *args, shards=[shard])

    def _shards(self, scope: Scope) -> Sequence[int]:
        if scope.queue is None or scope.key is None:
            return range(self.shards)
        return [self._layout.shard(scope.queue, scope.key)]


def _tail(every: int | None, cron: str | None, payload: str) -> bytes:
    return to_bytes(f"{every or ''}\t{cron or ''}\t{payload}")


def _match(scope: Scope) -> tuple[str, str]:
    """What an id begins with, and what it goes on with after its queue."""
    after_queue = scope.key if scope.key is not None else scope.tenant
    return (
        "" if scope.queue is None else f"{scope.queue}\t",
        "" if after_queue is None else f"{after_queue}\t",
    )


def _order(timer: StoredTimer) -> tuple[int, bytes]:
    return timer.due, to_bytes("\t".join(timer[1:4]))


def _decode(id: bytes, due: int, record: bytes | None) -> StoredTimer:
    queue, tenant, key, name = [*from_bytes(id).split("\t"), "", "", ""][:4]
    where = (due, queue, f"{tenant}\t{key}", name)
    try:
        _, set_at, first, _, priority = _RECORD.unpack_from(record or b"")
        every, cron, payload = from_bytes((record or b"")[_RECORD.size :]).split("\t", 2)
        return StoredTimer(
            *where,
            int(set_at),
            priority,
            int(every or 0) or None,
            cron or None,
            payload,
            int(first),
        )
    except (struct.error, ValueError, OverflowError):
        return StoredTimer(*where, due, 0, None, None, from_bytes(record or b""), due)
