"""The protocol of a source for the `CaptureSweeper`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import attrs


class Item(NamedTuple):
    """`at` orders items, oldest first. `version` changes whenever the item does."""

    at: float
    id: str
    version: str


@attrs.frozen
class Pending:
    """`vanished` are swept ids that are known to be gone. `problems` are parts that could not be
    listed, and `absent` says why the source has nothing to look at.
    """

    items: Sequence[Item] = ()
    vanished: Sequence[str] = ()
    problems: Sequence[str] = ()
    absent: str | None = None


@runtime_checkable
class CaptureSource(Protocol):
    """Where a `CaptureSweeper` finds items. `Folder` and `Transcripts` are two."""

    @property
    def identity(self) -> str:
        """Says which items these are, over restarts too."""
        ...

    @property
    def local(self) -> bool:
        """Whether each machine has its own items under that identity."""
        ...

    def pending(self, swept: Mapping[str, str], now: float) -> Pending:
        """What is ready at the Unix time `now`, in another version than `swept` has for its id."""
        ...

    def capture(self, item: Item) -> Any:
        """Take in an `item`. It may be `async`, and an exception counts as a failed attempt.

        Return False to pass over an item that has changed since the listing.
        """

    def mark(self, item: Item) -> None:
        """Called after the capture of an `item`, for a source that keeps a record of its own."""
