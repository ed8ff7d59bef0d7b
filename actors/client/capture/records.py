"""What the store keeps of each item of a capture source."""

import json
from typing import NamedTuple

from ....stores.contract import text

DIED = "the process ended during its import"


class Swept(NamedTuple):
    """The version of an item that has been captured."""

    version: str

    def dump(self) -> str:
        return f"={text.escape(self.version)}"


class Attempts(NamedTuple):
    """At a version that has not."""

    version: str
    spent: int = 0
    error: str = DIED
    quarantined: bool = False

    def dump(self) -> str:
        return f"!{json.dumps(self)}"


def parse_record(record: str) -> Swept | Attempts | None:
    """None for one that is absent or damaged: the item is then as if new."""
    if record.startswith("="):
        return Swept(text.unescape(record[1:]))
    try:
        return Attempts(*json.loads(record[1:])) if record.startswith("!") else None
    except (ValueError, TypeError):
        return None
