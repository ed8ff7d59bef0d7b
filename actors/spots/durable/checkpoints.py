"""When the spots that have changed are saved."""

import functools
import itertools

from ...runtime.waiting.waits import Reply
from ..steps import Step, StepKind
from .held import HeldSpots
from .rounds import STEP

_DELAY = 10**9
_MOST_DELAYS = 4  # of one checkpoint


class Checkpoints:
    def __init__(self, held: HeldSpots, interval: int) -> None:
        self.due_at = 0
        self._held = held
        self._interval = interval
        self._moves_seen = self._delays = 0
        self._owed = 0  # so many of the changed spots, which the last checkpoint has yet to reach

    def take_if_due(self, now: int) -> bool:
        """One step of spots. Returns whether more are due.

        On a busy node, checkpoints would keep a drain from ending before the stop does.
        """
        is_due = now >= self.due_at
        if not (is_due or self._owed):
            return False
        moves_begun = self._held.moves_begun
        is_rushed = moves_begun - self._moves_seen >= STEP and self._delays < _MOST_DELAYS
        if is_due or is_rushed:
            self._moves_seen = moves_begun
        if is_rushed:
            self.due_at, self._owed = now + min(self._interval, _DELAY), 0
            self._delays += 1
            return False
        if is_due:
            self.due_at, self._owed = now + self._interval, len(self._held.changed)
        count = min(self._owed, STEP)
        self._owed -= count
        self._save(count, None)
        if not self._owed:
            self._delays = 0
        return self._owed > 0

    def skip_to(self, now: int) -> None:
        """After a time in which no spot has changed."""
        self.due_at += max(-((self.due_at - now) // self._interval), 0) * self._interval

    def take(self, now: int, done: Reply) -> None:
        """All changed spots at once."""
        self.due_at, self._owed = now + self._interval, 0
        self._save(len(self._held.changed), done)

    def _save(self, count: int, done: Reply | None) -> None:
        """Each between its turns."""
        changed, left = self._held.changed, itertools.count(count, -1)

        def stored(_: object = None) -> None:
            if next(left) == 0 and done:
                done.answer()

        for _ in range(count):
            spot = changed.popleft()
            ran = Reply() if done else None
            if ran:
                ran.watch(lambda ran=ran: ran.error and stored())
            save = functools.partial(spot.catch_up, stored if done else None)
            if not spot.changed or not spot.cell.try_step(Step(StepKind.CHECKPOINT, save, ran)):
                stored()
        stored()
