"""Single tasks and the queues' history, in Redis. See lua/tasks.lua."""

from collections.abc import Sequence
from typing import Any

from ..contract.scope import Scope
from ..contract.tasks import (
    Cancelled,
    Finished,
    KeyProgress,
    Minute,
    Place,
    State,
    TaskRow,
    TaskRows,
)
from ..contract.text import from_bytes
from .entries import POSITION, dead_entry, entry_of, priority_of
from .server import Server

_STATES = {b"d": State.DONE, b"c": State.CANCELLED}
_LETTERS = b"pdfb"  # of the counts, in the order of a `Minute`


class RedisTasks:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout

    def page(
        self, queue: str, place: Place, scope: Scope, id: str | None, after: Any, limit: int
    ) -> TaskRows:
        lanes = (
            self._layout.lanes if scope.key is None else [self._layout.lane_of(queue, scope.key)]
        )
        lane, cursor = after or (lanes[0], None)
        following = lanes[lanes.index(lane) + 1 :]
        tenant = "" if scope.tenant is None else f"{scope.tenant}\t"
        if place in (Place.QUEUED, Place.LEASED):
            first, second, key, position = cursor or ("0", "", "", 0)
            where = (str(int(first)), str(second), str(key), int(position))
            wanted = (scope.key or "", tenant, id or "", limit, int(place is Place.LEASED))
            cursor, found = self._run(lane, "queued", queue, *wanted, *where)
            rows = [_queued(*row) for row in found]
            cursor = cursor and [*map(from_bytes, cursor[:3]), cursor[3]]
        else:
            prefix = (
                tenant if scope.key is None else "".join(f"{p}\t" for p in (scope.key, id) if p)
            )
            where = bytes.fromhex(cursor or "")
            cursor, found = self._run(lane, place.name.lower(), queue, prefix, limit, where)
            rows = [
                _kept(record) if place is Place.KEPT else _dead(lane, record) for record in found
            ]
            rows = [row for row in rows if f"{row.key}\t{row.body[:10_300]}".startswith(prefix)]
            cursor = cursor and cursor.hex()
        return TaskRows(
            rows, [lane, cursor] if cursor else [following[0], None] if following else None
        )

    def cancel(self, queue: str, key: str, position: int) -> Cancelled:
        lane = self._layout.lane_of(queue, key)
        return Cancelled(self._run(lane, "cancel", queue, key, POSITION.pack(position)))

    def finish(self, queue: str, key: str, task: Finished) -> bool:
        lane, position = self._layout.lane_of(queue, key), POSITION.pack(task.position)
        return bool(self._run(lane, "finish", queue, key, position, task.id, task.result or ""))

    def cancelled_leases(self, queue: str, lane: int) -> Sequence[tuple[str, int]]:
        flat = self._run(lane, "cancelled", queue)
        return [
            (from_bytes(key), int(fence)) for key, fence in zip(flat[::2], flat[1::2], strict=True)
        ]

    def history(self, queue: str, first: int) -> list[Minute]:
        minutes: dict[int, list[int]] = {}
        for lane in self._layout.lanes:
            flat = [each for hour in self._run(lane, "history", queue, first) for each in hour]
            for field, count in zip(flat[::2], flat[1::2], strict=True):
                minutes.setdefault(int(field[:-1]), [0] * 4)[_LETTERS.index(field[-1])] += int(
                    count
                )
        return [Minute(number, *counts) for number, counts in minutes.items() if number >= first]

    def tidy(self) -> int | None:
        waits = (self._run(lane, "tidy", "") for lane in self._layout.lanes)
        return min((wait for wait in waits if wait is not None), default=None)

    def _run(self, lane: int, action: str, queue: str, *args: Any) -> Any:
        return self._server.run("tasks", lane, action, queue, *args)


def _queued(key: bytes, entry: bytes, *fields: Any) -> TaskRow:
    error, progress, index, untried, *figures = fields
    state, attempts = KeyProgress(*figures).of_entry(index, untried=bool(untried))
    return _row(key, entry, state, attempts)._replace(error=_text(error), progress=_text(progress))


def _kept(record: bytes) -> TaskRow:
    tenant, key, _, rest = record.split(b"\t", 3)
    state, attempts, (progress, result, entry) = rest[8:9], rest[9:13], rest[13:].split(b"\n", 2)
    row = _row(b"%b\t%b" % (tenant, key), entry, _STATES[state], int.from_bytes(attempts))
    return row._replace(progress=_text(progress), result=_text(result))


def _dead(lane: int, record: bytes) -> TaskRow:
    dead = dead_entry(lane, record)
    times = (dead.set_at, dead.due_at)
    return TaskRow(
        dead.key, 0, *times, dead.priority, dead.body, State.DEAD, dead.attempts, dead.error
    )


def _row(key: bytes, entry: bytes, state: State, attempts: int) -> TaskRow:
    position, set_at, due_at, body = entry_of(entry)
    return TaskRow(
        from_bytes(key), position, set_at, due_at, priority_of(entry), body, state, attempts
    )


def _text(raw: bytes | None) -> str | None:
    return from_bytes(raw) if raw else None
