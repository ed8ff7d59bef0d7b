"""Learns from the store which spots this boot should look at."""

from .agenda import Agenda
from .rounds import STEP, Round


class News:
    """To fetch news takes it away. So if a reply is lost, all that we own is made news again."""

    def __init__(self, round: Round, agenda: Agenda) -> None:
        self.waiting: set[int] = set()  # partitions that may have some
        self._in_doubt: set[int] = set()  # partitions whose news may have been lost
        self._round = round
        self._agenda = agenda

    def expect_all(self) -> None:
        self.waiting.update(self._round.store.spots.partitions)

    def doubt_all(self) -> None:
        self._in_doubt.update(self._round.store.spots.partitions)

    def fetch(self) -> None:
        round, spots = self._round, self._round.store.spots
        for partition in sorted(self._in_doubt):
            if round.succeeds(spots.remind, partition, round.boot):
                self._in_doubt.remove(partition)
                self.waiting.add(partition)
        for partition in sorted(self.waiting):
            ids = round.attempt(spots.news, partition, round.boot, STEP)
            if ids is None:
                self._in_doubt.add(partition)
            if ids is None or len(ids) < STEP:
                self.waiting.remove(partition)
            self._agenda.look_at(ids or ())
