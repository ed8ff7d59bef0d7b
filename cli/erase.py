"""`tickwright erase`."""

from typing import Annotated

import typer

from ..actors import ActorSystem
from .common import DEFAULT_STORE, Json, Store, report, safe
from .outbox import Database, outbox_of


def erase(
    context: typer.Context,
    tenant: str,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    store: Store = DEFAULT_STORE,
    database: Database = None,
    json: Json = False,
) -> None:
    """Remove a tenant's spots, timers, tasks and settings for good. It is safe to repeat."""
    with ActorSystem(store, create=False, outbox=outbox_of(context, database)) as system:
        if not yes:
            question = f"Erase all that tenant {safe(repr(tenant))} has? This can't be undone."
            typer.confirm(question, abort=True, err=True)
        counts = system.erase(tenant=tenant)
    report(json, counts, "Erased " + ", ".join(f"{it}: {n:,}" for it, n in counts.items()) + ".")
