"""What an export's lines say, as they are written."""

import socket
from collections.abc import Iterator
from typing import Any

import attrs

from ...messages.instants import from_us
from ...stores.contract import text
from ...stores.contract.cluster import ASLEEP, VersionedType, look_at_all
from ...stores.contract.scope import Scope
from ...stores.contract.store import Death, KeptEntry, Store, StoredTimer
from .batches import split_error, task_of
from .queues import all_settings
from .timers import waiting_timer

FORMAT = 3
_STEP = 1000
HEADER = {"type": "tickwright", "format": FORMAT}
END = {"type": "end"}  # since format 3

Line = dict[str, Any]


def lines_of(store: Store, machine: str) -> Iterator[Line]:
    """In the order in which work moves, so what moves meanwhile is written twice, not never."""
    for queue, settings in all_settings(store).items():
        yield {"type": "queue", "queue": queue, "settings": attrs.asdict(settings)}
    yield from map(_timer_line, store.timers.scan(Scope(), None, _STEP))
    yield from map(_entry_line, store.backlog.entries())
    for queue in store.backlog.queues():
        for dead in store.backlog.dead(queue, Scope()):
            death = Death(dead.died_at, dead.attempts, dead.error)
            yield _entry_line(
                KeptEntry(
                    queue, dead.key, dead.priority, dead.set_at, dead.due_at, dead.body, death
                )
            )
    for lane in store.spots.lanes:
        last = None
        while ids := store.spots.page(lane, last, 200):
            last = ids[-1]
            for record in look_at_all(store.spots, [(id, None) for id in ids]):
                letters, part = list(record.letters), record
                while part and part.more:
                    (part,) = store.spots.look([(record.id, record.cursor + len(letters))])
                    letters += part.letters if part else ()
                kind = VersionedType.of(record.type)
                names: Line = {"id": text.unescape(record.id), "spot_type": kind.name}
                names |= {"spot_version": kind.version} if kind.version > 1 else {}
                names |= {"asleep": True} if record.owner == ASLEEP else {}
                yield {
                    "type": "spot",
                    **names,
                    "epoch": record.epoch,
                    "state": record.state,
                    "letters": letters,
                }
    for space in store.records.spaces(""):
        named = space.replace(f":{machine}:", f":{socket.gethostname()}:")
        for name, value in store.records.read(space).items():
            yield {"type": "record", "space": named, "name": name, "value": value}


def _timer_line(stored: StoredTimer) -> Line:
    timer = waiting_timer(stored)
    line: Line = {"type": "timer"}
    for field in ("queue", "tenant", "key", "name", "priority", "every", "cron", "tz"):
        line[field] = getattr(timer, field)
    times = {"due_at": stored.due, "set_at": stored.set_at, "first_set_at": stored.first_set_at}
    line |= {field: from_us(unix_us).isoformat() for field, unix_us in times.items()}
    damaged = isinstance(timer.payload, bytes)
    line |= {"headers": timer.headers} if timer.headers else {}
    return line | ({"damaged": stored.payload} if damaged else {"payload": timer.payload})


def _entry_line(entry: KeptEntry) -> Line:
    tenant, key = text.split_key(entry.key)
    line: Line = {"type": "dead" if entry.death else "entry", "queue": text.unescape(entry.queue)}
    line |= {"tenant": tenant, "key": key, "priority": entry.priority}
    line |= {
        "set_at": from_us(entry.set_at).isoformat(),
        "due_at": from_us(entry.due_at).isoformat(),
    }
    if entry.death:
        died_at, attempts, (error, traceback) = *entry.death[:2], split_error(entry.death.error)
        line |= {
            "died_at": from_us(died_at).isoformat(),
            "attempts": attempts,
            "error": error,
        }
        line |= {"traceback": traceback} if traceback else {}
    try:
        task = task_of(0, 0, 0, 0, entry.body)
    except ValueError:
        return line | {"damaged": entry.body}
    line |= {"headers": task.headers} if task.headers else {}
    return line | {"id": task.id, "kind": task.kind, "seq": task.seq, "payload": task.payload}
