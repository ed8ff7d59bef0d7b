"""Work that waits because the process is out of threads or descriptors."""

import logging
from collections.abc import Callable

from ....messages.locks import new_lock
from ..time.clock import Clock
from ..time.ticker import Ticker

log = logging.getLogger("tickwright")

_RETRY_AFTER = 100_000_000


class Shortages:
    """It needs neither itself, as it tries again from the ticker."""

    def __init__(self, clock: Clock, ticker: Ticker) -> None:
        self._now = clock.monotonic_ns
        self._ticker = ticker
        self._waiting: dict[Callable[[], object], str] = {}  # each with its problem, in words
        self._retrying: dict[Callable[[], object], str] = {}
        self._lock = new_lock()

    @property
    def problems(self) -> list[str]:
        with self._lock:
            return list(dict.fromkeys([*self._retrying.values(), *self._waiting.values()]))

    def retry_soon(self, again: Callable[[], object], what: str, error: Exception) -> None:
        """`again` must not block. If it fails too, it is to call this once more."""
        problem = f"{what} can't start: {error}"
        with self._lock:
            is_first, is_new = not self._waiting, not (self._waiting or self._retrying)
            self._waiting[again] = problem
        if is_new:
            log.warning("%s. It is tried again and again", problem)
        if is_first:
            self._ticker.call_at(self._now() + _RETRY_AFTER, self.retry)

    def retry(self) -> None:
        with self._lock:
            waiting = self._retrying = self._waiting
            self._waiting = {}
        for again in waiting:
            again()
        self._retrying = {}
