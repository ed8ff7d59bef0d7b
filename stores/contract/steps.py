"""How much one store call may take on, so that no other writer waits long for it."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A row weighs its content and `ROW_BYTES` more, so that one limit bounds both bytes and count.
ROW_BYTES = 1024
STEP_BYTES = 1 << 20
CLAIM_BYTES = 4 << 20
ROWS_A_STEP = STEP_BYTES // ROW_BYTES


def in_steps(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """The items in order, in lists of up to `STEP_BYTES`. A heavier item is a step by itself."""
    step: list[T] = []
    room = STEP_BYTES
    for item in items:
        weight = size(item) + ROW_BYTES
        if step and weight > room:
            yield step
            step, room = [], STEP_BYTES
        step.append(item)
        room -= weight
    if step:
        yield step
