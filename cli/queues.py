"""The subcommands of `tickwright backlog` that steer whole queues."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from ..messages import InvalidValue, QueueSettings
from .common import (
    DEFAULT_STORE,
    Json,
    Store,
    Tenant,
    console,
    duration,
    existing,
    print_json,
    say,
    span,
    table,
)
from .known_queues import warn_if_unknown, with_queue

Rate = Annotated[str | None, typer.Option(help="Tasks started, like 100/1s or 5/m; or none.")]
Keys = Annotated[str | None, typer.Option(help="Keys under lease at once; or none.")]


def configure(
    queue: str,
    store: Store = DEFAULT_STORE,
    rate: Rate = None,
    tenant_rate: Rate = None,
    running: Keys = None,
    tenant_running: Keys = None,
    fair: Annotated[bool | None, typer.Option(help="Tenants take turns.")] = None,
    keep_done: Annotated[str | None, typer.Option(help="Like 1h or 7d; or none.")] = None,
    on_dead: Annotated[
        str | None, typer.Option(help="hold: a dead letter holds its key. Or go_on.")
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(help="Set --rate and --running for this tenant alone.")
    ] = None,
    json: Json = False,
) -> None:
    """Change a queue's settings for all nodes. What isn't given stays."""
    given: dict[str, tuple[str | None, Callable[[str, str], Any]]] = {
        "rate": (rate, _rate),
        "tenant_rate": (tenant_rate, _rate),
        "running": (running, _count),
        "tenant_running": (tenant_running, _count),
        "keep_done": (keep_done, duration),
    }
    changes: dict[str, Any] = {"fair": fair, "on_dead": on_dead, "tenant": tenant}
    changes = {name: value for name, value in changes.items() if value is not None}
    for name, (text, read) in given.items():
        if text is not None:
            option = f"--{name.replace('_', '-')}"
            changes[name] = None if text.strip().lower() == "none" else read(option, text)
    with existing(store) as system:
        warn_if_unknown(system, queue)
        system.backlog.configure(queue, **changes)
        _show(queue, system.backlog.settings(queue), json)


def settings(
    queue: Annotated[str | None, typer.Argument()] = None,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Show a queue's settings and pauses, or those of all that have any."""
    with existing(store) as system:
        if queue is not None:
            warn_if_unknown(system, queue)
            return _show(queue, system.backlog.settings(queue), json)
        found = system.backlog.all_settings()
    print_json(found) if json else _print_settings(found)


def pause(
    queue: str,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    new: Annotated[bool, typer.Option("--new", help="Even if nobody knows the queue yet.")] = False,
    json: Json = False,
) -> None:
    """Start nothing more of a queue or a tenant, on any node. Publishing goes on."""
    with existing(store) if new else with_queue(store, queue) as system:
        system.backlog.pause(queue, tenant=tenant)
        _show(queue, system.backlog.settings(queue), json)


def resume(
    queue: str, store: Store = DEFAULT_STORE, tenant: Tenant = None, json: Json = False
) -> None:
    """Undo a pause."""
    with with_queue(store, queue) as system:
        system.backlog.resume(queue, tenant=tenant)
        _show(queue, system.backlog.settings(queue), json)


def history(
    queue: str,
    store: Store = DEFAULT_STORE,
    since: Annotated[str, typer.Option(help="How long ago, like 30m or 7d.")] = "1h",
    json: Json = False,
) -> None:
    """Show what happened in a queue, minute by minute."""
    ago = timedelta(seconds=min(duration("--since", since), 8 * 86400))
    with with_queue(store, queue) as system:
        minutes = system.backlog.history(queue, since=datetime.now(UTC) - ago)
    rows = ((m.at, m.published, m.done, m.failed, m.dead) for m in minutes)
    shown = table("", ["Minute", ">Published", ">Done", ">Failed", ">Dead"], rows)
    print_json(minutes) if json else console().print(shown)


def _count(option: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise InvalidValue(f"{option} must have a whole number, not {text[:40]!r}")
    return int(text[:30])


def _rate(option: str, text: str) -> tuple[int, float]:
    tasks, slash, period = text.partition("/")
    if not slash:
        raise InvalidValue(f"{option} must read like 100/1s or 5/m, not {text[:40]!r}")
    period = period.strip()
    return _count(option, tasks), duration(option, period if period[:1].isdigit() else f"1{period}")


def _show(queue: str, found: QueueSettings, json: bool) -> None:
    print_json(found) if json else _print_settings({queue: found})


def _print_settings(queues: dict[str, QueueSettings]) -> None:
    def rate(limit: tuple[int, float] | None) -> str | None:
        return limit and f"{limit[0]:,}/{limit[1]:g}s"

    rows = (
        (
            *(name, rate(s.rate), rate(s.tenant_rate), s.running, s.tenant_running),
            *("yes" if s.fair else "", span(s.keep_done) if s.keep_done else ""),
            ", ".join(["the queue"] * s.paused + [f"tenant {each!r}" for each in s.paused_tenants]),
        )
        for name, s in queues.items()
    )
    columns = ["Queue", "Rate", "A tenant's", ">Running", ">A tenant's", "Fair", "Keeps", "Paused"]
    console().print(table("", columns, rows))
    for name in (name for name, its in queues.items() if its.on_dead == "hold"):
        say(f"In {name!r}, a dead letter holds its key.")
    if own := [
        (name, tenant, rate(limits.rate), limits.running)
        for name, its in queues.items()
        for tenant, limits in its.tenant_limits.items()
    ]:
        console().print(table("", ["Queue", "Tenant", "Rate", ">Running"], own))
