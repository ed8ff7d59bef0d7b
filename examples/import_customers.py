"""An import that fans out over all nodes, and then reports.

    python examples/import_customers.py customers.csv

The file has the columns `email` and `name`. Rows go to `customers.db`, and the report to
`report.txt`. If it is stopped or killed, the same command goes on where it was.
"""

import contextlib
import csv
import itertools
import os
import sqlite3
import sys
from pathlib import Path

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, task

ROWS_A_PART = 100
TABLE = "CREATE TABLE IF NOT EXISTS customers (email TEXT PRIMARY KEY, name TEXT)"


def read_rows(path: str, first: int = 0, count: int | None = None) -> list[dict[str, str]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(itertools.islice(csv.DictReader(file), first, count and first + count))


@task(queue="imports")
def import_part(path: str, first: int) -> int:
    """Returns how many rows it has taken. To run it twice does no harm."""
    rows = [row for row in read_rows(path, first, ROWS_A_PART) if "@" in row["email"]]
    with contextlib.closing(sqlite3.connect("customers.db", timeout=60)) as db, db:
        db.execute(TABLE)
        db.executemany("INSERT OR REPLACE INTO customers VALUES (:email, :name)", rows)
    return len(rows)


@task(queue="imports")
def import_file(context: TaskContext, path: str) -> str:
    count = context.step("count", lambda: len(read_rows(path)))
    parts = [import_part.bind(path, first) for first in range(0, count, ROWS_A_PART)]
    taken = sum(context.gather("parts", parts))
    report = f"{taken:,} of {count:,} rows are imported"
    context.step("report", Path("report.txt").write_text, report)
    return report


if __name__ == "__main__":
    file = Path(sys.argv[1]).resolve()
    with ActorSystem(os.environ.get("TICKWRIGHT_STORE", "sqlite:///tickwright.db")) as system:
        system.spawn(TaskWorker([import_file, import_part]))
        version = f"{file.name}:{file.stat().st_mtime_ns}"
        print(system.enqueue(import_file.bind(str(file)), id=version).result(timeout=None))
