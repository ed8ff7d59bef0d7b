"""What a spot has answered to the messages that had an id."""

from collections import deque
from typing import NamedTuple

from ....stores.contract.spot_data import Answer


class _Given(NamedTuple):
    letter: int
    answer: Answer


class Answers:
    """A turn adds one, and the checkpoint that has seen its letter stores it.

    The keeper looks in the store as it fetches a letter. So an answer is needed here until every
    letter that was fetched before it was stored has been handled.
    """

    def __init__(self) -> None:
        self.by_digest: dict[str, str] = {}
        self._unstored: deque[_Given] = deque()
        self._stored: deque[_Given] = deque()  # each with the last letter that may need it

    def add(self, letter: int, answer: Answer) -> None:
        self.by_digest[answer.digest] = answer.body
        self._unstored.append(_Given(letter, answer))

    def up_to(self, cursor: int) -> list[Answer]:
        return [answer for letter, answer in self._unstored.copy() if letter <= cursor]

    def note_stored(self, count: int, last_fetched: int, last_handled: int) -> None:
        for _ in range(count):
            self._stored.append(self._unstored.popleft()._replace(letter=last_fetched))
        self.let_go(last_handled)

    def let_go(self, last_handled: int) -> None:
        while self._stored and self._stored[0].letter <= last_handled:
            self.by_digest.pop(self._stored.popleft().answer.digest, None)
