"""This code beside the last release, which comes from the repository's history."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import footprint
import mail_and_spots
import moves
import scale
import timers
from empty import KINDS
from harness import RUNS, apart, cells, figure, median, table
from releases import FORMAT_1, check_out

LEVEL = 0.9  # of the release's speed; two runs of the same code differ by about as much


class Measure(NamedTuple):
    title: str
    take: Callable[[], float]
    unit: str = ""  # without one, it is a rate
    target: float = LEVEL


@contextlib.contextmanager
def released(folder):
    """The processes that are started meanwhile import the release."""
    with (
        mock.patch.dict(os.environ, PYTHONPATH=folder),
        mock.patch.object(sys, "path", [folder, *sys.path]),
    ):
        yield


def where():
    import tickwright.actors

    return tickwright.actors.__file__


def measures():
    yield Measure("`tell` a second", lambda: apart(mail_and_spots.mail, "tell", 300_000, 64))
    yield Measure("`ask` a second", lambda: apart(mail_and_spots.mail, "ask", 20_000, 64))
    yield Measure("Most spot ticks a second", lambda: apart(mail_and_spots.our_timers, 0.02)[0])
    yield Measure("`import tickwright.actors`", lambda: median(footprint.importing()), " ms")
    titles = {
        "timers": "Drain a second",
        "bulk": "Bulk set a second",
        "set": "Blocking `set` a second",
        "concurrent": "`set` a second from 50 coroutines",
    }
    for kind, name in KINDS.items():
        for measure, title in titles.items():
            yield Measure(f"{title}, {name}", partial(timers_a_second, measure, kind))
        calm, busy = (partial(apart, moves.drain, kind, spot) for spot in (moves.Lobby, moves.Room))
        yield Measure(f"Draining 10,000 calm spots, {name}", calm, " s")
        yield Measure(f"Draining 10,000 spots that tick every second, {name}", busy, " s", target=2)
    cpu = partial(apart, scale.redis_cpu, 50_000, 5000)
    yield Measure("Redis' CPU for a timer", cpu, " µs", target=2)


def timers_a_second(measure, kind):
    return timers.once("tickwright", measure, kind)[0]


def show(rows):
    table("Measure", "This code", "The release", "Target", "Speed")
    for (title, _, unit, target), ours, theirs in rows:
        speed = (median(ours) / median(theirs)) ** (-1 if unit else 1)
        verdict = f"{speed:.2f}x, {'met' if speed >= target else '**missed**'}"
        cells(title, figure(ours, unit), figure(theirs, unit), f"{target}x", verdict)


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        check_out(FORMAT_1, Path(folder))
        with released(folder):
            assert apart(where).startswith(folder)
        for measure in measures():
            ours, theirs = [], []
            for turn in range(2 * max(RUNS, 5)):  # ABBA, so that neither side always goes first
                is_ours = turn % 4 in (0, 3)
                with contextlib.nullcontext() if is_ours else released(folder):
                    (ours if is_ours else theirs).append(measure.take())
            rows.append((measure, ours, theirs))
    return lambda: show(rows)
