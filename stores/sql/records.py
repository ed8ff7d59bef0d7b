"""Named records in SQL."""

from collections.abc import Mapping
from typing import Any

from ..contract.text import to_bytes
from .queries import digest_of
from .transaction import Answer, Database, Transaction

_HOLD = """
INSERT INTO record_spaces VALUES (%(space)s, %(holder)s, %(now)s + %(lease)s, %(now)s)
ON CONFLICT (space) DO UPDATE SET holder = excluded.holder, until = excluded.until
WHERE record_spaces.until <= %(now)s OR record_spaces.holder IN (%(holder)s, %(replaces)s)
"""
_RELEASE = """
UPDATE record_spaces SET holder = '', until = 0 WHERE space = %(space)s AND holder = %(holder)s
"""
_FORGET = """
DELETE FROM record_spaces WHERE space = %(space)s AND holder = ''
AND NOT EXISTS (SELECT 1 FROM named_records WHERE space = %(space)s)
"""
_NEXT_VERSION = """
UPDATE record_spaces SET version = version + 1
WHERE space = %(space)s AND holder = coalesce(%(holder)s, holder) RETURNING version
"""
_PUT = "ON CONFLICT (space, name_digest) DO UPDATE SET value = excluded.value"
_SPACES = """
SELECT space FROM record_spaces WHERE substr(space, 1, length(%(prefix)s)) = %(prefix)s
ORDER BY space
"""


class SqlRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def hold(self, space: str, holder: str, lease: int, replaces: str = "") -> tuple[str, int]:
        def work(transaction: Transaction) -> Answer:
            transaction.ask(_HOLD, space=space, holder=holder, lease=lease, replaces=replaces)
            sql = "SELECT holder, version FROM record_spaces WHERE space = %(space)s"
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
        def work(transaction: Transaction) -> tuple[int, int] | None:
            version = transaction.ask(_NEXT_VERSION, space=space, holder=holder).value
            if version is None:
                return None
            rows = [record_row(space, *each) for each in changes.items() if each[1] is not None]
            transaction.insert("named_records", rows, _PUT)
            gone = (digest_of(name) for name, value in changes.items() if value is None)
            transaction.delete(
                "named_records", [{"space": space, "name_digest": it} for it in gone]
            )
            return version - 1, version

        return self._database.write(work)

    def read(self, space: str) -> dict[str, str]:
        sql = "SELECT name, value FROM named_records WHERE space = %(space)s"
        rows = self._database.read(lambda transaction: transaction.ask(sql, space=space).rows)
        return dict(sorted(map(tuple, rows)))

    def spaces(self, prefix: str) -> list[str]:
        return self._database.peek(lambda tx: tx.ask(_SPACES, prefix=prefix).column)


def record_row(space: str, name: str, value: Any) -> dict[str, Any]:
    """A name may be too long for one of PostgreSQL's indexes."""
    stored = {"name": to_bytes(name), "value": to_bytes(value)}
    return {"space": space, "name_digest": digest_of(name), **stored}
