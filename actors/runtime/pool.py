"""A bounded pool of threads for plain handlers."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context

from .clock import Activity

log = logging.getLogger("tickwright")
Job = Callable[[], object]


class Pool:
    """Runs jobs in order on up to `size` daemon threads. `str(job)` names it if it is abandoned.

    One more thread is always on its way while jobs wait. It gets the GIL only if those at work
    block, so quick jobs run in a row on one thread, and a slow job holds up no other.
    """

    def __init__(self, name: str, size: int, activity: Activity | None) -> None:
        self.patient = True  # whether `close` waits for running jobs
        self._name = name
        self._unstarted = size
        self._activity = activity
        self._jobs: deque[Job] = deque()
        self._running: dict[threading.Thread, list[Job | None]] = {}
        self._idle: list[threading.Lock] = []
        self._called = False
        self._closed = False
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        if self._activity:
            self._activity.begin()
        self._jobs.append(job)
        if not self._called and (self._idle or self._unstarted):
            self._call_thread()

    def owns(self, thread_id: object) -> bool:
        return any(thread.ident == thread_id for thread in list(self._running))

    def close(self, deadline: float) -> list[str]:
        """Let the threads end once the jobs are done. Returns those unfinished at `deadline`."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()
        abandoned: list[str] = []
        for thread, current in list(self._running.items()):
            thread.join(max(deadline - time.monotonic(), 0) * self.patient)
            if (job := current[0]) is not None:
                abandoned.append(f"{job} (thread {thread.name})")
            else:
                thread.join(0.1)  # it has nothing left to do but end
        return abandoned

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
        current: list[Job | None] = [None]
        name = f"tickwright-{self._name}-{len(self._running) + 1}"
        thread = threading.Thread(target=self._work, args=(current,), name=name, daemon=True)
        self._called = True
        self._unstarted -= 1
        self._running[thread] = current
        try:
            thread.start()
        except RuntimeError as error:  # a thread limit, or the interpreter is exiting
            del self._running[thread]
            self._called = False
            self._unstarted = 0 if self._running else self._unstarted + 1
            log.warning("%s goes on with %d threads: %s", self._name, len(self._running), error)

    def _work(self, current: list[Job | None]) -> None:
        gate = threading.Lock()
        gate.acquire()
        while True:
            self._called = False
            self._run_jobs(current)
            with self._lock:
                # Join the idle, then look again: a job submitted in between is seen by one side.
                self._idle.append(gate)
                if self._jobs or self._closed:
                    self._idle.pop()
                    if self._jobs:
                        continue
                    return
            gate.acquire()

    def _run_jobs(self, current: list[Job | None]) -> None:
        jobs, activity = self._jobs, self._activity
        while jobs:
            try:
                job = current[0] = jobs.popleft()
            except IndexError:  # another thread took the last
                break
            if jobs and not self._called and (self._idle or self._unstarted):
                self._call_thread()
            try:
                Context().run(job)  # so that no job sees another's `ContextVar`s
            except BaseException:
                log.exception("%s failed", job)
            current[0] = None
            if activity:
                activity.end()
