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

    def take_if_due(self, now: int) -> None:
        """On a busy node, checkpoints would keep a drain from ending before the stop does."""
        if now < self.due_at:
            return
        moves, self._moves_seen = self._held.moves_begun - self._moves_seen, self._held.moves_begun
        if moves >= STEP and self._delays < _MOST_DELAYS:
            self.due_at = now + min(self._interval, _DELAY)
            self._delays += 1
        else:
            self._delays = 0
            self.take(now)

    def skip_to(self, now: int) -> None:
        """After a time in which no spot has changed."""
        self.due_at += max(-((self.due_at - now) // self._interval), 0) * self._interval

    def take(self, now: int, done: Reply | None = None) -> None:
        """Have each changed spot saved between its turns."""
        self.due_at, changed = now + self._interval, self._held.changed
        count = len(changed)
        left = itertools.count(count, -1)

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
