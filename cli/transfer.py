"""`tickwright export` and `tickwright import`."""

from pathlib import Path
from typing import Annotated

import typer

from ..actors import ActorSystem
from .common import DEFAULT_STORE, Json, Store, existing, report, say


def export(file: Path, store: Store = DEFAULT_STORE, json: Json = False) -> None:
    """Write the store's timers, entries and spots to a file, as JSON Lines."""
    with existing(store) as system:
        if nodes := system.nodes.list():
            names = ", ".join(node.name for node in nodes)
            say(f"Nodes are running ({names}), so this is no snapshot.", "yellow", errors=True)
        counts = system.transfer.export(file)
    report(json, counts, f"Exported {_listed(counts)}.")


def load(
    file: Path,
    replace: Annotated[
        bool, typer.Option("--replace", help="Let the file win over what the store has.")
    ] = False,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Add the content of an export to the store. If any line is wrong, nothing is added."""
    with ActorSystem(store) as system:
        counts = system.transfer.load(file, replace=replace)
    report(json, counts, f"Imported {_listed(counts)}.")


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{kind}: {count:,}" for kind, count in counts.items()) or "nothing"
