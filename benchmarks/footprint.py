"""What Tickwright costs a host that gives it no work."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import time

import attrs
from empty import empty_store
from harness import cells, figure, on_each_store, table, table_of_stores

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

WINDOW = 6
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
    """Percent of a core, with all five concerns on their default settings."""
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
        time.sleep(1.5)
        cpu = time.process_time()
        time.sleep(WINDOW)
        return (time.process_time() - cpu) / WINDOW * 100


def importing(modules):
    """Milliseconds in a new interpreter, from bytecode as after an install."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", IMPORT.format(modules=modules)]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(10)][1:]


def main():
    table_of_stores()
    on_each_store("All concerns with no work, % of a core", idle)
    table("Import", "ms")
    for modules in ("tickwright.actors", "asyncio, attrs"):
        cells(f"`import {modules}`", figure(importing(modules)))
