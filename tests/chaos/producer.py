"""Makes work of every kind until SIGTERM, and logs each outcome.

Its arguments are `STORE TIMERS_A_SECOND SLOWER FIRST_NUMBER`.
"""

import asyncio
import contextlib
import itertools
import signal
import sqlite3
import sys
import threading
import time
from pathlib import Path

import psycopg

from tickwright.actors import ActorSystem, Outbox
from tickwright.messages import (
    ActorStopped,
    AskTimeout,
    MailboxFull,
    Missed,
    StoreUnavailable,
    Timer,
)

from . import bank, calls, flows, power, rooms, talks
from . import jobs as steered
from .common import ROOMS, log

stopping = threading.Event()
SLOWER = int(sys.argv[3])  # so many times fewer calls, and as many times more timers in each
FIRST = int(sys.argv[4])


def attempt(call, *args, **kwargs):
    try:
        return "ok", call(*args, **kwargs)
    except (StoreUnavailable, AskTimeout):
        return "unknown", None
    except MailboxFull:
        return "failed", None


def rounds(seconds):
    """Numbers at a steady pace, which catches up after an outage."""
    began, seconds = time.monotonic(), seconds * SLOWER
    for number in itertools.count():
        if stopping.wait(max(began + number * seconds - time.monotonic(), 0)):
            return
        yield FIRST + number


def timers(system, rate):
    size = rate * SLOWER // 10
    for number in rounds(0.1):
        names = range(number * size, (number + 1) * size)
        delay = 0.1 + number % 7 / 10
        due = time.time() + delay
        outcome, _ = attempt(
            system.timers.set_many,
            [Timer("work", f"t{n}", delay=delay, payload=f"t{n}") for n in names],
        )
        log("timers", outcome, names.start, names.stop, due)
        if outcome != "ok":
            time.sleep(0.1)


def changes(system):
    for number in rounds(0.1):
        key, due = f"c{number}", time.time() + 1
        log("submitted", attempt(system.timers.set, "work", key, delay=1, payload=key)[0], key, due)
        if number % 2:
            log("cancelled", *attempt(system.timers.cancel, "work", key), key)
        else:
            due = time.time() + 0.3
            outcome, _ = attempt(system.timers.set, "work", key, delay=0.3, payload=f"{key}+")
            log("submitted", outcome, f"{key}+", due)
            log("replaced", key, f"{key}+")


def interrupted(system):
    """Cancels a coroutine in the middle of a `cancel`, and at once sets that timer."""

    async def race(number):
        key = f"i{number}"
        call = asyncio.create_task(system.timers.cancel.aio("work", key))
        await asyncio.sleep(number % 4 / 10_000)
        log("interrupted", call.cancel())
        due, outcome = time.time() + 0.3, "unknown"
        with contextlib.suppress(StoreUnavailable):
            await system.timers.set.aio("work", key, delay=0.3, payload=key)
            outcome = "ok"
        log("submitted", outcome, key, due)
        await asyncio.gather(call, return_exceptions=True)

    with asyncio.Runner() as runner:
        for number in rounds(0.05):
            runner.run(race(number))


def ordered(system):
    for number in rounds(0.02):
        name, due = f"o{number}", time.time()
        while (
            attempt(system.backlog.publish, "work", f"order{number % 5}", name, id=name)[0] != "ok"
        ):
            time.sleep(0.1)
        log("submitted", "ok", name, due)


def transactions():
    """Through the outbox. Every third is rolled back."""
    url = Path("outbox.url").read_text()
    outbox, address = Outbox(url), url.partition("?")[0]
    for number in rounds(0.05):
        name, due, outcome = f"x{number}", time.time(), "unknown"
        with contextlib.suppress(psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
            is_file = url.startswith("sqlite")
            connection = (
                sqlite3.connect("app.db", timeout=60) if is_file else psycopg.connect(address)
            )
            with contextlib.closing(connection):
                outbox.within(connection).publish("relayed", f"order-x{number % 3}", name)
                if number % 3 == 0:
                    continue
                connection.commit()
                outcome = "ok"
        log("submitted", outcome, name, due)


def jobs(system):
    for number in rounds(0.15):
        steered.submit(system, number, attempt, log, lambda: time.sleep(0.02))


def functions(system):
    for number in rounds(0.1):
        calls.submit(system, number, attempt, log, lambda: time.sleep(0.1))
        if number % 10 == 0:
            attempt(system.enqueue, calls.in_a_child.bind(f"child{number}"))


def workflows(system):
    for number in rounds(0.3):
        flows.submit(system, number, attempt, log, lambda: time.sleep(0.05))


def pauses(system):
    for number in itertools.count():
        if stopping.wait(4):
            return
        steered.pause_for_a_while(system, number, attempt, log, lambda: time.sleep(0.5))


def mail(system):
    for number in rounds(0.03):
        rooms.send(system, ROOMS[number // 2 % len(ROOMS)], number, attempt, log, timeout=0.2)


def talking(system):
    for number in rounds(0.2):
        talks.say(system, number, attempt, log, timeout=0.5)


def declarations(system):
    """Each lists one timer of the one before, and one new."""
    for number in rounds(0.5):
        keys = [f"d{number}", f"d{number + 1}"]
        listed = [Timer("declared", key, every=86400) for key in keys]
        if attempt(system.timers.declare, "chaos", listed)[0] == "ok":
            outcome, page = attempt(system.timers.list, "declared")
            if outcome == "ok":
                log("declared", keys, [timer.key for timer in page])


def watching(system, room):
    """The system's stop ends the watch."""
    while not stopping.is_set():
        with (
            contextlib.suppress(StoreUnavailable, ActorStopped),
            system.spots.watch(room) as values,
        ):
            log("watched", room, None)
            for value in values:
                count, turn = (None, None) if isinstance(value, Missed) else value
                log("watched", room, count)
                if turn:
                    log("broadcast", room, turn)


def payments(system):
    for number in rounds(0.2):
        bank.pay(system, number, attempt)


def rows_and_files():
    with contextlib.closing(sqlite3.connect("app.db", timeout=60)) as db:
        for number in rounds(0.5):
            ids = range(number * 10, number * 10 + 10)
            with db:  # every tenth is live
                rows = [(id, time.time() - 2 * 86400 * bool(id % 10)) for id in ids]
                db.executemany("INSERT INTO rows VALUES (?, ?)", rows)
            log("rows", ids.start, ids.stop)
            Path(f"inbox/{number}.txt").touch()
            log("file", f"{number}.txt")


def main(store, rate):
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    threading.excepthook = lambda failure: log("error", repr(failure.exc_value))
    power.log_syncs()
    with ActorSystem(store) as system:
        work = [
            (jobs, system),
            (functions, system),
            (workflows, system),
            (pauses, system),
            (timers, system, int(rate)),
            (changes, system),
            (interrupted, system),
            (ordered, system),
            (mail, system),
            (payments, system),
            (talking, system),
            (declarations, system),
            (rows_and_files,),
            (transactions,),
        ]
        threads = [threading.Thread(target=job, args=args) for job, *args in work]
        for room in ROOMS[:10]:
            threading.Thread(target=watching, args=[system, room], daemon=True).start()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:3])
