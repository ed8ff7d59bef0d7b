"""Runs each measurement in a process of its own, and prints figures beside their targets."""

import multiprocessing
import os
import platform
import sqlite3
import statistics
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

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
    table("Measure", "Tickwright", "Beside", "Target", "Result")


def row(measure, ours, peer, target, met, result=""):
    verdict = ", ".join(filter(None, [result, "met" if met else "**missed**"]))
    cells(measure, ours, peer, target, verdict)


def faster(measure, ours, peer, theirs, times):
    ratio = median(ours) / median(theirs)
    row(
        measure,
        figure(ours),
        f"{peer}: {figure(theirs)}",
        f"{times}x",
        ratio >= times,
        f"{ratio:.3g}x",
    )


def within(measure, ours, peer, theirs, times, unit):
    """For a cost, which may be up to so many `times` the peer's."""
    ratio, beside = median(ours) / median(theirs), f"{peer}: {figure(theirs, unit)}"
    row(measure, figure(ours, unit), beside, f"within {times}x", ratio <= times, f"{ratio:.2f}x")


def under(measure, ours, limit, unit, peer=""):
    row(measure, figure(ours, unit), peer, f"under {limit}{unit}", median(ours) < limit)


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
