"""Runs claimed batches, so many at a time. It outlives the worker's restarts."""

from collections import deque
from collections.abc import Callable

from ..actor import Context
from ..runtime.time.clock import NEVER
from ..runtime.time.histogram import Histogram
from .executors import Dispatcher, Executor, OnThreads
from .hung_handlers import HungHandlers
from .leased_batch import LeasedBatch
from .places import Places
from .quick_runs import QuickRun, QuickRuns
from .running_keys import RunningKeys

_TIME_TO_CANCEL = 10**9  # after which a coroutine that has timed out counts as hung


class Runner:
    """It is the `Dispatcher` of its executor."""

    def __init__(
        self,
        context: Context,
        make_executor: Callable[[Dispatcher], Executor],
        concurrency: int,
        timeout_ns: int | None,
        on_end: Callable[[], None],
        places: Places | None,
    ) -> None:
        self.waiting: deque[LeasedBatch] = deque()
        self.finished: deque[LeasedBatch] = deque()
        self.active = 0
        self.revocations = 0  # how often leases of the queue are known to have been revoked
        self.running: dict[LeasedBatch, int] = {}  # and since when
        self.lateness, self.handler_time = Histogram(), Histogram()
        self._context = context
        self._now = context.clock.monotonic_ns
        self._running_keys = context.shared(RunningKeys)
        self._concurrency = concurrency

        self._on_end = on_end
        self.quick_runs = QuickRuns(self._running_keys, self.running.__setitem__)
        self._executor = executor = make_executor(self)
        is_plain = not (timeout_ns or places or context.middleware)
        self._quick_executor = executor if is_plain and isinstance(executor, OnThreads) else None
        self._hung = HungHandlers(context, executor)
        self._places = places
        if places:
            with self._running_keys.lock:
                places.join(self, on_end)

    @property
    def room(self) -> int:
        """For how many more handlers, now."""
        own = self._concurrency - self.active
        return min(own, self._places.free) if self._places else own

    @property
    def unstarted(self) -> int:
        return len(self.waiting) + self.quick_runs.waiting

    def admit_quickly(self, run: QuickRun) -> bool:
        """Returns False if its batches must go the long way. They do unless it claims ahead."""
        if not self._quick_executor or run.count <= self._concurrency:
            return False
        running_keys, keys = self._running_keys, [key for key, _ in run.waiting]
        with running_keys.lock:
            if self.waiting or run.revocations != self.revocations or running_keys.last_attempts:
                return False
            if not running_keys.keys.isdisjoint(keys):
                return False
            running_keys.keys.update(keys)
            self.quick_runs.runs = [*self.quick_runs.runs, run]
        return True

    def readmit(self, group: list[LeasedBatch], run: QuickRun) -> None:
        """Those that a quick run has not started. They are older than all that wait."""
        with self._running_keys.lock:
            if self._now() < run.terms.start_by and run.revocations == self.revocations:
                self.waiting.extendleft(reversed(group))
            else:
                for leased in group:
                    self.end(leased, None)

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
                    break
                self.active += 1
            self._executor.start(leased)
        while self._quick_executor and self.quick_runs.runs:
            with self._running_keys.lock:
                run = self.quick_runs.next_to_work_on(self._now()) if self.room > 0 else None
                if run is None:
                    return
                self.active += 1
            self._quick_executor.start(run)

    def start_alone(self, leased: LeasedBatch) -> None:
        with self._running_keys.lock:
            self._running_keys.keys.add(leased.key)
            self.active += 1
        self._executor.start(leased)

    def recall(self, claimed_by: int) -> None:
        """End the batches that were claimed by then and have not started."""
        with self._running_keys.lock:
            self.quick_runs.recall(claimed_by)
            while self.waiting and self.waiting[0].claimed <= claimed_by:
                self.end(self.waiting.popleft(), None)

    def end(self, leased: LeasedBatch, error: BaseException | None) -> None:
        """Call it under the lock of `RunningKeys`. The first outcome counts."""
        if not leased.ended:
            leased.ended, leased.error = True, error
            self.finished.append(leased)
            self._on_end()

    def poke(self) -> None:
        self._on_end()

    def after_quick_run(self) -> QuickRun | LeasedBatch | None:
        with self._running_keys.lock:
            following = self._pick() or self.quick_runs.next_to_work_on(self._now())
            self.active -= following is None
        self._on_end()
        return following

    def began(self, leased: LeasedBatch) -> None:
        leased.ran, self.running[leased] = True, self._now()
        if (batch := leased.batch).attempt == 1:
            due = batch.tasks[0].due_at_unix_us * 1000
            self.lateness.add(max(self._context.clock.time_ns() - due, 0))
        if timeout := leased.held.options.timeout:
            deadline = self._now() + timeout
            leased.alarm = self._context.call_at(deadline, lambda: self._time_up(leased))

    def _time_up(self, leased: LeasedBatch) -> None:
        """The batch fails now. Its key counts as running until the handler has returned."""
        with self._running_keys.lock:
            if leased.ended or self._put_off_timeout(leased):
                return
            seconds = (leased.held.options.timeout or 0) / 1e9
            leased.held.timed_out = True
            self.end(leased, TimeoutError(f"the handler took more than {seconds} s"))
        leased.call_off()
        if leased.coroutine:
            self._context.call_at(self._now() + _TIME_TO_CANCEL, lambda: self._free_place(leased))
        else:
            self._free_place(leased)

    def _put_off_timeout(self, leased: LeasedBatch) -> bool:
        held, now, timeout = leased.held, self._now(), leased.held.options.timeout or 0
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

    def ended(self, leased: LeasedBatch, error: BaseException | None) -> LeasedBatch | None:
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
