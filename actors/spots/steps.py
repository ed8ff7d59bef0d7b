"""The kinds of turn that a spot takes besides its ticks, and what can hold them up."""

from collections.abc import Callable
from enum import Enum, StrEnum
from typing import Any, NamedTuple

from ..runtime.waiting.waits import Reply


class Mail(NamedTuple):
    """From this process. What comes through the store is a `Step`."""

    message: Any
    reply: Reply | None


class StepKind(StrEnum):
    # The spot's own code
    ON_START = "on_start"
    ON_RESUME = "on_resume"
    ON_MESSAGE = "on_message"
    ON_SUSPEND = "on_suspend"
    ON_STOP = "on_stop"
    # The host's
    CAPTURE = "capture"
    COMMIT = "commit"
    ABORT = "abort"
    CHECKPOINT = "checkpoint"
    TIMERS = "timers"
    DISCARD = "stop"


LIFE_CYCLE = frozenset(
    {StepKind.ON_START, StepKind.ON_RESUME, StepKind.ON_SUSPEND, StepKind.ON_STOP}
)
BY_SPOT = LIFE_CYCLE | {StepKind.ON_MESSAGE}


class Step(NamedTuple):
    """A turn that the host arranges: `run`, and then `then`, which may replace its error."""

    kind: StepKind
    run: Callable[[], Any]
    reply: Reply | None = None
    then: Callable[[BaseException | None], BaseException | None] | None = None


class Arrival(Enum):
    """Holds a spot until its first turn."""

    PENDING = "pending"


class MovePause(NamedTuple):
    """Holds a durable spot from its capture until that move has ended."""

    move: int
