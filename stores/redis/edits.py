"""Runs the rules on keys in Redis: one script reads them, and another writes them back.

The second does nothing if another call has changed one of them meanwhile, and then all is repeated.
A repeated read makes claims pass over its keys until the write, or a busy key's worker always wins.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..contract.backlog import Settlement, TaskName
from ..contract.notes import load_notes
from ..contract.queues import load_settings
from ..contract.text import from_bytes
from ..rules.backlog import RENEWALS, Key, Queued
from ..rules.edits import DeadLetter, Edit, Ended, ToRead, difference, goes_to_the_back
from .home import Home, as_json
from .server import Server
from .states import fields_of, key_of, times_of

T = TypeVar("T")

_NEXT_TURN, _UNCHANGED = -1, -2  # see lua/edit.lua
_LETTERS = {"done": "d", "failed": "f", "dead": "b"}  # of the history's counts


def edit_keys(server: Server, queue: str, wanted: ToRead, change: Callable[[Edit], T]) -> T:
    """All are of one lane."""
    lane = server.layout.lane_of(queue, next(iter(wanted)))
    action = "read"
    while True:
        read = _ReadKeys(
            wanted, *server.run("edit", lane, action, queue, as_json([*wanted.items()]))
        )
        edit = read.edit
        result = change(edit)
        is_changed = any(
            (edit.keys, edit.ended, edit.renoted, edit.removed, edit.revoked, edit.for_journals)
        )
        if action == "read" and not is_changed:
            return result
        changes = read.changes() | {"reserved": [] if action == "read" else list(wanted)}
        if (leases := server.run("edit", lane, "write", queue, as_json(changes))) is not None:
            Home(server, queue).count(leases)
            return result
        action = "reserve"


class _ReadKeys:
    def __init__(self, wanted: ToRead, now: int, settings: bytes | None, rows: list[Any]) -> None:
        self._versions: dict[str, int] = {}
        self._deaths: dict[str, tuple[int, str]] = {}  # by name, a number and the notes' digest
        keys, dead = dict[str, Key](), dict[TaskName, DeadLetter]()
        for name, (state, queued, its_dead) in zip(wanted, rows, strict=True):
            tasks = tuple(_queued(*queued[at : at + 4]) for at in range(0, len(queued), 4))
            keys[name], self._versions[name] = key_of(state, tasks, now)
            for id, number, times, notes, ending in its_dead:
                task = _queued(id, 0, times, notes)
                dead[TaskName(name, task.id)] = DeadLetter(task, int(ending.rpartition(b"\t")[2]))
                self._deaths[f"{name}\t{task.id}"] = number, _digest(notes)
        self.edit = Edit(now, load_settings(settings and from_bytes(settings)), keys, dead)

    def changes(self) -> dict[str, Any]:
        edit = self.edit
        # News may leave a key as it is. The key must still be as it was read, or its task may have
        # begun to wait for that news meanwhile.
        told = (name.key for name, _ in edit.for_journals if name not in edit.renoted)
        keys = {name: edit.before[name] for name in told} | edit.keys
        return {
            "now": edit.now,
            "dead": self._deaths,
            "ended": list(map(_ended_row, edit.ended)),
            "keys": [self._key_row(name, key) for name, key in keys.items()],
            "renoted": {"\t".join(name): it.dump() or "" for name, it in edit.renoted.items()},
            "removed": list(map("\t".join, edit.removed)),
            "revoked": list(map(_revoked_row, edit.revoked)),
            "for_journals": [(*name, text) for name, text in edit.for_journals],
            "journal_ends": [(*name, until) for name, until in edit.journal_ends.items()],
            "counts": {letter: n for name, letter in _LETTERS.items() if (n := edit.counts[name])},
            "frees_work": edit.frees_work,
            "revokes_leases": edit.revokes_leases,
        }

    def _key_row(self, name: str, key: Key) -> dict[str, Any]:
        before, now, since = self.edit.before[name], self.edit.now, key.since
        changes = difference(before, key)
        if not key.blocked and since <= now:
            moves = goes_to_the_back(before, key, now)
            since = _UNCHANGED if not moves else _NEXT_TURN if since == now else since
        return fields_of(key, now) | {
            "name": name,
            "version": self._versions[name],
            "old_fence": before.lease.fence if before.lease else 0,
            "old_size": before.size,
            "since": since,
            "gone": [task.id for task in changes.gone],
            "changed": _task_rows([new for _, new in changes.changed]),
            "revived": _task_rows(changes.revived),
        }


def _digest(notes: bytes) -> str:
    """As `redis.sha1hex` has it."""
    return hashlib.sha1(notes, usedforsecurity=False).hexdigest()


def _queued(id: bytes, position: int, times: bytes, notes: bytes) -> Queued:
    priority, set_at, _ = times_of(from_bytes(times).split("\t")) or (0, 0, 0)
    return Queued(from_bytes(id), position, priority, set_at, load_notes(from_bytes(notes)))


def _task_rows(tasks: Sequence[Queued]) -> list[dict[str, Any]]:
    return [
        {"id": t.id, "position": t.position, "notes": t.notes.dump() or "", "due_at": t.due_at or 0}
        for t in tasks
    ]


def _ended_row(ended: Ended) -> dict[str, Any]:
    return {
        "key": ended.key,
        "id": ended.task.id,
        "state": ended.state.value,
        "ended_at": ended.at,
        "kept_until": ended.kept_until or 0,
        "attempts": ended.attempts,
        "notes": ended.task.notes.dump() or "",
    }


def _revoked_row(settlement: Settlement) -> tuple[str, int, int]:
    """For `count_leases` in lua/limits.lua."""
    return settlement.key, settlement.fence, -settlement.delay * (settlement.action in RENEWALS)
