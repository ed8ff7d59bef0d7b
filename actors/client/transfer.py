"""A store's content as JSON Lines, and back."""

import collections
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from ...messages import InvalidValue, RelocationError, SpotState
from ...stores import text
from ...stores.cluster import ASLEEP, NewSpot, SavedState
from ...stores.contract import Store
from ...stores.paths import absolute
from ...stores.steps import in_steps
from ..runtime.twins import HasTwins, twin
from .export_lines import HEADER, SINCE_FORMAT_2, lines_of
from .import_lines import Row, read_rows
from .link import StoreLink
from .spaces import machine_of

T = TypeVar("T")


class Transfer(HasTwins):
    """`system.transfer`. Stop the nodes first: an export is no snapshot of a store in use."""

    def __init__(self, link: StoreLink) -> None:
        self._link = link
        self._calls = link.calls

    @twin
    async def export(self, path: str | os.PathLike[str]) -> dict[str, int]:
        """Write all settings, timers, entries, dead letters, spots and records to `path`.

        Returns how many of each. The file appears only once it is whole.

        Raises:
            InvalidValue: Something that is no export is at that path.
            OSError: The file can't be written.
        """
        path = absolute(path)

        def export(store: Store) -> dict[str, int]:
            counts, draft = collections.Counter[str](), Path(f"{os.fspath(path)}.part")
            format = 1
            store.timers.overdue_by()  # fail before any file is made
            _check_replaceable(Path(path), Path(self._link.url.path))
            try:
                with draft.open("w", encoding="ascii", newline="\n") as file:
                    print(json.dumps(HEADER), file=file)
                    for line in _with_pauses(lines_of(store, machine_of(self._link))):
                        if format == 1 and not SINCE_FORMAT_2.isdisjoint(line):
                            print(json.dumps(HEADER | {"format": (format := 2)}), file=file)
                        counts[line["type"]] += 1
                        print(json.dumps(line), file=file)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            return dict(counts)

        return await self._calls.read(export)

    @twin
    async def load(self, path: str | os.PathLike[str]) -> dict[str, int]:
        """Add the export at `path` to the store, once all its lines have been checked.

        A spot that exists is left alone. To repeat it within ten minutes adds nothing twice. The
        counts that it returns name such lines apart, as in "entry that exists".

        Raises:
            InvalidValue: The file is no export, or a line is damaged. Nothing has been added.
            OSError: The file can't be read.
        """
        path = absolute(path)

        def check(_: Store) -> None:
            if os.path.exists(path) and not os.path.isfile(path):
                raise InvalidValue(f"{path} must be a regular file, as it is read twice")
            collections.deque(_with_pauses(read_rows(path, machine)), maxlen=0)

        def load(store: Store) -> Iterator[None]:
            for step in in_steps(read_rows(path, machine), lambda row: row.size):
                counts.update(_load(store, step, self._link.clock.time_ns() // 1000))
                yield

        machine, counts = machine_of(self._link), collections.Counter[str]()
        await self._calls.read(check)
        await self._calls.steps(load)
        return dict(counts)


def _load(store: Store, rows: list[Row], now: int) -> Iterator[str]:
    """Yields what to count each row as."""
    for queue in (row.content for row in rows if row.kind == "queue"):  # before any of its tasks
        for tenant in queue.paused_tenants:
            list(store.queues.pause_tenant(queue.name, tenant, True))
        list(store.queues.configure(queue.name, queue.settings))
        yield "queue"
    if timers := [row.content for row in rows if row.kind == "timer"]:
        store.timers.load(timers)
    for kind in ("entry", "dead"):
        if entries := [row.content for row in rows if row.kind == kind]:
            added = store.backlog.load(entries)
            yield from [kind] * added + [f"{kind} that exists"] * (len(entries) - added)
    for kind, content, _, repeats in rows:
        if kind == "record":
            space, name, value = content
            holder = store.records.hold(space, "import", 10**6)[0]
            store.records.write(space, holder, {name: value})
            store.records.release(space, "import")
        if kind == "spot":
            yield (
                "spot" if store.spots.create([_with_alarm(content, now)])[0] else "spot that exists"
            )
        elif kind in ("timer", "record"):
            yield f"{kind} that repeats an earlier line" if repeats else kind


def _with_alarm(spot: NewSpot, now: int) -> NewSpot:
    """One that is asleep must wake for its next timer."""
    if spot.owner != ASLEEP:
        return spot
    try:
        timers = SpotState.from_json(text.to_bytes(SavedState.of(spot.state).json)).timers
    except RelocationError:  # the node that adopts it will park it, and say why
        return spot._replace(owner="")
    waits = [max(it.next_due_at_unix_ms * 1000 - now, 0) for it in timers if not it.stopped]
    return spot._replace(wake_in=min(waits, default=None))


def _with_pauses(lines: Iterator[T]) -> Iterator[T]:
    """A thread that drops the GIL often, and only for a moment, is never made to hand it over."""
    pause_at = 0.0
    for line in lines:
        yield line
        if time.monotonic() > pause_at:
            time.sleep(0.0002)
            pause_at = time.monotonic() + 0.002


def _check_replaceable(path: Path, store: Path) -> None:
    """The store's own file isn't even read: to close it would drop this process's locks."""
    if not path.exists():
        return
    if path.is_file() and not (store.is_file() and path.samefile(store)):
        with path.open("rb") as file:
            if not (start := file.read(100)) or b'"type": "tickwright"' in start:
                return
    raise InvalidValue(f"{path} exists and is no export: name another file")
