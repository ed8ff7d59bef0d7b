"""How an outbox's calls take effect once, however often they come.

Their sender numbers them, and sends none before those with a lower number have taken effect or have
been given up. The store keeps a receipt for each sender and lane, which is the last number, and
changes it in the same step that carries out the call.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from .contract import Numbered

RECEIPT_US = 7 * 86_400_000_000  # for which one is kept after `retire`, against a frozen process


def in_runs(calls: Sequence[Numbered], *, after: int) -> Iterator[list[Any]]:
    """The calls past that number, in lists of one kind."""
    fresh = (call for number, call in calls if number > after)
    return (list(run) for _, run in groupby(fresh, type))
