"""Mail against stock pykka, and spot timers against APScheduler's asyncio scheduler."""

import asyncio
import logging
import time
from datetime import UTC, datetime, timedelta

import attrs
import pykka
from harness import p99, resident_bytes, rows, table

from tickwright.actors import Actor, ActorSystem, Spot, SpotHost, every
from tickwright.messages import StartSpot, Tick

SPOTS = 10_000
WINDOW = 3.0


class Counting:
    count = 0

    def on_receive(self, message):
        self.count += 1
        return self.count


class Ours(Counting, Actor):
    pass


class Stock(Counting, pykka.ThreadingActor):
    use_daemon_thread = True


def mail(verb, count, mailbox):
    """Messages a second, until all are handled. No `mailbox` means stock pykka."""
    with ActorSystem() as system:
        ref = system.spawn(Ours(), mailbox=mailbox) if mailbox else Stock.start()
        began = time.perf_counter()
        for number in range(count):
            ref.tell(number) if verb == "tell" else ref.ask(number)
        assert ref.ask(None) == count + 1
        return count / (time.perf_counter() - began)


def measure(delays):
    """Ticks a second, p99 lateness in ms and percent of a core, over one window."""
    delays.clear()
    began, cpu = time.perf_counter(), time.process_time()
    yield
    took, cpu, seen = time.perf_counter() - began, time.process_time() - cpu, list(delays)
    assert len(seen) / took > SPOTS * 0.97, "a side left ticks out"
    yield len(seen) / took, p99(seen) * 1000, cpu / took * 100


def our_timers(period):
    delays = []

    @attrs.define
    class Room(Spot):
        def on_start(self):
            self.timers.after("phase", int(self.id) / SPOTS * period, self.begin)

        def begin(self, tick):
            self.timers.add("step", period, self.step)

        def step(self, tick):
            delays.append(tick.delay)

    with ActorSystem() as system:
        host = system.spawn(SpotHost([Room]))
        for number in range(SPOTS):
            host.tell(StartSpot(str(number), Room()))
        assert host.ask(Tick(), timeout=None).spots == SPOTS
        time.sleep(2.5)
        window = measure(delays)
        next(window)
        time.sleep(WINDOW)
        return next(window)


def apscheduler_timers(period):
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    logging.disable()
    delays = []

    async def step(phase):
        delays.append((time.time() - phase) % period)

    async def main():
        scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
        now = datetime.now(UTC)
        for number in range(SPOTS):
            start = now + timedelta(seconds=number / SPOTS * period)
            scheduler.add_job(
                step, "interval", [start.timestamp()], seconds=period, start_date=start
            )
        scheduler.start()
        await asyncio.sleep(2.5)
        window = measure(delays)
        next(window)
        await asyncio.sleep(WINDOW)
        return next(window)

    return asyncio.run(main())


@attrs.define
class Quiet(Spot):
    score: int = 0

    @every(3600)
    def step(self, tick):
        self.score += 1


def bytes_a_spot(count=100_000):
    with ActorSystem() as system:
        host = system.spawn(SpotHost([Quiet]))
        before = resident_bytes()
        for number in range(count - 1):
            host.tell(StartSpot(f"room-{number}", Quiet()))
        host.ask(StartSpot("last", Quiet()), timeout=None)
        assert host.ask(Tick()).spots == count
        return (resident_bytes() - before) / count


def main():
    table("Measure", "Tickwright", "pykka")
    rows("`tell` a second", (mail, "tell", 100_000, 64), (mail, "tell", 100_000, 0))
    rows("`ask` a second", (mail, "ask", 20_000, 64), (mail, "ask", 20_000, 0))
    table("10,000 timers that each tick once a second", "Tickwright's spots", "APScheduler")
    titles = ["Ticks a second", "Lateness, p99 ms", "% of a core"]
    rows(titles, (our_timers, 1), (apscheduler_timers, 1))
    table("Measure", "Tickwright")
    rows("Bytes of memory for each of 100,000 spots", (bytes_a_spot,))
