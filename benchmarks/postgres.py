"""What is particular to PostgreSQL: the outbox, and dead rows."""

import contextlib
import multiprocessing
import time

import psycopg
from empty import empty_store
from harness import median, on_each_store, rows, table, table_of_stores
from scale import drain

from tickwright.actors import ActorSystem, BacklogWorker, Outbox, OutboxRelay, ShardScanner
from tickwright.messages import Shutdown, Timer

ROUND = 50_000


def behind_an_open_transaction(rounds=6):
    """The drain of the first round and of the last."""
    with (
        empty_store("postgres") as store,
        ActorSystem(store) as system,
        psycopg.connect(store) as idle,
    ):
        rates = []
        system.timers.stats()
        idle.execute("SELECT pg_current_xact_id()")
        for _ in range(rounds):
            system.timers.set_many(Timer("q", f"{len(rates)}:{n}", delay=0) for n in range(ROUND))
            began, scanner = time.perf_counter(), system.spawn(ShardScanner())
            drain(system, ROUND).ask(Shutdown())
            rates.append(ROUND / (time.perf_counter() - began))
            scanner.ask(Shutdown())
        return rates[0], rates[-1]


def commit_orders(app, count):
    outbox = Outbox(app)
    with psycopg.connect(app) as connection:
        for number in range(count):
            outbox.within(connection).publish("q", str(number), time.time())
            connection.commit()
            time.sleep(0.013)


def commit_to_handler(kind, count=100):
    """The median in milliseconds, from another process's PostgreSQL transaction."""
    waits = []
    with contextlib.ExitStack() as stack:
        app = stack.enter_context(empty_store("postgres"))
        store = app if kind == "postgres" else stack.enter_context(empty_store(kind))
        system, outbox = stack.enter_context(ActorSystem(store)), Outbox(app)
        outbox.create()
        system.spawn(OutboxRelay(outbox))
        system.spawn(BacklogWorker("q", lambda batch: waits.append(time.time() - batch[0].payload)))
        context = multiprocessing.get_context("spawn")
        (shop := context.Process(target=commit_orders, args=(app, count))).start()
        shop.join()
        time.sleep(0.5)
    assert len(waits) == count
    return median(waits) * 1000


def main():
    table_of_stores()
    on_each_store("From a commit in PostgreSQL to its handler, p50 ms", commit_to_handler)
    table("Measure", "PostgreSQL")
    titles = ["Timers drained a second, as a transaction opens", "The same, 250,000 timers later"]
    rows(titles, (behind_an_open_transaction,))
