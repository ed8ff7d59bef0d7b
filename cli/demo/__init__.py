"""`tickwright demo`: real processes, and checks on what they recorded."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ...actors import ActorSystem
from ...messages import InvalidValue
from . import cluster, kill, rooms
from .stage import Stage


def demo(
    store: Annotated[
        str | None, typer.Option(help="A server's URL to run on, in place of a temporary file.")
    ] = None,
) -> None:
    """Run real processes, crash and kill them, and check that nothing was lost."""
    with tempfile.TemporaryDirectory(prefix="tickwright-demo-") as folder:
        url = store or f"sqlite:///{Path(folder) / 'demo.db'}"
        if not url.startswith("sqlite"):  # keys of its own, apart from any real work
            option = "schema" if "postgres" in url.partition("://")[0] else "prefix"
            url += f"{'&' if '?' in url else '?'}{option}={Path(folder).name}"
        with ActorSystem(url) as system:
            if store and url.startswith("sqlite") and (system.nodes.list() or system.spots.list()):
                raise InvalidValue("that store is in use: give the demo a file of its own")
            system.timers.stats()  # a store that can't be reached is best told of now
        with Stage(url, Path(folder)) as stage:
            rooms.show(stage)
            kill.show(stage)
            cluster.show(stage)
    if stage.failures:
        raise typer.Exit(1)
