"""What can happen to a durable spot on this node, and what `life.decide` can ask for in turn."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ....messages import TickwrightError
from ....stores.cluster import SpotRecord
from ...client.node_lease import Peer


class Checkpoint(NamedTuple):
    state: str
    cursor: int  # the last letter that it has seen


class Move(NamedTuple):
    """Without a `target`, the spot is released, for whichever node comes next."""

    number: int
    target: Peer | None
    boot: str  # ours, when it began
    paused_at: int | None = None
    offered_at: int | None = None  # since when the store is known to have the offer
    failure: str = ""  # why it is being withdrawn


# Events


class Granted(NamedTuple):
    """The store has made its record, or was found to have it as ours."""

    epoch: int
    boot: str


class Denied(NamedTuple):
    """Its record could not be made."""

    error: TickwrightError


class OfferFound(NamedTuple):
    epoch: int
    write: int  # the number of the write that made the offer


class Saved(NamedTuple):
    """Between two turns. With no checkpoint, only the record's note has changed."""

    checkpoint: Checkpoint | None


class Stopped(NamedTuple):
    """Its last turn is over."""


class MoveAsked(NamedTuple):
    move: Move


class Captured(NamedTuple):
    move: int
    checkpoint: Checkpoint
    at: int


class CaptureFailed(NamedTuple):
    move: int
    why: str


class MoveTimedOut(NamedTuple):
    """The running turn has not ended, or the target has not taken the spot."""


class MoveCancelled(NamedTuple):
    why: str


class Written(NamedTuple):
    """The store has taken `life.next_change`."""

    boot: str
    at: int
    unread: Sequence[str]  # the letters of a spot that it has deleted


class WriteRefused(NamedTuple):
    """The record is no longer as this node knew it."""


class Looked(NamedTuple):
    record: SpotRecord | None
    boot: str
    former_boots: Collection[str]  # this host's own, whose spots it is taking back


Event = (
    Granted
    | Denied
    | OfferFound
    | Saved
    | Stopped
    | MoveAsked
    | Captured
    | CaptureFailed
    | MoveTimedOut
    | MoveCancelled
    | Written
    | WriteRefused
    | Looked
)


# Effects


class Begin(NamedTuple):
    """Run `on_start` or `on_resume`, and then its ticks and mail."""

    moved_in: bool


class Refuse(NamedTuple):
    """It never runs. Tell whoever wanted to start it."""

    error: TickwrightError


class Write(NamedTuple):
    """Send `life.next_change`, again and again until the store answers."""


class Look(NamedTuple):
    """Read its record."""


class Capture(NamedTuple):
    """After the running turn, pause it and take its state."""

    move: Move


class Resume(NamedTuple):
    """End the pause of that move."""

    move: int


class Confirm(NamedTuple):
    """Answer those who have been waiting for its state to be stored."""


class ReadMail(NamedTuple):
    record: SpotRecord


class TurnAwayMail(NamedTuple):
    letters: Sequence[str]


class ReportMoved(NamedTuple):
    move: Move


class ReportStayed(NamedTuple):
    why: str


class ReportLost(NamedTuple):
    """Another node has it, without its turns since the last checkpoint."""


class Forget(NamedTuple):
    """Drop it from memory. Its turns that were not confirmed are void."""


Effect = (
    Begin
    | Refuse
    | Write
    | Look
    | Capture
    | Resume
    | Confirm
    | ReadMail
    | TurnAwayMail
    | ReportMoved
    | ReportStayed
    | ReportLost
    | Forget
)
