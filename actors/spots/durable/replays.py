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
from typing import TYPE_CHECKING, NamedTuple

import attrs

from ....stores.cluster import MAX_LETTERS, SpotRecord
from ..turns import Step
from .tenure import Tenure

if TYPE_CHECKING:
    from .keeper import Keeper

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
class Replay:
    mark: Mark
    singly: bool
    waiting: deque[tuple[int, str]] = attrs.Factory(deque[tuple[int, str]])  # letters, numbered
    busy: bool = False  # with a write, or with letters in their turns, or held back


class Replays:
    """For the keeper's thread."""

    def __init__(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        self._running: dict[Tenure, int] = {}  # with replayed letters in their turns; since when
        self._last_tries: deque[Tenure] = deque()  # that wait until none of those is left
        self._trying: Tenure | None = None
        self._held: list[Tenure] = []  # that wait for the last tries

    def begin(self, tenure: Tenure, record: SpotRecord) -> None:
        """For a spot whose last owner has died, before any of its letters is delivered."""
        if not record.letters:
            return
        found, until = Mark.of(record), record.cursor + MAX_LETTERS
        replay = tenure.replay = Replay((found or Mark(0))._replace(until=until), bool(found))
        if not found:
            replay.busy = True
            tenure.write_then(lambda _: self._go_on(tenure))

    def take(self, tenure: Tenure, letters: list[tuple[int, str]], *, more: bool) -> None:
        replay = tenure.replay
        assert replay is not None
        replay.waiting += letters
        if not more:
            replay.mark = replay.mark._replace(until=min(replay.mark.until, tenure.read))
        self._deliver(tenure)

    def advance(self) -> None:
        """Begin the next last try, or let the other replays go on."""
        if not (self._last_tries or self._trying):
            return
        long_ago = self._keeper.now() - _PATIENCE
        if any(since > long_ago and not t.cell.ended for t, since in self._running.items()):
            return
        self._trying = self._last_tries.popleft() if self._last_tries else None
        if self._trying:
            self._name_and_deliver(self._trying, _LAST_TRY)
        else:
            held, self._held = self._held, []
            for tenure in held:
                self._go_on(tenure)

    def forget(self, tenure: Tenure) -> None:
        self._running.pop(tenure, None)

    def forgive(self) -> None:
        """This node is stopping, so a letter that it leaves unfinished has killed nobody."""
        for tenure in self._keeper.tenures.values():
            if tenure.replay:
                tenure.replay.mark, tenure.replay.singly = Mark(0), False
                self._keeper.write(tenure)

    def _go_on(self, tenure: Tenure) -> None:
        assert tenure.replay is not None
        tenure.replay.busy = False
        self._deliver(tenure)

    def _deliver(self, tenure: Tenure) -> None:
        replay, letters = tenure.replay, self._keeper.letters
        assert replay is not None
        while replay.waiting and not replay.busy:
            number, mark = replay.waiting[0][0], replay.mark
            tries = mark.tries + 1 if mark.letter == number else 1
            if number > mark.until or tries > _LAST_TRY:
                letters.hand_over(tenure, *replay.waiting.popleft(), deadly=tries > _LAST_TRY)
                continue
            replay.busy = True
            if tries == _LAST_TRY:
                self._last_tries.append(tenure)
                self._keeper.poke()
            elif self._last_tries or self._trying:
                self._held.append(tenure)
            elif replay.singly:
                self._name_and_deliver(tenure, tries)
            else:
                self._running[tenure] = self._keeper.now()
                while replay.waiting:
                    letters.hand_over(tenure, *replay.waiting.popleft())
                self._behind_mail(tenure, lambda: self._keeper.later(self._handled, tenure))

    def _name_and_deliver(self, tenure: Tenure, tries: int) -> None:
        keeper, replay = self._keeper, tenure.replay
        assert replay is not None
        number, body = replay.waiting.popleft()
        self._running[tenure] = keeper.now()

        def note_name() -> None:
            replay.mark = replay.mark._replace(letter=number, tries=tries)

        def name() -> None:
            keeper.later(note_name)  # so that the checkpoint of this turn is the first to hold it
            tenure.save(lambda _: keeper.later(deliver))

        def deliver() -> None:
            keeper.letters.hand_over(tenure, number, body)
            # A last try has ended only once the store knows that, or another's death would count.
            self._behind_mail(tenure, (lambda: tenure.save(done)) if tries == _LAST_TRY else done)

        def done(_: object = None) -> None:
            keeper.later(self._handled, tenure)

        self._behind_mail(tenure, name)

    def _handled(self, tenure: Tenure) -> None:
        self.forget(tenure)
        self._go_on(tenure)

    @staticmethod
    def _behind_mail(tenure: Tenure, run: Callable[[], object]) -> None:
        tenure.cell.enqueue(Step("checkpoint", run))
