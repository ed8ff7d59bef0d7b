"""Checking unchanged files beside a bare walk, and capturing them all."""

import os
import tempfile
import time
from pathlib import Path

from harness import figure, median, row, side_by_side, within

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
    runs = side_by_side((sweep, 50_000), (sweep, 5000))
    (all_of_them, check, bare), (tenth, _, _) = (zip(*side, strict=True) for side in runs)
    within("Checking 50,000 unchanged files", check, "`scandir` and `stat`", bare, 3, " ms")
    ratio, peer = median(all_of_them) / median(tenth), f"5,000: {figure(tenth, ' s')}"
    row(
        "Capturing them all",
        figure(all_of_them, " s"),
        peer,
        "about 10x",
        ratio < 13,
        f"{ratio:.1f}x",
    )
