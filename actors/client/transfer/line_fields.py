"""The fields of one line of an export, checked as they are taken."""

import json
from datetime import datetime
from typing import Any

from ....messages import InvalidValue, checks
from ....messages.instants import to_us
from ....stores.contract import text
from ....stores.contract.calls import load_terms, with_terms
from ....stores.contract.timers import LAST_US

Line = dict[str, Any]


class LineFields:
    """Each method raises `KeyError` for a field that is missing and has no default."""

    def __init__(self, line: Any, what: str) -> None:
        self._left: Line = {**checks.instance(what, line, dict)}
        self._what = what

    def __contains__(self, field: str) -> bool:
        return field in self._left

    def take(self, field: str, *default: object) -> Any:
        return self._left.pop(field, *default)

    def name(self, field: str, *default: str) -> str:
        return text.stored_name(field, self.take(field, *default))

    def key(self) -> str:
        return f"{self.name('tenant', '')}\t{self.name('key')}"

    def text(self, field: str) -> str:
        return storable(field, self.take(field))

    def content(self) -> str:
        content = text.content_of(self.take("payload", None), self.take("headers", None))
        if (call := self.take("call", None)) is None:
            return content
        return with_terms(content, load_terms(json.dumps(call)).dump())

    def instant(self, field: str, *default: int) -> int:
        if default and field not in self:
            return default[0]
        given = datetime.fromisoformat(self.take(field))
        if given.tzinfo is None:
            raise InvalidValue(f"{field} is naive: end it with Z for UTC, or with its offset")
        return checks.whole(field, to_us(given), 0, LAST_US)

    def check_all_taken(self) -> None:
        for unknown in self._left:
            raise InvalidValue(f"{self._what} has no field {unknown!r}")


def call_fields(content: str, stored_terms: str) -> Line:
    """For the line of a task or a timer that has that `content`, if it is a call."""
    try:
        return {"call": json.loads(load_terms(stored_terms).dump())} if stored_terms else {}
    except ValueError:
        return {"damaged": content}


def storable(what: str, value: object) -> str:
    text.to_bytes(checked := checks.instance(what, value, str))
    return checked
