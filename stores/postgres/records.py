"""Named records in PostgreSQL."""

from collections.abc import Mapping

from ..contract.text import from_bytes, to_bytes
from .database import Database
from .transaction import Answer, Transaction, as_json

_HOLD = """
INSERT INTO spaces VALUES (%(space)s, %(holder)s, %(now)s + %(lease)s, %(now)s)
ON CONFLICT (space) DO UPDATE SET holder = excluded.holder, until = excluded.until
WHERE spaces.until <= %(now)s OR spaces.holder IN (%(holder)s, %(replaces)s)
"""
_RELEASE = (
    "UPDATE spaces SET holder = '', until = 0 WHERE space = %(space)s AND holder = %(holder)s"
)
_FORGET = """
DELETE FROM spaces WHERE space = %(space)s AND holder = ''
AND NOT EXISTS (SELECT FROM records WHERE space = %(space)s)
"""
_NEXT_VERSION = """
UPDATE spaces SET version = version + 1
WHERE space = %(space)s AND holder = coalesce(%(holder)s, holder) RETURNING version
"""
_GIVEN = "json_to_recordset(%(rows)s) AS (name bytea, value bytea)"
_PUT = f"""
INSERT INTO records SELECT %(space)s, sha256(name), name, value
FROM {_GIVEN} WHERE value IS NOT NULL
ON CONFLICT (space, name_digest) DO UPDATE SET value = excluded.value
"""
_DELETE = f"""
DELETE FROM records WHERE space = %(space)s
AND name_digest = ANY(ARRAY(SELECT sha256(name) FROM {_GIVEN} WHERE value IS NULL))
"""


class PostgresRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def hold(self, space: str, holder: str, lease: int, replaces: str = "") -> tuple[str, int]:
        def work(transaction: Transaction) -> Answer:
            transaction.ask(_HOLD, space=space, holder=holder, lease=lease, replaces=replaces)
            sql = "SELECT holder, version FROM spaces WHERE space = %(space)s"
            return transaction.ask(sql, space=space)

        ((current, version),) = self._database.write(work).rows
        return current, version

    def release(self, space: str, holder: str) -> None:
        def work(transaction: Transaction) -> None:
            transaction.ask(_RELEASE, space=space, holder=holder)
            transaction.ask(_FORGET, space=space)

        self._database.write(work)

    def write(
        self, space: str, holder: str | None, changes: Mapping[str, str | None]
    ) -> tuple[int, int] | None:
        rows = as_json(
            {"name": to_bytes(name), "value": None if value is None else to_bytes(value)}
            for name, value in changes.items()
        )

        def work(transaction: Transaction) -> tuple[int, int] | None:
            version = transaction.ask(_NEXT_VERSION, space=space, holder=holder).value
            if version is None:
                return None
            transaction.ask(_PUT, space=space, rows=rows)
            if None in changes.values():
                transaction.ask(_DELETE, space=space, rows=rows)
            return version - 1, version

        return self._database.write(work)

    def read(self, space: str) -> dict[str, str]:
        sql = "SELECT name, value FROM records WHERE space = %(space)s"
        rows = self._database.read(lambda transaction: transaction.ask(sql, space=space).rows)
        return {from_bytes(name): from_bytes(value) for name, value in sorted(rows)}

    def spaces(self, prefix: str) -> list[str]:
        sql = "SELECT space FROM spaces WHERE starts_with(space, %(prefix)s) ORDER BY space"
        return self._database.read(lambda transaction: transaction.ask(sql, prefix=prefix).column)
