"""The tables of a SQLite file of format 1 or 2. See `sql.py`."""

from collections.abc import Callable

from ..sql.queries import digest_of
from ..sql.store import script_of
from ..sqlite.queries import run_script
from ..sqlite.transaction import SqliteTransaction
from .old_nodes import OldNode
from .sql import OldTables, Source, live_nodes

_NAMES = """entries keys dead seen nodes boxes spots letters news holdings spaces records payloads
    queues paused turns buckets notes kept history receipts feeds feed_values timers"""

# A ready key that was sorted had this for its `until`. `crashed` was 1 after a lease had run out,
# and 2 while the task ran alone. It had 4 added for a batch that was abandoned.
_SORTED = 9_000_000_000_000_000
_KEYS = f"""queue, key, size, -priority,
    iif(fence IS NULL AND until < {_SORTED}, until, since), turn, nullif(until, {_SORTED}),
    fence, fence, held, attempt, singly, crashed & 3 > 0, crashed = 2, crashed >= 4,
    fence IS NOT NULL AND EXISTS (SELECT 1 FROM old_notes AS n
        WHERE n.queue = old_keys.queue AND n.key = old_keys.key AND cancelled_under = fence),
    NULL AS content"""
_ENTRIES = """old_entries.queue, old_entries.key, position, priority, set_at, due_at,
    body AS content, repeats, ended, untried, error, progress"""
_KEPT = """queue, key, until, state, priority, set_at, due_at, attempts, progress, result AS notes,
    body AS content"""
_TIMERS = """due, queue, key, name, set_at, priority, every, cron,
    iif(payload = '', coalesce(big.content, ''), payload) AS content,
    coalesce(first_set_at, set_at)"""
_HISTORY = "queue, minute, 0, published, done, failed, dead, '' AS content"


def is_under_way(transaction: SqliteTransaction) -> bool:
    return bool(transaction.ask("SELECT 1 FROM sqlite_master WHERE name = 'old_timers'").rows)


OLD_TABLES = OldTables(
    names=_NAMES.split(),
    is_under_way=is_under_way,
    keys=Source("keys", "queue, key", _KEYS),
    entries=Source("entries", "position", _ENTRIES, "LEFT JOIN old_notes USING (position)"),
    dead_key="ref",
    kept=Source("kept", "rowid", _KEPT),
    seen=Source("seen", "id", "id, until, '' AS content"),
    timers=Source(
        "timers",
        "queue, key, name",
        _TIMERS,
        "LEFT JOIN old_payloads AS big USING (queue, key, name)",
    ),
    history=Source("history", "queue, minute", _HISTORY),
    records=Source("records", "space, name", "space, name, value AS content"),
    digest_of=digest_of,
)


def begin(
    transaction: SqliteTransaction, format: int, make_tables: Callable[[], None]
) -> list[OldNode]:
    """Unless older nodes are live, which are then returned."""
    if nodes := live_nodes(transaction):
        return nodes
    if format == 1:
        run_script(transaction.connection, script_of(__package__ or "", "sqlite-1-to-2.sql"))
    listed = "SELECT name FROM sqlite_master WHERE type = %(type)s"
    for trigger in transaction.ask(listed, type="trigger").column:
        transaction.ask(f"DROP TRIGGER {trigger}")
    for table in set(transaction.ask(listed, type="table").column) & set(OLD_TABLES.names):
        transaction.ask(f"ALTER TABLE {table} RENAME TO old_{table}")
    make_tables()
    transaction.ask("INSERT INTO last_epoch SELECT value FROM meta WHERE name = 'epoch'")
    transaction.ask("INSERT INTO meta SELECT 'numbers', max(seq) FROM sqlite_sequence")
    transaction.ask("DELETE FROM meta WHERE name IN ('epoch', 'shared_until')")
    return []
