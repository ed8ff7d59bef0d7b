"""Keeps a big store from slowing the pages, and many viewers from slowing the store.

Each reading runs on a thread of its own, which ends with it. A page waits only briefly, and then
shows the last result, or says that it is counting. A slow reading is repeated only after twenty
times as long as it took, however many people watch.
"""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import attrs

T = TypeVar("T")

_QUICK = 0.05  # seconds: a reading that takes less is made anew for each page
_REST = 20
_MOST_KEPT = 64
_FRESH = 3.0  # seconds
_STALE_FOR = 60.0  # seconds, after which an outcome is worse than none


@attrs.define
class _Reading:
    latest: "Future[Any] | None" = None
    under_way: "Future[Any] | None" = None
    took: float = 0.0
    ended_at: float = -math.inf
    stale_at: float = -math.inf


class Readings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept = OrderedDict[Hashable, _Reading]()

    def get(
        self, key: Hashable, read: Callable[[], T], patience: float, *, fresh: bool
    ) -> "Future[T] | None":
        """The newest outcome of `read` within `patience` seconds, or None if there is none yet.

        With `fresh`, an outcome that is some seconds old, or from before a change, counts as none.
        """
        with self._lock:
            reading, now = self._kept.setdefault(key, _Reading()), time.monotonic()
            is_due = fresh and now > reading.ended_at + _FRESH
            if is_due or now > reading.stale_at + _STALE_FOR:
                reading.latest, reading.stale_at = None, now
            self._kept.move_to_end(key)
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
            if reading.under_way is None and now >= reading.stale_at:
                self._start(reading, read)
            under_way = reading.under_way
        if under_way and reading.took <= patience:
            wait([under_way], patience)
        return reading.latest

    def expire(self) -> None:
        """After a change. A reading that is under way may have missed it, and is dropped."""
        with self._lock:
            for reading in self._kept.values():
                reading.under_way, reading.took, reading.ended_at = None, 0.0, -math.inf
                reading.stale_at = min(reading.stale_at, time.monotonic())

    def _start(self, reading: _Reading, read: Callable[[], object]) -> None:
        def run() -> None:
            began, outcome, rest = time.monotonic(), Future[object](), _REST
            try:
                outcome.set_result(read())
            except Exception as error:
                outcome.set_exception(error)
                rest = 0
            took = (time.monotonic() - began) if rest else 0.0
            with self._lock:
                if reading.under_way is ended:
                    reading.latest, reading.under_way, reading.took = outcome, None, took
                    reading.ended_at = time.monotonic()
                    reading.stale_at = reading.ended_at + (took * rest if took > _QUICK else 0)
            ended.set_result(None)

        ended = Future[None]()
        threading.Thread(target=run, name="tickwright-dashboard", daemon=True).start()
        reading.under_way = ended  # only now, or a thread that can't start would be waited for
