"""The default store: one SQLite file, shared by the processes of one machine."""

from collections.abc import Callable

from ...messages import StoreError, checks
from ..contract.store import Offloaded
from ..contract.wakeups import OnWake
from ..sql.store import SqlStore
from ..sql.tasks import SqlTasks
from ..url import StoreUrl
from . import hot
from .awaiting import AwaitedCalls
from .backlog import SqliteBacklog
from .database import SqliteDatabase
from .timers import SqliteTimers, set_timers

# A full disk may still take a write of a few bytes.
_PROBE = "REPLACE INTO probe VALUES (1, randomblob(65536))"


class SqliteStore(SqlStore):
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._database = database = SqliteDatabase(url, now, on_wake)
        super().__init__(database, hot, set_timers)
        self._awaited = AwaitedCalls(database)
        self.timers = SqliteTimers(database)
        self.backlog = SqliteBacklog(database)
        self.tasks = SqlTasks(database)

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
        database.write_one(lambda transaction: transaction.ask(_PROBE))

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
