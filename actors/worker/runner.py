"""Runs claimed batches, so many at a time. It outlives the worker's restarts."""

import inspect
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context as Variables
from typing import Any

from ...messages import Batch
from ..access.floor import START_WITHIN, Floor
from ..runtime.actor import Context
from ..runtime.clock import NEVER
from ..runtime.coroutines import Done, Running
from ..runtime.histogram import Histogram
from ..runtime.results import work_left_in
from ..runtime.waits import Steps
from .flight import Flight


class _Shift:
    """A pool job that runs batches for as long as some wait."""

    def __init__(self, runner: "Runner", flight: Flight) -> None:
        self._runner = runner
        self._flight: Flight | None = flight

    def __str__(self) -> str:
        return str(self._flight)

    def __call__(self) -> None:
        thread = threading.current_thread()
        while self._flight:
            self._flight.thread = thread
            self._flight = Variables().run(self._runner.run_plain, self._flight)


class Runner:
    def __init__(
        self,
        context: Context,
        floor: Floor,
        handler: Callable[[Batch], Any],
        concurrency: int,
        timeout_ns: int | None,
        on_landing: Callable[[], None],
    ) -> None:
        self.waiting: deque[Flight] = deque()
        self.landed: deque[Flight] = deque()
        self.active = 0
        self.revocations = 0  # how often leases of the queue are known to have been revoked
        self.running: dict[Flight, int] = {}  # and since when
        self.lateness, self.handler_time = Histogram(), Histogram()
        self._context = context
        self._now = context.clock.monotonic_ns
        self._floor = floor
        self._handler = handler
        self._concurrency = concurrency
        self._timeout_ns = timeout_ns
        self._on_landing = on_landing
        self._pool = None if inspect.iscoroutinefunction(handler) else context.pool(concurrency)

    def admit(self, flights: list[Flight], revocations: int) -> None:
        """Have these wait for a thread, unless there was a revocation since before their claim."""
        with self._floor.lock:
            if revocations == self.revocations:
                self.waiting += flights
            else:
                for flight in flights:
                    self.land(flight, None)

    def revoke(self) -> None:
        """Any of the waiting batches may have been purged. Those that weren't are claimed again."""
        with self._floor.lock:
            self.revocations += 1
        self.recall(NEVER)

    def has_room_for(self, flight: Flight) -> bool:
        return self.active < self._concurrency and flight.name not in self._floor.running

    def start_more(self) -> None:
        while self.waiting and self.active < self._concurrency:
            with self._floor.lock:
                flight = self._pick() if self.active < self._concurrency else None
                if flight is None:
                    return
                self.active += 1
            self._launch(flight)

    def start_alone(self, flight: Flight) -> None:
        with self._floor.lock:
            self._floor.running.add(flight.name)
            self.active += 1
        self._launch(flight)

    def recall(self, claimed_by: int) -> None:
        """Land the batches that were claimed by then and have not started."""
        with self._floor.lock:
            while self.waiting and self.waiting[0].claimed <= claimed_by:
                self.land(self.waiting.popleft(), None)

    def land(self, flight: Flight, error: BaseException | None) -> None:
        """Call it under the floor's lock. The first outcome counts."""
        if not flight.landed:
            flight.landed, flight.error = True, error
            self.landed.append(flight)
            self._on_landing()

    def run_plain(self, flight: Flight) -> Flight | None:
        """Returns the next to run on this thread."""
        error = None
        self._begin(flight)
        try:
            # As from a lambda or a decorator around an async def.
            if rest := work_left_in(self._handler(flight.batch), futures=True):
                self._run_async(flight, rest, None).wait()
        except BaseException as raised:
            error = raised
        return self._end(flight, error)

    def _launch(self, flight: Flight) -> None:
        if self._pool:
            self._pool.submit(_Shift(self, flight))
            return

        async def run() -> None:
            self._begin(flight)
            if rest := work_left_in(await self._handler(flight.batch), futures=True):
                await rest

        def done(_: object, error: BaseException | None) -> None:
            if following := self._end(flight, error):
                self._launch(following)

        Variables().run(self._run_async, flight, run(), done)  # a task inherits its maker's

    def _run_async(self, flight: Flight, coroutine: Steps[Any], done: Done | None) -> Running:
        running = flight.coroutine = self._context.run_async(flight, coroutine, done)
        if flight.called_off:
            running.cancel()
        return running

    def _begin(self, flight: Flight) -> None:
        flight.ran, self.running[flight] = True, self._now()
        if flight.batch.attempt == 1:
            due = flight.batch.tasks[0].due_at_unix_us * 1000
            self.lateness.add(max(self._context.clock.time_ns() - due, 0))
        if self._timeout_ns:
            deadline = self._now() + self._timeout_ns
            flight.alarm = self._context.call_at(deadline, lambda: self._time_up(flight))

    def _time_up(self, flight: Flight) -> None:
        """The batch fails now. Its key stays on the floor until the handler has returned."""
        with self._floor.lock:
            if flight.landed:
                return
            seconds = (self._timeout_ns or 0) / 1e9
            flight.timed_out = True
            self.land(flight, TimeoutError(f"the handler took more than {seconds} s"))
        flight.call_off()

    def _end(self, flight: Flight, error: BaseException | None) -> Flight | None:
        if began := self.running.pop(flight, 0):
            self.handler_time.add(self._now() - began)
        if flight.alarm:
            self._context.cancel(flight.alarm)
        floor = self._floor
        with floor.lock:
            floor.running.discard(flight.name)
            late = flight.landed
            self.land(flight, error)
            following = self._pick()
            self.active -= following is None
        if floor.last_attempts or late:
            floor.notify()
        if flight.on_return:
            flight.on_return()
        return following

    def _pick(self) -> Flight | None:
        floor, now = self._floor, self._now()
        while self.waiting and not floor.is_held(now):
            flight = self.waiting.popleft()
            stale = now >= min(flight.expires, flight.claimed + START_WITHIN)
            if stale or flight.name in floor.running or flight.called_off:
                self.land(flight, None)
            else:
                floor.running.add(flight.name)
                return flight
        return None
