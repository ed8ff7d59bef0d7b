"""What a spot does before it is captured, and after a capture that has come to nothing."""

from . import side_tasks
from .spot import Spot
from .steps import Step, StepKind
from .turns import SpotCell


def needs_suspending(cell: SpotCell) -> bool:
    return bool(cell.tasks) or (not cell.suspended and _has_on_suspend(cell))


def suspend(cell: SpotCell, *then: Step) -> None:
    """Call it in a step. The next turns are the outcomes of its tasks, `on_suspend`, and `then`."""
    cell.suspending = True
    side_tasks.cancel(cell, wait=True)
    if not cell.suspended and _has_on_suspend(cell):
        cell.suspended = True
        then = (Step(StepKind.ON_SUSPEND, cell.spot.on_suspend), *then)
    cell.take_next(*(task.report for task in cell.tasks if task.report), *then)


def resume(cell: SpotCell) -> None:
    """Call it in a step."""
    cell.suspending = False
    if cell.suspended:
        cell.suspended = False
        cell.take_next(Step(StepKind.ON_RESUME, cell.spot.on_resume))


def _has_on_suspend(cell: SpotCell) -> bool:
    return type(cell.spot).on_suspend is not Spot.on_suspend
