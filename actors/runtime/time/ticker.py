"""One heap of deadlines for the whole system."""

import contextlib
import heapq
import logging
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NewType

from ....messages.locks import new_reentrant_lock
from ..waiting.scheduler import Scheduler
from .clock import NEVER, Clock, ManualClock

log = logging.getLogger("tickwright")

# [deadline, tie-breaker, callback or None]: a list, because heapq compares those without Python.
Alarm = NewType("Alarm", list[Any])

_TIDY_AT = 1024


class Ticker:
    """Calls quick callbacks at monotonic deadlines, from its thread or from a `ManualClock`.

    Setting an alarm takes no lock. Pool threads do it after every tick, and a lock that they
    shared would make them queue for the GIL at each one.
    """

    def __init__(self, clock: Clock, scheduler: Scheduler) -> None:
        self._now = clock.monotonic_ns
        self._heap: list[Alarm] = []
        self._incoming: deque[Alarm] = deque()
        self._order = count()
        self._cancelled = 0
        self._heap_lock = new_reentrant_lock()
        self._asleep_until = 0
        # Not a SimpleQueue: before Python 3.13, its `get` can turn a tiny timeout into none at all.
        self._sleep = scheduler.closed_gate()
        self._closed = False
        self._thread = None
        if not isinstance(clock, ManualClock):
            self._thread = scheduler.new_thread("ticker", self._run)
            self._thread.start()

    def call_at(self, deadline: int, callback: Callable[[], object]) -> Alarm:
        alarm: Any = [deadline, next(self._order), callback]
        self._incoming.append(alarm)
        if deadline < self._asleep_until:
            self._wake()
        return alarm

    def cancel(self, alarm: Alarm | None) -> None:
        """An alarm that is firing at this moment may still call back."""
        if alarm is not None and alarm[2] is not None:
            alarm[2] = None
            self._cancelled += 1
            if self._cancelled % _TIDY_AT == 0:
                self._tidy()

    def next_deadline(self) -> int:
        with self._heap_lock:
            heap, incoming = self._heap, self._incoming
            for _ in range(len(incoming)):
                heapq.heappush(heap, incoming.popleft())
            while heap and heap[0][2] is None:
                heapq.heappop(heap)
                self._cancelled -= 1
            return heap[0][0] if heap else NEVER

    def fire(self, until: int) -> None:
        due: list[Alarm] = []
        with self._heap_lock:
            heap = self._heap
            while heap and heap[0][0] <= until:
                due.append(heapq.heappop(heap))
        for alarm in due:
            callback, alarm[2] = alarm[2], None
            if callback is not None:
                try:
                    callback()
                except Exception:
                    log.exception("an alarm's callback failed")

    def close(self) -> None:
        self._closed = True
        self._wake()
        if self._thread:
            self._thread.join()
        with self._heap_lock:
            self._heap.clear()
            self._incoming.clear()

    def _tidy(self) -> None:
        """Drop cancelled alarms once they are half of all, so that debouncing can't leak."""
        with self._heap_lock:
            if self._cancelled * 2 > len(self._heap) + len(self._incoming):
                self.next_deadline()
                self._heap = [alarm for alarm in self._heap if alarm[2] is not None]
                heapq.heapify(self._heap)
                self._cancelled = 0
                self._wake()

    def _wake(self) -> None:
        if self._thread:
            self._asleep_until = 0
            with contextlib.suppress(RuntimeError):  # it has been woken already
                self._sleep.release()

    def _run(self) -> None:
        while not self._closed:
            deadline = self.next_deadline()
            now = self._now()
            if deadline <= now:
                self.fire(now)
                continue
            # Announce the sleep, then look again: an alarm set in between is seen by one side.
            self._asleep_until = deadline
            if not self._incoming:
                self._sleep.acquire(timeout=min((deadline - now) / 1e9, 3600))
            self._asleep_until = 0
