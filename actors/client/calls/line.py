"""How a running task reaches its worker, from a thread of that or from a child process."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ....stores.contract.journals import Page
from .options import Order


class Misfit(Exception):
    """A stored call that this node can't run, and that waits for one that can."""


class TaskFacts(NamedTuple):
    id: str
    attempt: int
    key: str | None
    tenant: str
    headers: Mapping[str, str]
    last_progress: Any


class Brood(NamedTuple):
    """The children that a gather starts at one time."""

    token: str
    size: int


class TaskLine(Protocol):
    """The coroutines await only `Wait`s. They outlast an outage, and give None once it is lost."""

    has_run_before: bool  # or may have. If not, its journal has only signals.

    def monotonic_ns(self) -> int: ...
    def is_stopping(self) -> bool: ...
    def is_lost(self) -> bool: ...

    def is_called_off(self) -> bool:
        """The same, but the task doesn't count as having been told."""
        ...

    def note_progress(self, value: Any) -> None: ...
    def around_step(self, name: str) -> contextlib.AbstractContextManager[object]: ...
    async def read_journal(self, after: int) -> Page | None: ...

    async def add_to_journal(self, text: str) -> int | None:
        """Returns when, on the store's clock."""
        ...

    async def start_children(
        self, brood: Brood, first: int, orders: Sequence[Order]
    ) -> bool | None: ...
    async def finish_starting(self, brood: Brood) -> object: ...
    async def look_for_children(self, brood: Brood, missing: list[tuple[int, str]]) -> object: ...
