"""The game as it was first deployed: a mole shows in one of nine holes, and the quickest scores."""

import attrs

from tickwright.actors import Spot, every


@attrs.define
class Field(Spot):
    mole: int = 0  # its number, so that each scores only once
    scores: dict[str, int] = attrs.Factory(dict)

    @every(3, overrun="delay_next")
    def hide(self, tick):
        self.next_mole()

    def on_message(self, message):
        if message != "board" and message["mole"] == self.mole:
            self.score(message["player"])
            self.next_mole()
        return self.board()

    def score(self, player):
        self.scores[player] = self.scores.get(player, 0) + 1

    def next_mole(self):
        self.mole += 1
        self.context.broadcast(self.board())

    def board(self):
        return {"mole": self.mole, "hole": self.mole**2 % 101 % 9, "scores": self.scores}
