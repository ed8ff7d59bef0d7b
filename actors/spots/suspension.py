"""What a spot does before it is captured, and after a capture that has come to nothing."""

import inspect

from . import side_tasks
from .spot import declared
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
        then = (Step(StepKind.ON_SUSPEND, getattr(cell.spot, StepKind.ON_SUSPEND)), *then)
    cell.take_next(*(task.report for task in cell.tasks if task.report), *then)


def resume(cell: SpotCell) -> None:
    """Call it in a step."""
    cell.suspending = False
    if cell.suspended:
        cell.suspended = False
        cell.take_next(Step(StepKind.ON_RESUME, cell.spot.on_resume))


def _has_on_suspend(cell: SpotCell) -> bool:
    """A spot may have used that name for a timer."""
    kind, name = type(cell.spot), StepKind.ON_SUSPEND.value
    return (
        inspect.isfunction(getattr(kind, name, None))
        and name not in declared(kind)
        and all(timer.rule.handler != name for timer in list(cell.timers.values()))
    )
