"""Finds the letter that kills its spot's process, and sets it aside.

A spot that comes from a dead node handles its mail again. What is known so far is a `Mark` in its
record, which outlasts the next death:

1. After one death, the mark says only that this mail is being replayed. That costs one write.
2. After a second, each letter is named in a checkpoint of its own before it is handled.
3. A letter that was named at a death is tried once more, while no other replay runs here.
4. If it was named at that death too, it is set aside.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import attrs

from ....stores.contract.spots import MAX_LETTERS, SpotRecord
from ..steps import Step, StepKind
from .agenda import Agenda
from .letters import Letter, Letters, release_timers_if_due
from .signals import Saved
from .spot import DurableSpot

_LAST_TRY = 2
_PATIENCE = 5 * 10**9  # with a slow letter, before a last try runs beside it all the same


class Mark(NamedTuple):
    until: int  # the last letter that a dead owner may have handled
    letter: int = 0  # the one that is being handled
    tries: int = 0  # of that letter, with this one

    def dump(self) -> str:
        return f"replay {self.until} {self.letter} {self.tries}"

    @classmethod
    def of(cls, record: SpotRecord) -> "Mark | None":
        """None unless the last owner died in a replay."""
        word, *numbers = record.note.split(" ")
        if word != "replay" or len(numbers) != 3 or not all(map(str.isdecimal, numbers)):
            return None
        mark = cls(*map(int, numbers))
        return mark if record.cursor < mark.until else None


@attrs.define(eq=False)
class _Replay:
    spot: DurableSpot
    mark: Mark
    singly: bool
    waiting: deque[Letter] = attrs.Factory(deque[Letter])
    busy: bool = False  # with a write, or with letters in their turns, or held back


class Replays:
    """All mail from the store passes through here. It is for the keeper's thread."""

    def __init__(self, letters: Letters, agenda: Agenda, now: Callable[[], int]) -> None:
        self._letters = letters
        self._agenda = agenda
        self._now = now
        self._of: dict[DurableSpot, _Replay] = {}  # for those that came from a dead node with mail
        self._running: dict[_Replay, int] = {}  # with replayed letters in their turns; since when
        self._last_tries: deque[_Replay] = deque()  # that wait until none of those is left
        self._trying: _Replay | None = None
        self._held_back: list[_Replay] = []  # that wait for the last tries

    def begin(self, spot: DurableSpot, record: SpotRecord) -> None:
        """For a spot whose last owner has died, before any of its letters is delivered."""
        if not record.letters:
            return
        found, until = Mark.of(record), record.cursor + MAX_LETTERS
        mark = (found or Mark(0))._replace(until=until)
        replay = self._of[spot] = _Replay(spot, mark, singly=bool(found))
        if not found:
            replay.busy = True
            spot.holder.report(spot, Saved(None), lambda _: self._go_on(replay))

    def deliver(self, spot: DurableSpot, letters: list[Letter] | None, *, more: bool) -> None:
        if letters is None:
            return
        if replay := self._of.get(spot):
            replay.waiting += letters
            if not more:
                replay.mark = replay.mark._replace(until=min(replay.mark.until, spot.last_fetched))
            self._deliver(replay)
        else:
            for letter in letters:
                self._letters.hand_over(spot, letter)
        if spot.waiting_mail and not more:
            spot.waiting_mail.ends_at(spot.last_fetched)
            release_timers_if_due(spot)

    def note_for(self, spot: DurableSpot) -> str:
        """What its record should say, in case this node dies too."""
        replay = self._of.get(spot)
        return replay.mark.dump() if replay and spot.last_handled < replay.mark.until else ""

    def is_searching(self, spot: DurableSpot) -> bool:
        """For a deadly letter. A move would lose what is known so far."""
        return bool(self.note_for(spot)) and self._of[spot].singly

    def advance(self) -> None:
        """Begin the next last try, or let the other replays go on."""
        if not (self._last_tries or self._trying):
            return
        long_ago = self._now() - _PATIENCE
        running = self._running.items()
        if any(since > long_ago and not each.spot.cell.ended for each, since in running):
            return
        self._trying = self._last_tries.popleft() if self._last_tries else None
        if self._trying:
            self._name_and_deliver(self._trying, _LAST_TRY)
        else:
            held_back, self._held_back = self._held_back, []
            for replay in held_back:
                self._go_on(replay)

    def forget(self, spot: DurableSpot) -> None:
        if replay := self._of.pop(spot, None):
            self._running.pop(replay, None)

    def forgive(self) -> None:
        """This node is stopping, so a letter that it leaves unfinished has killed nobody."""
        for spot, replay in self._of.items():
            replay.mark, replay.singly = Mark(0), False
            spot.holder.report(spot, Saved(None), None)

    def _go_on(self, replay: _Replay) -> None:
        replay.busy = False
        self._deliver(replay)

    def _deliver(self, replay: _Replay) -> None:
        spot, waiting = replay.spot, replay.waiting
        while waiting and not replay.busy:
            number, mark = waiting[0].number, replay.mark
            tries = mark.tries + 1 if mark.letter == number else 1
            if number > mark.until or tries > _LAST_TRY:
                self._letters.hand_over(spot, waiting.popleft(), deadly=tries > _LAST_TRY)
                continue
            replay.busy = True
            if tries == _LAST_TRY:
                self._last_tries.append(replay)
                self._agenda.wake()
            elif self._last_tries or self._trying:
                self._held_back.append(replay)
            elif replay.singly:
                self._name_and_deliver(replay, tries)
            else:
                self._running[replay] = self._now()
                while waiting:
                    self._letters.hand_over(spot, waiting.popleft())
                _behind_mail(spot, lambda: self._agenda.later(self._handled, replay))

    def _name_and_deliver(self, replay: _Replay, tries: int) -> None:
        spot, later, letter = replay.spot, self._agenda.later, replay.waiting.popleft()
        self._running[replay] = self._now()

        def note_name() -> None:
            replay.mark = replay.mark._replace(letter=letter.number, tries=tries)

        def name() -> None:
            later(note_name)  # so that the checkpoint of this turn is the first to hold it
            spot.save(lambda _: later(deliver))

        def deliver() -> None:
            self._letters.hand_over(spot, letter)
            # A last try has ended only once the store knows that, or another's death would count.
            _behind_mail(spot, (lambda: spot.save(done)) if tries == _LAST_TRY else done)

        def done(_: object = None) -> None:
            later(self._handled, replay)

        _behind_mail(spot, name)

    def _handled(self, replay: _Replay) -> None:
        self._running.pop(replay, None)
        self._go_on(replay)


def _behind_mail(spot: DurableSpot, run: Callable[[], object]) -> None:
    spot.cell.enqueue(Step(StepKind.CHECKPOINT, run))
