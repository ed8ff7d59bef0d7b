"""What is particular to PostgreSQL: lateness, dead rows, and the outbox."""

import contextlib
import multiprocessing
import time

import psycopg
from empty import empty_store
from harness import apart, figure, median, row, side_by_side, under
from scale import drain, lateness
from servers import Postgres

from tickwright.actors import ActorSystem, BacklogWorker, Outbox, OutboxRelay, ShardScanner
from tickwright.messages import Shutdown, Timer

ROUND = 50_000
SIZE = """SELECT sum(pg_total_relation_size(oid)) / 1e6 FROM pg_class
WHERE relnamespace = 'tickwright'::regnamespace AND relkind = 'r'"""


def behind_an_open_transaction(rounds):
    """The drain of the first round and of the last, and the MB at the end and a while after."""
    with (
        Postgres(durable=True, autovacuum_naptime=2) as server,
        ActorSystem(server.url) as system,
        psycopg.connect(server.url) as idle,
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
        ((grown,),), deadline = server.run(SIZE), time.monotonic() + 180
        idle.rollback()
        system.spawn(ShardScanner())
        while (left := server.run(SIZE)[0][0]) > grown / 50 and time.monotonic() < deadline:
            time.sleep(1)
        return rates[0], rates[-1], float(grown), float(left)


def commit_orders(app, count):
    outbox = Outbox(app)
    with psycopg.connect(app) as connection:
        for number in range(count):
            outbox.within(connection).publish("q", str(number), time.time())
            connection.commit()
            time.sleep(0.013)


def commit_to_handler(kind, count=300):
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
    (late,) = side_by_side((lateness, "postgres"))
    under("p99 lateness at 200 a second from another process, PostgreSQL", late, 15, " ms")
    same, other = side_by_side((commit_to_handler, "postgres"), (commit_to_handler, "redis"))
    under("Median from a commit to its handler, through the outbox", same, 50, " ms")
    under("The same, into Redis", other, 50, " ms")
    first, last, grown, left = apart(behind_an_open_transaction, 21)
    title = "Drain after 1,000,000 timers behind an open transaction, in one run"
    share, before = last / first, f"at first: {figure([first])}"
    row(title, figure([last]), before, "0.33x", share >= 1 / 3, f"{share:.2f}x")
    title, share = "The tables' size once that has ended", left / grown
    row(title, f"{left:.1f} MB", f"{grown:.0f} MB", "under 0.1x", share < 0.1, f"{share:.3f}x")
