"""What a durable spot has sent or published, until that has been delivered."""

from typing import NamedTuple

from ....messages import MailboxFull
from ....stores.contract.backlog import NewTask
from ....stores.contract.calls import NewCall, NewSignal
from ....stores.contract.timers import NewTimer

MAX_PARCELS = 10_000
MAX_BYTES = 16 << 20


class SentLetter(NamedTuple):
    target: str
    content: str


Parcel = SentLetter | NewTask | NewTimer | NewCall | NewSignal


class Progress(NamedTuple):
    """As of one checkpoint."""

    last: int  # the number of the last parcel
    deliveries: int  # that it knows of


class Receipt(NamedTuple):
    """One that the store keeps for this spot. See `stores/rules/deliveries.py`."""

    partition: int
    sender: str


class Outgoing:
    """The spot's turns add parcels, and the keeper's thread removes them.

    A parcel goes out only once it is in a stored checkpoint. So its number means the same to every
    later owner, and the store can tell when it comes again.
    """

    def __init__(self, sender: str, last: int, parcels: dict[int, Parcel]) -> None:
        self.sender = sender  # unlike an id, it is never used again
        self.last = self.stored = last
        self.parcels = parcels  # by number
        self.awaited: dict[str, str] = {}  # the ids of tasks, and the names of their replies
        self.is_new = False  # in this turn
        self.deliveries = 0
        self.receipts: dict[Receipt, Progress] = {}  # needed until a checkpoint has caught up
        self._added = sum(len(parcel.content) for parcel in parcels.values())
        self._removed = 0

    def add(self, parcel: Parcel) -> None:
        if len(self.parcels) >= MAX_PARCELS or self._added - self._removed > MAX_BYTES:
            raise MailboxFull(
                f"this spot has {len(self.parcels):,} messages and tasks still to deliver, "
                f"and may have {MAX_PARCELS:,} or {MAX_BYTES >> 20} MiB"
            )
        self.last += 1
        self.parcels[self.last] = parcel
        self._added += len(parcel.content)
        self.is_new = True

    def deliverable(self) -> list[tuple[int, Parcel]]:
        return [each for each in self.parcels.copy().items() if each[0] <= self.stored]

    def delivered(self, numbers: list[int], receipts: list[Receipt]) -> None:
        for number in numbers:
            self._removed += len(self.parcels.pop(number).content)
        self.deliveries += 1  # afterwards, as a checkpoint reads it first
        self.receipts |= dict.fromkeys(receipts, Progress(numbers[-1], self.deliveries))
