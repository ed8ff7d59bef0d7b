"""Where to begin a search, so that it passes no dead rows.

Work is taken from the head of an index, and leaves dead rows there. While any transaction in the
database stays open, PostgreSQL can't drop them, and a search from the head must look at each. But a
search from where the last one ended misses what has come in before that place. So searches begin
there only for as long as there is more work than they can take, and never for long: those from the
head get about an eighth of the time.
"""

import time
from typing import Generic, TypeVar

Place = TypeVar("Place")

_SLOW = 0.005  # seconds; a quicker search from the head is not worth sparing
_SPARED = 7  # times as long as it took


class Frontier(Generic[Place]):
    """Threads may race here, as it is only a hint."""

    def __init__(self) -> None:
        self._place: Place | None = None
        self._good_until = 0.0

    def place(self) -> Place | None:
        """None for the head."""
        return self._place if time.monotonic() < self._good_until else None

    def searched_from_head(self, seconds: float) -> None:
        self._good_until = time.monotonic() + _SPARED * seconds if seconds > _SLOW else 0.0

    def ended_at(self, place: Place | None) -> None:
        """With None, nothing was left."""
        self._place = place


# A column for the end of a SELECT's list: the seconds that the server has been at this round trip.
SECONDS_SO_FAR = "extract(epoch FROM clock_timestamp() - statement_timestamp())::float8"
