"""The default store: one SQLite file, shared by the processes of one machine."""

from collections.abc import Callable

from ..contract import OnWake
from ..url import StoreUrl
from .awaiting import Hops
from .backlog import SqliteBacklog
from .database import Database
from .nodes import SqliteNodes
from .records import SqliteRecords
from .spots import SqliteSpots
from .timers import SqliteTimers


class SqliteStore:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._database = database = Database(url, now, on_wake)
        self._hops = Hops(database)
        self.timers = SqliteTimers(database)
        self.backlog = SqliteBacklog(database)
        self.nodes = SqliteNodes(database)
        self.spots = SqliteSpots(database)
        self.records = SqliteRecords(database)

    def lane(self, queue: str, key: str) -> int:
        return 0

    def listen(self) -> None:
        self._database.bell.listen()

    def offload(self, job: Callable[[], None]) -> bool:
        self._hops.submit(job)
        return True

    def close(self) -> None:
        self._hops.close()
        self._database.close()
