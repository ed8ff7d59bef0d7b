"""The dashboard on a big store: how fast its pages come."""

import contextlib
import logging
import subprocess
import sys
import time

from empty import empty_store
from harness import on_each_store, table_of_stores
from live_spots import add_sleepers
from web import request

from tickwright.actors import ActorSystem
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


def fill(system):
    logging.getLogger("tickwright").setLevel(logging.CRITICAL)  # of each dead letter
    backlog = system.backlog
    backlog.publish_many(
        Entry("big", str(n), tenant=str(n % 100), id=str(n)) for n in range(270_000)
    )
    backlog.publish_many(Entry(f"q-{n % 5000}", str(n)) for n in range(30_000))
    backlog.publish_many(Entry("failing", str(n)) for n in range(500))
    while batch := backlog.claim("failing", attempts=1):
        backlog.fail(batch, f"error {int(batch.key) % 20}")
    system.timers.set_many(Timer("later", str(n), delay=86400) for n in range(30_000))
    add_sleepers(system, 30_000)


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


def measure(kind):
    with empty_store(kind) as store:
        with ActorSystem(store) as system:
            fill(system)
        with served(store) as get:
            opened = [open_page(get, page) for page in PAGES]
    slowest, complete = map(max, zip(*opened, strict=True))
    return slowest * 1000, complete


def main():
    table_of_stores()
    on_each_store(["The slowest page, ms", "Until a page has all its figures, s"], measure)
