"""Finds out that the store has gone back, as after a failover to a standby that lagged.

New letters then get numbers that a spot has seen already. It would skip them, and its next
checkpoint would delete them. So after any trouble with the store, each spot compares its record
with what it knows before it reads or writes on.
"""

from ....stores.contract.spots import SpotRecord
from .life import Phase
from .spot import DurableSpot

_UNCHECKED = (Phase.ARRIVING, Phase.ACCEPTING, Phase.DELETING)


class Rewinds:
    def __init__(self) -> None:
        self._troubles = 0

    def suspect(self) -> None:
        self._troubles += 1

    def is_in_doubt(self, spot: DurableSpot) -> bool:
        return spot.checked_after != self._troubles and spot.life.phase not in _UNCHECKED

    def trust(self, spot: DurableSpot) -> None:
        """For one that comes straight from the store."""
        spot.checked_after = self._troubles

    def last_read(self, spot: DurableSpot) -> int:
        """For a look. One that is in doubt reads its last letter again."""
        return max(spot.last_fetched - self.is_in_doubt(spot), 0)

    def check(self, spot: DurableSpot, record: SpotRecord) -> SpotRecord | None:
        """Gives the record with only its new letters, or None if it has gone back."""
        if not self.is_in_doubt(spot):
            return record
        self.trust(spot)
        if record.epoch == spot.last_written[0] and record.write < spot.last_written[1]:
            return None
        if record.cursor >= spot.last_fetched:
            return record
        if not record.letters or hash(record.letters[0]) != spot.last_letter_digest:
            return None
        return record._replace(letters=record.letters[1:])
