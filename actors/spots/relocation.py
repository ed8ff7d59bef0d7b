"""How a spot arrives at a host and leaves it: start, capture, restore, commit and abort."""

from collections.abc import Mapping
from typing import Any

import attrs

from ...messages import (
    ActorStopped,
    InvalidValue,
    RelocationError,
    SpotExists,
    SpotMoved,
    SpotState,
    TickwrightError,
    TimersRedefined,
    TimerState,
)
from ...messages.state import check_timer, check_version, state_json
from ..runtime.waiting.waits import Reply
from . import side_tasks, suspension
from .capture import capture_timers, reconcile, resume_timers
from .spot import Spot
from .steps import Step, StepKind
from .turns import HostedSpots, SpotCell

_BY_STORE = "spot {!r} is durable, and must keep one owner: move it with RelocateSpot"


def check_start(host: HostedSpots, id: str, spot: Spot) -> None:
    if id in host.spots:
        raise SpotExists(f"spot {id!r} is already here")
    if hasattr(spot, "_cell"):
        raise InvalidValue(f"this {type(spot).__name__} was already started: make another")


def rebuild(host: HostedSpots, state: SpotState, *, redefine: bool) -> tuple[Spot, SpotState]:
    """For `RestoreSpot`: the spot, and its state with the timers that it is to have."""
    check_version(state.version)
    if state.epoch:
        raise RelocationError(_BY_STORE.format(state.id))
    if state.id in host.spots:
        raise RelocationError(f"id {state.id!r} is taken: that spot is already here")
    spot: Spot = host.types.decode(state, keep_unknown=redefine)
    for timer in state.timers:
        check_timer(timer)
    timers, changes = reconcile(type(spot), state.timers, redefine=redefine)
    if changes:
        host.context.emit(TimersRedefined(state.id, tuple(changes)))
    return spot, attrs.evolve(state, timers=tuple(timers))


def arrive(
    host: HostedSpots, id: str, spot: Spot, state: SpotState | None, reply: Reply | None
) -> None:
    """Run a spot that is not durable. Without a `state` it is new."""

    def then(error: BaseException | None) -> BaseException | None:
        if error is None:
            return None
        cell.discard(cell.gone())
        return error if state is None else refusal_of(id, error)

    cell = host.spots[id] = SpotCell(host, id, spot)
    resume_timers(cell, state.timers if state else ())
    if state is None:
        cell.begin(Step(StepKind.ON_START, spot.on_start, reply, then))
    else:
        side_tasks.report_lost(cell, state.tasks)
        cell.begin(Step(StepKind.ON_RESUME, spot.on_resume, reply, then))


def refusal_of(id: str, error: BaseException) -> RelocationError:
    refusal = RelocationError(f"on_resume of spot {id!r} raised {error!r}")
    refusal.__cause__ = error
    return refusal


def snapshot(cell: SpotCell) -> SpotState:
    """Call it between turns."""
    fields = cell.host.types.encode(cell.spot)
    timers = tuple(TimerState(**timer) for timer in capture_timers(cell))
    name, version = cell.host.types.type_of(cell.spot)
    tasks = tuple(task.name for task in cell.tasks)
    return SpotState(
        cell.id, name, fields, timers, epoch=cell.epoch, spot_version=version, tasks=tasks
    )


def snapshot_json(cell: SpotCell, fields: Mapping[str, Any]) -> str:
    """`snapshot(cell).to_json()`, at half the cost."""
    types, name, tasks = cell.host.types, cell.spot.spot_type, [task.name for task in cell.tasks]
    return state_json(
        cell.id, name, fields, capture_timers(cell), cell.epoch, types.versions[name], tasks
    )


def capture(cell: SpotCell, reply: Reply | None) -> None:
    if cell.closing or cell.capture or cell.holder:
        why = "stopping" if cell.closing else "already captured: commit or abort that first"
        raise RelocationError(f"spot {cell.id!r} is {why}")

    def then(error: BaseException | None) -> BaseException | None:
        # If the asker has given up, nobody has the state, and nobody would commit or abort.
        taken = error is None and not (reply and reply.done)
        cell.holding = taken or bool(cell.holder)
        if not cell.holding:
            suspension.resume(cell)
        if not taken and cell.capture is step:
            cell.capture = None
        return error

    step = cell.capture = Step(StepKind.CAPTURE, lambda: snapshot(cell), reply, then)
    try:
        cell.step(Step(StepKind.CAPTURE, lambda: suspension.suspend(cell)), step, hold=True)
    except TickwrightError:
        cell.capture = None
        raise


def commit(cell: SpotCell, reply: Reply | None) -> None:
    def leave() -> list[Any]:
        _check_captured(cell, cell.holding)
        held = cell.dispose()
        for _, waiting in held:
            if waiting:
                waiting.fail(SpotMoved(f"spot {cell.id!r} has moved"))
        if reply is None:  # told, not asked, so nobody takes the mail over
            for message, _ in held:
                cell.dead_letter(message, None, SpotMoved(f"spot {cell.id!r} has moved"))
        return [message for message, _ in held]

    if cell.durable:
        raise RelocationError(_BY_STORE.format(cell.id))
    _check_captured(cell, cell.capture)
    cell.step(Step(StepKind.COMMIT, leave, reply))


def abort(cell: SpotCell, reply: Reply | None) -> None:
    def stay() -> None:
        _check_captured(cell, cell.holding)
        go_on(cell)

    _check_captured(cell, cell.capture)
    cell.step(Step(StepKind.ABORT, stay, reply))
    cell.capture = None  # now, so that the sender's next command finds it so


def go_on(cell: SpotCell) -> None:
    """End a pause in place. Call it between turns."""
    for timer in list(cell.timers.values()):
        if timer.rule.period_ms and timer.rule.overrun == "delay_next" and not timer.stopped:
            cell.put_timer(timer.a_period_from_now())
    cell.holding, cell.holder = False, None
    suspension.resume(cell)


def _check_captured(cell: SpotCell, captured: object) -> None:
    if not captured or cell.holder:
        raise RelocationError(f"spot {cell.id!r} is not captured: send CaptureSpot first")


def give_up(cell: SpotCell, reply: Reply) -> None:
    """Drop a captured spot, because its host is stopping."""
    stopped = ActorStopped(f"the host stopped while spot {cell.id!r} was captured")
    cell.step(Step(StepKind.DISCARD, lambda: cell.discard(stopped), reply))
