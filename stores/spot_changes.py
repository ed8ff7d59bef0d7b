"""What `SpotStore.change` comes to, for the stores that have SQL. lua/spots.lua does the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .cluster import Change, Verb


class Found(NamedTuple):
    """A spot's record, as far as it decides whether a change holds."""

    owner: str
    epoch: int
    write: int
    offer: str
    cursor: int
    has_mail: bool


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
        self.read: list[str] = []  # those whose letters up to their cursor can go
        self.switched: dict[str, list[str]] = {}  # by their new owner
        self.news: list[tuple[str, str]] = []  # a boot, and a spot
        for change in changes:
            record = records.get(change.id)
            if record and _holds(change, record):
                self._add(change, record)
            else:
                self.results.append(None)

    def _add(self, change: Change, record: Found) -> None:
        id, _, write, verb, to, state, cursor, note = change
        self.results.append([])
        if verb is Verb.DELETE:
            self.to_delete[len(self.results) - 1] = change
            return
        self.saved.append(Saved(id, write, to if verb is Verb.SAVE else "", note, cursor, state))
        if cursor > record.cursor:
            self.read.append(id)
        if verb in _SWITCHES:
            self.switched.setdefault(to, []).append(id)
        if verb in _ANSWERS:
            self.news.append((record.owner, id))
        if to and (verb is Verb.SAVE or record.has_mail):
            self.news.append((to, id))


_SWITCHES = (Verb.GIVE, Verb.ACCEPT)
_ANSWERS = (Verb.ACCEPT, Verb.DECLINE)


def _holds(change: Change, record: Found) -> bool:
    if change.epoch != record.epoch:
        return False
    if change.verb in _ANSWERS:
        return change.write == record.write and bool(record.offer)
    return change.write > record.write
