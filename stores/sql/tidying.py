"""Removes what is no longer kept."""

from ..contract.steps import ROWS_A_STEP
from ..contract.tasks import HISTORY_US, MINUTE_US
from .journals import remove_ended_journals
from .queries import SKIP_LOCKED, among, delete_step
from .spot_data import remove_litter
from .transaction import Database, Transaction

_EXPIRING = ("seen_ids", "rate_starts", "revoked_leases")
_KEPT = "ended_tasks WHERE kept_until IS NOT NULL"
_SUMS = "queue_history WHERE writer = 0"
_FIRST = "SELECT (SELECT {0} FROM {1} ORDER BY {0} LIMIT 1)"
_FIRSTS = (
    f"{_FIRST.format('kept_until', _KEPT)} AS until",
    *(_FIRST.format("until", table) for table in (*_EXPIRING, "journal_ends", "spot_answers")),
    "SELECT (SELECT 0 FROM spot_logs WHERE has_litter LIMIT 1)",
    f"{_FIRST.format('minute', _SUMS)} * {MINUTE_US} + {MINUTE_US + HISTORY_US}",
)
_NEXT_TO_GO = f"SELECT min(until) - %(now)s FROM ({' UNION ALL '.join(_FIRSTS)}) AS firsts"
_OLD = f"FROM {{}} ORDER BY {{}} LIMIT {ROWS_A_STEP} {SKIP_LOCKED}"
_OLD_KEPT = f"""
SELECT ctid, octet_length(content) + coalesce(octet_length(notes), 0)
{_OLD.format(f"{_KEPT} AND kept_until <= %(now)s", "kept_until")}
"""
_OLD_ANSWERS = f"""
SELECT ctid, octet_length(body) {_OLD.format("spot_answers WHERE until <= %(now)s", "until")}
"""
_OLD_ROWS = {table: _OLD.format(f"{table} WHERE until <= %(now)s", "until") for table in _EXPIRING}
_OLD_ROWS["queue_history"] = _OLD.format(
    f"{_SUMS} AND minute < (%(now)s - {HISTORY_US}) / {MINUTE_US}", "minute"
)
_ANOTHER_IS_AT_IT = 1_000_000


def tidy(database: Database) -> int | None:
    """Returns how long until more can go."""

    def remove(transaction: Transaction) -> int | None:
        steps = [
            transaction.ask(f"DELETE FROM {table} WHERE {among(f'SELECT ctid {rows}')}")
            for table, rows in _OLD_ROWS.items()
        ]
        found = [
            delete_step(transaction, "ended_tasks", _OLD_KEPT),
            delete_step(transaction, "spot_answers", _OLD_ANSWERS),
            remove_ended_journals(transaction),
            remove_litter(transaction),
        ]
        wait = transaction.ask(_NEXT_TO_GO).value
        return wait if any(found) or any(step.count for step in steps) else _ANOTHER_IS_AT_IT

    wait = database.peek(lambda transaction: transaction.ask(_NEXT_TO_GO).value)
    return wait if wait is None or wait > 0 else database.write(remove, sync=False)
