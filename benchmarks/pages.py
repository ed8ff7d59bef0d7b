"""The dashboard on a big store: how fast its pages come, and what a viewer costs the workers."""

import contextlib
import itertools
import logging
import multiprocessing
import subprocess
import sys
import time

from empty import ALL_KINDS, empty_store
from harness import faster, figure, side_by_side, under
from live_spots import add_sleepers
from web import request

from tickwright.actors import ActorSystem, BacklogWorker
from tickwright.messages import Entry, Timer

PAGES = [
    "",
    "queues",
    "queues?find=q-49&page=2",
    "queue?queue=big",
    "queue?queue=big&span=week",
    "tasks?queue=big",
    "tasks?queue=big&state=retrying",
    "tasks?queue=big&tenant=7",
    "task?queue=big&tenant=7&key=7&id=7",
    "dead",
    "dead?queue=failing",
    "timers",
    "nodes",
    "spots",
    "spot?id=7",
    "upkeep",
]
REFRESH = 2  # seconds, as in a browser


def fill(system):
    logging.getLogger("tickwright").setLevel(logging.CRITICAL)  # of each dead letter
    backlog = system.backlog
    backlog.publish_many(
        Entry("big", str(n), tenant=str(n % 100), id=str(n)) for n in range(900_000)
    )
    backlog.publish_many(Entry(f"q-{n % 5000}", str(n)) for n in range(100_000))
    backlog.publish_many(Entry("failing", str(n)) for n in range(2000))
    while batch := backlog.claim("failing", attempts=1):
        backlog.fail(batch, f"error {int(batch.key) % 20}")
    system.timers.set_many(Timer("later", str(n), delay=86400) for n in range(100_000))
    add_sleepers(system, 100_000)


@contextlib.contextmanager
def served(store):
    """Yields a function that gets a page from `tickwright dashboard`."""
    words = ["-m", "tickwright.cli", "dashboard", "--store", store, "--port", "0"]
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip()
        cookie = {"Cookie": request(address).headers["Set-Cookie"].partition(";")[0]}
        try:
            yield lambda page: request(address.partition("?")[0] + page, headers=cookie)
        finally:
            server.terminate()


def open_page(get, address):
    """The seconds of its slowest answer, and those until it has all its figures."""
    began, slowest = time.perf_counter(), 0
    while True:
        page = get(address)
        assert page.status == 200, page.text
        slowest = max(slowest, page.seconds)
        if "data-counting" not in page.html:
            return slowest, time.perf_counter() - began
        time.sleep(0.4)


def work(store, done, stop):
    counter = itertools.count(1)

    def count(batch):
        done.value = next(counter)

    with ActorSystem(store) as system:
        system.spawn(BacklogWorker("big", count))
        stop.wait()


def rate_while(done, activity, seconds=4):
    before, began = done.value, time.perf_counter()
    while time.perf_counter() - began < seconds:
        activity()
        time.sleep(REFRESH)
    return (done.value - before) / (time.perf_counter() - began)


def measure(kind):
    context = multiprocessing.get_context("spawn")
    done, stop = context.RawValue("q"), context.Event()
    with empty_store(kind) as store:
        with ActorSystem(store) as system:
            fill(system)
        with served(store) as get:
            opened = [open_page(get, page) for page in PAGES * 3]
            (worker := context.Process(target=work, args=(store, done, stop))).start()
            time.sleep(3)
            # The overview reads the most. The other pages take turns beside it.
            others = itertools.cycle(page for page in PAGES if not page.startswith("task?"))
            turns = [lambda: None, lambda: (get(""), get(next(others)))]
            alone, watched, again, last = (rate_while(done, turns[n]) for n in (0, 1, 1, 0))
            stop.set()
            worker.join()
        with ActorSystem(store) as system:
            assert "big" in system.backlog.stats(), "the queue ran dry"
    slowest, complete = map(max, zip(*opened, strict=True))
    return slowest * 1000, complete, (watched + again) / 2, (alone + last) / 2


def main():
    for kind, name in ALL_KINDS.items():
        (runs,) = side_by_side((measure, kind))
        slowest, complete, watched, alone = zip(*runs, strict=True)
        beside = f"all its figures: {figure(complete, ' s')}"
        under(f"The dashboard's slowest page, {name}", slowest, 300, " ms", beside)
        faster(f"Drain a second with two pages open, {name}", watched, "none", alone, 0.9)
