"""The backlog in Redis."""

import heapq
import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from ...messages import StoreError
from ..contract import (
    CRASHED,
    DEDUPLICATE_US,
    LAST_US,
    Action,
    Claim,
    Claimed,
    ClaimedEntry,
    DeadEntry,
    KeptEntry,
    NewEntry,
    Purged,
    QueueCounts,
    Scope,
    Settlement,
)
from ..text import from_bytes
from .server import Server

# See lua/keys.lua. A position is a whole double, and is read here as its eight bytes.
_ENTRY = struct.Struct(">qddh")
_DEAD = struct.Struct(">ddI")
_SETTLEMENT = struct.Struct(">dBd")
_POSITION = struct.Struct(">q")
_CALL = 1000  # entries in one script call
_QUEUES_A_CALL = 50


class RedisBacklog:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout
        self._lane = server.layout.lane_of

    def publish(self, entries: Sequence[NewEntry]) -> None:
        calls: dict[int, list[str | int]] = {}
        for queue, key, priority, body, unique in entries:
            lane = self._lane(queue, key)
            args = calls.setdefault(lane, [])
            args += (queue, key, priority, body, "" if unique is None else f"\t{unique}")
            if len(args) == 5 * _CALL:
                self._server.run("publish", lane, DEDUPLICATE_US, *calls.pop(lane))
        for lane, args in calls.items():
            self._server.run("publish", lane, DEDUPLICATE_US, *args)

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        if key is not None or not self._layout.clustered:
            lane = 0 if key is None else self._lane(queue, key)
            return self._claim(lane, queue, key, keys, limit, lease)
        # Look at the head of each lane, and take from the best first.
        heads, errors = dict[int, Any](), list[StoreError]()
        for lane in self._layout.lanes:
            try:
                heads[lane] = self._server.run("peek", lane, queue)
            except StoreError as error:
                errors.append(error)
        ready = sorted((-head[1], head[2], head[3], n) for n, head in heads.items() if head[3])
        claims: list[Claim] = []
        buried: list[str] = []
        waits = {lane: head[0] for lane, head in heads.items()}
        for _, _, count, lane in ready:
            if len(claims) == keys:
                break
            try:
                got = self._claim(lane, queue, None, min(count, keys - len(claims)), limit, lease)
            except StoreError as error:
                errors.append(error)
                del waits[lane]
                continue
            claims += got.claims
            buried += got.buried
            waits[lane] = got.wait
        if errors and not heads:
            raise errors[0]
        wait = min((wait for wait in waits.values() if wait is not None), default=None)
        return Claimed(claims, wait, buried, errors[0] if errors else None)

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> list[int | None]:
        args: list[str | bytes] = []
        for key, fence, action, done, delay, error in settlements:
            head = _SETTLEMENT.pack(fence, action, delay)
            tail = b"" if action is Action.ACK_ALL else b"".join(map(_POSITION.pack, done))
            args += (key, head + tail, error)
        return self._server.run("settle", self._lane(queue, settlements[0].key), queue, *args)

    def dead(self, queue: str, scope: Scope) -> Iterator[DeadEntry]:
        def of_lane(lane: int) -> Iterator[DeadEntry]:
            least, more = 0, True
            while more:
                more, records = self._server.run("dead", lane, "list", queue, least)
                for entry in (_dead_entry(lane, record) for record in records):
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

    def purge(self, queue: str, scope: Scope) -> Iterator[Purged]:
        for lane in self._lanes(queue, scope):
            cursor = None
            while cursor != b"0":
                match = (scope.key or "", f"{scope.tenant}\t", cursor or 0)
                cursor, count, claimed_ago = self._server.run(
                    "queues", lane, "purge", queue, *match
                )
                yield Purged(count, claimed_ago)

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
                    position, set_at, due_at, body = _entry(raw)
                    body = f"{position:x}-{lane}{body}" if body[:1] == "\t" else body
                    yield KeptEntry(queue, from_bytes(key), _priority(raw), set_at, due_at, body)
            skip = len(lists[-1]) + (skip if len(lists) == 1 else 0)
            keys = keys[len(lists) - 1 :] if more else []

    def _claim(
        self, lane: int, queue: str, key: str | None, keys: int, limit: int, lease: int
    ) -> Claimed:
        options = (key or "", keys, limit, lease, CRASHED)
        fence, wait, buried, rows = self._server.run("claim", lane, queue, *options)
        claims = [
            Claim(from_bytes(name), lane, fence, attempt, crashed > 0, list(map(_entry, entries)))
            for name, attempt, crashed, entries in rows
        ]
        return Claimed(claims, wait, list(map(from_bytes, buried)))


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


def _dead_entry(lane: int, record: bytes) -> DeadEntry:
    ref, died_at, attempts = _DEAD.unpack_from(record)
    key, error, entry = record[_DEAD.size :].split(b"\t\t\n", 2)
    _, set_at, due_at, body = _entry(entry)
    death = (int(died_at), attempts, from_bytes(error))
    return DeadEntry(
        (int(ref), lane), from_bytes(key), set_at, due_at, *death, body, _priority(entry)
    )


def _priority(raw: bytes) -> int:
    return _ENTRY.unpack_from(raw.ljust(_ENTRY.size, b"\0"))[3]


def _entry(raw: bytes) -> ClaimedEntry:
    position, set_at, due_at, _ = _ENTRY.unpack_from(raw.ljust(_ENTRY.size, b"\0"))
    if len(raw) < _ENTRY.size or not (0 <= set_at <= LAST_US and 0 <= due_at <= LAST_US):
        return ClaimedEntry(position, 0, 0, f"\n{from_bytes(raw)}")  # damaged, so it won't decode
    return ClaimedEntry(position, int(set_at), int(due_at), from_bytes(raw[_ENTRY.size :]))
