"""The commands of a `SpotHost`, and what a spot's timers are given."""

from datetime import datetime
from typing import Any

import attrs

from . import checks
from .instants import from_us
from .questions import Question
from .state import SpotState


@attrs.frozen
class SpotCommand:
    id: str

    def __attrs_post_init__(self) -> None:
        checks.name("a spot's id", self.id)


@attrs.frozen
class StartSpot(SpotCommand):
    """Run `spot` under this id. Answered once its `on_start` has returned."""

    spot: Any


@attrs.frozen
class SendToSpot(SpotCommand):
    """Answered with what the spot's `on_message` returns."""

    message: Any


@attrs.frozen
class StopSpot(SpotCommand):
    """End the spot, after the mail that it has already accepted."""


@attrs.frozen
class CaptureSpot(SpotCommand, Question[SpotState]):
    """Pause the spot after its running turn and hold its mail. Answered with `SpotState`."""


@attrs.frozen
class CommitRelocation(SpotCommand, Question[list[Any]]):
    """Dispose of a captured spot. Answered with the list of its held messages."""


@attrs.frozen
class AbortRelocation(SpotCommand, Question[None]):
    """Let a captured spot go on where it is."""


@attrs.frozen
class RestoreSpot:
    """Run a captured spot here. With `redefine`, this code's timer declarations win."""

    state: SpotState
    redefine: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        checks.instance("state", self.state, SpotState)


@attrs.frozen
class SpotHostReport:
    """A `SpotHost`'s answer to `Tick`. `captured` of its `spots` await a commit or an abort."""

    spots: int
    captured: int


@attrs.frozen
class TaskFinished:
    """The outcome of a spot's `start_task`, or of its `enqueue` with `reply=`.

    It has a `result`, or an `error`. That is `TaskFailed` for a task that is dead or cancelled, and
    `SpotMoved` for a coroutine that a move or a crash has cut short.
    """

    name: str
    result: Any = None
    error: BaseException | None = None


@attrs.frozen
class Missed:
    """Comes from a watch in place of broadcasts that it has lost. Ask the spot for its state."""


@attrs.frozen(weakref_slot=False)
class SpotTick:
    """One delivery of a spot's timer. Times are seconds since the timer started.

    A one-shot timer has a `period` of 0, and both its indices are 1.
    """

    name: str
    delivery_index: int
    scheduled_index: int
    skipped: int
    period: float
    scheduled_elapsed: float
    started_elapsed: float
    timer_started_at_unix_ms: int

    # These are derived on demand: most handlers never look, and a datetime costs as much as a tick.

    @property
    def delay(self) -> float:
        """How many seconds late it started."""
        return round(self.started_elapsed - self.scheduled_elapsed, 9)

    @property
    def scheduled_at(self) -> datetime:
        """When it was due."""
        return self._instant(self.scheduled_elapsed)

    @property
    def started_at(self) -> datetime:
        """When it was delivered."""
        return self._instant(self.started_elapsed)

    def _instant(self, elapsed: float) -> datetime:
        return from_us(self.timer_started_at_unix_ms * 1000 + round(elapsed * 1e6))
