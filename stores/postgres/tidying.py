"""Removes what is no longer kept, and gives back the room that a burst has left in indexes."""

import logging

from ...messages import StoreUnavailable
from ..contract.tasks import HISTORY_US, MINUTE_US
from .database import Database
from .queries import ROWS_A_STEP, among, one_step
from .transaction import Transaction

log = logging.getLogger("tickwright")

_FIRST = "(SELECT {0} FROM {1} ORDER BY {0} LIMIT 1)"
_NEXT_TO_GO = f"""
SELECT least({_FIRST.format("until", "kept")}, {_FIRST.format("until", "seen")},
    {_FIRST.format("until", "starts")}, {_FIRST.format("until", "revoked")},
    ({_FIRST.format("minute", "history WHERE writer != 0")} + 2) * {MINUTE_US},
    ({_FIRST.format("minute", "history WHERE writer = 0")} + 1) * {MINUTE_US} + {HISTORY_US}
) - %(now)s
"""
_OLD = f"FROM {{}} WHERE {{}} ORDER BY {{}} LIMIT {ROWS_A_STEP} FOR UPDATE SKIP LOCKED"
_EXPIRED = _OLD.format("{}", "until <= %(now)s", "until")
_OLD_KEPT = one_step(
    "place",
    f"SELECT ctid AS place, body, result {_EXPIRED.format('kept')}",
    "octet_length(body) + coalesce(octet_length(result), 0)",
)
_OLD_HISTORY = _OLD.format(
    "history", f"writer = 0 AND minute < (%(now)s - {HISTORY_US}) / {MINUTE_US}", "minute"
)
_TO_ADD_UP = _OLD.format(
    "history", f"writer != 0 AND minute <= %(now)s / {MINUTE_US} - 2", "minute"
)
_STEPS = (
    f"DELETE FROM kept WHERE {among(_OLD_KEPT)}",
    *(
        f"DELETE FROM {table} WHERE {among('SELECT ctid ' + _EXPIRED.format(table))}"
        for table in ("seen", "starts", "revoked")
    ),
    f"""
    WITH parts AS (DELETE FROM history WHERE {among("SELECT ctid " + _TO_ADD_UP)} RETURNING *)
    INSERT INTO history SELECT queue, minute, 0, sum(published), sum(done), sum(failed), sum(dead)
    FROM parts GROUP BY queue, minute ORDER BY queue, minute
    ON CONFLICT (queue, minute, writer) DO UPDATE SET
        published = history.published + excluded.published, done = history.done + excluded.done,
        failed = history.failed + excluded.failed, dead = history.dead + excluded.dead
    """,
    f"DELETE FROM history WHERE {among('SELECT ctid ' + _OLD_HISTORY)}",
)
# Autovacuum shortens a table that has been emptied, but never its indexes. While the table is this
# small, they are built anew in a moment.
_OUTGROWN = """
SELECT oid::regclass::text FROM pg_class
WHERE oid = ANY(ARRAY['timers', 'keys', 'entries', 'dead', 'kept', 'seen', 'letters']::regclass[])
AND pg_has_role(relowner, 'USAGE') AND pg_relation_size(oid) < 4 << 20
AND pg_indexes_size(oid) > 4 * pg_relation_size(oid) + (1 << 20)
"""


def tidy(database: Database) -> int | None:
    """Returns how long until more can go."""

    def look(transaction: Transaction) -> tuple[int | None, list[str]]:
        outgrown = transaction.ask(_OUTGROWN)
        return transaction.ask(_NEXT_TO_GO).value, outgrown.column

    def remove(transaction: Transaction) -> int | None:
        steps = [transaction.ask(sql) for sql in _STEPS]
        wait = transaction.ask(_NEXT_TO_GO).value
        return wait if any(step.count for step in steps) else 1_000_000  # another node is at it

    wait, outgrown = database.read(look)
    for table in outgrown:
        _rebuild_indexes(database, table)
    return wait if wait is None or wait > 0 else database.write(remove)


def _rebuild_indexes(database: Database, table: str) -> None:
    def rebuild(transaction: Transaction) -> None:
        transaction.ask("SET LOCAL lock_timeout = 20")  # as all others queue behind it
        transaction.ask(f"LOCK TABLE {table}")
        transaction.ask(f"REINDEX TABLE {table}")

    try:
        database.write(rebuild, may_land_late=True)
    except StoreUnavailable as error:
        log.debug("the indexes of %s stay as they are for now: %s", table, error)
