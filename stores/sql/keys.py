"""Keys that are locked and read, changed by an `Edit`, and written back.

This is for all but the usual, which is one task that is done at its first attempt.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from ..contract.backlog import Settlement, TaskName
from ..contract.calls import is_awaited
from ..contract.journals import OUTCOMES, Addition, Owner
from ..contract.notes import load_notes
from ..contract.tasks import State
from ..contract.text import tenant_of, to_bytes
from ..contract.wakeups import LeasesRevoked, WorkReady
from ..rules.backlog import RENEWALS, Key, Lease, Queued
from ..rules.edits import (
    FOREVER,
    DeadLetter,
    Edit,
    ToRead,
    difference,
    goes_to_the_back,
    tasks_to_read,
    waits_until,
)
from .journals import OUTCOME_COLUMNS, add_entries, end_journals
from .queries import AT_PLACES, HAS_ID, ID_HASH, IS_THAT_TASK, ITS
from .settings import add_to_history, ask_settings, mark_stale
from .transaction import Row, Rows, Transaction

T = TypeVar("T")

# As `key_of` takes them.
KEY_COLUMNS = """size, minus_priority, since, attempt, singly, crashed, blocked,
    fence, until, held, node, claimed_at, alone, abandoned, cancelled"""
REPLACE_ENDED = f"""ON CONFLICT (queue, key, {ID_HASH}) DO UPDATE SET
    (state, number, ended_at, kept_until, priority, set_at, due_at, attempts, notes, content)
    = (excluded.state, excluded.number, excluded.ended_at, excluded.kept_until, excluded.priority,
       excluded.set_at, excluded.due_at, excluded.attempts, excluded.notes, excluded.content)"""

_LOCK = f"""
SELECT ctid AS place, tenant, floor, has_priorities, turn, {KEY_COLUMNS}
FROM task_keys WHERE {ITS} FOR UPDATE
"""
_MOVE_FIRST = f"""
INSERT INTO queued_tasks (queue, key, position, id, priority, set_at, due_at, content)
SELECT queue, key, first_position, first_id, first_priority, first_set_at, first_due_at,
       first_content
