"""What every store does for durable spots. The conventions are those of `store.py`.

Spots belong to boots: see `nodes.py`.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from . import text
from .spot_data import Answer, LogWrite

MAX_LETTERS = 10_000  # that a spot has in the store
LETTERS_A_LOOK = 256

ANY_TENANT = "\t"  # which no stored name is
ASLEEP = "~"  # in place of an owner. Its news tells every node to `wake` what is due.

_PARKED = "!"  # in front of an owner
_UNSTARTED = "new "  # in front of a state
_MORE = "\x1e"  # behind a state
_VERSION = "\x1f"  # behind a type's name


class VersionedType(NamedTuple):
    """A record's `type`. Spots are counted and adopted by it, so a state never reaches a node that
    is too old for it, not even one of format 1.
    """

    name: str
    version: int = 1

    def __str__(self) -> str:
        return self.name if self.version == 1 else f"{self.name} in version {self.version}"

    @classmethod
    def of(cls, stored: str) -> "VersionedType":
        name, _, version = stored.partition(_VERSION)
        return cls(text.unescape(name), int(version or 1))

    def dump(self) -> str:
        name = text.escape(self.name)
        return name if self.version == 1 else f"{name}{_VERSION}{self.version}"


class Parking(NamedTuple):
    """In place of an owner, for a spot that could not be decoded: the boots that have tried."""

    boots: tuple[str, ...] = ()

    @classmethod
    def of(cls, owner: str) -> "Parking | None":
        if not owner.startswith(_PARKED):
            return None
        return cls(tuple(filter(None, owner.removeprefix(_PARKED).split(","))))

    def as_owner(self) -> str:
        return _PARKED + "".join(f"{boot}," for boot in self.boots)


class SavedState(NamedTuple):
    """A spot's checkpoint. Unless it is `started`, its `on_start` is still to run."""

    json: str
    started: bool
    more: str = ""  # JSON that only a durable spot has, such as what it has yet to send

    @classmethod
    def of(cls, stored: str) -> "SavedState":
        state, _, more = stored.removeprefix(_UNSTARTED).partition(_MORE)
        return cls(state, not stored.startswith(_UNSTARTED), more)

    def dump(self) -> str:
        state = self.json if self.started else _UNSTARTED + self.json
        return f"{state}{_MORE}{self.more}" if self.more else state


class NewSpot(NamedTuple):
    id: str
    type: str
    owner: str  # a boot, or "" for nobody
    state: str
    letters: Sequence[str] = ()
    above: int = 0  # an epoch that it had elsewhere
    wake_in: int | None = None  # if it is `ASLEEP`, which it is only without letters
    tenant: str = ""


class SpotRecord(NamedTuple):
    """Letters are numbered from 1, and the checkpoint `state` has seen those up to `cursor`."""

    id: str
    type: str
    owner: str
    epoch: int
    write: int  # the number of the last write in this epoch
    offer: str  # the boot that may take it over
    note: str  # why it was declined or parked, or what its owner was doing
    cursor: int
    state: str | None
    letters: Sequence[str]
    more: bool  # further letters may wait
    tenant: str = ""

    @property
    def parking(self) -> Parking | None:
        return Parking.of(self.owner)


class Verb(IntEnum):
    SAVE = 0  # and offer it to `to`; with "", withdraw any offer
    GIVE = 1  # save, and make `to` the owner
    DELETE = 2
    ACCEPT = 3  # the offer made by write number `write`; `to` is the new owner
    DECLINE = 4
    SLEEP = 5  # save, and leave it `ASLEEP` until `wake_in` has passed, or it has a letter


