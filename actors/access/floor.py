"""What all the backlog workers of one system are running."""

import threading
from collections.abc import Callable


class Floor:
    """No key runs twice at once here, even after its lease was lost. And while a last attempt
    after a crash is `wanted_alone`, nothing else starts.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.running: set[tuple[str, str]] = set()
        self.wanted_alone: list[object] = []
        self.watchers: list[Callable[[], None]] = []

    def notify(self) -> None:
        for watcher in self.watchers[:]:
            watcher()
