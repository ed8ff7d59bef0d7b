"""What SQLite adds to the shared backlog: its claims aren't synced, and yet its fences rise."""

from ..contract.backlog import Claimed, Wanted
from ..sql.backlog import SqlBacklog
from ..sql.claims import wait_to_claim
from ..sql.settings import ask_settings
from . import hot
from .database import SqliteDatabase

# So far may fences run ahead of the disk: a tenth of a second, as they go by the clock. A new
# process skips as many. So they rise through a power cut, even if that has set the clock back.
_UNSYNCED_FENCES = 100_000


class SqliteBacklog(SqlBacklog):
    def __init__(self, database: SqliteDatabase) -> None:
        super().__init__(database, hot)
        self._file = database
        self._synced_fence = 0  # the last that this store is known to have on its disk
        self._has_more = False  # as the last claim said
        database.fences_to_skip = _UNSYNCED_FENCES

    def _claim(self, wanted: Wanted) -> Claimed:
        database, queue = self._file, wanted.queue
        if not self._has_more:  # an idle worker takes no write lock
            wait = database.peek(lambda transaction: wait_to_claim(transaction, queue))
            if wait is None or wait > 0:
                return Claimed([], wait, [])
        claimed = super()._claim(wanted)
        self._has_more = claimed.wait is not None and claimed.wait <= 0
        if not claimed.claims:
            return claimed
        fence, is_limited = claimed.claims[0].fence, claimed.start_within is not None
        has_rate = is_limited and database.peek(lambda tx: ask_settings(tx, queue)().has_rate)
        if has_rate or fence > self._synced_fence + _UNSYNCED_FENCES:
            database.sync()
            self._synced_fence, database.fences_to_skip = fence, 0
        return claimed
