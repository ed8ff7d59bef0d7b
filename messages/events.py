"""What `ActorSystem.subscribe` delivers. Each event is also logged, at its `log_level`."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs


@attrs.frozen
class Event:
    """The base of all events."""

    log_level: ClassVar[int] = logging.INFO


@attrs.frozen
class DeadLetter(Event):
    """A message that will never be handled. The log leaves its content out."""

    log_level = logging.WARNING
    actor: str
    message: Any = attrs.field(repr=lambda message: f"<{type(message).__name__}>")
    reason: str


@attrs.frozen
class ActorFailed(Event):
    """A handler raised. Its supervisor decides what follows."""

    log_level = logging.ERROR
    actor: str
    error_type: str
    error: str


@attrs.frozen
class ActorRestarted(Event):
    """A new instance of an actor has started. `restarts` counts all that it has had."""

    actor: str
    restarts: int


@attrs.frozen
class ActorEnded(Event):
    """An actor is gone for good. `state` is "stopped" or "failed"."""

    log_level = logging.DEBUG
    actor: str
    state: str


@attrs.frozen
class Escalated(Event):
    """`child` spent its restart budget. At the top, `supervisor` is None and the child is ended."""

    log_level = logging.ERROR
    child: str
    supervisor: str | None


@attrs.frozen
class WorkAbandoned(Event):
    """A stop reached its deadline with this work unfinished."""

    log_level = logging.WARNING
    work: tuple[str, ...]


@attrs.frozen
class TimerHandlerFailed(Event):
    """The handler of a spot's timer raised. The timer goes on, unless it has `stop_on_error`."""

    log_level = logging.ERROR
    spot: str
    timer: str
    handler: str
    delivery_index: int
    scheduled_index: int
    error_type: str
    error: str


@attrs.frozen
class TimerStopped(Event):
    """A timer with `stop_on_error` ended, because its handler raised."""

    log_level = logging.WARNING
    spot: str
    timer: str


@attrs.frozen
class SpotHandlerFailed(Event):
    """`on_message` or a life-cycle method of a spot raised."""

    log_level = logging.ERROR
    spot: str
    handler: str
    error_type: str
    error: str


@attrs.frozen
class TimersRedefined(Event):
    """A spot was restored under declarations that differ from those it was captured with."""

    spot: str
    changes: tuple[str, ...]


@attrs.frozen
class BatchFailed(Event):
    """A backlog handler raised or ran out of time. `retry_in` is None after the last attempt."""

    log_level = logging.WARNING
    queue: str
    tenant: str
    key: str
    attempt: int
    error: str
    retry_in: float | None


@attrs.frozen
class TaskDead(Event):
    """An entry went to its queue's dead letters."""

    log_level = logging.ERROR
    queue: str
    tenant: str
    key: str
    error: str


@attrs.frozen
class LeaseLost(Event):
    """A batch's lease ran out or was revoked while this node held it."""

    log_level = logging.WARNING
    queue: str
    tenant: str
    key: str
    fence: int


@attrs.frozen
class StoreFailed(Event):
    """An actor's store calls began to fail. It backs off, and goes on by itself."""

    log_level = logging.WARNING
    actor: str
    error: str


@attrs.frozen
class StoreRecovered(Event):
    """An actor's store calls work again, after a `StoreFailed`."""

    actor: str


@attrs.frozen
class SpotRelocated(Event):
    """A durable spot has moved from this node. It was paused for `pause` seconds at most."""

    log_level = logging.DEBUG
    spot: str
    to: str
    pause: float


@attrs.frozen
class SpotsAdopted(Event):
    """This node took over spots that had no live owner."""

    spot_type: str
    count: int


@attrs.frozen
class SpotLost(Event):
    """Another node took over a spot of this one. Its turns since the checkpoint are void."""

    log_level = logging.WARNING
    spot: str
    epoch: int


@attrs.frozen
class SpotParked(Event):
    """This node can't decode a spot's checkpoint, and has left it intact for one that can."""

    log_level = logging.ERROR
    spot: str
    reason: str


@attrs.frozen
class CheckpointFailed(Event):
    """A durable spot holds something that can't be captured. It runs on, unsaved."""

    log_level = logging.ERROR
    spot: str
    reason: str


@attrs.frozen
class DashboardAction(Event):
    """Somebody has done something in the dashboard, such as "retry" or "pause".

    `target` says to what, and `count` to how many. `by` is the name that `authorize` gave, if any.
    """

    action: str
    target: Mapping[str, str] = attrs.field(hash=False)
    count: int
    by: str | None
