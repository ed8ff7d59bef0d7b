"""The names of function tasks, in SQL."""

from collections.abc import Iterator

from ..contract.names import Named
from ..contract.steps import ROWS_A_STEP
from ..contract.text import to_bytes
from .queries import digest_of
from .transaction import Database, Transaction

_ITS = "digest = %(digest)s"
_ADD = """
INSERT INTO task_names VALUES (%(digest)s, %(now)s, %(now)s + %(due_in)s, %(name)s, %(new)s)
ON CONFLICT DO NOTHING
"""
_CHANGE = f"""
UPDATE task_names SET since = CASE WHEN value = %(new)s THEN since ELSE %(now)s END,
    due = %(now)s + %(due_in)s, value = %(new)s WHERE {_ITS} AND value = %(old)s
"""
_REMOVE = f"DELETE FROM task_names WHERE {_ITS} AND value = %(old)s"
_DUE = "SELECT name, value FROM task_names WHERE due <= %(now)s ORDER BY due LIMIT %(limit)s"
_PAGE = f"""
SELECT name, value FROM task_names WHERE digest > %(after)s ORDER BY digest LIMIT {ROWS_A_STEP}
"""


class SqlNames:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str) -> Named | None:
        return self._database.peek(lambda transaction: _read(transaction, name))

    def swap(self, name: str, old: str | None, new: str | None, due_in: int) -> Named | None:
        def work(transaction: Transaction) -> Named | None:
            sql = _REMOVE if new is None else _ADD if old is None else _CHANGE
            texts = {"name": name, "old": old or "", "new": new or ""}
            stored = {column: to_bytes(text) for column, text in texts.items()}
            transaction.ask(sql, digest=digest_of(name), due_in=due_in, **stored)
            return _read(transaction, name)

        return self._database.write(work, may_land_late=True)

    def due(self, limit: int) -> list[tuple[str, str]]:
        rows = self._database.peek(lambda transaction: transaction.ask(_DUE, limit=limit).rows)
        return [(row[0], row[1]) for row in rows]

    def all(self) -> Iterator[tuple[str, str]]:
        after = b""
        while rows := self._database.read(lambda tx, at=after: tx.ask(_PAGE, after=at).rows):
            yield from ((row[0], row[1]) for row in rows)
            after = digest_of(rows[-1][0])


def _read(transaction: Transaction, name: str) -> Named | None:
    sql = f"SELECT value, since, %(now)s FROM task_names WHERE {_ITS}"
    rows = transaction.ask(sql, digest=digest_of(name)).rows
    return Named._make(rows[0]) if rows else None
