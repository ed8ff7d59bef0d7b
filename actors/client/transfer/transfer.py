"""A store's content as JSON Lines, and back."""

import collections
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from ....messages import InvalidValue
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ....stores.paths import absolute
from ...runtime.waiting.twins import HasTwins, twin
from ..connection.link import StoreLink
from ..connection.record_spaces import machine_of
from .export_lines import END, HEADER, lines_of
from .import_lines import read_rows
from .loading import Loading

T = TypeVar("T")


class Transfer(HasTwins):
    """`system.transfer`. Stop the nodes first: an export is no snapshot of a store in use."""

    def __init__(self, link: StoreLink) -> None:
        self._link = link
        self._calls = link.calls

    @twin
    async def export(self, path: str | os.PathLike[str]) -> dict[str, int]:
        """Write all settings, timers, tasks, spots and records to `path`.

        Returns how many of each. The file appears only once it is whole, and only its owner can
        read it.

        Raises:
            InvalidValue: Something that is no export is at that path.
            OSError: The file can't be written.
        """
        path = absolute(path)

        def export(store: Store) -> dict[str, int]:
            counts = collections.Counter[str]()
            store.timers.overdue_by()  # fail before any file is made
            _check_replaceable(Path(path), Path(self._link.url.path))
            descriptor, draft = tempfile.mkstemp(".part", ".tickwright-", Path(path).parent)
            try:
                with open(descriptor, "w", encoding="ascii", newline="\n") as file:
                    print(json.dumps(HEADER), file=file)
                    for line in _with_pauses(lines_of(store, machine_of(self._link))):
                        counts[line["type"]] += 1
                        print(json.dumps(line), file=file)
                    print(json.dumps(END), file=file, flush=True)
                    os.fsync(descriptor)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
            return dict(counts)

        return await self._calls.read(export)

    @twin
    async def load(self, path: str | os.PathLike[str], *, replace: bool = False) -> dict[str, int]:
        """Add the export at `path` to the store, once all its lines have been checked.

        What the store has already is left alone, and is counted apart, as in "timer that exists".
        With `replace`, the file's settings, timers and records win.

        Raises:
            InvalidValue: The file is no export, is cut short, or has a damaged line. Nothing has
                been added.
            OSError: The file can't be read.
        """
        path = absolute(path)

        def check(_: Store) -> None:
            if os.path.exists(path) and not os.path.isfile(path):
                raise InvalidValue(f"{path} must be a regular file, as it is read twice")
            collections.deque(_with_pauses(read_rows(path, machine)), maxlen=0)

        def load(store: Store) -> Iterator[None]:
            loading = Loading(store, replace=replace)
            for step in in_steps(read_rows(path, machine), lambda row: row.size):
                counts.update(loading.add(step, self._link.clock.time_ns() // 1000))
                yield

        machine, counts = machine_of(self._link), collections.Counter[str]()
        await self._calls.read(check)
        await self._calls.steps(load)
        return dict(counts)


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
