"""Durations, counted into fixed buckets."""

from bisect import bisect_left
from typing import Any

BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)  # seconds
_BOUNDS_NS = tuple(round(bound * 1e9) for bound in BOUNDS)


class Histogram:
    """It takes no lock, so a count may rarely be lost between threads."""

    __slots__ = ("_counts", "_total")

    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self._total = 0

    def add(self, nanoseconds: int) -> None:
        self._counts[bisect_left(_BOUNDS_NS, nanoseconds)] += 1
        self._total += nanoseconds

    def figures(self) -> dict[str, Any]:
        return {"counts": list(self._counts), "sum": self._total / 1e9}
