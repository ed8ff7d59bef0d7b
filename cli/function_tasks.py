"""`tickwright task`: a function task, by the id of its ref."""

from typing import Annotated

import typer

from ..actors import TaskRef
from ..messages import InvalidValue, StepInfo, TaskFailed, TaskInfo, TaskNotFound
from .common import (
    DEFAULT_STORE,
    Json,
    Store,
    console,
    duration,
    existing,
    json_of,
    print_json,
    report,
    table,
)
from .tasks import as_text, show_task

app = typer.Typer(no_args_is_help=True, help="Look at and steer a function task or a workflow.")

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


@app.command()
def steps(
    id: Id, store: Store = DEFAULT_STORE, queue: Queue = None, tenant: str = "", json: Json = False
) -> None:
    """List a workflow's steps."""
    with existing(store) as system:
        found = system.task(id, queue=queue, tenant=tenant).steps()
    if json:
        return print_json(found)
    rows = ((it.name, it.kind, it.state, it.started_at, it.ended_at, _brief(it)) for it in found)
    console().print(table("", ["Step", "Kind", "State", "Started", "Ended", "Outcome"], rows))


@app.command()
def send(
    id: Id,
    name: str,
    value: Annotated[str, typer.Argument(help="JSON.")] = "null",
    signal_id: Annotated[str | None, typer.Option(help="A repeat with it adds nothing.")] = None,
    store: Store = DEFAULT_STORE,
    queue: Queue = None,
    tenant: str = "",
    json: Json = False,
) -> None:
    """Send a signal to a workflow."""
    with existing(store) as system:
        ref = system.task(id, queue=queue, tenant=tenant)
        if not ref.send(name, json_of("the value", value), id=signal_id):
            raise InvalidValue(f"task {id!r} is {_found(ref, id).state} already")
    report(json, {"sent": True}, "Sent.")


@app.command()
def retry(
    id: Id,
    start_over: Annotated[bool, typer.Option("--start-over", help="Run all steps again.")] = False,
    store: Store = DEFAULT_STORE,
    queue: Queue = None,
    tenant: str = "",
    json: Json = False,
) -> None:
    """Put a dead task back. A workflow goes on at the step that has failed."""
    with existing(store) as system:
        if not (ref := system.task(id, queue=queue, tenant=tenant)).retry(start_over=start_over):
            raise InvalidValue(f"task {id!r} is {_found(ref, id).state}, and not dead")
    report(json, {"retried": True}, "Retried.")


def _brief(step: StepInfo) -> str:
    if step.state == "waiting" and step.kind == "gather":
        return f"{step.children_ended:,} of {step.children:,} have ended"
    if step.state == "waiting":
        return f"until {step.due_at.astimezone():%Y-%m-%d %H:%M:%S}" if step.due_at else ""
    return (step.error or as_text(step.result) or "")[:200]


def _found(ref: TaskRef[object], id: str) -> TaskInfo:
    if (task := ref.info()) is None:
        raise TaskNotFound(f"there is no task {id!r}, or it is no longer kept")
    return task
