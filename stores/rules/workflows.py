"""How a task waits without a lease, and what wakes it.

It stays first on its key, which is put off. News that comes while it still runs is noted, so that
it can't be missed between the task's last look at its journal and its letting go.
"""

import bisect
from collections.abc import Sequence

from ..contract.backlog import ChildEnded, News
from ..contract.notes import Cause, Notes, Ranges

MOST_SIGNALS = 1_000_000


def heard(notes: Notes, news: Sequence[News]) -> tuple[Notes, list[str], set[Cause]]:
    """The notes after it, the texts to add to the journal, and what it ends a wait for."""
    missing = {token: list(ranges) for token, ranges in notes.missing}
    texts, causes, signals = list[str](), set[Cause](), notes.signals
    for each in news:
        if not isinstance(each, ChildEnded):
            texts.append(each.text)
            causes.add(Cause.SIGNAL)
            signals += 1
        elif _take_out(ranges := missing.setdefault(each.token, [(0, each.children)]), each.slot):
            texts.append(each.text)
            causes.update(() if ranges else [Cause.CHILDREN])
    left = tuple((token, tuple(ranges)) for token, ranges in missing.items() if ranges)
    return notes._replace(has_journal=True, signals=signals, missing=left), texts, causes


def _take_out(ranges: list[Ranges], slot: int) -> bool:
    """Returns False if none of them has it. Children end roughly in order, so ranges are few."""
    index = bisect.bisect_right(ranges, slot, key=lambda each: each[0]) - 1
    if index < 0 or slot >= ranges[index][1]:
        return False
    start, stop = ranges[index]
    ranges[index : index + 1] = [it for it in ((start, slot), (slot + 1, stop)) if it[0] < it[1]]
    return True
