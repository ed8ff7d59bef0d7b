"""Named records in SQLite."""

import json
from collections.abc import Mapping
from sqlite3 import Connection

from .database import Database
from .queries import array, value

_FORGET = """
DELETE FROM spaces WHERE space = :space AND holder = ''
AND NOT EXISTS (SELECT 1 FROM records WHERE space = :space)
"""


class SqliteRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def hold(self, space: str, holder: str, lease: int, replaces: str = "") -> tuple[str, int]:
        def work(connection: Connection, now: int) -> tuple[str, int]:
            connection.execute(
                "INSERT INTO spaces VALUES (:space, :holder, :now + :lease, :now) ON CONFLICT DO"
                " UPDATE SET holder = :holder, until = excluded.until"
                " WHERE until <= :now OR holder IN (:holder, :replaces)",
                {
                    "space": space,
                    "holder": holder,
                    "now": now,
                    "lease": lease,
                    "replaces": replaces,
                },
            )
            sql = "SELECT holder, version FROM spaces WHERE space = ?"
            return connection.execute(sql, (space,)).fetchall()[0]

        return self._database.write(work)

    def release(self, space: str, holder: str) -> None:
        def work(connection: Connection, _: int) -> None:
            sql = "UPDATE spaces SET holder = '', until = 0 WHERE space = ? AND holder = ?"
            connection.execute(sql, (space, holder))
            connection.execute(_FORGET, {"space": space})

        self._database.write(work)

    def write(
        self, space: str, holder: str | None, changes: Mapping[str, str | None]
    ) -> tuple[int, int] | None:
        def work(connection: Connection, _: int) -> tuple[int, int] | None:
            bound = {"space": space, "holder": holder, "changes": json.dumps(changes)}
            version = value(
                connection,
                "UPDATE spaces SET version = version + 1"
                " WHERE space = :space AND holder = coalesce(:holder, holder) RETURNING version",
                bound,
            )
            if version is None:
                return None
            given = "json_each(:changes) WHERE value IS"
            connection.execute(
                f"REPLACE INTO records SELECT :space, key, value FROM {given} NOT NULL", bound
            )
            if None in changes.values():
                gone = f"SELECT key FROM {given} NULL"
                connection.execute(
                    f"DELETE FROM records WHERE space = :space AND name IN ({gone})", bound
                )
            return version - 1, version

        return self._database.write(work)

    def read(self, space: str) -> dict[str, str]:
        sql = "SELECT json_group_object(name, CAST(value AS TEXT)) FROM records WHERE space = ?"
        return json.loads(
            self._database.read(lambda connection, _: value(connection, sql, (space,)))
        )

    def spaces(self, prefix: str) -> list[str]:
        sql = "SELECT json_group_array(space) FROM spaces WHERE instr(space, ?) = 1"
        return self._database.run(lambda connection, _: array(connection, sql, (prefix,)))
