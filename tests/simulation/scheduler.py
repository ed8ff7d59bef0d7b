"""Processes, threads and time, all in one real thread. The seed decides who runs next."""

import heapq
import itertools

from greenlet import getcurrent, greenlet

from tickwright.actors.runtime.time.clock import Clock
from tickwright.actors.runtime.waiting.scheduler import Scheduler
from tickwright.actors.runtime.waiting.waits import Wait

SECOND = 10**9
EPOCH = 2_208_988_800 * SECOND  # 2040-01-01
MOST_STEPS = 2_000_000


class Loop:
    """Runs one simulated thread at a time, until it waits. Only waiting takes time."""

    def __init__(self, random):
        self.random, self.now, self.steps = random, 0, 0
        self._heap, self._order, self._main = [], itertools.count(), getcurrent()

    @property
    def seconds(self):
        return self.now / SECOND

    def call_later(self, seconds, action, process=None):
        """With up to 0.1 ms more, which is what shuffles those who are ready together."""
        at = self.now + int(seconds * SECOND) + 1 + int(self.random.random() * 100_000)
        heapq.heappush(self._heap, (at, next(self._order), action, process))

    def run(self, until):
        while not until():
            self.now, _, action, process = heapq.heappop(self._heap)
            self.steps += 1
            assert self.steps < MOST_STEPS, "something spins"
            if process and process.dead:
                continue
            if process and process.stalled_until > self.seconds:
                self.call_later(process.stalled_until - self.seconds, action, process)
            else:
                action()

    def suspend(self):
        self._main.switch()


class Gate:
    def __init__(self, process):
        self._process, self._open, self._wake = process, False, None

    def acquire(self, blocking=True, timeout=-1):
        if not self._open and blocking and timeout:
            loop, thread = self._process.loop, getcurrent()

            def wake():
                if self._wake is wake:
                    self._wake = None
                    thread.switch()

            self._wake = wake
            if timeout > 0:
                loop.call_later(timeout, wake, self._process)
            loop.suspend()
        passed, self._open = self._open, False
        return passed

    def release(self):
        if self._open:
            raise RuntimeError("the gate is open already")
        self._open = True
        if self._wake:
            self._process.loop.call_later(0, self._wake, self._process)


class Thread:
    def __init__(self, process, name, run):
        self.name, self.ident = name, None
        self._process, self._run, self._joiners, self._ended = process, run, [], False

    def start(self):
        process = self._process
        if process.is_out_of_threads:
            raise RuntimeError("can't start new thread")
        self.ident = next(process.thread_ids)
        process.threads.append(self)

        def begin():
            self._greenlet = greenlet(self._main)
            self._greenlet.thread = self
            self._greenlet.switch()

        process.loop.call_later(0, begin, process)

    def is_alive(self):
        return self.ident is not None and not self._ended

    def join(self, timeout=None):
        if self.is_alive():
            self._joiners.append(gate := Gate(self._process))
            gate.acquire(timeout=-1 if timeout is None else timeout)

    def _main(self):
        self._run()
        self._ended = True
        for gate in self._joiners:
            gate.release()


class Driver:
    """In place of pykka's."""

    def __init__(self, process, name, work, on_escape):
        self.thread, self._gate = Thread(process, name, self._run), Gate(process)
        self.start, self.wake = self.thread.start, self._gate.release
        self._work, self._on_escape = work, on_escape

    def _run(self):
        try:
            while self._gate.acquire() and self._work():
                pass
        except Exception as error:
            self._on_escape(error)
            raise


class Answered(Wait):
    def __init__(self, process, reply, timeout):
        self._gate, self._reply, self._timeout = Gate(process), reply, timeout

    def block(self):
        self._reply.watch(self._gate.release)
        return self._gate.acquire(timeout=-1 if self._timeout is None else max(self._timeout, 0))

    async def aio(self):
        raise AssertionError("the simulation has no event loop")


class Process(Scheduler):
    """Its threads stand still while it is stalled, and for ever once it is dead."""

    def __init__(self, loop, pid, name):
        self.loop, self.pid, self.name = loop, pid, name
        self.dead, self.stalled_until, self.skew = False, 0, 0
        self.is_out_of_threads = False
        self.threads, self.thread_ids = [], itertools.count(1)
        self.random = loop.random.random
        self.clock, born = Clock(), loop.random.randrange(SECOND, 1000 * SECOND)
        self.clock.monotonic_ns = lambda: born + loop.now
        self.clock.time_ns = lambda: EPOCH + loop.now + int(self.skew * SECOND)

    def monotonic(self):
        return self.clock.monotonic_ns() / SECOND

    def thread_id(self):
        return getcurrent().thread.ident

    def new_id(self, size):
        return self.loop.random.randbytes(size).hex()

    def new_thread(self, name, run):
        return Thread(self, name, run)

    def new_driver(self, name, work, on_escape):
        return Driver(self, name, work, on_escape)

    def closed_gate(self):
        return Gate(self)

    def answered(self, reply, timeout=None):
        return Answered(self, reply, timeout)

    def start(self, run, *args):
        thread = Thread(self, run.__name__, lambda: run(*args))
        thread.start()
        return thread

    def sleep(self, seconds):
        Gate(self).acquire(timeout=max(seconds, 1e-9))


def running_process():
    thread = getattr(getcurrent(), "thread", None)
    return thread and thread._process
