"""Upgrades a Redis store of format 1 or 2. upgrade.lua takes a step's old records and puts the new.

It begins on all lanes before it moves anything. From then on an older process's scripts fail on
tombstones, and so what is still to be moved no longer changes.
"""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from ..contract.notes import Notes
from ..contract.store import FORMAT
from ..contract.tasks import State, TaskRecord
from ..contract.text import from_bytes
from ..contract.timers import LAST_US
from ..redis.states import fields_of, row_of
from ..rules.backlog import Key, Lease
from .contents import failed_attempt, id_and_content, with_plain_headers
from .old_nodes import OldNode, outwait_old_nodes

_ENTRY = struct.Struct(">dddh")  # position, set at, due at and priority, before its body
_STATE = struct.Struct(">dddIIIIhB")
_DEAD = struct.Struct(">ddI")  # its number, when it died, and its attempts
_KEPT = struct.Struct(">dcI")  # until when, a letter for its state, and its attempts
_TIMER_HEAD = 34
_ALONE, _ABANDONED = 2, 4  # in a state's last field, which is 1 after a crash
_HAS_PRIORITIES = 16


class RunScript(Protocol):
    def __call__(self, lane: int, /, *args: Any) -> Any: ...


def upgrade(store: object, run: RunScript, lanes: Sequence[int], *, may_wait: bool) -> None:
    def begin() -> list[OldNode]:
        may_have_format_1, live = run(0, "begin", FORMAT, 0)
        for lane in () if live else lanes[1:]:
            run(lane, "begin", FORMAT, may_have_format_1 or 0)
        pairs = zip(live[::2], live[1::2], strict=True)
        return [OldNode(from_bytes(name), int(float(until))) for name, until in pairs]

    outwait_old_nodes(store, begin, may_wait=may_wait)
    for lane in lanes:
        while taken := run(lane, "take"):
            if len(taken) > 1:
                step, kind, queue, old = taken
                converted = _CONVERTERS[kind](_OldQueue(from_bytes(queue), lane), old)
                run(lane, "put", step, kind, queue, json.dumps(converted, ensure_ascii=False))
    run(0, "finish")


class _OldQueue:
    def __init__(self, queue: str, lane: int) -> None:
        self._queue = queue
        self._lane = lane

    def record(self, key: bytes, entry: bytes) -> TaskRecord:
        """A fired timer's task had its position in place of an id."""
        _, set_at, due_at, priority = _ENTRY.unpack_from(entry.ljust(_ENTRY.size, b"\0"))
        body, its_place = from_bytes(entry[_ENTRY.size :]), f"{entry[:8].hex()}-{self._lane}"
        if len(entry) < _ENTRY.size or not (0 <= set_at <= LAST_US and 0 <= due_at <= LAST_US):
            set_at, due_at, body = 0, 0, f"\n{from_bytes(entry)}"
        id, content = id_and_content(body, its_place)
        return TaskRecord(
            self._queue, from_bytes(key), id, priority, int(set_at), int(due_at), content
        )


def _keys(queue: _OldQueue, rows: list[Any]) -> list[dict[str, Any]]:
    keys: list[dict[str, Any]] = []
    for name, state, cancelled_fence, has_more, entries in rows:
        key, ends = _key_of(state, int(cancelled_fence or 0))
        fields: dict[str, Any] = fields_of(key, 0) | {
            "ends": ends,
            "since": key.since,
            "name": from_bytes(name),
        }
        fields["flags"] |= _HAS_PRIORITIES
        keys.append(
            fields | {"has_more": bool(has_more), "tasks": [*_queued(queue, name, entries)]}
        )
    return keys


def _key_of(state: bytes, cancelled_fence: int) -> tuple[Key, int]:
    """With the end of its lease or its backoff."""
    if len(state) != _STATE.size:  # damaged
        return Key(), 0
    fence, ends, since, _, held, attempt, singly, priority, marks = _STATE.unpack(state)
    flags = (marks == _ALONE, marks >= _ABANDONED, fence == cancelled_fence)
    lease = Lease(int(fence), int(ends), held, "", int(fence), *flags) if fence else None
    since = since if lease else ends or since
    return Key((), priority, int(since), lease, attempt, singly, marks % _ABANDONED > 0), int(ends)


def _queued(queue: _OldQueue, key: bytes, entries: list[Any]) -> Iterator[dict[str, Any]]:
    position = 0
    for entry, error, progress, untried, ended in entries:
        record = queue.record(key, entry)
        stored = _ENTRY.unpack_from(entry.ljust(_ENTRY.size, b"\0"))[0]
        position = int(stored) if position < stored < LAST_US else position + 1
        history = (failed_attempt(from_bytes(error), record.set_at),) if error else ()
        notes = Notes(history, _text(progress), None, 0 if untried else None, bool(ended))
        id = f"{record.id}-ended" if ended else record.id  # which leaves its id to the kept task
        yield _row(record._replace(id=id, notes=notes), position) | {"position": position}


def _dead(queue: _OldQueue, taken: tuple[int, list[bytes]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for raw in taken[1]:
        number, died_at, attempts = map(int, _DEAD.unpack_from(raw))
        key, error, entry = raw[_DEAD.size :].split(b"\t\t\n", 2)
        notes = Notes((failed_attempt(from_bytes(error), died_at),))
        ending = {"state": State.DEAD, "attempts": attempts, "ended_at": died_at}
        rows.append(_row(queue.record(key, entry)._replace(notes=notes, **ending), number))
    return rows


def _kept(queue: _OldQueue, taken: tuple[int, list[bytes]]) -> list[dict[str, Any]]:
    span, rows = taken[0], list[dict[str, Any]]()
    for raw in taken[1]:
        tenant, key, _, rest = raw.split(b"\t", 3)
        until, letter, attempts = _KEPT.unpack_from(rest)
        progress, result, entry = rest[_KEPT.size :].split(b"\n", 2)
        record = queue.record(b"%b\t%b" % (tenant, key), entry)
        record = record._replace(
            notes=Notes((), _text(progress), _text(result)),
            state=State.DONE if letter == b"d" else State.CANCELLED,
            attempts=attempts,
            ended_at=max(int(until) - span, record.due_at),
            kept_until=int(until),
        )
        rows.append(_row(record, int(until)))
    return rows


def _timers(_: _OldQueue, taken: tuple[int, list[tuple[bytes, bytes]]]) -> dict[str, Any]:
    timers: list[tuple[str, str]] = []
    for id, record in taken[1]:
        *schedule, content = from_bytes(record[_TIMER_HEAD:]).split("\t", 2)
        tail = "\t".join([*schedule, with_plain_headers(content)])
        timers.append((from_bytes(id), from_bytes(record[:_TIMER_HEAD]) + tail))
    return {"count": taken[0], "timers": timers}


def _row(record: TaskRecord, number: int) -> dict[str, Any]:
    """The `number` sets it apart from another task of its id."""
    return row_of(record) | {"suffix": f"{number:x}"}


def _text(raw: bytes | None) -> str | None:
    return from_bytes(raw) if raw else None


_CONVERTERS: dict[bytes, Callable[[_OldQueue, Any], object]] = {
    b"keys": _keys,
    b"dead": _dead,
    b"kept": _kept,
    b"timers": _timers,
}
