"""What lies beside a spot's record: its logs, and its answers to messages that had an id.

The conventions are those of `store.py`. Both are written by a `Change`, and go with their spot.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

ANSWER_US = 3_600_000_000  # for which one is kept


class LogWrite(NamedTuple):
    """Items are numbered from 0. Only the spot's state says where a log ends."""

    name: str  # which is never used again
    first: int  # those below it go
    start: int = 0  # the number of the first of `items`
    items: Sequence[str] = ()


class Answer(NamedTuple):
    digest: str  # of its message's id
    body: str
    lasts: int = ANSWER_US


class SpotDataStore(Protocol):
    def logs(self, id: str) -> dict[str, int]:
        """The names of that spot's logs, each with the number of its first item."""
        ...

    def read(self, id: str, log: str, start: int, stop: int) -> list[str]:
        """A step of the items from `start` on. None are given if that one is missing."""
        ...

    def answers(self, wanted: Sequence[tuple[str, str]]) -> list[str | None]:
        """Each is a spot of one partition, and a digest. It may answer only the first few."""
        ...

    def having_answers(self, ids: Sequence[str]) -> list[str]:
        """Those of these spots, of one partition, that may have any."""
        ...

    def all_answers(self, id: str) -> Iterator[Answer]: ...

    def load(self, id: str, logs: Sequence[LogWrite], answers: Sequence[Answer]) -> bool:
        """For a spot that is about to be made. If it exists, this does nothing and says False."""
        ...


def read_items(data: SpotDataStore, id: str, log: str, start: int, stop: int) -> Iterator[str]:
    """As far as the store has them."""
    while start < stop and (step := data.read(id, log, start, stop)):
        yield from step
        start += len(step)
