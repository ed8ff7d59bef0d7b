"""Durable timers in Redis."""

import heapq
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from ..contract.scope import Scope
from ..contract.text import from_bytes, to_bytes
from ..contract.timers import Fired, NewTimer, StoredTimer, TimerCounts
from ..rules.cron import next_or_parked
from .layout import Layout
from .server import Server

# The shard's place in KEYS, if_exists, relative, due, max_wait, priority and ago.
_NEW = struct.Struct(">BBBddhd")
_RECORD = struct.Struct(">ddddh")  # see lua/shard.lua
CALL = 1000  # timers in one script call
_BIG_CALL = 3  # and if they replace big ones: so many always fit


class RedisTimers:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout
        self.shards = server.layout.shards

    def set(self, timers: Sequence[NewTimer]) -> int:
        return sum(self._set(*call) for call in calls_to_set(self._layout, timers))

    def get(self, queue: str, key: str, name: str) -> StoredTimer | None:
        found = self._one("get", queue, key, name)
        return _decode(*found) if found else None

    def cancel(self, queue: str, key: str, name: str) -> bool:
        return self._one("cancel", queue, key, name) > 0

    def flush(self, queue: str, key: str, name: str) -> bool:
        return self.fire(self._layout.shard(queue, key), 0, f"{queue}\t{key}\t{name}").fired > 0

    def scan(
        self,
        scope: Scope,
        after: tuple[int, str, str, str] | None,
        expected: int,
        shard: int | None = None,
    ) -> Iterator[StoredTimer]:
        def of_shard(shard: int) -> Iterator[StoredTimer]:
            cursor = (after[0], "\t".join(after[1:])) if after else ("", "")
            while cursor:
                cursor, rows = self._run("timers", shard, "page", *_match(scope), *cursor, expected)
                yield from (_decode(*row) for row in rows)

        shards = self._shards(scope) if shard is None else [shard]
        return heapq.merge(*map(of_shard, shards), key=_order)

    def move(self, timer: StoredTimer, due: int) -> None:
        self._one("move", timer.queue, timer.key, timer.name, timer.due, due)

    def fire(self, shard: int, limit: int, flushed: str = "") -> Fired:
        fired, wait, now, left, crons = self._run("fire", shard, limit, flushed)
        # Lua can't work out a cron's next time. A second call brings it, and fires the timer in
        # the same step, if it is still due and unchanged. A flush can't leave it to the next pass.
        while crons:
            plans = [(cron, next_or_parked(from_bytes(cron), now)) for cron in crons]
            more, wait, now, _, crons = self._run("fire", shard, limit, flushed, *sum(plans, ()))
            fired, crons = fired + more, flushed and crons
        return Fired(fired, wait, now, max(min(left, limit - fired), 0))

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
            self._server.run("timers", lane, "count", shards=layout.shards_of(lane))
            for lane in layout.lanes
        ]
        waiting, overdue, latest = zip(*lanes, strict=True)
        return TimerCounts(sum(waiting), sum(overdue), max(latest))

    def purge(self, scope: Scope) -> Iterator[int]:
        for shard in self._shards(scope):
            cursor = b"0"
            while cursor:
                cursor, count = self._run("timers", shard, "purge", *_match(scope), cursor)
                yield count

    def _set(self, lane: int, shards: dict[int, int], args: list[bytes]) -> int:
        stored = self._server.run("set", lane, bytes(shards), *args, shards=list(shards))
        if stored is not None:
            return stored
        starts = range(0, len(args), 2 * _BIG_CALL)
        return sum(self._set(lane, shards, args[n : n + 2 * _BIG_CALL]) for n in starts)

    def _one(self, action: str, queue: str, key: str, name: str, *args: Any) -> Any:
        shard = self._layout.shard(queue, key)
        return self._run("timers", shard, action, f"{queue}\t{key}\t{name}", *args)

    def _run(self, script: str, shard: int, *args: Any) -> Any:
        return self._server.run(script, self._layout.lane(shard), *args, shards=[shard])

    def _shards(self, scope: Scope) -> Sequence[int]:
        if scope.queue is None or scope.key is None:
            return range(self.shards)
        return [self._layout.shard(scope.queue, scope.key)]


def calls_to_set(
    layout: Layout, timers: Sequence[NewTimer]
) -> Iterator[tuple[int, dict[int, int], list[bytes]]]:
    """For set.lua: the lane, the place of each shard among the keys, and the timers' arguments."""
    shard_of, clustered = layout.shard, layout.clustered
    calls: dict[int, tuple[dict[int, int], list[bytes]]] = {}
    for queue, key, name, how, priority, payload, relative, due, cap, every, cron, ago in timers:
        shard = shard_of(queue, key)
        lane = shard if clustered else 0
        shards, args = calls.get(lane) or calls.setdefault(lane, ({}, []))
        place = shards.setdefault(shard, len(shards))
        args += (
            f"{queue}\t{key}\t{name}".encode(),
            _NEW.pack(place, how, relative, due, -1 if cap is None else cap, priority, ago)
            + _tail(every, cron, payload),
        )
        if len(args) == 2 * CALL:
            yield lane, *calls.pop(lane)
    for lane, (shards, args) in calls.items():
        yield lane, shards, args


def _tail(every: int | None, cron: str | None, payload: str) -> bytes:
    return to_bytes(f"{every or ''}\t{cron or ''}\t{payload}")


def _match(scope: Scope) -> tuple[str, str]:
    """What an id begins with, and what it goes on with after its queue."""
    after_queue = scope.key if scope.key is not None else scope.tenant
    return (
        "" if scope.queue is None else f"{scope.queue}\t",
        "" if after_queue is None else f"{after_queue}\t{scope.prefix}",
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
