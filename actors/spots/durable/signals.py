"""What can happen to a durable spot on this node, and what `life.decide` can ask for in turn."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs

from ....messages import TickwrightError
from ....stores.contract.spots import SpotRecord
from ...client.connection.node_lease import Peer
from .logs import LogMark
from .outgoing import Progress


class Checkpoint(NamedTuple):
    state: str | None  # None leaves the stored one
    cursor: int  # the last letter that it has seen
    type: str | None = None  # if its version is above 1
    sent: Progress | None = None
    wake_at: int | None = None  # for a sleep, on the monotonic clock
    logs: Sequence[LogMark] | None = None  # if it has ever had any


class Successor(NamedTuple):
    """The spot that a letter starts in the record of one that has stopped. All is as stored."""

    type: str
    state: str
    tenant: str


class Move(NamedTuple):
    """Without a `target`, the spot is released for whichever node comes next, or sleeps."""

    number: int
    target: Peer | None
    boot: str  # ours, when it began
    paused_at: int | None = None
    offered_at: int | None = None  # since when the store is known to have the offer
    failure: str = ""  # why it is being withdrawn
    idle_since: int | None = None  # only for a sleep, which a later turn calls off
    parking: tuple[str, str] = ("", "")  # the owner and the note that it is released with


# Events. These and the effects are never changed, but to freeze them would slow every drain.


@attrs.define
class Granted:
    """The store has made its record, or was found to have it as ours."""

    epoch: int
    boot: str


@attrs.define
class Denied:
    """Its record could not be made."""

    error: TickwrightError


@attrs.define
class OfferFound:
    epoch: int
    write: int  # the number of the write that made the offer


@attrs.define
class Saved:
    """Between two turns. With no checkpoint, only the record's note has changed."""

    checkpoint: Checkpoint | None


@attrs.define
class Awaited:
    """Somebody waits for its last checkpoint to be stored, and it has not changed since."""


@attrs.define
class Stopped:
    """Its last turn is over. It has no checkpoint if it has failed to start."""

    checkpoint: Checkpoint | None = None


@attrs.define
class Delivered:
    """It has no parcels left."""


@attrs.define
class MoveAsked:
    move: Move


@attrs.define
class Captured:
    move_number: int
    checkpoint: Checkpoint
    at: int


@attrs.define
class CaptureFailed:
    move_number: int
    why: str


@attrs.define
class MoveTimedOut:
    """The running turn has not ended, or the target has not taken the spot."""


@attrs.define
class MoveCancelled:
    why: str


@attrs.define
class Written:
    """The store has taken `life.next_change`."""

    boot: str
    at: int
    unread: Sequence[str]  # the letters that have kept it from deleting the spot
    successor: Successor | None = None  # that the letter after those starts


@attrs.define
class WriteRefused:
    """The record is no longer as this node knew it."""


@attrs.define
class Fenced:
    """Its tenant is being erased."""


@attrs.define
class Looked:
    record: SpotRecord | None
    boot: str
    former_boots: Collection[str]  # this host's own, whose spots it is taking back


Event = (
    Granted
    | Denied
    | OfferFound
    | Saved
    | Awaited
    | Stopped
    | Delivered
    | MoveAsked
    | Captured
    | CaptureFailed
    | MoveTimedOut
    | MoveCancelled
    | Written
    | WriteRefused
    | Fenced
    | Looked
)


# Effects


@attrs.define
class Begin:
    """Run `on_start` or `on_resume`, and then its ticks and mail."""

    moved_in: bool


@attrs.define
class Refuse:
    """It never runs. Tell whoever wanted to start it."""

    error: TickwrightError


@attrs.define
class Write:
    """Send `life.next_change`, again and again until the store answers."""


@attrs.define
class Look:
    """Read its record."""


@attrs.define
class Capture:
    """After the running turn, pause it and take its state."""

    move: Move


@attrs.define
class Resume:
    """End the pause of that move."""

    move_number: int


@attrs.define
class Confirm:
    """Answer those who have been waiting for its state to be stored."""


@attrs.define
class Deliver:
    """Its parcels up to there are in a stored checkpoint."""

    progress: Progress


@attrs.define
class Recapture:
    """If it is paused for a sleep, that can go on now."""

    move: Move


@attrs.define
class ConfirmEnd:
    """Its record is deleted. Answer whoever has stopped it."""


@attrs.define
class ParkMail:
    """Those of its unread letters that other spots have sent, before they are deleted."""

    letters: Sequence[str]


@attrs.define
class ReadMail:
    record: SpotRecord


@attrs.define
class TurnAwayMail:
    letters: Sequence[str]


@attrs.define
class ReportMoved:
    move: Move


@attrs.define
class ReportStayed:
    why: str


@attrs.define
class ReportLost:
    """Another node has it, without its turns since the last checkpoint."""


@attrs.define
class Forget:
    """Drop it from memory. Its turns that were not confirmed are void."""


Effect = (
    Begin
    | Refuse
    | Write
    | Look
    | Capture
    | Resume
    | Confirm
    | Deliver
    | Recapture
    | ConfirmEnd
    | ParkMail
    | ReadMail
    | TurnAwayMail
    | ReportMoved
    | ReportStayed
    | ReportLost
    | Forget
)
