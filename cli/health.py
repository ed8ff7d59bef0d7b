"""`tickwright health`."""

import typer

from ..actors import ActorSystem, Outbox
from ..messages import Health
from .common import DEFAULT_STORE, Json, Store, print_json, say
from .outbox import Database, outbox_of


def health(
    context: typer.Context,
    store: Store = DEFAULT_STORE,
    database: Database = None,
    json: Json = False,
) -> None:
    """Name each problem of the store, the nodes and the outbox. It exits with 1 if there is any."""
    found = _look(store, outbox_of(context, database))
    if json:
        print_json(found)
    else:
        say(found.status, "green" if found.ok else "bold red")
        for problem in found.problems:
            say(f"  {problem}")
    raise typer.Exit(not found.ok)


def _look(store: str, outbox: Outbox | None) -> Health:
    with ActorSystem(store, create=False, outbox=outbox) as system:
        nodes = system.nodes.list()
        problems = [str(it) for it in system.problems() if it.severity != "notice"]
    has_failed = any(node.health.status == "failed" for node in nodes)
    return Health("failed" if has_failed else "degraded" if problems else "ok", tuple(problems))
