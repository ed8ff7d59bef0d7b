"""`tickwright task`: a function task, by the id of its ref."""

from typing import Annotated

import typer

from ..actors import TaskRef
from ..messages import InvalidValue, TaskFailed, TaskInfo, TaskNotFound
from .common import DEFAULT_STORE, Json, Store, duration, existing, report
from .tasks import show_task

app = typer.Typer(no_args_is_help=True, help="Look at, wait for or cancel a function task.")

Id = Annotated[str, typer.Argument(help="A ref's id. With --queue, the id given to enqueue.")]
Queue = Annotated[str | None, typer.Option(help="For an id that was given to enqueue.")]


@app.command()
def get(
    id: Id, store: Store = DEFAULT_STORE, queue: Queue = None, tenant: str = "", json: Json = False
) -> None:
    """Show a task."""
    with existing(store) as system:
        show_task(_found(system.task(id, queue=queue, tenant=tenant), id), json)


@app.command()
def wait(
    id: Id,
    store: Store = DEFAULT_STORE,
    queue: Queue = None,
    tenant: str = "",
    timeout: Annotated[str, typer.Option(help="Like 30s or 5m.")] = "30s",
    json: Json = False,
) -> None:
    """Wait until a task has ended, and show it. It exits with 1 unless the task is done."""
    with existing(store) as system:
        ref = system.task(id, queue=queue, tenant=tenant)
        try:
            ref.result(timeout=duration("--timeout", timeout))
            task = _found(ref, id)
        except TaskFailed as failure:
            task = failure.info or _found(ref, id)
    show_task(task, json)
    raise typer.Exit(task.state != "done")


@app.command()
def cancel(
    id: Id, store: Store = DEFAULT_STORE, queue: Queue = None, tenant: str = "", json: Json = False
) -> None:
    """Cancel a task that waits or runs."""
    with existing(store) as system:
        if not (ref := system.task(id, queue=queue, tenant=tenant)).cancel():
            raise InvalidValue(f"task {id!r} is {_found(ref, id).state} already")
    report(json, {"cancelled": True}, "Cancelled.")


def _found(ref: TaskRef[object], id: str) -> TaskInfo:
    if (task := ref.info()) is None:
        raise TaskNotFound(f"there is no task {id!r}, or it is no longer kept")
    return task
