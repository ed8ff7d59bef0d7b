"""How the calls of an outbox or a spot take effect once, however often they come.

Their sender numbers them, and sends none before those with a lower number have taken effect or have
been given up. The store keeps a receipt for each sender and lane, which is the last number, and
changes it in the same step that carries out the call.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from .cluster import Forwarded, Posted
from .contract import Numbered


def in_runs(calls: Sequence[Numbered], *, after: int) -> Iterator[list[Any]]:
    """The calls past that number, in lists of one kind."""
    fresh = (call for number, call in calls if number > after)
    return (list(run) for _, run in groupby(fresh, type))


def admitted(
    letters: Sequence[tuple[int, str]], receipt: int, room: int
) -> tuple[list[str], Forwarded]:
    """The letters that `SpotStore.forward` is to post, and its result."""
    fresh = [letter for letter in letters if letter[0] > receipt]
    taken = fresh[: max(room, 0)]
    posted = Posted.STORED if len(taken) == len(fresh) else Posted.FULL
    return [body for _, body in taken], Forwarded(taken[-1][0] if taken else receipt, posted)
