"""A bounded pool of threads for plain handlers."""

import logging
from collections import deque
from collections.abc import Callable
from contextvars import Context

from ....messages.locks import new_lock
from ..time.clock import Activity
from ..waiting.driver import Thread
from ..waiting.scheduler import Gate, Scheduler
from .shortages import Shortages

log = logging.getLogger("tickwright")
Job = Callable[[], object]


class _Slot:
    job: Job | None = None  # that a thread is running


class Pool:
    """Runs jobs in order on up to `size` daemon threads. `str(job)` names it if it is abandoned.

    One more thread is always on its way while jobs wait. It gets the GIL only if those at work
    block, so quick jobs run in a row on one thread, and a slow job holds up no other.
    """

    def __init__(
        self,
        name: str,
        size: int,
        scheduler: Scheduler,
        activity: Activity | None = None,
        shortages: Shortages | None = None,
    ) -> None:
        """Without `shortages`, a job that gets no thread waits for `submit` or `revive`."""
        self._shortages = shortages
        self.patient = True  # whether `close` waits for running jobs
        self._name = name
        self._unstarted = size
        self._scheduler = scheduler
        self._activity = activity
        self._jobs: deque[Job] = deque()
        self._running: dict[Thread, _Slot] = {}
        self._idle: list[Gate] = []
        self._called = False
        self._closed = False
        self._lock = new_lock()

    def submit(self, job: Job) -> None:
        if self._activity:
            self._activity.begin()
        self._jobs.append(job)
        if not self._called and (self._idle or self._unstarted):
            self._call_thread()

    def revive(self) -> None:
        """Try again to get a thread for the jobs that wait."""
        if self._jobs:
            self._call_thread()

    def grow(self) -> None:
        """Allow one more thread."""
        with self._lock:
            self._unstarted += 1

    def owns(self, thread_id: object) -> bool:
        return any(thread.ident == thread_id for thread in list(self._running))

    def close(self, deadline: float) -> list[str]:
        """Let the threads end once the jobs are done. Returns those unfinished at `deadline`."""
        if not self._running:
            self.revive()
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()
        for thread, slot in list(self._running.items()):
            thread.join(max(deadline - self._scheduler.monotonic(), 0) * self.patient)
            if slot.job is None:
                thread.join(0.1)  # it has nothing left to do but end
        return self.unfinished()

    def unfinished(self) -> list[str]:
        jobs = ((slot.job, thread) for thread, slot in list(self._running.items()))
        return [f"{job} (thread {thread.name})" for job, thread in jobs if job is not None]

    def _call_thread(self) -> None:
        with self._lock:
            if self._called or self._closed:
                return
            if self._idle:
                gate, self._called = self._idle[-1], True
                del self._idle[-1]  # not `pop`: `KeyboardInterrupt` can come after any call
                gate.release()
            elif self._unstarted:
                self._start_thread()

    def _start_thread(self) -> None:
        slot, name = _Slot(), f"{self._name}-{len(self._running) + 1}"
        thread = self._scheduler.new_thread(name, lambda: self._work(slot))
        self._called = True
        self._unstarted -= 1
        self._running[thread] = slot
        try:
            thread.start()
        except RuntimeError as error:  # a thread limit, or the interpreter is exiting
            del self._running[thread]
            self._called = False
            self._unstarted += 1
            if self._shortages:
                self._shortages.retry_soon(self.revive, f"a thread of {self._name}", error)
            elif not self._running:
                log.warning("a thread of %s can't start: %s", self._name, error)

    def _work(self, slot: _Slot) -> None:
        gate = self._scheduler.closed_gate()
        while True:
            self._called = False
            self._run_jobs(slot)
            with self._lock:
                # Join the idle, then look again: a job submitted in between is seen by one side.
                self._idle.append(gate)
                if self._jobs or self._closed:
                    self._idle.pop()
                    if self._jobs:
                        continue
                    return
            gate.acquire()

    def _run_jobs(self, slot: _Slot) -> None:
        jobs, activity = self._jobs, self._activity
        while jobs:
            try:
                job = slot.job = jobs.popleft()
            except IndexError:  # another thread took the last
                break
            if jobs and not self._called and (self._idle or self._unstarted):
                self._call_thread()
            try:
                Context().run(job)  # so that no job sees another's `ContextVar`s
            except BaseException:
                log.exception("%s failed", job)
            slot.job = None
            if activity:
                activity.end()
