"""Nodes' leases and boxes in SQLite."""

import json
from collections.abc import Sequence
from sqlite3 import Connection

from ..cluster import BOX_US, Beat, NodeRecord
from ..wakeups import BoxFilled, SpotsOrphaned
from .database import Database
from .queries import array, value


class SqliteNodes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(
        self, name: str, boot: str, replaces: str | None, lease: int, role: str, status: str
    ) -> Beat:
        def work(connection: Connection, now: int) -> Beat:
            connection.execute("DELETE FROM boxes WHERE until <= ?", (now,))
            connection.execute("DELETE FROM feeds WHERE until <= ?", (now,))
            if connection.execute("DELETE FROM nodes WHERE until <= ?", (now,)).rowcount:
                connection.execute("DELETE FROM news WHERE boot NOT IN (SELECT boot FROM nodes)")
            rows = connection.execute("SELECT boot, until FROM nodes WHERE name = ?", (name,))
            holder, until = rows.fetchone() or (None, 0)
            if holder != boot and (replaces is None or holder not in (None, replaces)):
                return Beat(False, until, now)
            record = (name, boot, now + lease, role, status)
            connection.execute("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?)", record)
            return Beat(True, now + lease, now)

        beat = self._database.write(work)
        if replaces:  # that boot has ended
            self._database.wakeups.send(SpotsOrphaned())
        return beat

    def leave(self, name: str, boot: str) -> None:
        def work(connection: Connection, _: int) -> None:
            connection.execute("DELETE FROM nodes WHERE name = ? AND boot = ?", (name, boot))
            connection.execute("DELETE FROM news WHERE boot NOT IN (SELECT boot FROM nodes)")

        self._database.write(work)
        self._database.wakeups.send(SpotsOrphaned())

    def alive(self, *, status: bool = False) -> list[NodeRecord]:
        sql = (
            "SELECT json_group_array(json_array("
            "name, boot, until - :now, role, iif(:all, status, '')))"
            " FROM nodes WHERE until > :now"
        )
        # Nodes read under the write lock, so that no renewal that read the clock is yet to commit.
        run = self._database.run if status else self._database.write
        rows = run(lambda c, now: array(c, sql, {"now": now, "all": status}))
        return [NodeRecord(*row) for row in rows]

    def send(self, box: str, bodies: Sequence[str]) -> None:
        sql = "INSERT INTO boxes SELECT ?, ?, value FROM json_each(?)"
        listed = json.dumps(bodies)
        self._database.run(lambda c, now: c.execute(sql, (box, now + BOX_US, listed)).rowcount)
        self._database.wakeups.send(BoxFilled(box))

    def receive(self, box: str) -> list[str]:
        def work(connection: Connection, _: int) -> list[str]:
            bodies = array(
                connection, "SELECT json_group_array(body) FROM boxes WHERE box = ?", (box,)
            )
            connection.execute("DELETE FROM boxes WHERE box = ?", (box,))
            return bodies

        sql = "SELECT 1 FROM boxes WHERE box = ? LIMIT 1"
        any_there = self._database.run(lambda connection, _: value(connection, sql, (box,)))
        return self._database.write(work) if any_there else []
