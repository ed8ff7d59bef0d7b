"""What every store does for the names by which function tasks are found: see `enqueueing.py`.

The conventions are those of `store.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol


class Named(NamedTuple):
    value: str
    since: int  # it has had that value
    now: int


class NameStore(Protocol):
    def get(self, name: str) -> Named | None: ...

    def swap(self, name: str, old: str | None, new: str | None, due_in: int) -> Named | None:
        """Give it the `new` value if it has the `old`. None is no value. Returns what it has then.

        A change, also to the same value, makes it due in so long.
        """
        ...

    def due(self, limit: int) -> list[tuple[str, str]]:
        """Names and their values."""
        ...

    def all(self) -> Iterator[tuple[str, str]]: ...