FROM task_keys WHERE {AT_PLACES} AND first_position IS NOT NULL
"""
_FORGET_FIRST = f"""
UPDATE task_keys SET first_position = NULL, first_id = NULL, first_content = NULL
WHERE {AT_PLACES} AND first_position IS NOT NULL
"""
_QUEUED = "SELECT id, position, priority, set_at, notes FROM queued_tasks WHERE"
_FIRST = f"{_QUEUED} {ITS} AND position >= %(floor)s ORDER BY position LIMIT %(count)s"
_ITS_DEAD = f"ended_tasks WHERE {ITS} AND {HAS_ID} AND state || '' = 'dead'"
_DEAD = f"SELECT id, 0 AS position, priority, set_at, notes, attempts FROM {_ITS_DEAD} FOR UPDATE"
_CONTENT = "SELECT due_at, content FROM"
_EMPTY_KEY = {"size": 0, "minus_priority": 0, "since": 0, "turn": 0, "until": FOREVER}
NO_LEASE = Lease(0, 0, 0)._asdict() | {"fence": None, "node": None, "claimed_at": None}


def key_of(row: Row, tasks: Sequence[Queued] = ()) -> Key:
    size, minus_priority, since, attempt, singly, crashed, blocked, fence, *lease = row
    its_lease = None if fence is None else Lease(fence, *lease[:4], *map(bool, lease[4:]))
    return Key(
        tuple(tasks),
        -minus_priority,
        since,
        its_lease,
        attempt,
        singly,
        bool(crashed),
        blocked,
        size - len(tasks),
    )


def edit_keys(
    transaction: Transaction, queue: str, wanted: ToRead, change: Callable[[Edit], T]
) -> T:
    keys = _LockedKeys(transaction, queue, wanted)
    result = change(keys.edit)
    keys.write()
    return result


class _Locked(NamedTuple):
    """A row of `_LOCK`."""

    place: Any
    tenant: str | None
    floor: int
    has_priorities: bool
    turn: int
    rest: Row


class _LockedKeys:
    def __init__(self, transaction: Transaction, queue: str, wanted: ToRead) -> None:
        self._transaction = transaction
        self._queue = queue
        read_settings = ask_settings(transaction, queue)
        named = [TaskName(key, id) for key in sorted(wanted) for id in wanted[key]]
        self._locked = self._lock(sorted(wanted), may_add={name.key for name in named})
        keys = self._read_first(wanted)
        given = [name._asdict() for name in named]
        for name, rows in zip(named, self._each(f"{_QUEUED} {IS_THAT_TASK}", given), strict=True):
            if rows and rows[0][1] > (key := keys[name.key]).tasks[-1].position:
                tasks = (*key.tasks, _queued(rows[0]))
                keys[name.key] = key._replace(tasks=tasks, unread=key.unread - 1)
        dead = {
            name: DeadLetter(_queued(rows[0][:-1]), rows[0][-1])
            for name, rows in zip(named, self._each(_DEAD, given), strict=True)
            if rows
        }
        self.edit = Edit(transaction.now, read_settings(), keys, dead)

    def write(self) -> None:
        edit, transaction, queue = self.edit, self._transaction, self._queue
        self._write_ended()
        entries = (Addition(Owner(queue, *name), None, text) for name, text in edit.for_journals)
        add_entries(transaction, list(entries))
        self._write_tasks()
        self._write_keys()
        for name, notes in edit.renoted.items():
            sql = f"UPDATE ended_tasks SET notes = %(notes)s WHERE {ITS} AND {HAS_ID}"
            transaction.ask(sql, queue=queue, notes=notes.dump(), **name._asdict())
        found = self._each(f"SELECT ctid FROM {_ITS_DEAD}", [n._asdict() for n in edit.removed])
        if places := [place for rows in found for (place,) in rows]:
            transaction.ask(f"DELETE FROM ended_tasks WHERE {AT_PLACES}", places=places)
        for settlement in edit.revoked:
            self._settle_revoked(settlement)
        add_to_history(transaction, queue, edit.counts)
        if edit.frees_work:
            transaction.wake(WorkReady(queue))
        if edit.revokes_leases:
            transaction.wake(LeasesRevoked(queue))

    def _lock(self, names: list[str], may_add: Collection[str]) -> dict[str, _Locked]:
        """A key that may get tasks is made first, so that there is a row to lock."""
        empty = [{"queue": self._queue, "key": name, **_EMPTY_KEY} for name in sorted(may_add)]
        lock = "ON CONFLICT (queue, key) DO UPDATE SET size = 0 WHERE false"
        self._transaction.insert("task_keys", empty, lock)
        found = zip(names, self._each(_LOCK, [{"key": name} for name in names]), strict=True)
        locked = {name: _Locked._make((*rows[0][:5], rows[0][5:])) for name, rows in found if rows}
        for sql in (_MOVE_FIRST, _FORGET_FIRST) if locked else ():
            self._transaction.ask(sql, places=[each.place for each in locked.values()])
        return locked

    def _read_first(self, wanted: ToRead) -> dict[str, Key]:
        given: list[dict[str, Any]] = []
        for name, locked in self._locked.items():
            count = tasks_to_read(key_of(locked.rest), bool(wanted[name]), locked.has_priorities)
            given.append({"key": name, "floor": locked.floor, "count": count})
        found = zip(self._locked.items(), self._each(_FIRST, given), strict=True)
        return {name: key_of(locked.rest, [*map(_queued, rows)]) for (name, locked), rows in found}

    def _write_ended(self) -> None:
        edit, rows = self.edit, list[dict[str, Any]]()
        contents = self._contents([TaskName(each.key, each.task.id) for each in edit.ended])
        numbers = self._transaction.numbers(len(edit.ended))
        for ended, content, number in zip(edit.ended, contents, numbers, strict=True):
            rows.append(
                self._task_row(ended.key, ended.task, content)
                | {"state": ended.state.value, "attempts": ended.attempts, "number": number}
                | {"ended_at": ended.at, "kept_until": ended.kept_until}
            )
        self._transaction.insert("ended_tasks", rows, REPLACE_ENDED)
        journaled = set(end_journals(self._transaction, self._queue, edit.journal_ends))
        outcomes = [
            {column: row[column] for column in OUTCOME_COLUMNS} | {"until": edit.now}
            for row, ended, (_, content) in zip(rows, edit.ended, contents, strict=True)
            if is_awaited(content)
            or (ended.state is State.CANCELLED and (ended.key, ended.task.id) in journaled)
        ]
        if outcomes:
            self._transaction.insert("task_outcomes", outcomes)
            self._transaction.wake(WorkReady(OUTCOMES))

    def _write_tasks(self) -> None:
        transaction, queue = self._transaction, self._queue
        gone, renoted, revived = list[Any](), list[Any](), list[tuple[str, Queued]]()
        redue: list[dict[str, Any]] = []
        for name, key in self.edit.keys.items():
            its, changes = {"queue": queue, "key": name}, difference(self.edit.before[name], key)
            gone += (its | {"position": task.position} for task in changes.gone)
            revived += ((name, task) for task in changes.revived)
            for old, new in changes.changed:
                renoted.append(its | {"position": new.position, "notes": new.notes.dump()})
                if new.due_at:
                    redue.append(its | {"position": new.position, "due_at": new.due_at})
                if new.position != old.position:
                    sql = f"UPDATE queued_tasks SET position = %(to)s WHERE {ITS} AND position = "
                    transaction.ask(f"{sql}%(at)s", to=new.position, at=old.position, **its)
        transaction.delete("queued_tasks", gone)
        transaction.update("queued_tasks", ("queue", "key", "position"), renoted)
        transaction.update("queued_tasks", ("queue", "key", "position"), redue)
        contents = self._contents([TaskName(name, task.id) for name, task in revived])
        rows = [
            self._task_row(name, task, content) | {"position": task.position}
            for (name, task), content in zip(revived, contents, strict=True)
        ]
        transaction.insert("queued_tasks", rows)

    def _write_keys(self) -> None:
        edit, transaction, queue = self.edit, self._transaction, self._queue
        keys = {**edit.before, **edit.keys}
        staying = {name: key for name, key in edit.keys.items() if not key.is_gone}
        behind = [
            n for n, key in staying.items() if goes_to_the_back(edit.before[n], key, edit.now)
        ]
        turns = dict(zip(behind, transaction.numbers(len(behind)), strict=True))
        rows = [self._key_row(name, key, turns.get(name)) for name, key in staying.items()]
        transaction.update("task_keys", ("queue", "key"), rows)
        gone = [{"queue": queue, "key": name} for name, key in keys.items() if key.is_gone]
        transaction.delete("task_keys", gone)
        freed = (self._locked[name].tenant for name, key in edit.keys.items() if not key.lease)
        mark_stale(transaction, queue, freed)

    def _key_row(self, name: str, key: Key, turn: int | None) -> dict[str, Any]:
        locked = self._locked[name]
        return (key.lease._asdict() if key.lease else NO_LEASE) | {
            "queue": self._queue,
            "key": name,
            "size": key.size,
            "minus_priority": -key.priority,
            "since": key.since,
            "turn": turn or locked.turn,
            "until": waits_until(key, self.edit.now),
            "attempt": key.attempt,
            "singly": key.singly,
            "crashed": key.crashed,
            "blocked": key.blocked,
            "floor": key.tasks[0].position if key.tasks else 0,
            "has_priorities": bool(locked.has_priorities) or any(t.priority for t in key.tasks),
        }

    def _task_row(self, name: str, task: Queued, content: Row) -> dict[str, Any]:
        return {
            "queue": self._queue,
            "key": name,
            "id": task.id,
            "priority": task.priority,
            "set_at": task.set_at,
            "due_at": content[0],
            "notes": task.notes.dump(),
            "content": to_bytes(content[1]),
        }

    def _contents(self, names: Sequence[TaskName]) -> list[Row]:
        """Each one's due time and content."""
        found: dict[TaskName, Row] = {}
        for source, some in (
            (_ITS_DEAD, [name for name in names if name in self.edit.dead]),
            (f"queued_tasks WHERE {IS_THAT_TASK}", [n for n in names if n not in self.edit.dead]),
        ):
            lists = self._each(f"{_CONTENT} {source}", [name._asdict() for name in some])
            found |= zip(some, (rows[0] for rows in lists), strict=True)
        return [found[name] for name in names]

    def _settle_revoked(self, settlement: Settlement) -> None:
        transaction, its = self._transaction, f"WHERE {ITS} AND fence = %(fence)s"
        which = {"queue": self._queue, "key": settlement.key, "fence": settlement.fence}
        if settlement.action in RENEWALS:
            sql = f"UPDATE revoked_leases SET until = %(now)s + %(delay)s {its}"
            transaction.ask(f"{sql} AND until + 0 > %(now)s", delay=settlement.delay, **which)
        else:
            transaction.ask(f"DELETE FROM revoked_leases {its}", **which)
            mark_stale(transaction, self._queue, [tenant_of(settlement.key)])
            transaction.wake(WorkReady(self._queue))

    def _each(self, sql: str, given: Rows) -> list[list[Row]]:
        return self._transaction.each(sql, given, queue=self._queue)


def _queued(row: Row) -> Queued:
    id, position, priority, set_at, notes = row
    return Queued(id, position, priority, set_at, load_notes(notes))
