"""What changes and looks at spots come to in the stores that have SQL. lua/spots.lua is alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..contract.spots import ASLEEP, Change, SpotRecord, Verb


class Found(NamedTuple):
    """A spot's record, as far as it decides whether a change holds."""

    type: str
    owner: str
    epoch: int
    write: int
    offer: str
    cursor: int
    last_letter: int  # or 0


class Saved(NamedTuple):
    id: str
    write: int
    offer: str
    note: str
    cursor: int  # unless the record's is further
    state: str | None  # None leaves it as it is


class Plan:
    """A store carries it out in the order of its fields."""

    def __init__(self, changes: Sequence[Change], records: Mapping[str, Found]) -> None:
        self.results: list[list[str] | None] = []
        self.to_delete: dict[int, Change] = {}  # by the place of its result, if no letter is unread
        self.saved: list[Saved] = []
        self.with_data: list[Change] = []  # that have logs or answers
        self.retyped: dict[str, list[str]] = {}  # by their new type
        self.switched: dict[str, list[str]] = {}  # by their new owner
        self.alarms: list[tuple[str, int]] = []  # a spot that is asleep, and its `wake_in`
        self.news: list[tuple[str, str]] = []  # a boot, and a spot
        for change in changes:
            record = records.get(change.id)
            if record and _holds(change, record):
                self._add(change, record)
            else:
                self.results.append(None)

    def _add(self, change: Change, record: Found) -> None:
        id, _, write, verb, to, state, cursor, note, type, wake_in, logs, answers, _ = change
        self.results.append([])
        if verb is Verb.DELETE:
            self.to_delete[len(self.results) - 1] = change
            return
        if verb is not Verb.ACCEPT:  # its switch does it all
            offer = to if verb is Verb.SAVE else ""
            self.saved.append(Saved(id, write, offer, note, cursor, state))
        if logs is not None or answers:
            self.with_data.append(change)
        has_mail = record.last_letter > max(cursor, record.cursor)
        if type not in (None, record.type):
            self.retyped.setdefault(type, []).append(id)
        if verb is Verb.SLEEP:
            self.switched.setdefault(ASLEEP, []).append(id)
            if has_mail or wake_in is not None:
                self.alarms.append((id, 0 if has_mail else wake_in or 0))
                self.news.append((ASLEEP, id))
        if verb in _SWITCHES:
            self.switched.setdefault(to, []).append(id)
        if verb in _ANSWERS:
            self.news.append((record.owner, id))
        if to and (verb is Verb.SAVE or has_mail):
            self.news.append((to, id))


_SWITCHES = (Verb.GIVE, Verb.ACCEPT)
_ANSWERS = (Verb.ACCEPT, Verb.DECLINE)


def _holds(change: Change, record: Found) -> bool:
    if change.epoch != record.epoch:
        return False
    if change.verb in _ANSWERS:
        return change.write == record.write and bool(record.offer)
    return change.write > record.write


def record_from(rows: Sequence[Sequence[Any]]) -> SpotRecord | None:
    """For `SpotStore.look`. A spot has a row for each letter that is read, or one with none.

    A row is the id, the letter, and in a spot's first row the other fields of a `SpotRecord` up to
    its `state`, how many letters it has unread, and its tenant.
    """
    if not rows:
        return None
    id, _, *fields, unread, tenant = rows[0]
    letters = [row[1] for row in rows if row[1] is not None]
    return SpotRecord._make([id, *fields, letters, unread > len(letters), tenant])
