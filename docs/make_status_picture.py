"""Runs a small service, and draws what `tickwright status` prints for it as `status.svg`."""

import html
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs
from rich.console import Console
from rich.text import Text

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner, Spot, SpotHost
from tickwright.messages import Timer

COLOURS = {1: "#ff7b72", 2: "#7ee787", 3: "#e3b341", 6: "#79c0ff"}


@attrs.define
class Room(Spot):
    pass


def summarize(batch):
    time.sleep(0.05)
    if batch.key == "chat:13":
        raise ValueError("no such chat")


def status():
    with tempfile.TemporaryDirectory() as folder:
        store = f"sqlite:///{folder}/jobs.db"
        with ActorSystem(store, node="web-1") as one, ActorSystem(store, node="web-2") as two:
            for system in (one, two):
                system.spawn(ShardScanner(), name="scanner")
                system.spawn(BacklogWorker("summaries", summarize, attempts=1), name="summaries")
                system.spawn(SpotHost([Room], durable=True, lease=2), name="rooms")
            for number in range(48):
                one.spots.start(f"room-{number}", Room())
            one.timers.set_many(
                Timer("summaries", f"chat:{n}", delay=3600 * (n > 4000)) for n in range(25_000)
            )
            time.sleep(2)
            words = [sys.executable, "-m", "tickwright.cli", "status", "--store", store]
            terminal = {"FORCE_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}
            return subprocess.check_output(words, env=os.environ | terminal, text=True)


def draw(printed):
    lines, rows = Text.from_ansi(f"$ tickwright status\n{printed}").split(), []
    for number, line in enumerate(lines):
        spans = ""
        for text, style, _ in line.render(Console()):
            colour = COLOURS.get(style and style.color and style.color.number, "#e6edf3")
            spans += f'<tspan fill="{colour}">{html.escape(text)}</tspan>'
        rows.append(f'<text x="16" y="{28 + 19 * number}" xml:space="preserve">{spans}</text>\n')
    size = f'width="620" height="{30 + 19 * len(lines)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="14">\n'
        f'<rect {size} rx="8" fill="#161b22"/>\n{"".join(rows)}</svg>\n'
    )


if __name__ == "__main__":
    Path(__file__).with_name("status.svg").write_text(draw(status()), "utf-8")
