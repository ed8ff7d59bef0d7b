"""Stores and finds function tasks that have an id of their caller's, or that are unique.

Such a name holds for a whole queue and tenant, while a store knows a task only within its key. So a
name points to a key and an id, and is set first. Whoever then finds it new writes the task, as a
sender of that id whose receipt lets only one write through. So a caller that dies between the two
steps leaves nothing that a repeat can't finish.
"""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

from .contract.backlog import DEDUPLICATE_US, NewTask, Signalled, TaskName
from .contract.calls import DELAYED, NewCall, NewSignal
from .contract.journals import Addition, Owner
from .contract.names import Named
from .contract.notes import Cause
from .contract.relayed import Cancel, Numbered
from .contract.steps import in_steps
from .contract.store import Store
from .contract.tasks import Hold, State, TaskRecord
from .contract.text import tenant_of
from .contract.timers import NewTimer

log = logging.getLogger("tickwright")

_NEW_FOR = DEDUPLICATE_US  # after that, a name's task is written already or never
_HOUR = 3_600_000_000
_TIDIED_AT_ONCE = 100


Relayed = NewTask | NewTimer | Cancel | NewCall | NewSignal


class NameKind(Enum):
    ID = "id"
    UNIQUE = "unique"
    ALIAS = "alias"  # an id that we have made. It is unique among all tenants.


def enqueue(store: Store, call: NewCall) -> TaskRecord | None:
    """For one that `is_named`. Returns the waiting task that a unique one has joined, if any."""
    if call.unique is None and call.given_id is not None:
        _enqueue_by_id(store, call, call.given_id)
        return None
    tenant = tenant_of(call.key)
    if call.given_id and find_by_name(store, call.queue, tenant, NameKind.ID, call.given_id):
        return None
    joined = None if call.unique is None else _enqueue_unique(store, call, call.unique)
    target = TaskName(joined.key, joined.id) if joined else TaskName(call.key, call.id)
    if call.given_id is not None:
        _point(store, _name(call.queue, tenant, NameKind.ID, call.given_id), target)
    if call.needs_alias:
        alias = _point(store, _name(call.queue, "", NameKind.ALIAS, call.id), target)
        if call.unique is None:
            _write_once(store, call, alias)
    return joined


def find(store: Store, queue: str, name: TaskName) -> TaskRecord | None:
    """Be it delayed, queued or ended."""
    if record := store.tasks.get(queue, *name):
        return record
    if (timer := store.timers.get(queue, name.key, DELAYED + name.id)) is None:
        return store.tasks.get(queue, *name)  # which it may have become just now
    times = (timer.set_at, timer.due)
    content, hold = f"{timer.name}\t\t{timer.content}", Hold(False, Cause.TIME, timer.due)
    return TaskRecord(queue, *name, timer.priority, *times, content, hold=hold)


def find_by_name(
    store: Store, queue: str, tenant: str, kind: NameKind, text: str
) -> TaskRecord | None:
    named = store.names.get(_name(queue, tenant, kind, text))
    return named and find(store, queue, _target(named.value))


def find_at(store: Store, queue: str, tenant: str, key: str | None, id: str) -> TaskRecord | None:
    """Without a `key`, the `id` is its caller's."""
    if key is None:
        return find_by_name(store, queue, tenant, NameKind.ID, id)
    found = find(store, queue, TaskName(f"{tenant}\t{key}", id))
    return found or find_by_name(store, queue, "", NameKind.ALIAS, id)


def send(store: Store, signal: NewSignal) -> bool:
    """Returns False if there is no such task, or it has ended."""
    tenant, _, key = signal.key.partition("\t")
    news = [Signalled(signal.content)]
    if not signal.is_given_id and store.backlog.tell(signal.queue, TaskName(*signal[1:3]), news):
        return True
    record = find_at(store, signal.queue, tenant, None if signal.is_given_id else key, signal.id)
    if record is None or record.state.has_ended:
        return False
    owner, name = Owner(*record[:3]), TaskName(record.key, record.id)
    if store.backlog.tell(record.queue, name, news):
        return True
    if not store.timers.get(record.queue, record.key, DELAYED + record.id):
        return store.backlog.tell(record.queue, name, news)  # it has fired or ended just now
    store.journals.add([Addition(owner, None, signal.content)])
    # It may have fired meanwhile, and even have looked for signals. A repeat changes nothing.
    if not store.backlog.tell(record.queue, name, news):
        record = find(store, record.queue, name)
        if record is None or record.kept_until:
            store.journals.end(owner, (record and record.kept_until) or 0)
    return True


