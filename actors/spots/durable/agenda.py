"""What waits for the keeper's thread."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any


class Agenda:
    """`later` and `wake` are for any thread, and the rest for the keeper's."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.to_look_at: dict[str, None] = {}  # ids of spots
        self.poll_at = 0  # when to look for spots with no owner, and for news that was missed
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def later(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.append((function, args))
        self.wake()

    def run_calls(self) -> None:
        """Those that wait now."""
        for _ in range(len(self._calls)):
            function, args = self._calls.popleft()
            function(*args)

    def look_at(self, ids: Iterable[str]) -> None:
        self.to_look_at.update(dict.fromkeys(ids))

    def poll_now(self) -> None:
        self.poll_at = 0
