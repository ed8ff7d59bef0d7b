"""`tickwright demo`: real processes, and checks on what they recorded."""

import tempfile
from pathlib import Path

import typer

from . import kill, rooms
from .stage import Stage


def demo() -> None:
    """Run real processes, crash and kill them, and check that nothing was lost."""
    with tempfile.TemporaryDirectory(prefix="tickwright-demo-") as folder:
        stage = Stage(f"sqlite:///{Path(folder) / 'demo.db'}", Path(folder))
        with stage:
            rooms.show(stage)
            kill.show(stage)
    if stage.failures:
        raise typer.Exit(1)
