"""What one claim leaves for the next on its queue. To lose it must cost only work."""

import functools
from collections.abc import Callable
from typing import TypeVar

Hints = TypeVar("Hints")

_QUEUES = 256


def hints_by_queue(new: Callable[[], Hints]) -> Callable[[str], Hints]:
    """Queues come and go, so only those that were claimed from last keep their hints."""

    @functools.lru_cache(maxsize=_QUEUES)
    def hints_of(queue: str) -> Hints:
        return new()

    return hints_of
