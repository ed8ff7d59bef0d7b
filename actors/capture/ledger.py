"""The store's record of each item of one source.

It is "=" and the version that was swept, or "!" and an `Attempts` as JSON.
"""

import json
import time
from typing import NamedTuple

from ...stores import text
from ...stores.files.source import CaptureSource, Item, Pending
from ..access.link import StoreLink
from ..access.spaces import Space, machine_of, space_name

DIED = "the process ended during its import"


class Attempts(NamedTuple):
    version: str
    spent: int = 0
    error: str = DIED
    quarantined: bool = False

    @classmethod
    def of(cls, record: str) -> "Attempts | None":
        try:
            return cls(*json.loads(record[1:])) if record.startswith("!") else None
        except (ValueError, TypeError):
            return None  # damaged: the item is as if new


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
        attempts = Attempts.of(self.space.records.get(text.escape(item.id), ""))
        return attempts if attempts and attempts.version == item.version else Attempts(item.version)

    def note(self, item: Item, attempts: Attempts) -> None:
        self._write({item.id: f"!{json.dumps(attempts)}"})

    def swept(self, item: Item) -> None:
        self._write({item.id: f"={text.escape(item.version)}"})

    def _write(self, changes: dict[str, str | None]) -> None:
        self.space.write({text.escape(id): record for id, record in changes.items()})
        for id, record in changes.items():
            self._mirror(id, record)

    def _mirror(self, id: str, record: str | None) -> None:
        self.quarantined.discard(id)
        if record is None:
            self._swept.pop(id, None)
        elif record.startswith("="):
            self._swept[id] = text.unescape(record[1:])
        elif (attempts := Attempts.of(record)) and attempts.quarantined:
            self._swept[id] = attempts.version
            self.quarantined.add(id)
        else:
            self._swept[id] = ""
