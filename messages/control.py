"""The messages that every actor understands, and the runtime's reports."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs

from . import checks
from .questions import Question


@attrs.frozen
class Tick:
    """Do one pass of periodic work. The runtime fills in `now` as it hands the tick over."""

    now: datetime | None = None

    def __attrs_post_init__(self) -> None:
        if self.now is not None:
            checks.instant("now", self.now)


@attrs.frozen
class Pause(Question[None]):
    """Stop periodic work. Mail is still handled."""


@attrs.frozen
class Resume(Question[None]):
    """Start periodic work again."""


def _interval(value: checks.Duration) -> float:
    return checks.seconds("interval", value)


def _deadline(value: checks.Duration) -> float:
    return checks.seconds("timeout", value, zero=True)


@attrs.frozen
class SetInterval(Question[None]):
    """Tick at this pace, counted from now."""

    interval: float = attrs.field(converter=_interval)


@attrs.frozen
class GetStats(Question["ActorStats"]):
    """Answered with `ActorStats` at once, even while the actor is busy."""


@attrs.frozen
class Shutdown(Question["StopReport"]):
    """Close the mailbox, finish its mail within `timeout`, and stop. Answered with `StopReport`."""

    timeout: float = attrs.field(default=10.0, converter=_deadline)


@attrs.frozen
class StopReport:
    """`abandoned` names what was still running or waiting at the deadline."""

    abandoned: tuple[str, ...] = ()


@attrs.frozen
class ActorStats:
    """One actor at one moment. `details` are the actor's own figures.

    `state` is "starting", "running", "restarting", "stopping", "stopped" or "failed".
    """

    name: str
    node: str
    state: str
    paused: bool
    interval: float | None
    mailbox_depth: int
    mailbox_size: int
    handled: int
    ticks: int
    dead_letters: int
    restarts: int
    last_error: str | None
    details: Mapping[str, Any]


@attrs.frozen
class Health:
    """`status` is "ok", "degraded" (it may mend itself), "failed" or "stopped"."""

    status: str
    problems: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether `status` is "ok"."""
        return self.status == "ok"


@attrs.frozen
class Terminated:
    """An actor that this one watches has ended for good. `reason` is "stopped" or "failed"."""

    name: str
    reason: str
