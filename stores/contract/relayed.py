"""What every store does for an outbox or a spot. The conventions are those of `store.py`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .backlog import NewTask
from .timers import NewTimer


class Cancel(NamedTuple):
    queue: str
    key: str
    name: str


class Numbered(NamedTuple):
    number: int
    call: NewTimer | NewTask | Cancel


class RelayStore(Protocol):
    """Calls of an outbox or a spot. They take effect once, however often they come."""

    def now(self) -> int: ...

    def apply(self, sender: str, calls: Sequence[Numbered], valid_until: int) -> None:
        """A step of them, in order. If it raises, some may have taken effect.

        Past `valid_until` it raises `StoreUnavailable`: see `rules/deliveries.py`.
        """

    def receipt(self, partition: int, sender: str) -> int:
        """The number of that sender's last call that has taken effect, or 0."""
        ...

    def retire(self, partition: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        """Each sender is done up to that number. Unless more follow, its receipt lasts `keep`."""
