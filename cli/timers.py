"""`tickwright timers`."""

import json as jsonlib
from datetime import datetime
from typing import Annotated

import typer

from ..actors import ActorSystem
from ..messages import InvalidValue
from .common import (
    DEFAULT_STORE,
    Json,
    Store,
    Tenant,
    console,
    duration,
    existing,
    print_json,
    report,
    say,
    span,
    table,
)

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
        page = system.timers.list(queue, tenant=tenant, limit=limit)
    if json:
        return print_json(page.timers)
    rows = (
        (t.due_at, t.queue, t.tenant, t.key, t.name, t.cron or (t.every and span(t.every)))
        for t in page
    )
    console().print(table("", ["Due", "Queue", "Tenant", "Key", "Name", "Repeats"], rows))
    if page.next:
        say("There are more: raise --limit.")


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
    json: Json = False,
) -> None:
    """Set a timer, or replace it."""
    try:
        content, instant = (
            jsonlib.loads(payload),
            None if at is None else datetime.fromisoformat(at),
        )
    except (jsonlib.JSONDecodeError, RecursionError) as error:
        raise InvalidValue(f"--payload is not JSON: {error}") from None
    except ValueError:
        raise InvalidValue(f"--at must read like 2030-01-31T09:00Z, not {at!r}") from None
    if instant is not None and instant.tzinfo is None:
        raise InvalidValue(
            f"--at needs a time zone: write {instant.isoformat()}Z for UTC, "
            f"or with its offset, like {instant.isoformat()}+02:00"
        )
    with ActorSystem(store) as system:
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
