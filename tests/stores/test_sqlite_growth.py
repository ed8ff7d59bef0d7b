"""Work that goes in steps or pages does not read, at each, what the earlier ones have read.

The cost is counted in SQLite's instructions, so the machine's speed has no part in it.
"""

import sqlite3

import pytest

from tickwright.actors import BacklogWorker
from tickwright.messages import Entry, Timer


def walk(page_after):
    page, count = page_after(None), 0
    while page.next:
        page, count = page_after(page.next), count + len(page)
    return count + len(page)


def purging_a_key(system, count):
    system.backlog.publish_many(Entry("q", "k") for _ in range(count))
    return lambda: system.backlog.purge("q", "k")


def listing_a_tenants_tasks(system, count, state="waiting"):
    system.backlog.publish_many(Entry("q", str(n), tenant="t") for n in range(count))
    return lambda: walk(lambda at: system.backlog.list("q", tenant="t", state=state, after=at))


def listing_a_tenants_done_tasks(system, count):
    system.backlog.configure("q", keep_done=60)
    work = listing_a_tenants_tasks(system, count, "done")
    system.spawn(BacklogWorker("q", len))
    system.clock.advance(0)
    return work


def listing_a_queues_timers_that_are_due_together(system, count):
    system.timers.set_many(Timer("q", str(n), delay=9) for n in range(count))
    return lambda: walk(lambda at: system.timers.list("q", after=at))


@pytest.mark.parametrize(
    "prepare",
    [
        purging_a_key,
        listing_a_tenants_tasks,
        listing_a_tenants_done_tasks,
        listing_a_queues_timers_that_are_due_together,
    ],
)
def test_the_cost_of_each_row_stays_level(prepare, new_system, new_store, monkeypatch):
    thousands, connect = [], sqlite3.connect

    def connect_and_count(*args, **options):
        connection = connect(*args, **options)
        connection.set_progress_handler(lambda: thousands.append(1), 1000)
        return connection

    def cost_of_a_row(count):
        work = prepare(new_system(new_store()), count)
        thousands.clear()
        assert work() == count
        return len(thousands) / count

    monkeypatch.setattr(sqlite3, "connect", connect_and_count)
    assert cost_of_a_row(10_000) < 1.25 * cost_of_a_row(2500)
