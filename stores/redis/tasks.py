"""Single tasks and the queues' history, in Redis. See lua/tasks.lua."""

import heapq
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from ..contract.notes import load_notes
from ..contract.scope import Scope
from ..contract.tasks import (
    BACKOFF_HORIZON_US,
    MOST_PUT_OFF,
    Listing,
    Minute,
    TaskRecord,
    TaskRecords,
)
from ..contract.text import from_bytes
from .server import Server
from .states import TaskLine, ended_record, key_of

_LETTERS = b"pdfb"  # of the counts, in the order of a `Minute`


class RedisTasks:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout

    def get(self, queue: str, key: str, id: str) -> TaskRecord | None:
        found = self._run(self._layout.lane_of(queue, key), "get", queue, key, id)
        return next(_records(queue, *found), None)

    def page(
        self, queue: str, listing: Listing, scope: Scope, after: Any, limit: int
    ) -> TaskRecords:
        lanes = self._layout.lanes_of(queue, scope)
        lane, cursor = after or (lanes[0], None)
        following = lanes[lanes.index(lane) + 1 :]
        if listing in (Listing.QUEUED, Listing.LEASED):
            first, second, key, position = cursor or ("0", "", "", 0)
            where = (str(int(first)), str(second), str(key), int(position))
            tenant = prefix_of(scope._replace(key=None))
            wanted = (scope.key or "", tenant, limit, int(listing is Listing.LEASED))
            now, rows, cursor = self._run(lane, "queued", queue, *wanted, *where)
            cursor = cursor and [*map(from_bytes, cursor[:3]), cursor[3]]
        else:
            wanted = (listing.value, prefix_of(scope), limit, bytes.fromhex(cursor or ""))
            now, rows, cursor = self._run(lane, "ended", queue, *wanted)
            cursor = cursor and cursor.hex()
        after = [lane, cursor] if cursor else [following[0], None] if following else None
        return TaskRecords(list(_records(queue, now, rows)), after)

    def failing(self, queue: str, limit: int) -> list[TaskRecord]:
        found: list[TaskRecord] = []
        for lane in self._layout.lanes:
            seen: int | None = 0
            while seen is not None and seen < MOST_PUT_OFF and len(found) < limit:
                wanted = (seen, BACKOFF_HORIZON_US, limit - len(found))
                now, rows, seen = self._run(lane, "failing", queue, *wanted)
                found += _records(queue, now, rows)
        return found

    def dead(self, queue: str, scope: Scope) -> Iterator[TaskRecord]:
        def of_lane(lane: int) -> Iterator[tuple[int, bytes]]:
            after = 0
            while after is not None:
                _, rows, after = self._run(lane, "dead", queue, prefix_of(scope), after)
                yield from rows

        numbered = heapq.merge(
            *map(of_lane, self._layout.lanes_of(queue, scope)), key=itemgetter(0)
        )
        return (ended_record(queue, record) for _, record in numbered)

    def history(self, queue: str, first: int) -> list[Minute]:
        minutes: dict[int, list[int]] = {}
        for lane in self._layout.lanes:
            flat = [each for hour in self._run(lane, "history", queue, first) for each in hour]
            for field, count in zip(flat[::2], flat[1::2], strict=True):
                counts = minutes.setdefault(int(field[:-1]), [0] * len(_LETTERS))
                counts[_LETTERS.index(field[-1])] += int(count)
        return [Minute(number, *counts) for number, counts in minutes.items() if number >= first]

    def tidy(self) -> int | None:
        waits = (self._run(lane, "tidy", "") for lane in self._layout.lanes)
        return min((wait for wait in waits if wait is not None), default=None)

    def _run(self, lane: int, action: str, queue: str, *args: Any) -> Any:
        return self._server.run("tasks", lane, action, queue, *args)


def prefix_of(scope: Scope) -> str:
    """What the names of its tasks begin with."""
    return "" if scope.tenant is None else f"{scope.key or scope.tenant}\t{scope.prefix}"


def _records(queue: str, now: int, rows: list[Any]) -> Iterator[TaskRecord]:
    """Less the placeholders, and those that are no longer kept."""
    for row in rows:
        if isinstance(row, bytes):
            record = ended_record(queue, row)
            yield from [record] if record.kept_until is None or record.kept_until > now else ()
            continue
        key, state, index, raw, stored_notes = row
        line, notes = TaskLine.of(raw), load_notes(from_bytes(stored_notes))
        if not notes.is_placeholder:
            record = TaskRecord(queue, from_bytes(key), line.id, *line[:3], line.content, notes)
            yield key_of(state, (), now)[0].placing(record, index, now)
