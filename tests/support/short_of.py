"""Does a little of everything while the nth thread can't start, or the nth file can't be opened.

Its arguments are `STORE threads|descriptors`. It goes through n from 1 until a run needs fewer.
The failures are real: no thread has room for its stack, or every allowed descriptor is in use.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import resource
import sys
import threading
import time
import uuid

import attrs
from helpers import until

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner, Spot, SpotHost
from tickwright.messages import Missed, StoreUnavailable

SECONDS = 0.03  # for which a shortage lasts
FILES = 3  # the standard streams. With a limit of zero, `poll` would fail on open sockets too.
OPENS = {"open", "socket.__new__", "sqlite3.connect", "os.listdir", "os.scandir"}


class Shortage:
    def __init__(self, of):
        self.of, self.count, self.nth = of, itertools.count(1), 0
        self.has_come, self._begun = False, threading.Semaphore(0)
        self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        threading.Thread(target=self._end_each, daemon=True).start()
        if of == "threads":
            start = threading.Thread.start
            threading.Thread.start = lambda thread: self._note() or start(thread)
        else:
            sys.addaudithook(lambda event, _: event in OPENS and self._note())

    def _note(self):
        if next(self.count) == self.nth:
            self.has_come = True
            if self.of == "threads":
                threading.stack_size(1 << 47)
            else:
                resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, self._limits[1]))
            self._begun.release()

    def _end_each(self):
        while self._begun.acquire():
            time.sleep(SECONDS)
            threading.stack_size(0)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)


def patiently(call, *args, **options):
    """A call may fail, if it says why. It must work once the shortage is over."""
    for _ in range(100):
        try:
            return call(*args, **options)
        except (StoreUnavailable, RuntimeError, OSError) as error:
            if not isinstance(error, StoreUnavailable):
                assert "can't start" in str(error) or "Too many open" in str(error), repr(error)
            last = error
        time.sleep(SECONDS / 3)
    raise last


@attrs.define
class Echo(Spot):
    async def on_message(self, message):
        self.context.broadcast(message)
        return message


def everything(store, loop):
    ran = set()

    async def handle(batch):
        ran.add(batch.queue)

    system = patiently(lambda: ActorSystem(store).start())
    patiently(lambda: system.spawn(ShardScanner(interval=0.2)))
    patiently(lambda: system.spawn(BacklogWorker("async", handle, interval=0.2), name="async"))
    plain = BacklogWorker("plain", lambda batch: ran.add(batch.queue), interval=0.2)
    patiently(lambda: system.spawn(attrs.evolve(plain)))
    patiently(lambda: system.spawn(SpotHost([Echo], durable=True)))
    patiently(system.timers.set, "plain", "k", delay=0)
    patiently(lambda: loop.run_until_complete(system.backlog.publish.aio("async", "k")))
    with contextlib.ExitStack() as stack:
        values = patiently(lambda: stack.enter_context(system.spots.watch("e")))
        assert patiently(system.spots.ask, "e", "hello", start=Echo()) == "hello"
        assert next(value for value in values if not isinstance(value, Missed)) == "hello"
    until(lambda: ran == {"plain", "async"} and not patiently(system.backlog.stats))
    until(lambda: system.health().ok)
    assert patiently(system.stop).abandoned == ()


def main(store, of):
    logging.disable(logging.WARNING)
    loop, shortage = asyncio.new_event_loop(), Shortage(of)
    for nth in itertools.count():  # the first run has none, and imports all that is needed
        shortage.nth, shortage.count, shortage.has_come = nth, itertools.count(1), False
        print(nth, flush=True)
        everything(f"{store}{uuid.uuid4().hex[:8]}", loop)
        shortage.nth = 0
        time.sleep(SECONDS * 1.5 * shortage.has_come)
        gc.collect()
        until(lambda: threading.active_count() == 2)
        if nth and not shortage.has_come:
            return loop.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
