"""Nodes' leases and boxes in SQLite."""

import functools
import json
from collections.abc import Sequence
from sqlite3 import Connection

from ..contract.cluster import BOX_US, Beat, NodeRecord
from ..contract.steps import ROW_BYTES, STEP_BYTES
from ..contract.wakeups import BoxFilled, SpotsOrphaned
from .database import Database
from .queries import Bound, array, bytes_of, fitting, if_small, value

_ROWS_A_STEP = STEP_BYTES // ROW_BYTES
_SIZE = f"{bytes_of('body')} AS size"
_IN_BOX = f"SELECT rowid AS id, body, {_SIZE} FROM boxes WHERE box = :box LIMIT :count"
_OLD_IN_BOXES = f"SELECT rowid AS id, {_SIZE} FROM boxes WHERE until <= :now LIMIT :count"
# A feed's oldest go first, as it may be followed again before all have gone.
_OLD_IN_FEEDS = f"""
SELECT feed_values.rowid AS id, {_SIZE} FROM feeds CROSS JOIN feed_values USING (spot)
WHERE until <= :now ORDER BY until, feeds.spot, number LIMIT :count
"""
_OLD_FEEDS = """
DELETE FROM feeds WHERE spot IN (
    SELECT spot FROM feeds WHERE until <= :now ORDER BY until, spot LIMIT :count)
AND NOT EXISTS (SELECT 1 FROM feed_values WHERE spot = feeds.spot)
"""
_HAS_LAPSED = """
SELECT EXISTS (SELECT 1 FROM boxes WHERE until <= :now)
    OR EXISTS (SELECT 1 FROM feeds WHERE until <= :now)
"""


class SqliteNodes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(
        self, name: str, boot: str, replaces: str | None, lease: int, role: str, status: str
    ) -> Beat:
        def work(connection: Connection, now: int) -> Beat:
            if connection.execute("DELETE FROM nodes WHERE until <= ?", (now,)).rowcount:
                connection.execute("DELETE FROM news WHERE boot NOT IN (SELECT boot FROM nodes)")
            rows = connection.execute("SELECT boot, until FROM nodes WHERE name = ?", (name,))
            holder, until = rows.fetchone() or (None, 0)
            if holder != boot and (replaces is None or holder not in (None, replaces)):
                return Beat(False, until, now)
            record = (name, boot, now + lease, role, status)
            connection.execute("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?)", record)
            return Beat(True, now + lease, now)

        beat = self._database.write(work, sync=False)
        if replaces:  # that boot has ended
            self._database.wakeups.send(SpotsOrphaned())
        return beat

    def leave(self, name: str, boot: str) -> None:
        def work(connection: Connection, _: int) -> None:
            connection.execute("DELETE FROM nodes WHERE name = ? AND boot = ?", (name, boot))
            connection.execute("DELETE FROM news WHERE boot NOT IN (SELECT boot FROM nodes)")

        self._database.write(work, sync=False)
        self._database.wakeups.send(SpotsOrphaned())

    def alive(self, *, status: bool = False) -> list[NodeRecord]:
        sql = (
            "SELECT json_group_array(json_array("
            "name, boot, until - :now, role, iif(:all, status, '')))"
            " FROM nodes WHERE until > :now"
        )
        # Nodes read under the write lock, so that no renewal that read the clock is yet to commit.
        database = self._database
        run = database.run if status else functools.partial(database.write, sync=False)
        rows = run(lambda c, now: array(c, sql, {"now": now, "all": status}))
        return [NodeRecord(*row) for row in rows]

    def send(self, box: str, bodies: Sequence[str]) -> None:
        sql = "INSERT INTO boxes SELECT ?, ?, value FROM json_each(?)"
        listed = json.dumps(bodies)
        self._database.write_one(
            lambda c, now: c.execute(sql, (box, now + BOX_US, listed)).rowcount, sync=False
        )
        self._database.wakeups.send(BoxFilled(box))

    def receive(self, box: str) -> tuple[list[str], bool]:
        def has_any(connection: Connection, _: int) -> bool:
            return bool(value(connection, "SELECT 1 FROM boxes WHERE box = ? LIMIT 1", (box,)))

        def work(connection: Connection, now: int) -> tuple[list[str], bool]:
            bound: Bound = {"box": box, "count": _ROWS_A_STEP}
            if (bodies := if_small(connection, "body", _IN_BOX, bound)) is None:
                bound["count"] = fitting(connection, _IN_BOX, bound) or _ROWS_A_STEP
                bodies = array(connection, f"SELECT json_group_array(body) FROM ({_IN_BOX})", bound)
            _delete(connection, "boxes", _IN_BOX, bound)
            return bodies, has_any(connection, now)

        return (
            self._database.write(work, sync=False) if self._database.run(has_any) else ([], False)
        )

    def sweep(self) -> bool:
        def work(connection: Connection, now: int) -> None:
            bound: Bound = {"now": now, "count": _ROWS_A_STEP}
            for table, rows in (("boxes", _OLD_IN_BOXES), ("feed_values", _OLD_IN_FEEDS)):
                count = fitting(connection, rows, bound) or _ROWS_A_STEP
                _delete(connection, table, rows, bound | {"count": count})
            connection.execute(_OLD_FEEDS, bound)

        if has_lapsed := self._database.run(lambda c, now: value(c, _HAS_LAPSED, {"now": now})):
            self._database.write(work, sync=False)
        return bool(has_lapsed)


def _delete(connection: Connection, table: str, rows: str, bound: Bound) -> None:
    connection.execute(f"DELETE FROM {table} WHERE rowid IN (SELECT id FROM ({rows}))", bound)
