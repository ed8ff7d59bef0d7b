"""A task's outcome, as a letter to the spot that waits for it.

It may be posted twice. The spot keeps the ids of those that it waits for, and drops any other.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ....messages import InvalidValue
from ....stores.contract.spots import Posted, Posting
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ..connection.messenger import Envelope, Kind


class Outcome(NamedTuple):
    task: str  # the id that we have made
    function: str
    result: Any
    error: str | None

    @classmethod
    def load(cls, content: Any) -> "Outcome":
        try:
            task, function, result, error = content
        except (TypeError, ValueError):
            raise InvalidValue("it is damaged") from None
        return cls(str(task), str(function), result, error)


def letter_of(outcome: Outcome, now: int) -> str:
    return Envelope(Kind.OUTCOME, "", 0, outcome, sent_at=now).dump(is_large=True)


def post_outcomes(store: Store, outcomes: Mapping[int, tuple[str, Outcome]]) -> set[int]:
    """Each has a number and a spot. Returns the numbers of those whose spots have no room."""
    partitions, full, now = dict[int, list[tuple[int, Posting]]](), set[int](), store.relayed.now()
    for number, (spot, outcome) in outcomes.items():
        its_partition = partitions.setdefault(store.spots.partition(spot), [])
        its_partition.append((number, Posting(spot, letter_of(outcome, now))))
    for postings in partitions.values():
        for step in in_steps(postings, lambda each: len(each[1].letter)):
            results = zip(step, store.spots.post([posting for _, posting in step]), strict=True)
            full.update(number for (number, _), posted in results if posted is Posted.FULL)
    return full
