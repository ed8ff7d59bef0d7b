"""The default store: one SQLite file, shared by the processes of one machine."""

from collections.abc import Callable

from ...messages import StoreError, checks
from ..contract.store import Offloaded
from ..contract.wakeups import OnWake
from ..url import StoreUrl
from .awaiting import AwaitedCalls
from .backlog import SqliteBacklog
from .database import Database
from .feeds import SqliteFeeds
from .nodes import SqliteNodes
from .queues import SqliteQueues
from .records import SqliteRecords
from .relayed import SqliteRelayed
from .spots import SqliteSpots
from .tasks import SqliteTasks
from .timers import SqliteTimers

# A full disk may still take a write of a few bytes.
_PROBE = "REPLACE INTO probe VALUES (1, randomblob(65536))"


class SqliteStore:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._database = database = Database(url, now, on_wake)
        self._awaited = AwaitedCalls(database)
        self.timers = SqliteTimers(database)
        self.backlog = SqliteBacklog(database)
        self.queues = SqliteQueues(database)
        self.tasks = SqliteTasks(database)
        self.nodes = SqliteNodes(database)
        self.spots = SqliteSpots(database)
        self.feeds = SqliteFeeds(database)
        self.records = SqliteRecords(database)
        self.relayed = SqliteRelayed(database)

    @property
    def lanes(self) -> int:
        return 1

    def lane(self, queue: str, key: str) -> int:
        return 0

    @property
    def troubled(self) -> bool:
        return self._database.replaced

    @property
    def times_emptied(self) -> int:
        return 0

    def probe(self) -> None:
        database = self._database
        if database.replaced:
            raise StoreError(
                f"{database.url} was deleted or replaced while in use: restart this process"
            )
        database.write_one(lambda connection, _: connection.execute(_PROBE).rowcount)

    def listen(self) -> None:
        self._database.wakeups.listen()

    def offload(self, job: Offloaded) -> bool:
        if checks.threads_are_greenlets():
            return False
        self._awaited.submit(job)
        return True

    def close(self) -> None:
        self._awaited.close()
        self._database.close()
