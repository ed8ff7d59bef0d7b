"""A durable spot's logs, on their way to the store and back."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ....messages import Deadlock, InvalidValue, StoreError
from ....stores.contract.spot_data import LogWrite, read_items
from ....stores.contract.steps import ROW_BYTES, STEP_BYTES
from ....stores.contract.store import Store
from ...actor import Context
from ...client.spots.log import Items, StoredLog
from ...runtime.waiting.waits import NewReply

T = TypeVar("T")


class LogMark(NamedTuple):
    """A log, as of one checkpoint."""

    stored: StoredLog
    items: Items | None  # None if only another version of the code has its field


class SpotLogs:
    """It is their `Shelf`. For the spot's turns."""

    def __init__(self, context: Context, id: str) -> None:
        self._context = context
        self._id = id
        self._described: dict[str, Items] = {}  # in the checkpoint that is being taken

    def take_in(self, items: Items) -> None:
        if items.shelf not in (None, self):
            raise InvalidValue("this Log belongs to another spot: use attrs.Factory(Log)")
        if not items.name:
            items.name, items.stored = self._context.scheduler.new_id(8), items.first
        items.shelf = self

    def begin_checkpoint(self) -> None:
        self._described = {}

    def describe(self, items: Items) -> dict[str, Any]:
        self.take_in(items)
        if items.name in self._described:
            raise InvalidValue("this Log is in another field too")
        self._described[items.name] = items
        return StoredLog(items.name, items.first, items.end).dump()

    def marks(self, fields: Mapping[str, Any]) -> tuple[LogMark, ...]:
        found = filter(None, map(StoredLog.of, fields.values()))
        return tuple(LogMark(stored, self._described.get(stored.name)) for stored in found)

    async def check_reader(self) -> None:
        """Even for items that are in memory, as after a wake they would not be."""
        if self._context.blocks_handlers(await NewReply()):
            raise Deadlock("to read a Log can block the loop: await its tail.aio or read.aio")

    async def fetch(self, log: str, numbers: range, then: Callable[[list[str]], T]) -> T:
        def fetch(store: Store) -> T:
            found = [*read_items(store.spot_data, self._id, log, numbers.start, numbers.stop)]
            if len(found) < len(numbers):
                raise StoreError(f"the store lacks items of a Log of spot {self._id!r}")
            return then(found)

        return await self._context.link.calls.read(fetch)


def next_writes(marks: Sequence[LogMark]) -> tuple[list[LogWrite], bool]:
    """A step of what the store lacks, and whether that is all of it.

    If not, the step goes ahead of its checkpoint, which nobody can tell, and trims nothing.
    """
    writes, room, is_all = list[LogWrite](), STEP_BYTES, True

    def fits(stored: str) -> bool:
        nonlocal room
        had_room, room = room > 0, room - len(stored) - ROW_BYTES
        return had_room

    for (name, first, end), items in marks:
        start = items.stored if items else end
        lacking = (items.unstored[number] for number in range(start, end)) if items else ()
        writes.append(LogWrite(name, first, start, [*itertools.takewhile(fits, lacking)]))
        is_all &= start + len(writes[-1].items) >= end
    return writes if is_all else [it._replace(first=0) for it in writes if it.items], is_all


def note_written(marks: Sequence[LogMark], writes: Sequence[LogWrite]) -> None:
    ends = {write.name: write.start + len(write.items) for write in writes}
    for stored, items in marks:
        if items and stored.name in ends:
            items.note_stored(ends[stored.name])


def unwritten_bytes(marks: Sequence[LogMark]) -> int:
    return sum(len(it) + ROW_BYTES for write in next_writes(marks)[0] for it in write.items)
