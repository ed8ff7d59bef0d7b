"""Runs each measurement in a process of its own, and prints the figures as tables."""

import multiprocessing
import os
import platform
import sqlite3
import statistics
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from empty import ALL_KINDS

RUNS = int(os.environ.get("RUNS", 3))
OUTPUT = Path("build/benchmarks.md")


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def side_by_side(*measurements, runs=RUNS):
    """Each is (function, *args). They take turns, so that noise falls on all alike."""
    rounds = [[apart(*measurement) for measurement in measurements] for _ in range(runs)]
    return list(zip(*rounds, strict=True))


def median(values):
    return statistics.median(values)


def p99(values):
    return sorted(values)[int(len(values) * 0.99)]


def figure(values, unit=""):
    def short(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    if len(values) == 1:
        return f"{short(values[0])}{unit}"
    return f"{short(median(values))}{unit} ({short(min(values))} to {short(max(values))})"


def say(line):
    print(line, flush=True)
    with OUTPUT.open("a", encoding="utf-8") as file:
        print(line, file=file)


def cells(*texts):
    say(f"| {' | '.join(texts)} |")


def table(*columns):
    say("")
    cells(*columns)
    cells(*["---"] * len(columns))


def heading():
    OUTPUT.parent.mkdir(exist_ok=True)
    OUTPUT.write_text("")
    redis = subprocess.check_output(["redis-server", "--version"], text=True).split()[2][2:]
    versions = f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, Redis {redis}"
    say(f"{os.cpu_count()} cores, {versions}. Medians of {RUNS}, with their range.")


def rows(titles, *measurements):
    """A column for each measurement, and a row for each figure that it returns."""
    titles = [titles] if isinstance(titles, str) else titles
    columns = [
        zip(*runs, strict=True) if len(titles) > 1 else [runs]
        for runs in side_by_side(*measurements)
    ]
    for title, *columns_runs in zip(titles, *columns, strict=True):
        if title:
            cells(title, *map(figure, columns_runs))


def table_of_stores():
    table("Measure", *ALL_KINDS.values())


def on_each_store(titles, function, *args):
    """Rows for a `table_of_stores`. The function is given the kind of store first."""
    rows(titles, *((function, kind, *args) for kind in ALL_KINDS))


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
