"""Keys and tasks in the form that the scripts have them: see keys.lua, queued.lua and ended.lua."""

import json
import struct
from typing import Any, NamedTuple

from ..contract.notes import load_notes
from ..contract.tasks import State, TaskRecord
from ..contract.text import from_bytes, load_or_bytes
from ..contract.timers import LAST_US
from ..rules.backlog import Key, Lease, Queued

_HEAD = struct.Struct(">ddIddIIIIB")
_RANK = struct.Struct(">hd")


_CRASHED, _HAS_PRIORITIES = 1, 16  # flags
_OF_A_LEASE = (2, 4, 8)  # alone, abandoned and cancelled
_NO_LEASE = Lease(0, 0, 0)


class TaskLine(NamedTuple):
    priority: int
    set_at: int
    due_at: int
    id: str
    content: str

    @classmethod
    def of(cls, raw: bytes) -> "TaskLine":
        """If its times are damaged, its content won't decode."""
        fields = from_bytes(raw).split("\t", 4)
        *times, id, content = fields if len(fields) == 5 else ("", "damaged", "")
        if (numbers := times_of(times)) is None:
            return cls(0, 0, 0, id, f"\n{from_bytes(raw)}")
        return cls(*numbers, id, content)


def times_of(fields: list[str]) -> tuple[int, int, int] | None:
    """A task's priority, and when it was set and due. None if they are damaged."""
    try:
        priority, set_at, due_at = map(int, fields)
    except ValueError:
        return None
    is_sound = abs(priority) <= 2**15 and 0 <= set_at <= LAST_US and 0 <= due_at <= LAST_US
    return (priority, set_at, due_at) if is_sound else None


def key_of(state: bytes, tasks: tuple[Queued, ...], now: int) -> tuple[Key, int]:
    """With its version. Its `since` may be stored a little late, so that no two keys share one."""
    fence, version, size, ends, claimed_at, held, attempt, singly, blocked, flags = (
        _HEAD.unpack_from(state)
    )
    priority, since = _RANK.unpack(state[-_RANK.size :])
    lease = None
    if fence:
        node = str(load_or_bytes(from_bytes(state[_HEAD.size : -_RANK.size - 1])))
        marks = (bool(flags & flag) for flag in _OF_A_LEASE)
        lease = Lease(int(fence), int(ends), held, node, int(claimed_at), *marks)
    if lease or not (ends or blocked):
        since = min(since, now)
    crashed, unread = bool(flags & _CRASHED), size - len(tasks)
    key = Key(tasks, priority, int(since), lease, attempt, singly, crashed, blocked, unread)
    return key, int(version)


def fields_of(key: Key, now: int) -> dict[str, Any]:
    """Those of its state that only the rules change."""
    lease = key.lease or _NO_LEASE
    marks = (key.crashed, lease.alone, lease.abandoned, lease.cancelled)
    flags = sum(
        flag for flag, is_set in zip((_CRASHED, *_OF_A_LEASE), marks, strict=True) if is_set
    )
    return {
        "fence": lease.fence,
        "ends": lease.until or (key.since if key.since > now and not key.blocked else 0),
        "claimed_at": lease.claimed_at,
        "held": lease.held,
        "node": json.dumps(lease.node) if key.lease else "",
        "attempt": key.attempt,
        "singly": key.singly,
        "blocked": key.blocked,
        "flags": flags | _HAS_PRIORITIES * any(task.priority for task in key.tasks),
        "size": key.size,
        "priority": key.priority,
    }


def row_of(record: TaskRecord) -> dict[str, Any]:
    """For a script that stores it."""
    line = (record.priority, record.set_at, record.due_at, record.id, record.content)
    return {
        "queue": record.queue,
        "key": record.key,
        "id": record.id,
        "priority": record.priority,
        "line": "\t".join(map(str, line)),
        "notes": record.notes.dump() or "",
        "state": record.state.value,
        "attempts": record.attempts,
        "ended_at": max(record.ended_at or 0, record.state.has_ended),
        "kept_until": record.kept_until or 0,
    }


def ended_record(queue: str, raw: bytes) -> TaskRecord:
    *fields, rest = raw.split(b"\t", 8)
    tenant, key, id, state, ended_at, kept_until, attempts, notes = map(from_bytes, fields)
    line = TaskLine.of(rest)
    return TaskRecord(
        queue,
        f"{tenant}\t{key}",
        id,
        *line[:3],
        line.content,
        load_notes(notes),
        State(state),
        int(attempts),
        int(ended_at),
        int(kept_until) or None,
    )
