"""The tables of a PostgreSQL store of format 2, which was its first. See `sql.py`."""

from collections.abc import Callable

from ..contract.store import FORMAT
from ..contract.text import to_bytes
from ..sql.transaction import Transaction
from .old_nodes import OldNode
from .sql import OldTables, Source, live_nodes

_NAMES = """nodes keys entries dead kept seen history queues paused turns buckets stale_turns
    receipts boxes spots letters news holdings feed_values feeds spaces records timers"""
_KEYS = """queue, key, size, -priority, since, turn, until, fence, claimed_at, held, attempt,
    singly, crashed, alone, abandoned, cancelled,
    first_position, first_priority, first_set_at, first_due_at, first_body AS content"""
_ENTRIES = """queue, key, position, priority, set_at, due_at, body AS content, repeats,
    ended, untried, error, progress"""
_KEPT = """queue, key, until, state, priority, set_at, due_at, attempts, progress, result,
    body AS content"""
_TIMERS = "due, queue, key, name, set_at, priority, every, cron, payload AS content, first_set_at"
_HISTORY = "queue, minute, writer, published, done, failed, dead, '' AS content"
# The roles that may work on the backlog, each quoted.
_USERS = """
SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
FROM pg_class, aclexplode(relacl) WHERE oid = 'old_keys'::regclass AND privilege_type = 'UPDATE'
"""
_TABLES = """
SELECT oid::regclass::text FROM pg_class
WHERE relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'numbers'::regclass)
AND relkind = 'r'
"""


def _tables(transaction: Transaction) -> set[str]:
    return set(transaction.ask(_TABLES).column)


def _is_under_way(transaction: Transaction) -> bool:
    return "old_timers" in _tables(transaction)


OLD_TABLES = OldTables(
    names=_NAMES.split(),
    is_under_way=_is_under_way,
    keys=Source("keys", "queue, key", _KEYS),
    entries=Source("entries", "queue, key, position", _ENTRIES),
    dead_key="queue, ref",
    kept=Source("kept", "queue, key, id_digest", _KEPT),
    seen=Source("seen", "digest", "digest, until, '' AS content"),
    timers=Source("timers", "queue, key, name", _TIMERS),
    history=Source("history", "queue, minute, writer", _HISTORY),
    records=Source("records", "space, name_digest", "space, name, value AS content"),
    digest_of=to_bytes,
)


def begin(transaction: Transaction, make_tables: Callable[[], None]) -> list[OldNode]:
    """Unless older nodes are live, which are then returned."""
    transaction.lock("upgrading")
    if transaction.ask("SELECT format FROM tickwright_store").value == FORMAT:
        return []
    transaction.lock("nodes")  # as they take it to renew their leases
    if nodes := live_nodes(transaction):
        return nodes
    for table in OLD_TABLES.names:
        transaction.ask(f"ALTER TABLE {table} RENAME TO old_{table}")
    before = _tables(transaction)
    make_tables()
    new = ", ".join(sorted(_tables(transaction) - before))
    for grantee in transaction.ask(_USERS).column:
        transaction.ask(f"GRANT ALL ON {new} TO {grantee}")
    transaction.ask(f"UPDATE tickwright_store SET format = {FORMAT}")
    return []
