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
    @property
    def identity(self) -> str:
        """Says which items these are, over restarts too."""
        ...

    @property
    def local(self) -> bool:
        """Whether each machine has its own items under that identity."""
        ...

    def pending(self, swept: Mapping[str, str], now: float) -> Pending:
        """What is ready, and has another version than `swept` has for its id."""
        ...

    def capture(self, item: Item) -> Any:
        """May be `async`. Returns False to pass over an item that has changed since the listing."""

    def mark(self, item: Item) -> None:
        """Called after a capture, for a source that keeps a record of its own."""
