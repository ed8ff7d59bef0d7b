"""`tickwright backlog`, and its subcommands for dead letters."""

from typing import Annotated

import typer

from ..messages import InvalidValue
from . import queues, tasks
from .common import DEFAULT_STORE, Json, Store, Tenant, console, existing, print_json, report, table

Ids = Annotated[list[str] | None, typer.Argument(help="As `backlog dead` shows them.")]
All = Annotated[bool, typer.Option("--all", help="All of the queue's dead letters.")]

app = typer.Typer(help="Queues, their tasks and their dead letters.", no_args_is_help=True)
for command in (queues.configure, queues.settings, queues.pause, queues.resume, queues.history):
    app.command()(command)
app.command("list")(tasks.list_tasks)
for command in (tasks.publish, tasks.get, tasks.wait, tasks.cancel):
    app.command()(command)


@app.command()
def dead(
    queue: str,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    limit: int = 50,
    json: Json = False,
) -> None:
    """List a queue's dead letters, oldest first."""
    with existing(store) as system:
        found = system.backlog.dead(queue, tenant=tenant, limit=limit)
    rows = (
        (t.id, f"{t.tenant}/{t.key}" if t.tenant else t.key, t.died_at, t.error[:200])
        for t in found
    )
    shown = table("", ["Id", "Key", "Died", "Error"], rows)
    shown.columns[0].no_wrap = True
    print_json(found) if json else console().print(shown)


@app.command()
def retry(
    queue: str,
    ids: Ids = None,
    everything: All = False,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Put dead letters back behind their keys."""
    with existing(store) as system:
        count = _some(system.backlog.retry(queue, _chosen(ids, everything)), ids)
    report(json, {"retried": count}, f"{count:,} retried.")


@app.command()
def discard(
    queue: str,
    ids: Ids = None,
    everything: All = False,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Delete dead letters."""
    with existing(store) as system:
        count = _some(system.backlog.discard(queue, _chosen(ids, everything)), ids)
    report(json, {"discarded": count}, f"{count:,} discarded.")


def _chosen(ids: list[str] | None, everything: bool) -> list[str] | None:
    if bool(ids) == everything:
        raise InvalidValue("give the ids of dead letters, or --all")
    return ids or None


def _some(count: int, ids: list[str] | None) -> int:
    if count < len(set(ids or ())):
        raise InvalidValue(f"only {count} of those ids were among the queue's dead letters")
    return count