class Change(NamedTuple):
    """It holds only in that epoch, and never after a later write: a call that timed out may still
    arrive. A new owner gets the next epoch.
    """

    id: str
    epoch: int
    write: int
    verb: Verb
    to: str = ""
    state: str | None = None
    cursor: int = 0
    note: str = ""
    type: str | None = None  # of its new state
    wake_in: int | None = None
    logs: Sequence[LogWrite] | None = None  # with a `state` they are all that it has: others go
    answers: Sequence[Answer] = ()
    anew_for: str | None = None  # the tenant of a new spot in this record. The old answers go.


class Posted(IntEnum):
    STORED = 0
    NO_SPOT = 1
    FULL = 2
    PARKED = 3  # and so not stored
    OTHER_TENANT = 4


class Posting(NamedTuple):
    id: str
    letter: str
    if_parked: bool = True  # without it, a spot that has a `Parking` doesn't get the letter
    tenant: str = ANY_TENANT  # that the spot must have


class Forwarding(NamedTuple):
    id: str
    sender: str
    letters: Sequence[tuple[int, str]]  # each with its number


class Forwarded(NamedTuple):
    receipt: int  # the number of the sender's last letter that the spot has been given
    posted: Posted  # what became of the next


class Woken(NamedTuple):
    ids: list[str]
    wait: int | None  # until the next is due


class Holding(NamedTuple):
    owner: str
    type: str
    spots: int

    @property
    def parking(self) -> Parking | None:
        return Parking.of(self.owner)


class SpotStore(Protocol):
    """The spots of one call are of one partition. What concerns a boot becomes its `news`."""

    @property
    def partitions(self) -> Sequence[int]: ...

    def partition(self, id: str) -> int: ...

    def create(self, spots: Sequence[NewSpot]) -> list[int]:
        """For each, its epoch, which is above any that the id had before; or 0 if it exists."""
        ...

    def change(self, changes: Sequence[Change]) -> list[list[str] | None]:
        """For each, None if it doesn't hold, and otherwise an empty list.

        A deletion that finds letters past its `cursor` changes nothing, and gives a step of those.
        They would be lost with its reply.
        """
        ...

    def post(self, postings: Sequence[Posting]) -> list[Posted]:
        """Append each letter to its spot's mail, in order."""
        ...

    def forward(self, parts: Sequence[Forwarding], valid_until: int) -> list[Forwarded]:
        """Post numbered letters, once however often they come, as far as each spot has room.

        The senders are all different. Each has a receipt in the spot's partition: see `relayed`.
        """
        ...

    def look(self, wanted: Sequence[tuple[str, int | None]]) -> list[SpotRecord | None]:
        """Each id comes with the last letter read. With None, the record has its `state`.

        The ids are all different. It reads one step, and so may answer only the first few.
        """
        ...

    def news(self, partition: int, boot: str, limit: int) -> list[str]:
        """Takes the ids that this boot should look at."""
        ...

    def holdings(self, partition: int) -> list[Holding]: ...

    def held(self, partition: int, owner: str, type: str, limit: int) -> list[str]:
        """The ids of some spots of that holding: the same ones, as long as it doesn't change."""
        ...

    def adopt(self, partition: int, owner: str, type: str, boot: str, limit: int) -> list[str]: ...

    def wake(self, partition: int, types: Sequence[str], boot: str, limit: int) -> Woken:
        """Adopt up to `limit` of each type that are asleep and due."""
        ...

    def remind(self, partition: int, boot: str) -> None:
        """Make news of all that the boot owns."""
        ...

    def page(self, partition: int, after: str | None, limit: int, tenant: str = "") -> list[str]:
        """Ids, in the order of their bytes: all, or those of a tenant other than the default."""
        ...

    def erase(self, partition: int, tenant: str) -> Iterator[int]:
        """Delete that tenant's spots with all that they have, in steps. Each gives a count."""
        ...


def look_at_all(spots: SpotStore, wanted: Sequence[tuple[str, int | None]]) -> Iterator[SpotRecord]:
    """The records of those that exist."""
    while wanted:
        records = spots.look(wanted[:1000])
        yield from filter(None, records)
        wanted = wanted[len(records) :]
