"""What an export's lines say, as they are written."""

import socket
from collections.abc import Iterator
from typing import Any

import attrs

from ....messages.instants import from_us
from ....stores.contract import text
from ....stores.contract.backlog import TaskName
from ....stores.contract.calls import terms_in
from ....stores.contract.journals import read_all
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.contract.tasks import Listing, TaskRecord
from ....stores.contract.timers import StoredTimer
from ..backlog.queues import all_settings
from ..timers.listing import waiting_timer
from ..workflows.children import deliver_all_outcomes
from .line_fields import Line, call_fields
from .spot_lines import lines_of_spots
from .task_lines import line_of_task

FORMAT = 3
_STEP = 1000
HEADER = {"type": "tickwright", "format": FORMAT}
END = {"type": "end"}  # since format 3


def lines_of(store: Store, machine: str) -> Iterator[Line]:
    """In the order in which work moves, so that what moves meanwhile is not missed."""
    undelivered = deliver_all_outcomes(store)  # so that their parents' journals have them
    for queue, settings in all_settings(store).items():
        yield {"type": "queue", "queue": queue, "settings": attrs.asdict(settings)}
    yield from map(_timer_line, store.timers.scan(Scope(), None, _STEP))
    for queue in store.backlog.queues():
        yield from map(line_of_task, _tasks_of(store, queue))
    for owner in store.journals.owners():
        tenant, key = text.split_key(owner.key)
        whose = {"queue": text.unescape(owner.queue), "tenant": tenant, "key": key, "id": owner.id}
        for _, at, stored in read_all(store.journals, owner):
            yield {"type": "journal", **whose, "at": from_us(at).isoformat(), "entry": stored}
    for name, value in store.names.all():
        yield {"type": "name", "name": name, "value": value}
    for partition in store.spots.partitions:
        last = None
        while ids := store.spots.page(partition, last, 200):
            last = ids[-1]
            yield from lines_of_spots(store, ids, undelivered)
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
    call = call_fields(stored.content, terms_in(stored.content))
    if isinstance(timer.payload, bytes) or "damaged" in call:
        return line | {"damaged": stored.content}
    line |= {"headers": timer.headers} if timer.headers else {}
    return line | call | {"payload": timer.payload}


def _tasks_of(store: Store, queue: str) -> Iterator[TaskRecord]:
    """Each once, although a listing may repeat it."""

    def listed(listing: Listing) -> Iterator[TaskRecord]:
        after: Any = ()
        while after is not None:
            records, after = store.tasks.page(queue, listing, Scope(), after, _STEP)
            yield from records

    seen = set[TaskName]()
    for records in (listed(Listing.QUEUED), store.tasks.dead(queue, Scope()), listed(Listing.KEPT)):
        for record in records:
            if (name := TaskName(record.key, record.id)) not in seen:
                seen.add(name)
                yield record
