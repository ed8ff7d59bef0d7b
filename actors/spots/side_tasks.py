"""The coroutines that a spot runs beside its turns."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol

import attrs

from ...messages import SpotMoved, TaskFinished, Work
from ..runtime.execution.coroutines import Running
from ..runtime.waiting.waits import Answered
from .services import HostServices
from .steps import Step, StepKind

_CANCEL_PATIENCE = 1.0  # seconds, for all of a spot's tasks to end
_CLOCK_PATIENCE = 0.25  # real seconds for which `ManualClock.advance` waits for a new one


@attrs.define(eq=False)
class SideTask:
    """It stays among its spot's `tasks` until the spot has been told how it ended."""

    spot: str
    name: str
    running: Running | None = None
    is_cut_short: bool = False
    report: Step | None = None  # once it has an outcome of its own

    def __str__(self) -> str:
        return f"spot {self.spot!r}: task {self.name!r}"


class TaskOwner(Protocol):
    id: str
    tasks: tuple[SideTask, ...]
    suspending: bool

    @property
    def host(self) -> HostServices: ...
    @property
    def spot(self) -> Any: ...
    def enqueue(self, step: Step) -> None: ...
    def call(self, handler: Callable[..., Any], *args: Any) -> Any: ...


def start(cell: TaskOwner, coroutine: Coroutine[Any, Any, Any], name: str) -> None:
    """Call it within a turn."""
    task, host = SideTask(cell.id, name), cell.host
    cell.tasks += (task,)
    if cell.suspending:  # it would be cancelled at once
        coroutine.close()
        return cell.enqueue(_report(cell, task, None, _cut_short(task)))
    run = coroutine
    if host.middleware:
        work = Work("spot", cell.id, headers=host.middleware.headers())
        run = host.middleware.awaiting(work, lambda: coroutine)

    def done(result: Any, error: BaseException | None) -> None:
        coroutine.close()  # in case it never started
        if task.is_cut_short and isinstance(error, asyncio.CancelledError):
            cell.enqueue(_report(cell, task, None, _cut_short(task)))
        else:
            task.report = _report(cell, task, result, error)
            cell.enqueue(task.report)

    task.running = host.context.run_async(task, run, done)
    host.context.coroutines.let_clock_go_on(task.running, _CLOCK_PATIENCE)


def cancel(cell: TaskOwner, *, wait: bool) -> None:
    for task in cell.tasks:
        task.is_cut_short = True
        if task.running:
            task.running.cancel()
    deadline = time.monotonic() + _CANCEL_PATIENCE
    for task in cell.tasks if wait else ():
        if task.running:
            Answered(task.running.ended, deadline - time.monotonic()).block()


def report_lost(cell: TaskOwner, names: Iterable[str]) -> None:
    """For a spot that arrives: those that it had when it was saved."""
    cell.tasks = tuple(SideTask(cell.id, name) for name in names)
    for task in cell.tasks:
        cell.enqueue(_report(cell, task, None, _cut_short(task)))


def _report(cell: TaskOwner, task: SideTask, result: Any, error: BaseException | None) -> Step:
    def tell() -> Any:
        if task not in cell.tasks:  # it was told out of turn, before a capture
            return None
        cell.tasks, task.report = tuple(other for other in cell.tasks if other is not task), None
        return cell.call(cell.spot.on_message, TaskFinished(task.name, result, error))

    return Step(StepKind.ON_MESSAGE, tell)


def _cut_short(task: SideTask) -> SpotMoved:
    return SpotMoved(f"task {task.name!r} was cut short by a move or a crash")
