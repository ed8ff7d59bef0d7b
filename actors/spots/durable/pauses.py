"""The turns in which a durable spot is paused and captured, for a move or a sleep."""

from ....messages import RelocationError
from .. import suspension
from ..capture import rests_of
from ..relocation import go_on
from ..steps import MovePause, Step, StepKind
from ..turns import SpotCell
from .signals import Captured, CaptureFailed, Move
from .spot import DurableSpot

WAKE_EARLY = 50_000_000  # before its timer, so that the tick is on time


def next_tick(cell: SpotCell) -> int | None:
    return min((it.due for it in list(cell.timers.values()) if not it.stopped), default=None)


def capture(spot: DurableSpot, move: Move) -> None:
    cell = spot.cell

    def begin() -> None:
        if why := _objection(spot, move):
            spot.holder.report(spot, CaptureFailed(move.number, why), None)
        elif suspension.needs_suspending(cell):
            _pause(cell, move)
            suspension.suspend(cell, Step(StepKind.CAPTURE, lambda: _take_state(spot, move)))
        else:
            _take_state(spot, move)

    cell.try_step(Step(StepKind.CAPTURE, begin), after_own_mail=True)


def recapture(spot: DurableSpot, move: Move) -> None:
    def again() -> None:
        if spot.awaits_store and spot.cell.holder == MovePause(move.number):
            _take_state(spot, move)

    spot.cell.try_step(Step(StepKind.CAPTURE, again))


def resume(cell: SpotCell, move_number: int) -> None:
    cell.try_step(
        Step(StepKind.ABORT, lambda: cell.holder == MovePause(move_number) and go_on(cell))
    )


def _objection(spot: DurableSpot, move: Move) -> str | None:
    cell = spot.cell
    if move.idle_since is None:
        return "it is stopping" if cell.closing and move.target else None
    is_busy = cell.has_waiting_turns or cell.closing or cell.holding
    return "it has had a turn" if is_busy or cell.finished > move.idle_since else None


def _pause(cell: SpotCell, move: Move) -> None:
    cell.holding, cell.holder, cell.capture = True, MovePause(move.number), None


def _take_state(spot: DurableSpot, move: Move) -> None:
    cell, sleeps = spot.cell, move.idle_since is not None
    spot.awaits_store = True
    if spot.has_unconfirmed_broadcasts:  # once it has left, the store would take none of them
        _pause(cell, move)
        return spot.confirm(lambda _: recapture(spot, move))
    if sleeps and spot.has_parcels:  # of `on_suspend`; asleep, it delivers none
        return _pause(cell, move)
    spot.awaits_store = False
    try:
        checkpoint = spot.checkpoint(rests_of(cell) if sleeps else None)
    except RelocationError as error:
        return spot.holder.report(spot, CaptureFailed(move.number, str(error)), None)
    if sleeps and (due := next_tick(cell)) is not None:
        checkpoint = checkpoint._replace(wake_at=due - WAKE_EARLY)
    _pause(cell, move)
    spot.changed, spot.saved_digest = False, None
    now = cell.host.clock.monotonic_ns()
    spot.holder.report(spot, Captured(move.number, checkpoint, now), None)
