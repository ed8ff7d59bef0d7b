"""Runs claimed batches, so many at a time. It outlives the worker's restarts."""

import inspect
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context as Variables
from typing import Any

from ...messages import Batch, Work
from ..actor import Context
from ..runtime.clock import NEVER
from ..runtime.coroutines import Done, Running
from ..runtime.histogram import Histogram
from ..runtime.results import work_left_in
from ..runtime.waits import Steps
from .hung import HungHandlers
from .leased import LeasedBatch
from .places import Places
from .running import RunningKeys

_TIME_TO_CANCEL = 10**9  # after which a coroutine that has timed out counts as hung


class _BatchLoop:
    """A pool job that runs batches for as long as some wait."""

    def __init__(self, runner: "Runner", leased: LeasedBatch) -> None:
        self._runner = runner
        self._leased: LeasedBatch | None = leased

    def __str__(self) -> str:
        return str(self._leased)

    def __call__(self) -> None:
        thread = threading.current_thread().name
        while self._leased:
            self._leased.thread = thread
            self._leased = Variables().run(self._runner.run_plain, self._leased)


class Runner:
    def __init__(
        self,
        context: Context,
        handler: Callable[[Batch], Any],
        concurrency: int,
        timeout_ns: int | None,
        on_end: Callable[[], None],
        places: Places | None,
    ) -> None:
        self.waiting: deque[LeasedBatch] = deque()
        self.ended: deque[LeasedBatch] = deque()
        self.active = 0
        self.revocations = 0  # how often leases of the queue are known to have been revoked
        self.running: dict[LeasedBatch, int] = {}  # and since when
        self.lateness, self.handler_time = Histogram(), Histogram()
        self._context = context
        self._now = context.clock.monotonic_ns
        self._running_keys = context.services.shared(RunningKeys)
        self._handler = handler
        self._middleware = context.services.middleware
        self._concurrency = concurrency
        self._timeout_ns = timeout_ns
        self._on_end = on_end
        self._pool = None if inspect.iscoroutinefunction(handler) else context.pool(concurrency)
        self._hung = HungHandlers(context, self._pool)
        self._places = places
        if places:
            with self._running_keys.lock:
                places.join(self, on_end)

    @property
    def room(self) -> int:
        """For how many more handlers, now."""
        own = self._concurrency - self.active
        return min(own, self._places.free) if self._places else own

    def admit(self, group: list[LeasedBatch], revocations: int, start_by: int | None) -> None:
        """Have these wait for a thread, unless there was a revocation since before their claim.

        Those for which no thread is free now are handed back unless they `start_by` then.
        """
        with self._running_keys.lock:
            if start_by is not None:
                for leased in group[max(self._concurrency - self.active - len(self.waiting), 0) :]:
                    leased.start_by = min(leased.start_by, start_by)
            if revocations == self.revocations:
                self.waiting += group
            else:
                for leased in group:
                    self.end(leased, None)

    def revoke(self) -> None:
        """Any of the waiting batches may have been purged. Those that weren't are claimed again."""
        with self._running_keys.lock:
            self.revocations += 1
        self.recall(NEVER)

    def has_room_for(self, leased: LeasedBatch) -> bool:
        with self._running_keys.lock:
            return self.room > 0 and leased.key not in self._running_keys.keys

    def start_more(self) -> None:
        while self.waiting and self.active < self._concurrency:
            with self._running_keys.lock:
                leased = self._pick() if self.room > 0 else None
                if leased is None:
                    return
                self.active += 1
            self._launch(leased)

    def start_alone(self, leased: LeasedBatch) -> None:
        with self._running_keys.lock:
            self._running_keys.keys.add(leased.key)
            self.active += 1
        self._launch(leased)

    def recall(self, claimed_by: int) -> None:
        """End the batches that were claimed by then and have not started."""
        with self._running_keys.lock:
            while self.waiting and self.waiting[0].claimed <= claimed_by:
                self.end(self.waiting.popleft(), None)

    def end(self, leased: LeasedBatch, error: BaseException | None) -> None:
        """Call it under the lock of `RunningKeys`. The first outcome counts."""
        if not leased.ended:
            leased.ended, leased.error = True, error
            self.ended.append(leased)
            self._on_end()

    def run_plain(self, leased: LeasedBatch) -> LeasedBatch | None:
        """Returns the next to run on this thread."""
        if not leased.batch.tasks:  # it can't be decoded
            return self._handler_ended(leased, None)
        error = None
        self._begin(leased)
        try:
            if self._middleware:
                self._middleware.run(_work_of(leased), lambda: self._call_plain(leased))
            else:
                self._call_plain(leased)
        except BaseException as raised:
            error = raised
        self._running_keys.wait_until_unlocked()
        return self._handler_ended(leased, error)

    def _call_plain(self, leased: LeasedBatch) -> None:
        # As from a lambda or a decorator around an async def.
        if (result := self._handler(leased.batch)) is not None and (
            rest := work_left_in(result, futures=True)
        ):
            self._run_async(leased, rest, None).wait()

    def _launch(self, leased: LeasedBatch) -> None:
        if self._pool:
            self._pool.submit(_BatchLoop(self, leased))
            return

        def done(_: object, error: BaseException | None) -> None:
            if following := self._handler_ended(leased, error):
                self._launch(following)

        # A task inherits its maker's variables.
        Variables().run(self._run_async, leased, self._run_coroutine(leased), done)

    async def _run_coroutine(self, leased: LeasedBatch) -> None:
        if not leased.batch.tasks:  # it can't be decoded
            return
        self._begin(leased)
        if self._middleware:
            await self._middleware.awaiting(_work_of(leased), lambda: self._call_async(leased))
        else:
            await self._call_async(leased)

    async def _call_async(self, leased: LeasedBatch) -> None:
        if rest := work_left_in(await self._handler(leased.batch), futures=True):
            await rest

    def _run_async(self, leased: LeasedBatch, coroutine: Steps[Any], done: Done | None) -> Running:
        running = leased.coroutine = self._context.run_async(leased, coroutine, done)
        if leased.called_off:
            running.cancel()
        return running

    def _begin(self, leased: LeasedBatch) -> None:
        leased.ran, self.running[leased] = True, self._now()
        if (batch := leased.batch).attempt == 1:
            due = batch.tasks[0].due_at_unix_us * 1000
            self.lateness.add(max(self._context.clock.time_ns() - due, 0))
        if self._timeout_ns:
            deadline = self._now() + self._timeout_ns
            leased.alarm = self._context.call_at(deadline, lambda: self._time_up(leased))

    def _time_up(self, leased: LeasedBatch) -> None:
        """The batch fails now. Its key counts as running until the handler has returned."""
        with self._running_keys.lock:
            if leased.ended or self._put_off_timeout(leased):
                return
            seconds = (self._timeout_ns or 0) / 1e9
            leased.held.timed_out = True
            self.end(leased, TimeoutError(f"the handler took more than {seconds} s"))
        leased.call_off()
        if leased.coroutine:
            self._context.call_at(self._now() + _TIME_TO_CANCEL, lambda: self._free_place(leased))
        else:
            self._free_place(leased)

    def _put_off_timeout(self, leased: LeasedBatch) -> bool:
        held, now, timeout = leased.held, self._now(), self._timeout_ns or 0
        deadline = self.running.get(leased, now) + timeout + held.waited
        if held.is_waiting:
            deadline = now + min(timeout, _TIME_TO_CANCEL)
        elif not held.waited or deadline <= now:
            return False
        leased.alarm = self._context.call_at(deadline, lambda: self._time_up(leased))
        return True

    def _free_place(self, leased: LeasedBatch) -> None:
        with self._running_keys.lock:
            if leased in self.running:
                self.active -= self._hung.add(leased)
        self._on_end()

    def _handler_ended(
        self, leased: LeasedBatch, error: BaseException | None
    ) -> LeasedBatch | None:
        if began := self.running.pop(leased, 0):
            self.handler_time.add(self._now() - began)
        if leased.alarm:
            self._context.cancel(leased.alarm)
        leased.drop_batch()
        running_keys = self._running_keys
        with running_keys.lock:
            running_keys.keys.discard(leased.key)
            late = leased.ended
            self.end(leased, error)
            if late and leased in self._hung and not self._hung.remove(leased):
                following = None  # it has given up its place
            else:
                following = self._pick()
                self.active -= following is None
        if running_keys.last_attempts or late or (self._places and not following):
            running_keys.notify()
        if leased.on_return:
            leased.on_return()
        return following

    def _pick(self) -> LeasedBatch | None:
        running_keys, now = self._running_keys, self._now()
        if running_keys.last_attempts and running_keys.holds_back_others(now):
            return None
        while self.waiting:
            leased = self.waiting.popleft()
            if now >= leased.start_by or leased.key in running_keys.keys or leased.called_off:
                self.end(leased, None)
            else:
                running_keys.keys.add(leased.key)
                return leased
        return None


def _work_of(leased: LeasedBatch) -> Work:
    return Work("batch", leased.batch.queue, leased.batch)
