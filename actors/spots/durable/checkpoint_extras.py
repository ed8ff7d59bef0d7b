"""What a durable spot's checkpoint holds beside its `SpotState`. Most have nothing here."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from ....messages import RelocationError
from ....stores.contract.backlog import NewTask
from ....stores.contract.calls import NewCall, NewSignal
from ....stores.contract.timers import NewTimer
from ....stores.migrations.contents import new_task
from .outgoing import Outgoing, Parcel, SentLetter

VERSION = 2


class Ending(StrEnum):
    ASKED = "asked"  # `on_stop` is next
    DONE = "done"  # it has only parcels left


class Extras(NamedTuple):
    outgoing: Outgoing | None = None
    ending: Ending | None = None
    rests: Mapping[str, int] | None = None  # see `capture.rests_of`

    def dump(self) -> str:
        data: dict[str, Any] = {"version": VERSION, "ending": self.ending, "rests": self.rests}
        if outgoing := self.outgoing:
            parcels = outgoing.parcels.copy().items()
            data["sender"], data["last"] = outgoing.sender, outgoing.last
            data["letters"] = [(n, *it) for n, it in parcels if type(it) is SentLetter]
            data["tasks"] = [(n, *it) for n, it in parcels if type(it) is NewTask]
            data["calls"] = [(n, *it) for n, it in parcels if type(it) is NewCall]
            data["signals"] = [(n, *it) for n, it in parcels if type(it) is NewSignal]
            data["timers"] = [(n, *it) for n, it in parcels if type(it) is NewTimer]
            data["awaited"] = outgoing.awaited
        return json.dumps({name: it for name, it in data.items() if it}, separators=(",", ":"))

    @classmethod
    def load(cls, stored: str) -> "Extras":
        """Raises `RelocationError`."""
        try:
            data = json.loads(stored)
            if data["version"] not in range(1, VERSION + 1):
                raise RelocationError(
                    f"its checkpoint has version {data['version']!r}, "
                    f"and this Tickwright reads up to {VERSION}"
                )
            return cls(
                _outgoing_of(data) if "sender" in data else None,
                Ending(data["ending"]) if "ending" in data else None,
                {name: int(due) for name, due in data.get("rests", {}).items()},
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise RelocationError(f"its checkpoint is damaged: {error!r}") from error


def _outgoing_of(data: dict[str, Any]) -> Outgoing:
    parcels: dict[int, Parcel] = {int(n): SentLetter(*it) for n, *it in data.get("letters", ())}
    make_task = new_task if data["version"] == 1 else NewTask
    parcels |= {int(n): make_task(*it) for n, *it in data.get("tasks", ())}
    parcels |= {int(n): NewCall(*it) for n, *it in data.get("calls", ())}
    parcels |= {int(n): NewSignal(*it) for n, *it in data.get("signals", ())}
    parcels |= {int(n): NewTimer(*it) for n, *it in data.get("timers", ())}
    outgoing = Outgoing(
        str(data["sender"]), int(data.get("last", 0)), dict(sorted(parcels.items()))
    )
    outgoing.awaited = {id: str(name) for id, name in data.get("awaited", {}).items()}
    return outgoing
