"""The backlog in Redis."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ..contract.backlog import (
    DEDUPLICATE_US,
    Claimed,
    NewTask,
    Purged,
    QueueCounts,
    TaskName,
    Wanted,
)
from ..contract.scope import Scope
from ..contract.tasks import Listing, TaskRecord
from ..contract.text import from_bytes
from ..editing import EditedBacklog
from ..rules.edits import Edit, ToRead
from .claims import Claims, acknowledged, to_acknowledge
from .edits import edit_keys
from .home import Home, as_json
from .server import Server
from .states import row_of
from .tasks import prefix_of

T = TypeVar("T")

_QUEUES_A_CALL = 50


class RedisBacklog(EditedBacklog):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout
        self._claims = Claims(server, self.settle, self._recover)
        self._lane = server.layout.lane_of

    def publish(self, tasks: Sequence[NewTask]) -> None:
        for lane, some in self._layout.by_lane(tasks, lambda task: task[:2]).items():
            self._server.run("publish", lane, *arguments_to_publish(some))

    def claim(self, wanted: Wanted) -> Claimed:
        """With one lane, the same script acknowledges."""
        return super().claim(wanted) if self._layout.clustered else self._claim(wanted)

    def _claim(self, wanted: Wanted) -> Claimed:
        return self._claims.claim(wanted)

    def cancelled_leases(self, queue: str, keys: Iterable[str]) -> Collection[tuple[str, int]]:
        flat: list[bytes] = []
        for lane in self._layout.by_lane(list(keys), lambda key: (queue, key)):
            flat += self._server.run("tasks", lane, "cancelled", queue)
        return set(zip(map(from_bytes, flat[::2]), map(int, flat[1::2]), strict=True))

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
        run = self._server.run
        for lane in self._layout.lanes_of(queue, scope):
            cursor = None
            while cursor != b"0":
                match = (scope.key or "", f"{scope.tenant}\t", cursor or 0)
                cursor, count, claimed_ago, leases = run("queues", lane, "purge", queue, *match)
                Home(self._server, queue).count(leases)
                yield Purged(count, claimed_ago)
            for listing in (Listing.DEAD, Listing.KEPT):
                while count := run("tasks", lane, "purge", queue, listing.value, prefix_of(scope)):
                    yield Purged(count, None) if listing is Listing.DEAD else Purged(0, None, count)

    def _groups(self, queue: str, items: Sequence[T], key: Callable[[T], str]) -> list[Sequence[T]]:
        return list(self._layout.by_lane(items, lambda item: (queue, key(item))).values())

    def _edit(
        self, queue: str, wanted: ToRead, change: Callable[[Edit], T], *, sync: bool = True
    ) -> T:
        return edit_keys(self._server, queue, wanted, change)

    def _recover(self, queue: str, keys: list[str]) -> list[TaskName]:
        return self._edit(queue, dict.fromkeys(keys, ()), lambda edit: edit.recover(keys))

    def _acknowledge(self, queue: str, fences: Mapping[str, int], keep: int) -> Mapping[str, int]:
        lane = self._lane(queue, next(iter(fences)))
        left, leases = self._server.run("acknowledge", lane, queue, *to_acknowledge(fences, keep))
        Home(self._server, queue).count(leases)
        return acknowledged(fences, left)

    def _add(self, records: Sequence[TaskRecord]) -> list[TaskRecord]:
        lane, rows = self._lane(records[0].queue, records[0].key), as_json([*map(row_of, records)])
        return list(
            itertools.compress(records, self._server.run("load", lane, DEDUPLICATE_US, rows))
        )

    def _queues_of(self, lane: int) -> list[str]:
        return list(map(from_bytes, self._server.run("queues", lane, "names")))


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


def arguments_to_publish(tasks: Iterable[NewTask]) -> list[int | str]:
    """For lua/publish.lua. All are of one lane."""
    by_queue = defaultdict[str, list[str]](list)
    for queue, key, priority, id, content, may_repeat in tasks:
        by_queue[queue].append(f"{key}\0{priority}\0{id if may_repeat else ''}\0{id}\t{content}\0")
    args: list[int | str] = [DEDUPLICATE_US]
    for queue, rows in by_queue.items():
        args += (queue, "".join(rows))
    return args
