"""Runs claimed batches, so many at a time. It outlives the worker's restarts."""

import inspect
from collections import deque
from collections.abc import Callable
from types import CoroutineType
from typing import Any, cast

from ...messages import Batch
from ..access.floor import Floor
from ..runtime.actor import Context
from ..runtime.coroutines import Done, Running
from ..runtime.histogram import Histogram
from ..runtime.ticker import Alarm
from ..runtime.waits import Steps


class Flight:
    """A batch, from its claim until the store knows how it went."""

    __slots__ = (
        "alarm",
        "batch",
        "claimed",
        "coroutine",
        "error",
        "expires",
        "landed",
        "name",
        "ran",
    )

    def __init__(self, batch: Batch, name: tuple[str, str], claimed: int, expires: int) -> None:
        self.batch = batch
        self.name = name  # its queue and key, as stored
        self.claimed = claimed
        self.expires = expires  # the soonest that its lease can end, on the monotonic clock
        self.ran = False
        self.landed = False
        self.error: BaseException | None = None
        self.coroutine: Running | None = None
        self.alarm: Alarm | None = None

    def __str__(self) -> str:
        return f"key {self.batch.key!r} of queue {self.batch.queue!r}"

    def call_off(self) -> None:
        self.batch.lost = True
        if self.coroutine:
            self.coroutine.cancel()


class _Shift:
    """A pool job that runs batches for as long as some wait."""

    def __init__(self, runner: "Runner", flight: Flight) -> None:
        self._runner = runner
        self._flight: Flight | None = flight

    def __str__(self) -> str:
        return str(self._flight)

    def __call__(self) -> None:
        while self._flight:
            self._flight = self._runner.run_plain(self._flight)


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
            result = self._handler(flight.batch)
            if type(result) is CoroutineType:  # from a lambda or a decorator around an async def
                self._run_async(flight, cast("Steps[Any]", result), None).wait()
        except BaseException as raised:
            error = raised
        return self._end(flight, error)

    def _launch(self, flight: Flight) -> None:
        if self._pool:
            self._pool.submit(_Shift(self, flight))
            return

        async def run() -> None:
            self._begin(flight)
            await self._handler(flight.batch)

        def done(_: object, error: BaseException | None) -> None:
            if following := self._end(flight, error):
                self._launch(following)

        self._run_async(flight, run(), done)

    def _run_async(self, flight: Flight, coroutine: Steps[Any], done: Done | None) -> Running:
        running = flight.coroutine = self._context.run_async(flight, coroutine, done)
        if flight.batch.lost:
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
        if floor.wanted_alone or late:
            floor.notify()
        return following

    def _pick(self) -> Flight | None:
        floor = self._floor
        while self.waiting and not floor.wanted_alone:
            flight = self.waiting.popleft()
            if flight.name in floor.running or flight.batch.lost or flight.expires <= self._now():
                self.land(flight, None)
            else:
                floor.running.add(flight.name)
                return flight
        return None
