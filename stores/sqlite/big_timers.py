"""Keeps the big contents of timers in a table of their own.

`waiting_timers` has no rowid, and to compare a key there SQLite reads the whole row. Among big
rows, each search would read megabytes.
"""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

from ..contract.text import to_bytes
from ..contract.timers import NewTimer, StoredTimer
from .queries import value
from .transaction import SqliteTransaction

BIG = 4096  # characters

# Both are columns of a query on `waiting_timers AS t`.
_APART = "FROM big_contents AS b WHERE b.queue = t.queue AND b.key = t.key AND b.name = t.name"
CONTENT = f"iif(t.content = '', coalesce((SELECT b.content {_APART}), ''), t.content)"
SIZE = f"iif(t.content = '', coalesce((SELECT size {_APART}), 0), length(CAST(t.content AS BLOB)))"

_FORGET = "DELETE FROM big_contents WHERE queue = old.queue AND key = old.key AND name = old.name"
# They are made with the first big content, as they slow every change of a timer a little.
_TRIGGERS = (
    f"timer_removed AFTER DELETE ON waiting_timers WHEN old.content = '' BEGIN {_FORGET}; END",
    "timer_replaced AFTER UPDATE OF content ON waiting_timers WHEN old.content = ''"
    f" BEGIN {_FORGET}; END",
)
_REMOVE = """
DELETE FROM waiting_timers WHERE (queue, key, name) IN (SELECT * FROM (VALUES {}))
"""
_LOAD = f"""
REPLACE INTO waiting_timers ({", ".join(StoredTimer._fields)})
SELECT column1, column2, column3, column4, column5, column6, column7, column8,
       CAST(column9 AS TEXT), column10 FROM (VALUES {{}})
"""
_REPLACED = """
SELECT total(size) FROM json_each(?) AS t CROSS JOIN big_contents AS b
ON b.queue = json_extract(t.value, '$[0]') AND b.key = json_extract(t.value, '$[1]')
AND b.name = json_extract(t.value, '$[2]')
"""


def keep_apart(connection: sqlite3.Connection, timer: NewTimer | StoredTimer) -> None:
    for trigger in _TRIGGERS:
        connection.execute(f"CREATE TRIGGER IF NOT EXISTS {trigger}")
    content, sql = to_bytes(timer.content), "REPLACE INTO big_contents VALUES (?, ?, ?, ?, "
    which = (timer.queue, timer.key, timer.name)
    connection.execute(f"{sql}CAST(? AS TEXT))", (*which, len(content), content))


def load(transaction: SqliteTransaction, timers: Sequence[StoredTimer]) -> None:
    """Store timers of any size just as they are."""
    latest = {timer[1:4]: timer for timer in timers}
    transaction.with_values(_REMOVE, list(latest))
    rows: list[Sequence[Any]] = []
    for timer in latest.values():
        if is_big := len(timer.content) > BIG:
            keep_apart(transaction.connection, timer)
        rows.append((*timer[:8], b"" if is_big else to_bytes(timer.content), timer.first_set_at))
    transaction.with_values(_LOAD, rows)


def bytes_replaced_by(connection: sqlite3.Connection, timers: Sequence[NewTimer]) -> int:
    """Of the big contents that these would replace."""
    if value(connection, "SELECT 1 FROM big_contents LIMIT 1") is None:
        return 0
    return int(value(connection, _REPLACED, (json.dumps([timer[:3] for timer in timers]),)))
