"""The sides that are measured. The first lines of each file in `sides/` say how it is tuned."""

import functools
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from empty import ALL_KINDS, KINDS, empty_store
from harness import RUNS, cells, figure, table

FOLDER = Path(__file__).parent / "sides"
ENVIRONMENTS = Path(sys.prefix) / "peers"  # one for each, as their pins clash


class Side(NamedTuple):
    title: str
    kinds: list[str]
    count: int  # of jobs, to keep it busy for seconds
    packages: str = ""
    in_node: bool = False


SIDES = {
    "tickwright": Side("Tickwright", [*ALL_KINDS], 50_000),
    "functions": Side("Tickwright's functions", [*ALL_KINDS], 50_000),
    "celery": Side("Celery's prefork pool", ["redis"], 5000, "celery[redis]==5.6.* hiredis"),
    "apscheduler": Side(
        "APScheduler", [*KINDS], 4000, "apscheduler==3.11.* sqlalchemy redis[hiredis]"
    ),
    "huey": Side("huey", [*KINDS], 4000, "huey==3.5.* redis[hiredis]"),
    "pydocket": Side("pydocket", ["redis"], 4000, "pydocket==0.36.* hiredis"),
    "dramatiq": Side("Dramatiq", ["redis"], 8000, "dramatiq[redis]==2.2.* hiredis"),
    "bullmq": Side("BullMQ for Node", ["redis"], 30_000, "bullmq@6.9 ioredis", in_node=True),
    "pgqueuer": Side("PgQueuer", ["postgres"], 20_000, "pgqueuer[asyncpg]==1.6.* uvloop"),
    "absurd": Side("Absurd", ["postgres"], 1000, "absurd-sdk==0.5.* absurdctl psycopg[binary]"),
    "dbos": Side("DBOS", ["postgres"], 1000, "dbos==3.9.*"),
    "graphile": Side("graphile-worker", ["postgres"], 50_000, "graphile-worker@0.17", in_node=True),
}


def label(side, kind):
    return f"{SIDES[side].title}, {ALL_KINDS[kind]}"


@functools.cache
def program(name):
    side, folder = SIDES[name], ENVIRONMENTS / name
    if not side.packages:
        return [sys.executable, FOLDER / "measure.py"]
    if side.in_node:
        install = [["npm", "install", "--silent", "--prefix", folder, *side.packages.split()]]
        run = ["node", FOLDER / "measure.cjs"]
    else:
        pip = [folder / "bin/pip", "-q", "install", *side.packages.split()]
        install = [[sys.executable, "-m", "venv", folder], pip]
        run = [folder / "bin/python", FOLDER / "measure.py"]
    if not (folder / "installed").exists():
        for step in install:
            subprocess.run(step, check=True, capture_output=True)
        (folder / "installed").touch()
    return run


def start(side, measure, store, count):
    environment = os.environ | {"NODE_PATH": str(ENVIRONMENTS / side / "node_modules")}
    words = [*program(side), side, measure, store, str(count)]
    return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True)


def figures_of(process):
    with process:
        printed = process.stdout.read()
    assert process.returncode == 0, process.args
    return [float(word) for word in printed.split()]


def figures_on_an_empty_store(side, measure, kind, count):
    with empty_store(kind) as store:
        return figures_of(start(side, measure, store, count))


def compare(measures, once, kinds=ALL_KINDS):
    """Prints a row for each side on each store, and returns {heading: {(side, kind): runs}}.

    `measures` has the sides for each measure, and `once(side, measure, kind)` gives figures by
    their headings. The sides take turns, so that noise falls on all alike.
    """
    results = defaultdict(lambda: defaultdict(list))
    for measure, sides in measures.items():
        pairs = [(side, kind) for kind in kinds for side in sides if kind in SIDES[side].kinds]
        for side, kind in pairs * RUNS:
            for heading, value in once(side, measure, kind).items():
                results[heading][side, kind].append(value)
    table("Side", *results)
    for pair in next(iter(results.values())):
        cells(label(*pair), *(figure(it[pair]) if pair in it else "" for it in results.values()))
    return results
