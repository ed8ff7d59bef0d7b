"""`tickwright demo`: real processes, and checks on what they recorded."""

import tempfile
from pathlib import Path

import typer

from . import rooms
from .stage import Stage


def demo() -> None:
    """Run two processes, crash an actor, move ticking rooms, and check that nothing was lost."""
    with tempfile.TemporaryDirectory(prefix="tickwright-demo-") as folder:
        stage = Stage(f"sqlite:///{Path(folder) / 'demo.db'}", Path(folder))
        with stage:
            rooms.show(stage)
    if stage.failures:
        raise typer.Exit(1)
