"""Checking unchanged files beside a bare walk, and capturing them all."""

import os
import tempfile
import time
from pathlib import Path

from harness import median, rows, table

from tickwright.actors import ActorSystem, CaptureSweeper
from tickwright.messages import Pause, Tick
from tickwright.stores import Folder


def walk(folder):
    with os.scandir(folder) as entries:
        return sum(walk(e.path) if e.is_dir() else e.stat().st_size + 1 for e in entries)


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def sweep(count):
    """Seconds to capture all, and milliseconds to check them again and for the bare walk."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            (day := Path(folder, "in", str(number // 500))).mkdir(parents=True, exist_ok=True)
            (day / f"{number}.csv").touch()
        loaded = []
        with ActorSystem(f"sqlite:///{folder}/store.db") as system:
            source = Folder(f"{folder}/in", "**/*.csv", loaded.append, settle=0)
            (ref := system.spawn(CaptureSweeper(source, idle_after=0))).ask(Pause())
            capturing = timed(lambda: all(iter(lambda: ref.ask(Tick()).waiting, 0)))
            checks = [timed(lambda: ref.ask(Tick())) * 1000 for _ in range(5)]
            walks = [timed(lambda: walk(f"{folder}/in")) * 1000 for _ in range(5)]
        assert len(set(loaded)) == len(loaded) == walk(f"{folder}/in") == count
        return capturing, median(checks), median(walks)


def main():
    table("Measure", "2,000 files", "20,000 files")
    titles = ["Capturing them, s", "Checking them again, ms", "`scandir` and `stat` alone, ms"]
    rows(titles, (sweep, 2000), (sweep, 20_000))
