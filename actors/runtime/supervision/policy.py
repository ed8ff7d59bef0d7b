"""Supervision as plain decisions: whether to restart, when, and who else."""

from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from ....messages import checks

T = TypeVar("T")

RESTARTS = ("permanent", "transient", "temporary")
STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")


def exponential(first: float, limit: float, step: int) -> float:
    """`first` at step 0, doubling with each step up to `limit`."""
    return min(first * 2.0 ** min(step, 64), limit)


class Budget:
    """At most `max_restarts` in any `within` seconds. The first is at once, the rest back off."""

    def __init__(
        self, max_restarts: object, within: object, backoff: object, max_backoff: object
    ) -> None:
        self._max_restarts = checks.whole("max_restarts", max_restarts, 0)
        self._within = checks.seconds("within", within)
        self._backoff = checks.seconds("backoff", backoff, zero=True)
        self._max_backoff = checks.seconds("max_backoff", max_backoff, zero=True)
        self._recent: deque[float] = deque()

    def spend(self, now: float) -> float | None:
        """The delay before one more restart, or None if the budget is spent."""
        while self._recent and self._recent[0] <= now - self._within:
            self._recent.popleft()
        before = len(self._recent)
        if before >= self._max_restarts:
            return None
        self._recent.append(now)
        return exponential(self._backoff, self._max_backoff, before - 1) if before else 0.0

    def reset(self) -> None:
        self._recent.clear()


def should_restart(restart: str, *, failed: bool) -> bool:
    return restart == "permanent" or (restart == "transient" and failed)


def affected(strategy: str, children: Sequence[T], child: T) -> Sequence[T]:
    """Those that restart when `child` does, in order of starting."""
    if strategy == "one_for_one":
        return [child]
    return children if strategy == "one_for_all" else children[children.index(child) :]
