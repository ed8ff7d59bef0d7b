"""What PostgreSQL adds to the tidying: sums of history, and the room left in indexes by a burst."""

import logging

from ...messages import StoreUnavailable
from ..contract.steps import ROWS_A_STEP
from ..contract.tasks import MINUTE_US
from ..sql.queries import SKIP_LOCKED, among
from ..sql.tasks import SqlTasks
from .database import PostgresDatabase
from .transaction import PostgresTransaction

log = logging.getLogger("tickwright")

_TO_ADD_UP = f"""
SELECT ctid FROM queue_history WHERE writer != 0 AND minute <= %(now)s / {MINUTE_US} - 2
ORDER BY minute LIMIT {ROWS_A_STEP}
"""
_ADD_UP = f"""
WITH parts AS (DELETE FROM queue_history WHERE {among(f"{_TO_ADD_UP} {SKIP_LOCKED}")} RETURNING *)
INSERT INTO queue_history AS sums
SELECT queue, minute, 0, sum(published), sum(done), sum(failed), sum(dead)
FROM parts GROUP BY queue, minute ORDER BY queue, minute
ON CONFLICT (queue, minute, writer) DO UPDATE SET
    published = sums.published + excluded.published, done = sums.done + excluded.done,
    failed = sums.failed + excluded.failed, dead = sums.dead + excluded.dead
"""
# Autovacuum shortens a table that has been emptied, but never its indexes. While the table is this
# small, they are built anew in a moment.
_OUTGROWN = """
SELECT oid::regclass::text FROM pg_class
WHERE oid = ANY(ARRAY['waiting_timers', 'task_keys', 'queued_tasks', 'ended_tasks', 'seen_ids',
                      'spot_mail', 'journal_entries', 'task_outcomes', 'task_names']::regclass[])
AND pg_has_role(relowner, 'USAGE') AND pg_relation_size(oid) < 4 << 20
AND pg_indexes_size(oid) > 4 * pg_relation_size(oid) + (1 << 20)
"""


class PostgresTasks(SqlTasks):
    def __init__(self, database: PostgresDatabase) -> None:
        super().__init__(database)
        self._server = database

    def tidy(self) -> int | None:
        def look(transaction: PostgresTransaction) -> tuple[int, list[str]]:
            outgrown = transaction.ask(_OUTGROWN)
            return len(transaction.ask(_TO_ADD_UP).rows), outgrown.column

        to_add_up, outgrown = self._server.read(look)
        for table in outgrown:
            _rebuild_indexes(self._server, table)
        added = to_add_up and self._server.write(lambda tx: tx.ask(_ADD_UP)).count
        wait = super().tidy()
        return 0 if added and to_add_up == ROWS_A_STEP else wait


def _rebuild_indexes(database: PostgresDatabase, table: str) -> None:
    def rebuild(transaction: PostgresTransaction) -> None:
        transaction.ask("SET LOCAL lock_timeout = 20")  # as all others queue behind it
        transaction.ask(f"LOCK TABLE {table}")
        transaction.ask(f"REINDEX TABLE {table}")

    try:
        database.write(rebuild, may_land_late=True)
    except StoreUnavailable as error:
        log.debug("the indexes of %s stay as they are for now: %s", table, error)
