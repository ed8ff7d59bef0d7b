"""The store in a schema of a PostgreSQL database, for any number of machines."""

from collections.abc import Callable

from ..contract.store import Offloaded
from ..contract.wakeups import OnWake
from ..sql.backlog import SqlBacklog
from ..sql.store import SqlStore
from ..url import StoreUrl
from . import hot
from .database import PostgresDatabase
from .listener import Listener
from .tidying import PostgresTasks
from .timers import PostgresTimers, set_timers


class PostgresStore(SqlStore):
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._database = database = PostgresDatabase(url, now, on_wake)
        super().__init__(database, hot, set_timers)
        self._listener = None if now else Listener(url, database.channel, on_wake)
        self.timers = PostgresTimers(database)
        self.backlog = SqlBacklog(database, hot)
        self.tasks = PostgresTasks(database)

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