def apply_calls(
    store: Store,
    sender: str,
    calls: Sequence[tuple[int, Relayed]],
    valid_until: int,
) -> None:
    """As `RelayStore.apply`, for calls among which there may be a `NewCall` or a `NewSignal`."""
    for is_named, group in itertools.groupby(calls, lambda each: _is_named(each[1])):
        if not is_named:
            plain: Any = ((n, it.as_write() if isinstance(it, NewCall) else it) for n, it in group)
            store.relayed.apply(sender, [*map(Numbered._make, plain)], valid_until)
            continue
        for number, call in group:
            assert isinstance(call, NewCall | NewSignal)
            if store.relayed.receipt(store.partition(call.queue, call.key), sender) >= number:
                continue
            if isinstance(call, NewSignal):
                if not send(store, call):
                    log.warning("a signal finds no unfinished task %r in %r", call.id, call.queue)
            elif not find(store, call.queue, TaskName(call.key, call.id)):
                # Its sender has a ref of it, which must lead to any task that it joins.
                enqueue(store, call._replace(needs_alias=call.needs_alias or bool(call.unique)))
            nothing = Cancel(call.queue, call.key, DELAYED)  # but it raises the receipt
            store.relayed.apply(sender, [Numbered(number, nothing)], valid_until)


def tidy_names(store: Store) -> bool:
    """Remove some whose tasks have gone. Returns whether more may be due."""
    due = store.names.due(_TIDIED_AT_ONCE)
    for name, value in due:
        record = find(store, name.partition("\t")[0], _target(value))
        kept_for = record and record.kept_until and record.kept_until - (record.ended_at or 0)
        store.names.swap(name, value, value if record else None, max(kept_for or 0, _HOUR))
    return len(due) == _TIDIED_AT_ONCE


def remove_names(store: Store, tenant: str) -> Iterator[None]:
    """In steps. It reads those of all tenants."""
    for step in in_steps(store.names.all(), lambda _: 0):
        for name, value in step:
            if tenant in (*name.split("\t")[1:2], tenant_of(_target(value).key)):
                store.names.swap(name, value, None, 0)
        yield


def load_name(store: Store, name: str, value: str) -> bool:
    """From an export, which has its task too. Returns False if the store has that name."""
    if store.names.get(name):
        return False
    store.names.swap(name, None, _value(_target(value), is_written=True), _HOUR)
    return True


def _is_named(call: object) -> bool:
    return isinstance(call, NewSignal) or (isinstance(call, NewCall) and call.is_named)


def _name(queue: str, tenant: str, kind: NameKind, text: str) -> str:
    return f"{queue}\t{tenant}\t{kind.value}\t{text}"


def _value(target: TaskName, *, is_written: bool = False) -> str:
    return json.dumps([*target, is_written])


def _target(value: str) -> TaskName:
    """A damaged one leads to no task."""
    try:
        key, id, _ = json.loads(value)
        return TaskName(str(key), str(id))
    except (ValueError, TypeError):
        return TaskName("\t", "")


def _swap(store: Store, name: str, old: Named | None, new: str) -> Named:
    while (named := store.names.swap(name, old and old.value, new, _HOUR)) is None:
        old = None  # it has just been tidied away
    return named


def _point(store: Store, name: str, target: TaskName) -> Named:
    named, value = None, _value(target, is_written=True)
    while (named := _swap(store, name, named, value)).value != value:
        pass
    return named


def _write_once(store: Store, call: NewCall, named: Named) -> bool:
    """Under the key and the id that the name points to. Returns False if it is too late."""
    if named.now >= named.since + _NEW_FOR:
        return False
    key, id = _target(named.value)
    write, sender = call._replace(key=key, id=id).as_write(), f"task\t{id}"
    store.relayed.apply(sender, [Numbered(1, write)], named.since + _NEW_FOR)
    store.relayed.retire(store.partition(call.queue, key), [(sender, 1)], 2 * _NEW_FOR)
    return True


def _finish_writing(store: Store, call: NewCall, named: Named) -> bool:
    """Returns whether the name is new, and so its task has been written, by now."""
    is_ours_to_write = named.value == _value(_target(named.value))
    return is_ours_to_write and _write_once(store, call, named)


def _enqueue_by_id(store: Store, call: NewCall, given_id: str) -> None:
    name = _name(call.queue, tenant_of(call.key), NameKind.ID, given_id)
    own, named = _value(TaskName(call.key, call.id)), None
    while True:
        named = _swap(store, name, named, own)
        if named.value != own and find(store, call.queue, _target(named.value)):
            return
        if _finish_writing(store, call, named):
            return
        if named.value == own:  # of a call that is relayed again, long after a crash
            store.names.swap(name, own, None, 0)
            named = None


def _enqueue_unique(store: Store, call: NewCall, unique: str) -> TaskRecord | None:
    name = _name(call.queue, tenant_of(call.key), NameKind.UNIQUE, unique)
    own, named = _value(TaskName(call.key, call.id)), None
    while True:
        named = _swap(store, name, named, own)
        if named.value == own:
            if _write_once(store, call, named):
                return None
            store.names.swap(name, own, None, 0)
            named = None
            continue
        record = find(store, call.queue, target := _target(named.value))
        if record is None and _finish_writing(store, call, named):
            record = find(store, call.queue, target)
        if record and record.state is State.WAITING and not record.notes.waits_for:
            return record
