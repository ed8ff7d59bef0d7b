"""An actor's ties to others: its children, and whom it watches."""

from collections.abc import Callable

from ....messages import Supervised, Terminated


class Family:
    """Any thread may use it."""

    def __init__(self, notify: Callable[[Terminated], None]) -> None:
        self.end_children: Callable[[], None] = lambda: None  # until it has any
        self.children: Callable[[], tuple[Supervised, ...]] = tuple
        self.has_parent = False
        self._notify = notify
        self._watchers: dict[Family, None] = {}
        self._watched: dict[Family, None] = {}
        self._end: Terminated | None = None

    def watch(self, other: "Family") -> None:
        self._watched[other] = other._watchers[self] = None
        other._tell_watchers()

    def unwatch(self, other: "Family") -> None:
        self._watched.pop(other, None)
        other._watchers.pop(self, None)

    def ended(self, how: Terminated) -> None:
        self._end = how
        for other in list(self._watched):
            self.unwatch(other)
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        while self._end:
            try:
                watcher, _ = self._watchers.popitem()
            except KeyError:
                return
            watcher._watched.pop(self, None)
            watcher._notify(self._end)
