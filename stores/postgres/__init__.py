"""The store in a schema of a PostgreSQL database, for any number of machines.

Nothing outlasts a transaction, neither a setting nor a prepared statement nor a lock, so any
connection of a pooler will do. Rows are locked in this order, and within a table by their keys:
a receipt, timers, seen ids, a queue's advisory lock, keys, history.
"""

from collections.abc import Callable

from ..contract.store import Offloaded
from ..contract.wakeups import OnWake
from ..url import StoreUrl
from .backlog import PostgresBacklog
from .database import Database
from .feeds import PostgresFeeds
from .listener import Listener
from .nodes import PostgresNodes
from .queues import PostgresQueues
from .records import PostgresRecords
from .relayed import PostgresRelayed
from .spots import PostgresSpots
from .tasks import PostgresTasks
from .timers import PostgresTimers


class PostgresStore:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._database = database = Database(url, now, on_wake)
        self._listener = None if now else Listener(url, database.channel, on_wake)
        self.timers = PostgresTimers(database)
        self.backlog = PostgresBacklog(database)
        self.queues = PostgresQueues(database)
        self.tasks = PostgresTasks(database)
        self.nodes = PostgresNodes(database)
        self.spots = PostgresSpots(database)
        self.feeds = PostgresFeeds(database)
        self.records = PostgresRecords(database)
        self.relayed = PostgresRelayed(database)

    @property
    def lanes(self) -> int:
        return 1

    def lane(self, queue: str, key: str) -> int:
        return 0

    @property
    def troubled(self) -> bool:
        return bool(self._database.times_emptied or self._database.is_out_of_room)

    @property
    def times_emptied(self) -> int:
        return self._database.times_emptied

    def probe(self) -> None:
        self._database.probe()

    def listen(self) -> None:
        if self._listener:
            self._listener.listen()

    def offload(self, job: Offloaded) -> bool:
        return False

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._database.close()
