"""What every store does for a spot's broadcasts. The conventions are those of `store.py`.

A spot has a feed only while somebody follows it. The feed holds the latest values for just long
enough that every process can read them, and lies in the spot's partition.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

MAX_VALUES = 2000  # in a feed

# Neither is JSON, as all other values are.
GAP = "gap"
END = "end"


class Broadcast(NamedTuple):
    id: str
    epoch: int | None  # in any other than the spot's, it adds only a `GAP`. None is from outside.
    values: Sequence[str]


class FeedPosition(NamedTuple):
    """Behind a value. A feed that has lapsed and is followed again is another one."""

    feed: int  # when it was made
    number: int


class FeedPart(NamedTuple):
    end: FeedPosition | None  # None if the spot has no feed
    values: Sequence[str]  # those just before `end`
    more: bool
    spot_exists: bool


class FeedStore(Protocol):
    """The spots of one call are of one partition, and all different."""

    def follow(self, ids: Sequence[str], keep: int) -> list[FeedPosition]:
        """Have their feeds last for `keep`, and drop older values. Returns where each ends now."""
        ...

    def add(self, broadcasts: Sequence[Broadcast]) -> None:
        """Like a letter, it lands before its sender's next call or never."""

    def read(self, wanted: Sequence[tuple[str, int]]) -> list[FeedPart]:
        """A step of the values after those numbers. It may answer only the first few."""
        ...
