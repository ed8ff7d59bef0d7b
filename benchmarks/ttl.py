"""Expiring half of a table's rows, beside one plain DELETE, while another process writes."""

import contextlib
import multiprocessing
import random
import resource
import sqlite3
import tempfile
import time
from datetime import UTC, datetime, timedelta

from harness import rows, table

from tickwright.actors import ActorSystem, TtlExpirer
from tickwright.messages import ExpireAll
from tickwright.stores import Shape, SqliteTable

SCHEMA = """PRAGMA journal_mode = WAL;
CREATE TABLE logins (id INTEGER PRIMARY KEY, user INTEGER, agent TEXT, created_at TEXT);
CREATE TABLE visits (at REAL)"""


def fill(path, count):
    """Every other row is 60 days old. The index on `user` is what such a table would have."""
    now, users = datetime.now(UTC), random.Random(1)
    times = (now - timedelta(days=60 * (n % 2), seconds=n) for n in range(count))
    with contextlib.closing(sqlite3.connect(path)) as file, file:
        file.executescript(SCHEMA)
        values = ((users.randrange(100), "x" * 60, f"{at:%Y-%m-%d %H:%M:%S.%f}") for at in times)
        file.executemany("INSERT INTO logins VALUES (NULL, ?, ?, ?)", values)
        file.execute("CREATE INDEX logins_by_user ON logins (user)")


def write(path, pipe):
    longest = 0
    with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as file:
        file.execute("PRAGMA synchronous = NORMAL")
        file.execute("PRAGMA wal_autocheckpoint = 0")  # so that a stall is a wait for the lock
        pipe.send("ready")
        while not pipe.poll(0.002):
            began = time.perf_counter()
            file.execute("INSERT INTO visits VALUES (?)", (began,))
            longest = max(longest, time.perf_counter() - began)
    pipe.send(longest * 1000)


def expire(is_ours, count):
    """Seconds, the writer's longest stall in ms, and this process's peak in MB."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/app.db"
        (filling := context.Process(target=fill, args=(path, count))).start()
        filling.join()
        context.Process(target=write, args=(path, theirs)).start()
        pipe.recv()
        began = time.perf_counter()
        if not is_ours:
            with contextlib.closing(sqlite3.connect(path)) as file, file:
                old = "created_at <= datetime('now', '-30 days')"
                removed = file.execute(f"DELETE FROM logins WHERE {old}").rowcount
        else:
            shape = Shape(
                "logins", SqliteTable(path, "logins", created="created_at"), ttl=30 * 86400
            )
            with ActorSystem(f"sqlite:///{folder}/store.db") as system:
                removed = (
                    system.spawn(TtlExpirer([shape])).ask(ExpireAll(), timeout=None).rows_expired
                )
        took = time.perf_counter() - began
        assert removed == count // 2
        pipe.send("stop")
        return took, pipe.recv(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main():
    table("Expiring half of a SQLite table's rows", "Of 100,000", "Of 1,000,000", "One `DELETE`")
    titles = ["Time, s", "The other writer's longest stall, ms", "The process's peak, MB"]
    rows(titles, (expire, True, 10**5), (expire, True, 10**6), (expire, False, 10**6))
