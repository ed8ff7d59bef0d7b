"""`tickwright timers`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from ..actors import ActorSystem
from ..messages import InvalidValue, Timer, WaitingTimer
from .common import (
    DEFAULT_STORE,
    Headers,
    Json,
    Store,
    Tenant,
    console,
    duration,
    existing,
    headers_of,
    json_of,
    print_json,
    report,
    say,
    span,
    table,
)
from .known_queues import warn_if_unknown

app = typer.Typer(help="Durable timers.", no_args_is_help=True)


@app.command("list")
def list_timers(
    queue: Annotated[str | None, typer.Argument()] = None,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    limit: int = 50,
    json: Json = False,
) -> None:
    """List waiting timers, soonest first."""
    with existing(store) as system:
        if queue is not None:
            warn_if_unknown(system, queue)
        page = system.timers.list(queue, tenant=tenant, limit=limit)
    if json:
        return print_json(page.timers)
    rows = (
        (t.due_at, t.queue, t.tenant, t.key, _name_of(t), t.cron or (t.every and span(t.every)))
        for t in page
    )
    console().print(table("", ["Due", "Queue", "Tenant", "Key", "Name", "Repeats"], rows))
    if page.next:
        say("There are more: raise --limit.")


def _name_of(timer: WaitingTimer) -> str | None:
    """A delayed task's timer has a name of our making, which says less than its function."""
    return timer.function if timer.ref_id else timer.name


@app.command("set")
def set_timer(
    queue: str,
    key: str,
    store: Store = DEFAULT_STORE,
    delay: Annotated[str | None, typer.Option(help="Like 30s, 5m or 30d.")] = None,
    at: Annotated[str | None, typer.Option(help="Like 2030-01-31T09:00Z.")] = None,
    every: str | None = None,
    cron: str | None = None,
    tz: str | None = None,
    max_wait: str | None = None,
    name: str = "timer",
    tenant: str = "",
    payload: Annotated[str, typer.Option(help="JSON.")] = "null",
    priority: int = 0,
    header: Headers = None,
    if_exists: Annotated[str, typer.Option(help="replace, keep, earlier or update.")] = "replace",
    json: Json = False,
) -> None:
    """Set a timer, or replace it."""
    content, instant = json_of("--payload", payload), None if at is None else _instant("--at", at)
    choice: Any = if_exists
    with ActorSystem(store) as system:
        warn_if_unknown(system, queue)
        system.timers.set(
            queue,
            key,
            delay=None if delay is None else duration("--delay", delay),
            at=instant,
            every=None if every is None else duration("--every", every),
            cron=cron,
            tz=tz,
            max_wait=None if max_wait is None else duration("--max-wait", max_wait),
            name=name,
            tenant=tenant,
            payload=content,
            priority=priority,
            headers=headers_of(header),
            if_exists=choice,
        )
        timer = system.timers.get(queue, key, name=name, tenant=tenant)
    when = f"Due at {timer.due_at.astimezone():%Y-%m-%d %H:%M:%S %Z}." if timer else "It has fired."
    report(json, timer, when)


@app.command()
def cancel(
    queue: str,
    key: str,
    store: Store = DEFAULT_STORE,
    name: str = "timer",
    tenant: str = "",
    json: Json = False,
) -> None:
    """Cancel a waiting timer."""
    with existing(store) as system:
        if not system.timers.cancel(queue, key, name=name, tenant=tenant):
            raise InvalidValue(f"no timer named {name!r} waits for key {key!r} of queue {queue!r}")
    report(json, {"cancelled": True}, "Cancelled.")


@app.command()
def declare(
    group: str,
    file: Annotated[
        Path, typer.Argument(help="A JSON list of objects, with the arguments of `set`.")
    ],
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Make a group's timers exactly those of a file."""
    listed: Any = json_of(str(file), file.read_bytes())
    if not isinstance(listed, list):
        raise InvalidValue(f"{file} must hold a list of timers")
    timers = [
        _timer(f"timer {number} of {file}", fields)
        for number, fields in enumerate(cast("list[Any]", listed), 1)
    ]
    with ActorSystem(store) as system:
        system.timers.declare(group, timers)
    report(json, {"declared": len(timers)}, f"{len(timers):,} declared.")


def _timer(where: str, fields: Any) -> Timer:
    """Its durations may be seconds, or read as in the options."""
    try:
        for name in ("delay", "every", "max_wait", "at"):
            if isinstance(text := fields.get(name), str):
                fields[name] = (_instant if name == "at" else duration)(f"{name} of {where}", text)
        return Timer(**fields)
    except (AttributeError, TypeError) as error:
        raise InvalidValue(
            f"{where} must be an object with the arguments of set: {error}"
        ) from None


def _instant(option: str, text: str) -> datetime:
    try:
        instant = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidValue(f"{option} must read like 2030-01-31T09:00Z, not {text!r}") from None
    if instant.tzinfo is None:
        raise InvalidValue(
            f"{option} needs a time zone: write {instant.isoformat()}Z for UTC, "
            f"or with its offset, like {instant.isoformat()}+02:00"
        )
    return instant
