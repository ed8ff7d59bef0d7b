"""The next release keeps each player's best streak, and so its state has another shape."""

from dataclasses import dataclass

import attrs

from tickwright.actors import Spot, every


@dataclass
class Player:
    score: int = 0
    streak: int = 0
    best_streak: int = 0


@attrs.define
class Field(Spot):
    spot_version = 2
    mole: int = 0
    players: dict[str, Player] = attrs.Factory(dict)

    @classmethod
    def migrate(cls, fields, version):
        scores = fields.pop("scores")
        return fields | {"players": {name: {"score": score} for name, score in scores.items()}}

    @every(3, overrun="delay_next")
    def hide(self, tick):
        self.next_mole()

    def on_message(self, message):
        if message != "board" and message["mole"] == self.mole:
            self.score(self.players.setdefault(message["player"], Player()))
            self.next_mole()
        return self.board()

    def score(self, winner):
        winner.score += 1
        for player in self.players.values():
            player.streak = player.streak + 1 if player is winner else 0
            player.best_streak = max(player.best_streak, player.streak)

    def next_mole(self):
        self.mole += 1
        self.context.broadcast(self.board())

    def board(self):
        return {
            "mole": self.mole,
            "hole": self.mole**2 % 101 % 9,
            "scores": {name: player.score for name, player in self.players.items()},
            "streaks": {name: player.best_streak for name, player in self.players.items()},
        }
