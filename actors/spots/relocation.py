"""How a spot arrives at a host and leaves it: start, capture, restore, commit and abort."""

from collections.abc import Sequence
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
from ...messages.state import check_version, state_json
from ..runtime.waits import Reply
from .capture import capture_timers, reconcile, resume_timers
from .site import Site
from .spot import Spot
from .turns import SpotCell, Step

_BY_STORE = "spot {!r} is durable, and must keep one owner: move it with RelocateSpot"


def start(site: Site, id: str, spot: Spot, reply: Reply | None, *, entry: bool = False) -> None:
    if id in site.spots:
        raise SpotExists(f"spot {id!r} is already here")
    if hasattr(spot, "_cell"):
        raise InvalidValue(f"this {type(spot).__name__} was already started: make another")
    if site.keeper and not entry:
        state = SpotState(id, spot.spot_type, site.types.encode(spot), ())
        site.keeper.arrivals.start(state, spot, reply, restored=False)
    else:
        _arrive(site, id, spot, (), "on_start", reply)


def restore(site: Site, state: SpotState, reply: Reply | None, *, redefine: bool) -> None:
    check_version(state.version)
    if state.epoch:
        raise RelocationError(_BY_STORE.format(state.id))
    if state.id in site.spots:
        raise RelocationError(f"id {state.id!r} is taken: that spot is already here")
    spot = site.types.decode(state.spot_type, state.fields, keep_unknown=redefine)
    timers, changes = reconcile(type(spot), state.timers, redefine=redefine)
    if changes:
        site.context.emit(TimersRedefined(state.id, tuple(changes)))
    if site.keeper:
        state = attrs.evolve(state, timers=tuple(timers))
        site.keeper.arrivals.start(state, spot, reply, restored=True)
    else:
        _arrive(site, state.id, spot, timers, "on_resume", reply)


def _arrive(
    site: Site, id: str, spot: Spot, timers: Sequence[TimerState], hook: str, reply: Reply | None
) -> None:
    def then(error: BaseException | None) -> BaseException | None:
        if error is None:
            return None
        cell.discard(cell.gone())
        return error if hook == "on_start" else refusal_of(id, error)

    cell = site.spots[id] = SpotCell(site, id, spot)
    resume_timers(cell, timers)
    cell.begin(Step(hook, getattr(spot, hook), reply, then))


def refusal_of(id: str, error: BaseException) -> RelocationError:
    refusal = RelocationError(f"on_resume of spot {id!r} raised {error!r}")
    refusal.__cause__ = error
    return refusal


def snapshot(cell: SpotCell) -> SpotState:
    """Call it between turns."""
    fields = cell.site.types.encode(cell.spot)
    timers = tuple(TimerState(**timer) for timer in capture_timers(cell))
    return SpotState(cell.id, cell.spot.spot_type, fields, timers, epoch=cell.epoch)


def snapshot_json(cell: SpotCell) -> str:
    """`snapshot(cell).to_json()`, at half the cost."""
    fields = cell.site.types.encode(cell.spot)
    return state_json(cell.id, cell.spot.spot_type, fields, capture_timers(cell), cell.epoch)


def capture(cell: SpotCell, reply: Reply | None) -> None:
    if cell.closing or cell.capture or cell.holder:
        why = "stopping" if cell.closing else "already captured: commit or abort that first"
        raise RelocationError(f"spot {cell.id!r} is {why}")

    def then(error: BaseException | None) -> BaseException | None:
        # If the asker has given up, nobody has the state, and nobody would commit or abort.
        taken = error is None and not (reply and reply.done)
        cell.holding = taken or bool(cell.holder)
        if not taken and cell.capture is step:
            cell.capture = None
        return error

    step = cell.capture = Step("capture", lambda: snapshot(cell), reply, then)
    try:
        cell.step(step, hold=True)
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

    if cell.tenure:
        raise RelocationError(_BY_STORE.format(cell.id))
    _check_captured(cell, cell.capture)
    cell.step(Step("commit", leave, reply))


def abort(cell: SpotCell, reply: Reply | None) -> None:
    def stay() -> None:
        _check_captured(cell, cell.holding)
        go_on(cell)

    _check_captured(cell, cell.capture)
    cell.step(Step("abort", stay, reply))
    cell.capture = None  # now, so that the sender's next command finds it so


def go_on(cell: SpotCell) -> None:
    """End a pause in place. Call it between turns."""
    for timer in list(cell.timers.values()):
        if timer.rule.period_ms and timer.rule.overrun == "delay_next" and not timer.stopped:
            cell.put_timer(timer.a_period_from_now())
    cell.holding, cell.holder = False, None


def _check_captured(cell: SpotCell, captured: object) -> None:
    if not captured or cell.holder:
        raise RelocationError(f"spot {cell.id!r} is not captured: send CaptureSpot first")


def give_up(cell: SpotCell, reply: Reply) -> None:
    """Drop a captured spot, because its host is stopping."""
    stopped = ActorStopped(f"the host stopped while spot {cell.id!r} was captured")
    cell.step(Step("stop", lambda: cell.discard(stopped), reply))
