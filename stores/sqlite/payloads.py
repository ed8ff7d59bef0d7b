"""Keeps the big payloads of timers in a table of their own.

`timers` has no rowid, and to compare a key there SQLite reads the whole row. Among big rows, each
search would read megabytes.
"""

import json
from collections.abc import Sequence
from sqlite3 import Connection

from ..contract.text import to_bytes
from .queries import bytes_of, value

BIG = 4096  # characters

# Both are columns of a query on `timers AS t`.
_APART = "FROM payloads AS p WHERE p.queue = t.queue AND p.key = t.key AND p.name = t.name"
PAYLOAD = f"iif(payload = '', coalesce((SELECT content {_APART}), ''), payload)"
SIZE = f"iif(payload = '', coalesce((SELECT size {_APART}), 0), {bytes_of('payload')})"

_FORGET = "DELETE FROM payloads WHERE queue = old.queue AND key = old.key AND name = old.name"
# They are made with the first big payload, as they slow every change of a timer a little.
_TRIGGERS = (
    f"timer_removed AFTER DELETE ON timers WHEN old.payload = '' BEGIN {_FORGET}; END",
    f"timer_replaced AFTER UPDATE OF payload ON timers WHEN old.payload = '' BEGIN {_FORGET}; END",
)
# A format-1 process would fire such a timer without its payload. It lacks this function, and so
# fails to prepare the statement.
_SEAL = "needs_format_2 BEFORE DELETE ON timers WHEN 0 BEGIN SELECT format_2(); END"


def begin_keeping_apart(connection: Connection, now: int) -> bool:
    """False while an upgraded store is still shared with format-1 processes."""
    shared_until = value(connection, "SELECT value FROM meta WHERE name = 'shared_until'")
    if shared_until is not None and now < shared_until:
        return False
    for trigger in _TRIGGERS if shared_until is None else (*_TRIGGERS, _SEAL):
        connection.execute(f"CREATE TRIGGER IF NOT EXISTS {trigger}")
    return True


def keep(connection: Connection, queue: str, key: str, name: str, payload: str) -> None:
    content = to_bytes(payload)
    sql = "REPLACE INTO payloads VALUES (?, ?, ?, ?, CAST(? AS TEXT))"
    connection.execute(sql, (queue, key, name, len(content), content))


def bytes_replaced_by(connection: Connection, timers: Sequence[Sequence[object]]) -> int:
    """Of the big payloads that these would replace. Each begins with its queue, key and name."""
    if value(connection, "SELECT 1 FROM payloads LIMIT 1") is None:
        return 0
    sql = (
        "SELECT total(size) FROM json_each(?) AS t CROSS JOIN payloads AS p"
        " ON p.queue = json_extract(t.value, '$[0]') AND p.key = json_extract(t.value, '$[1]')"
        " AND p.name = json_extract(t.value, '$[2]')"
    )
    return int(value(connection, sql, (json.dumps([timer[:3] for timer in timers]),)))
