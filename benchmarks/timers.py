"""Durable timers beside the peers. The docstring of each file in `sides/` says how it is tuned."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from chart import draw
from empty import KINDS, empty_store, stored_bytes
from harness import OUTPUT, RUNS, cells, faster, figure, median, row, table

SIDES = Path(__file__).parent / "sides"
ENVIRONMENTS = Path(sys.prefix) / "peers"

# Name, what to install, the stores that it runs on, and how many timers keep it busy for seconds.
PEERS = {
    "apscheduler": ("APScheduler", "apscheduler==3.11.* sqlalchemy redis[hiredis]", KINDS, 4000),
    "huey": ("huey", "huey==3.5.* redis[hiredis]", KINDS, 4000),
    "arq": ("arq", "arq==0.28.* hiredis", ["redis"], 4000),
    "pydocket": ("pydocket", "pydocket==0.36.* hiredis", ["redis"], 4000),
    "bullmq": ("bullmq for Python", "bullmq==3.4.* hiredis", ["redis"], 4000),
    "bullmq_node": ("BullMQ for Node", "bullmq@6.9 ioredis", ["redis"], 30_000),
}
NAMES = {"tickwright": "Tickwright", "bare": "The bare store"} | {k: v[0] for k, v in PEERS.items()}
ACKNOWLEDGING = ["arq", "pydocket", "bullmq"]
# On SQLite, each side's WAL setting. Redis is the same server for all, without persistence.
DURABILITY = {
    "tickwright": "acknowledges; `synchronous=NORMAL`",
    "apscheduler": "no acknowledgement; `synchronous=NORMAL`",
    "huey": "no acknowledgement; `synchronous=OFF`",
    "bare": "no leases or handlers; `synchronous=NORMAL`",
}
MEASURES = {
    "drain": ["tickwright", *PEERS, "bare"],
    "bulk": ["tickwright", *PEERS, "bare"],
    "set": ["tickwright", "apscheduler", "huey", *ACKNOWLEDGING, "bare"],
    "reset": ["tickwright", "apscheduler", "pydocket", "bare"],
    "concurrent": ["tickwright", *ACKNOWLEDGING],
}


@functools.cache
def command(side):
    """Each peer has its own environment, as their pins clash."""
    if side not in PEERS:
        return [sys.executable, SIDES / "measure.py", side]
    folder, packages = ENVIRONMENTS / side, PEERS[side][1].split()
    if side == "bullmq_node":
        install = [["npm", "install", "--silent", "--prefix", folder, *packages]]
        run = ["node", SIDES / "with_bullmq_node.cjs"]
    else:
        install = [
            [sys.executable, "-m", "venv", folder],
            [folder / "bin/pip", "-q", "install", *packages],
        ]
        run = [folder / "bin/python", SIDES / "measure.py", side]
    if not (folder / "installed").exists():
        for step in install:
            subprocess.run(step, check=True, capture_output=True)
        (folder / "installed").touch()
    return run


def once(side, measure, kind):
    """Timers a second, and the bytes that each left in the store."""
    count = PEERS[side][3] if side in PEERS else 100_000 if measure in ("drain", "bulk") else 20_000
    environment = os.environ | {"NODE_PATH": str(ENVIRONMENTS / side / "node_modules")}
    with empty_store(kind) as store:
        before = stored_bytes(store) if kind == "redis" else 0
        output = subprocess.check_output(
            [*command(side), measure, store, str(count)], env=environment
        )
        return float(output), (stored_bytes(store) - before) / count


def measure_all():
    """{(measure, kind): {side: runs}}. The sides take turns, so that noise falls on all alike."""
    results = {}
    for measure, sides in MEASURES.items():
        for kind in KINDS:
            able = [side for side in sides if side not in PEERS or kind in PEERS[side][2]]
            for side in [s for s in able if s != "bullmq_node" or shutil.which("npm")] * RUNS:
                rate, size = once(side, measure, kind)
                results.setdefault((measure, kind), {}).setdefault(side, []).append(rate)
                if measure == "bulk":
                    results.setdefault(("bytes", kind), {}).setdefault(side, []).append(size)
    return results


def show_all_sides(results):
    columns = [*MEASURES, "bytes"]
    table("Side", "Drain", "Bulk set", "Set", "Set again", "50 coroutines", "Bytes", "Durability")
    panels = {"drain": {}, "bulk": {}}
    for kind, store in KINDS.items():
        for side in results["drain", kind]:
            label = f"{NAMES[side]}, {store}"
            runs = [results[measure, kind].get(side) for measure in columns]
            durability = DURABILITY.get(side, "acknowledges")
            durability = durability if kind == "sqlite" else durability.partition(";")[0]
            cells(label, *(figure(each) if each else "" for each in runs), durability)
            for measure in panels if side != "bare" else ():
                panels[measure][label] = results[measure, kind][side]
    titles = ("Timers drained a second", "Timers set a second, in bulk")
    draw(dict(zip(titles, panels.values(), strict=True)), OUTPUT.with_suffix(".svg"))


def main():
    results = measure_all()

    def against(title, measure, kind, peers, times, peer_kinds=KINDS):
        """Beside the fastest of those peers, on any of those stores."""
        theirs = {
            f"{NAMES[side]}, {KINDS[peer_kind]}": runs
            for peer_kind in peer_kinds
            for side, runs in results[measure, peer_kind].items()
            if side in peers
        }
        if theirs:
            best = max(theirs, key=lambda name: median(theirs[name]))
            ours = results[measure, kind]["tickwright"]
            faster(f"{title}, {KINDS[kind]}", ours, best, theirs[best], times)

    for kind in KINDS:
        against("Drain a second", "drain", kind, ACKNOWLEDGING, 10)
    against("Drain a second", "drain", "redis", ["bullmq_node"], 1.5)
    for kind in KINDS:
        against("Bulk set a second", "bulk", kind, PEERS, 4)
    for measure, which in (("set", "new key"), ("reset", "debounce")):
        title = f"Blocking `set` a second, {which}"
        against(title, measure, "sqlite", ["apscheduler"], 3, ["sqlite"])
        against(title, measure, "redis", ["bare"], 0.8, ["redis"])
    for kind in KINDS:
        against("`set` a second from 50 coroutines", "concurrent", kind, ACKNOWLEDGING, 2)
    for kind, name in KINDS.items():
        sizes = results["bytes", kind]
        best = min((side for side in sizes if side in PEERS), key=lambda side: median(sizes[side]))
        ours, peer = sizes["tickwright"], f"{NAMES[best]}: {figure(sizes[best], ' B')}"
        least = median(ours) < median(sizes[best])
        row(f"Size of a waiting timer, {name}", figure(ours, " B"), peer, "the least", least)
    return lambda: show_all_sides(results)
