"""Journals and outcomes in Redis, in the lanes of their tasks."""

from collections.abc import Iterator, Sequence

from ..contract.journals import (
    OUTCOME_LEASE_US,
    Addition,
    Outcomes,
    Owner,
    Page,
    Reading,
    Written,
)
from ..contract.scope import Scope
from ..contract.tasks import TaskRecord
from ..contract.text import from_bytes, to_bytes
from .server import Server
from .states import ended_record
from .tasks import prefix_of


class RedisJournals:
    def __init__(self, server: Server) -> None:
        self._run = server.run
        self._layout = server.layout

    def add(self, additions: Sequence[Addition]) -> list[int | None]:
        rows = ((*owner, fence or 0, at or 0, to_bytes(it)) for owner, fence, it, at in additions)
        lane = self._lane(additions[0].owner)
        return self._run("journals", lane, "add", *(part for row in rows for part in row))

    def read(self, readings: Sequence[Reading]) -> list[Page]:
        args = (part for owner, after in readings for part in (*owner, after))
        now, pages = self._run("journals", self._lane(readings[0].owner), "read", *args)
        return [
            Page([_written(*each) for each in enumerate(entries, after + 1)], bool(has_more), now)
            for (_, after), (entries, has_more) in zip(readings, pages, strict=True)
        ]

    def end(self, owner: Owner, kept_until: int) -> None:
        self._run("journals", self._lane(owner), "end", *owner, kept_until)

    def owners(self) -> Iterator[Owner]:
        for lane in self._layout.lanes:
            for names in self._between(lane, b"-", b"+"):
                yield from map(_owner, names)

    def purge(self, scope: Scope) -> Iterator[None]:
        prefix = to_bytes(prefix_of(scope))
        for lane in self._layout.lanes:
            for names in self._between(lane, b"[" + prefix, b"(" + prefix[:-1] + b"\n"):
                if some := [name for name in names if scope.queue in (None, _owner(name).queue)]:
                    self._run("journals", lane, "remove", *some)
                yield

    def take_outcomes(self, partition: int) -> Outcomes:
        numbers, outcomes, wait = self._run("journals", partition, "take", OUTCOME_LEASE_US)
        return Outcomes(dict(zip(map(int, numbers), map(_record, outcomes), strict=False)), wait)

    def all_outcomes(self, partition: int) -> Iterator[dict[int, TaskRecord]]:
        cursor = None
        while cursor != b"0":
            cursor, flat = self._run("journals", partition, "scan_outcomes", cursor or 0)
            yield dict(zip(map(int, flat[::2]), map(_record, flat[1::2]), strict=True))

    def forget_outcomes(self, partition: int, numbers: Sequence[int]) -> None:
        self._run("journals", partition, "forget", *numbers)

    def _lane(self, owner: Owner) -> int:
        return self._layout.lane_of(owner.queue, owner.key)

    def _between(self, lane: int, low: bytes, high: bytes) -> Iterator[list[bytes]]:
        while names := self._run("journals", lane, "owners", low, high):
            yield names
            low = b"(" + names[-1]


def _owner(name: bytes) -> Owner:
    tenant, key, queue, id = from_bytes(name).split("\t")
    return Owner(queue, f"{tenant}\t{key}", id)


def _written(number: int, raw: bytes) -> Written:
    at, _, text = raw.partition(b"\t")
    return (
        Written(number, int(at), from_bytes(text))
        if at.isdigit()
        else Written(number, 0, from_bytes(raw))
    )


def _record(raw: bytes) -> TaskRecord:
    queue, _, record = raw.partition(b"\t")
    return ended_record(from_bytes(queue), record)
