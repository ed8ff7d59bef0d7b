"""The subcommands of `tickwright backlog` for single tasks."""

import json as jsonlib
import shlex
from typing import Annotated, Any

import typer

from ..actors import ActorSystem
from ..messages import InvalidValue, TaskInfo, TaskNotFound, TaskPage
from .common import (
    DEFAULT_STORE,
    Headers,
    Json,
    Store,
    Tenant,
    console,
    duration,
    headers_of,
    json_of,
    plain,
    print_json,
    report,
    say,
    table,
)
from .known_queues import warn_if_unknown, with_queue

_PAGES = 100  # that `list` reads to fill its own


def publish(
    queue: str,
    key: str,
    store: Store = DEFAULT_STORE,
    payload: Annotated[str, typer.Option(help="JSON.")] = "null",
    header: Headers = None,
    tenant: str = "",
    priority: int = 0,
    json: Json = False,
) -> None:
    """Add a task, and print its id."""
    content, headers = json_of("--payload", payload), headers_of(header)
    with ActorSystem(store) as system:
        warn_if_unknown(system, queue)
        id = system.backlog.publish(
            queue, key, content, tenant=tenant, priority=priority, headers=headers
        )
    report(json, {"id": id}, id)


def list_tasks(
    queue: str,
    store: Store = DEFAULT_STORE,
    state: Annotated[
        str | None, typer.Option(help="waiting, running, retrying, done, dead or cancelled.")
    ] = None,
    tenant: Tenant = None,
    key: Annotated[str | None, typer.Option(help="Only this key's.")] = None,
    after: Annotated[str | None, typer.Option(help="Where the page before has ended.")] = None,
    limit: int = 50,
    json: Json = False,
) -> None:
    """List a queue's tasks."""
    found: list[TaskInfo] = []
    which: dict[str, Any] = {"state": state, "tenant": tenant, "key": key}
    with with_queue(store, queue) as system:
        for _ in range(_PAGES):
            page = system.backlog.list(queue, **which, after=after, limit=limit - len(found))
            found, after = [*found, *page], page.next
            if after is None or len(found) == limit:
                break
    if json:
        return print_json(TaskPage(tuple(found), after))
    rows = (
        (
            t.id,
            f"{t.tenant}/{t.key}" if t.tenant else t.key,
            t.kind,
            t.state,
            t.attempts,
            t.due_at,
            _brief(t),
        )
        for t in found
    )
    columns = ["Id", "Key", "Kind", "State", ">Attempts", "Due", "Result, error or progress"]
    shown = table("", columns, rows)
    shown.columns[0].no_wrap = True
    console().print(shown)
    if after is not None:
        say(f"There may be more: add --after {shlex.quote(after)}")


def get(
    queue: str,
    key: str,
    id: str,
    store: Store = DEFAULT_STORE,
    tenant: str = "",
    json: Json = False,
) -> None:
    """Show one task."""
    with with_queue(store, queue) as system:
        task = system.backlog.get(queue, key, id, tenant=tenant)
    if task is None:
        raise TaskNotFound(f"key {key!r} of queue {queue!r} has no task {id!r}")
    show_task(task, json)


def wait(
    queue: str,
    key: str,
    id: str,
    store: Store = DEFAULT_STORE,
    tenant: str = "",
    timeout: Annotated[str, typer.Option(help="Like 30s or 5m.")] = "30s",
    json: Json = False,
) -> None:
    """Wait until a task has ended, and show it. It exits with 1 unless the task is done."""
    with with_queue(store, queue) as system:
        task = system.backlog.wait(
            queue, key, id, tenant=tenant, timeout=duration("--timeout", timeout)
        )
    show_task(task, json)
    raise typer.Exit(task.state != "done")


def cancel(
    queue: str,
    key: str,
    id: str,
    store: Store = DEFAULT_STORE,
    tenant: str = "",
    json: Json = False,
) -> None:
    """Cancel a task that waits or runs."""
    with with_queue(store, queue) as system:
        if not system.backlog.cancel(queue, key, id, tenant=tenant):
            raise InvalidValue(f"key {key!r} of queue {queue!r} has no unfinished task {id!r}")
    report(json, {"cancelled": True}, "Cancelled.")


def as_text(value: object) -> str | None:
    return None if value is None else jsonlib.dumps(value, default=plain, ensure_ascii=False)


def _brief(task: TaskInfo) -> str:
    return (as_text(task.result) or task.error or as_text(task.progress) or "")[:200]


def show_task(task: TaskInfo, json: bool) -> None:
    if json:
        return print_json(task)
    rows = [
        (name, getattr(task, name))
        for name in ("id", "tenant", "key", "kind", "state", "attempts", "due_at", "error")
    ]
    rows += (
        (name, as_text(getattr(task, name)))
        for name in ("payload", "headers", "progress", "result")
    )
    rows += (("unread signal", f"{it.name}: {as_text(it.value)}") for it in task.signals)
    console().print(
        table("", ["Field", "Value"], (row for row in rows if row[1] not in (None, "", "{}")))
    )
    for line in (task.traceback or "").splitlines():
        say(line, "dim")
