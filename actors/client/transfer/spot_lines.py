"""A spot's lines in an export, and back. Its logs and answers come before the spot itself."""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....messages import checks
from ....stores.contract import text
from ....stores.contract.spot_data import ANSWER_US, Answer, LogWrite
from ....stores.contract.spots import (
    ASLEEP,
    NewSpot,
    SavedState,
    SpotRecord,
    VersionedType,
    look_at_all,
)
from ....stores.contract.store import Store
from ..spots.log import TAG
from .line_fields import Line, LineFields, storable

DATA_KINDS = ("log", "answer")
_LAST = 2**53


class SpotData(NamedTuple):
    spot: str
    logs: list[LogWrite]
    answers: list[Answer]


def lines_of_spots(store: Store, ids: list[str], more_mail: dict[str, list[str]]) -> Iterator[Line]:
    """Of one partition. `more_mail` has found no room in their mailboxes."""
    having_answers = set(store.spot_data.having_answers(ids))
    for record in look_at_all(store.spots, [(id, None) for id in ids]):
        mail = more_mail.get(record.id, [])
        yield from _lines_of(store, record, mail, has_answers=record.id in having_answers)


def _lines_of(
    store: Store, record: SpotRecord, more_mail: list[str], *, has_answers: bool
) -> Iterator[Line]:
    """Its logs are read before its state and again after it, as both may change meanwhile."""
    id, ends = record.id, dict[str, int]()
    if TAG in (record.state or ""):
        yield from _log_lines(store, id, ends)
        if (anew := store.spots.look([(id, None)])[0]) is None:
            return
        record = anew
        yield from _log_lines(store, id, ends)
    letters, part = list(record.letters), record
    while part and part.more:
        (part,) = store.spots.look([(id, record.cursor + len(letters))])
        letters += part.letters if part else ()
    letters += more_mail
    for digest, body, lasts in store.spot_data.all_answers(id) if has_answers else ():
        fields = {"digest": digest, "body": body, "lasts": lasts / 1e6}
        yield {"type": "answer", "spot": text.unescape(id), **fields}
    kind = VersionedType.of(record.type)
    names: Line = {"id": text.unescape(id), "spot_type": kind.name}
    names |= {"spot_version": kind.version} if kind.version > 1 else {}
    names |= {"tenant": text.unescape(record.tenant)} if record.tenant else {}
    names |= {"asleep": True} if record.owner == ASLEEP else {}
    state = _without_delivered(store, record.state or "")
    yield {"type": "spot", **names, "epoch": record.epoch, "state": state, "letters": letters}


def _log_lines(store: Store, id: str, ends: dict[str, int]) -> Iterator[Line]:
    """From the `ends` so far, which it moves on."""
    for name, first in store.spot_data.logs(id).items():
        start = max(first, ends.get(name, 0))
        while items := store.spot_data.read(id, name, start, _LAST):
            fields = {"log": name, "start": start, "items": items}
            yield {"type": "log", "spot": text.unescape(id), **fields}
            start = ends[name] = start + len(items)


def data_of_line(kind: str, fields: LineFields) -> SpotData:
    spot = fields.name("spot")
    if kind == "answer":
        lasts = min(round(checks.seconds("lasts", fields.take("lasts")) * 1e6), ANSWER_US)
        return SpotData(spot, [], [Answer(fields.name("digest"), fields.text("body"), lasts)])
    given: list[Any] = checks.instance("items", fields.take("items"), list)  # pyright: ignore
    start = checks.whole("start", fields.take("start"), 0, _LAST)
    items = [storable("an item", each) for each in given]
    return SpotData(spot, [LogWrite(fields.name("log"), 0, start, items)], [])


def spot_of_line(fields: LineFields) -> NewSpot:
    letters: list[Any] = checks.instance("letters", fields.take("letters", []), list)  # pyright: ignore
    version = checks.whole("spot_version", fields.take("spot_version", 1))
    asleep = checks.instance("asleep", fields.take("asleep", False), bool) and not letters
    return NewSpot(
        fields.name("id"),
        VersionedType(text.unescape(fields.name("spot_type")), version).dump(),
        ASLEEP if asleep else "",
        fields.text("state"),
        [storable("a letter", each) for each in letters],
        checks.whole("epoch", fields.take("epoch", 0), 0, 10**13),
        tenant=fields.name("tenant", ""),
    )


def _without_delivered(store: Store, state: str) -> str:
    """A checkpoint may hold mail that has gone out since, as only this store's receipts tell.

    Its form is that of `spots/durable/checkpoint_extras.py`. One that is damaged stays as it is.
    """
    saved, receipt = SavedState.of(state), functools.cache(store.relayed.receipt)
    try:
        more = json.loads(saved.more)
        sender, letters = more["sender"], more.get("letters", ())
        more["letters"] = [
            it
            for it in letters
            if it[0] > receipt(store.spots.partition(it[1]), f"{sender}>{it[1]}")
        ]
        for part in more.keys() & {"tasks", "timers", "calls", "signals"}:
            more[part] = [
                it for it in more[part] if it[0] > receipt(store.partition(it[1], it[2]), sender)
            ]
    except (ValueError, TypeError, LookupError, RecursionError):
        return state
    return saved._replace(more=json.dumps(more, separators=(",", ":"))).dump()
