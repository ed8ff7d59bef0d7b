"""The backlog in Redis."""

import heapq
import json
import struct
from collections import Counter
from collections.abc import Iterator, Sequence

from ..contract.scope import Scope
from ..contract.store import (
    DEDUPLICATE_US,
    Action,
    Claimed,
    DeadEntry,
    KeptEntry,
    NewEntry,
    Purged,
    QueueCounts,
    Settlement,
)
from ..contract.text import from_bytes, to_bytes
from .claims import Claims
from .entries import POSITION, dead_entry, entry_of, priority_of
from .home import Home
from .layout import Layout
from .server import Server

_SETTLEMENT = struct.Struct(">dBd")
_CALL = 1000  # entries in one script call
_QUEUES_A_CALL = 50


class RedisBacklog:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout
        self._claims = Claims(server, self.settle)
        self._lane = server.layout.lane_of

    def publish(self, entries: Sequence[NewEntry]) -> None:
        for lane, args in calls_to_publish(self._layout, entries):
            self._server.run("publish", lane, *args)

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        return self._claims.claim(queue, key, keys, limit, lease)

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> list[int | None]:
        args: list[str | bytes] = []
        ack_all = Action.ACK_ALL
        for settlement in settlements:
            key, fence, action, done, delay, error, progress, results = settlement
            head = _SETTLEMENT.pack(fence, action, delay)
            tail = b"" if action is ack_all else b"".join(map(POSITION.pack, done))
            args += (key, head + tail, _extras(settlement) if progress or results else error)
        lane = self._lane(queue, settlements[0].key)
        left, leases = self._server.run("settle", lane, queue, *args)
        if leases:
            Home(self._server, queue).count(leases)
        return left

    def dead(self, queue: str, scope: Scope) -> Iterator[DeadEntry]:
        def of_lane(lane: int) -> Iterator[DeadEntry]:
            least, more = 0, True
            while more:
                more, records = self._server.run("dead", lane, "list", queue, least)
                for entry in (dead_entry(lane, record) for record in records):
                    least = entry.ref[0] + 1
                    if scope.covers(queue, entry.key):
                        yield entry

        return heapq.merge(*map(of_lane, self._lanes(queue, scope)))

    def remove_dead(self, queue: str, refs: Sequence[tuple[int, int]], *, retry: bool) -> int:
        action = "retry" if retry else "discard"
        return sum(
            self._server.run("dead", lane, action, queue, *(ref for ref, n in refs if n == lane))
            for lane in {lane for _, lane in refs}
        )

    def entries(self) -> Iterator[KeptEntry]:
        for lane in self._layout.lanes:
            for queue in self._queues_of(lane):
                cursor, seen = None, set[bytes]()  # a scan may give a key twice
                while cursor != b"0":
                    cursor, keys = self._server.run("queues", lane, "keys", queue, cursor or 0)
                    yield from self._entries_of(lane, queue, [k for k in keys if k not in seen])
                    seen.update(keys)

    def load(self, entries: Sequence[KeptEntry]) -> int:
        lanes: dict[int, list[list[object]]] = {}
        for queue, key, priority, set_at, due_at, body, death, unique in entries:
            row: list[object] = [queue, key, priority, str(set_at), str(due_at), body, unique]
            row += (str(death[0]), *death[1:]) if death else ()
            lanes.setdefault(self._lane(queue, key), []).append(row)
        return sum(
            self._server.run("load", lane, DEDUPLICATE_US, json.dumps(rows, ensure_ascii=False))
            for lane, rows in lanes.items()
        )

    def queues(self) -> list[str]:
        return sorted({queue for lane in self._layout.lanes for queue in self._queues_of(lane)})

    def counts(self) -> dict[str, QueueCounts]:
        counts: dict[str, QueueCounts] = {}
        for lane in self._layout.lanes:
            queues = self._queues_of(lane)
            for start in range(0, len(queues), _QUEUES_A_CALL):
                some = queues[start : start + _QUEUES_A_CALL]
                rows = self._server.run("queues", lane, "count", *some)
                for queue, row in zip(some, rows, strict=True):
                    counts[queue] = _together(counts.get(queue), QueueCounts(*row))
        return {queue: found for queue, found in counts.items() if found.depth or found.dead}

    def tenants(self, queue: str, limit: int) -> list[tuple[str, int]]:
        depths = Counter[bytes]()
        for lane in self._layout.lanes:
            cursor = None
            while cursor != b"0":
                cursor, rows = self._server.run("queues", lane, "tenants", queue, cursor or 0)
                depths.update(dict(rows))
        largest = heapq.nsmallest(limit, depths, key=lambda tenant: (-depths[tenant], tenant))
        return [(from_bytes(tenant), depths[tenant]) for tenant in largest]

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        for lane in self._lanes(queue, scope):
            cursor = None
            while cursor != b"0":
                match = (scope.key or "", f"{scope.tenant}\t", cursor or 0)
                cursor, count, claimed_ago, leases = self._server.run(
                    "queues", lane, "purge", queue, *match
                )
                Home(self._server, queue).count(leases)
                yield Purged(count, claimed_ago)
            while self._server.run("tasks", lane, "purge", queue, f"{scope.key or scope.tenant}\t"):
                yield Purged(0, None)

    def _lanes(self, queue: str, scope: Scope) -> Sequence[int]:
        return self._layout.lanes if scope.key is None else [self._lane(queue, scope.key)]

    def _queues_of(self, lane: int) -> list[str]:
        return list(map(from_bytes, self._server.run("queues", lane, "names")))

    def _entries_of(self, lane: int, queue: str, keys: list[bytes]) -> Iterator[KeptEntry]:
        skip = 0
        while keys:
            more, lists = self._server.run("queues", lane, "entries", queue, skip, *keys)
            for key, entries in zip(keys, lists, strict=False):
                for raw in entries:
                    position, set_at, due_at, body = entry_of(raw)
                    body = f"{position:x}-{lane}{body}" if body[:1] == "\t" else body
                    yield KeptEntry(queue, from_bytes(key), priority_of(raw), set_at, due_at, body)
            skip = len(lists[-1]) + (skip if len(lists) == 1 else 0)
            keys = keys[len(lists) - 1 :] if more else []


def _together(one: QueueCounts | None, other: QueueCounts) -> QueueCounts:
    """The figures of two lanes."""
    if one is None:
        return other
    return QueueCounts(
        one.depth + other.depth,
        one.leased + other.leased,
        one.dead + other.dead,
        max(one.oldest_age, other.oldest_age),
        max(one.oldest_task_age, other.oldest_task_age),
    )


def _extras(settlement: Settlement) -> bytes:
    """See `read_extras` in lua/settle.lua."""
    parts = [to_bytes(settlement.error), b"\0"]
    for letter, values in ((b"p", settlement.progress), (b"r", settlement.results)):
        for position, value in (values or {}).items():
            raw = to_bytes(value)
            parts += (letter, POSITION.pack(position), len(raw).to_bytes(4), raw)
    return b"".join(parts)


def calls_to_publish(
    layout: Layout, entries: Sequence[NewEntry]
) -> Iterator[tuple[int, list[str | int]]]:
    """For publish.lua: the lane, and the arguments."""
    calls: dict[int, list[str | int]] = {}
    for queue, key, priority, body, unique in entries:
        lane = layout.lane_of(queue, key)
        args = calls.get(lane) or calls.setdefault(lane, [DEDUPLICATE_US])
        args += (queue, key, priority, body, "" if unique is None else f"\t{unique}")
        if len(args) > 5 * _CALL:
            yield lane, calls.pop(lane)
    yield from calls.items()
