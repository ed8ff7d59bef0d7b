"""The store's record of each item of one source, mirrored in memory."""

import time

from ...stores.contract import text
from ...stores.files.source import CaptureSource, Item, Pending
from ..client.capture.records import Attempts, Swept, parse_record
from ..client.connection.link import StoreLink
from ..client.connection.record_spaces import Space, machine_of, space_name


class Ledger:
    def __init__(self, link: StoreLink, source: CaptureSource) -> None:
        self.source = source
        self.space = Space(
            link, space_name("capture", machine_of(link, source.local), source.identity)
        )
        self.ready: list[Item] = []  # oldest last
        self.quarantined: set[str] = set()
        self.owed: dict[Item, Attempts] = {}  # notes that the store was down for
        self._swept: dict[str, str] = {}  # with "" for an item that is being tried
        self._mirrored: object = None
        self._good_until = 0.0

    def refresh(self, now: float) -> Pending | None:
        """List the source, unless a long listing has only just been made. Hold the space first."""
        for item in list(self.owed):
            self.note(item, self.owed[item])
            del self.owed[item]
        if self._mirrored is not self.space.records:
            self._mirrored, self._swept, self.quarantined = self.space.records, {}, set()
            for name, record in self.space.records.items():
                self._mirror(text.unescape(name), record)
        elif len(self.ready) > 100 and time.monotonic() < self._good_until:
            return None
        began, self.ready = time.monotonic(), []
        pending = self.source.pending(self._swept, now)
        self.ready = sorted(pending.items, reverse=True)
        # So listing takes at most a twentieth of the time, however many items wait.
        self._good_until = began + (time.monotonic() - began) * 20
        for start in range(0, len(pending.vanished), 1000):
            self._write(dict.fromkeys(pending.vanished[start : start + 1000]))
        return pending

    def attempts(self, item: Item) -> Attempts:
        found = parse_record(self.space.records.get(text.escape(item.id), ""))
        if isinstance(found, Attempts) and found.version == item.version:
            return found
        return Attempts(item.version)

    def note(self, item: Item, attempts: Attempts) -> None:
        self._write({item.id: attempts.dump()})

    def swept(self, item: Item) -> None:
        self._write({item.id: Swept(item.version).dump()})

    def _write(self, changes: dict[str, str | None]) -> None:
        self.space.write({text.escape(id): record for id, record in changes.items()})
        for id, record in changes.items():
            self._mirror(id, record)

    def _mirror(self, id: str, record: str | None) -> None:
        self.quarantined.discard(id)
        if record is None:
            self._swept.pop(id, None)
            return
        match parse_record(record):
            case Swept(version):
                self._swept[id] = version
            case Attempts(version, quarantined=True):
                self._swept[id] = version
                self.quarantined.add(id)
            case _:
                self._swept[id] = ""
