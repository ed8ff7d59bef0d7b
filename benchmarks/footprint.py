"""What Tickwright costs a host that gives it no work."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import time

import attrs
from empty import KINDS, empty_store
from harness import resident_bytes, side_by_side, under, within

from tickwright.actors import (
    ActorSystem,
    BacklogWorker,
    CaptureSweeper,
    ShardScanner,
    Spot,
    SpotHost,
    TtlExpirer,
)
from tickwright.stores import Folder, Shape, SqliteTable

WINDOW = 30
IMPORT = """
import time
began = time.perf_counter()
import {modules}
print((time.perf_counter() - began) * 1000)
"""


@attrs.define
class Room(Spot):
    pass


def idle(kind):
    """Percent of a core, and kB of growth, with all five concerns on their default settings."""
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_store(kind) as store,
        ActorSystem(store) as system,
    ):
        with contextlib.closing(sqlite3.connect(f"{folder}/app.db")) as file:
            file.execute("CREATE TABLE logins (at TEXT)")
        table = SqliteTable(f"{folder}/app.db", "logins", created="at")
        system.spawn(ShardScanner())
        system.spawn(BacklogWorker("q", print))
        system.spawn(SpotHost([Room], durable=True))
        system.spawn(TtlExpirer([Shape("logins", table, ttl=3600)]))
        system.spawn(CaptureSweeper(Folder(folder, "*.csv", print)))
        time.sleep(5)
        cpu, memory = time.process_time(), resident_bytes()
        time.sleep(WINDOW)
        return (time.process_time() - cpu) / WINDOW * 100, (resident_bytes() - memory) / 1000


def importing(modules="tickwright.actors"):
    """Milliseconds in a new interpreter, from bytecode as after an install."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", IMPORT.format(modules=modules)]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(10)][1:]


def main():
    for kind, name in KINDS.items():
        cpu, growth = zip(*side_by_side((idle, kind))[0], strict=True)
        under(f"All concerns with no work, share of a core, {name}", cpu, 1, "%")
        under(f"Their growth in {WINDOW} s, {name}", growth, 100, " kB")
    ours, floor = importing(), importing("asyncio, attrs")
    within("`import tickwright.actors`", ours, "`import asyncio, attrs`", floor, 1.5, " ms")
