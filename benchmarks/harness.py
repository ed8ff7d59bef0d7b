"""Runs each measurement in a process of its own, and prints figures beside their targets."""

import multiprocessing
import os
import platform
import statistics
from concurrent.futures import ProcessPoolExecutor

RUNS = int(os.environ.get("RUNS", 3))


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

    return f"{short(median(values))}{unit} ({short(min(values))} to {short(max(values))})"


def heading():
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, medians of {RUNS}\n")
    print("| Measure | Tickwright | Peer | Target | Result |\n| --- | --- | --- | --- | --- |")


def row(measure, ours, peer, target, met, result=""):
    verdict = ", ".join(filter(None, [result, "met" if met else "**missed**"]))
    print(f"| {measure} | {ours} | {peer} | {target} | {verdict} |", flush=True)


def faster(measure, ours, peer, theirs, times):
    ratio = median(ours) / median(theirs)
    row(
        measure,
        figure(ours),
        f"{peer}: {figure(theirs)}",
        f"{times}x",
        ratio >= times,
        f"{ratio:.1f}x",
    )


def under(measure, ours, limit, unit, peer=""):
    row(measure, figure(ours, unit), peer, f"under {limit}{unit}", median(ours) < limit)


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
