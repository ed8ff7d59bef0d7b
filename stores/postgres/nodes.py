"""Nodes' leases and boxes in PostgreSQL."""

from collections.abc import Sequence

from ..cluster import BOX_US, Beat, NodeRecord
from ..text import from_bytes, to_bytes
from ..wakeups import BoxFilled, SpotsOrphaned
from .database import Database
from .queries import ROWS_A_STEP, among
from .transaction import Answer, Transaction

# Leases are renewed and judged under this lock, so no renewal that has read the clock is yet to
# commit. Each holder makes one round trip, so a frozen process can't keep it.
_LEASES = "nodes"

_BEAT = """
INSERT INTO nodes SELECT %(name)s, %(boot)s, %(now)s + %(lease)s, %(role)s, %(status)s
WHERE %(replaces)s::text IS NOT NULL OR EXISTS (SELECT FROM nodes WHERE name = %(name)s)
ON CONFLICT (name) DO UPDATE
SET (boot, until, role, status) = (excluded.boot, excluded.until, excluded.role, excluded.status)
WHERE nodes.boot IN (%(boot)s, %(replaces)s)
"""
_HOLDER = """
SELECT boot = %(boot)s, until, %(now)s FROM (SELECT) AS one LEFT JOIN nodes ON name = %(name)s
"""
_UNREAD_NEWS = """
SELECT ctid FROM news WHERE EXISTS (TABLE ended)
AND boot NOT IN (SELECT boot FROM nodes EXCEPT TABLE ended) FOR UPDATE SKIP LOCKED
"""
_END = f"""
WITH ended AS (DELETE FROM nodes WHERE {{}} RETURNING boot)
DELETE FROM news WHERE {among(_UNREAD_NEWS)}
"""
_OLD = f"""
SELECT ctid FROM {{}} WHERE until <= %(now)s ORDER BY until LIMIT {ROWS_A_STEP}
FOR UPDATE SKIP LOCKED
"""
_ALIVE = """
SELECT name, boot, until - %(now)s, role, CASE WHEN %(status)s THEN status ELSE '' END
FROM nodes WHERE until > %(now)s ORDER BY name
"""
_SEND = f"""
INSERT INTO boxes (box, until, body) SELECT %(box)s, %(now)s + {BOX_US}, unnest(%(bodies)s::bytea[])
"""


class PostgresNodes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(
        self, name: str, boot: str, replaces: str | None, lease: int, role: str, status: str
    ) -> Beat:
        def work(transaction: Transaction) -> Answer:
            transaction.lock(_LEASES)
            for table in ("boxes", "feeds"):
                transaction.ask(f"DELETE FROM {table} WHERE {among(_OLD.format(table))}")
            transaction.ask(_END.format("until <= %(now)s"))
            record = {"name": name, "boot": boot, "role": role, "status": status}
            transaction.ask(_BEAT, replaces=replaces, lease=lease, **record)
            if replaces:  # that boot has ended
                transaction.wake(SpotsOrphaned())
            return transaction.ask(_HOLDER, name=name, boot=boot)

        ((held, until, now),) = self._database.write(work, may_land_late=True).rows
        return Beat(bool(held), until or 0, now)

    def leave(self, name: str, boot: str) -> None:
        def work(transaction: Transaction) -> None:
            transaction.lock(_LEASES)
            transaction.ask(
                _END.format("name = %(name)s AND boot = %(boot)s"), name=name, boot=boot
            )
            transaction.wake(SpotsOrphaned())

        self._database.write(work, may_land_late=True)

    def alive(self, *, status: bool = False) -> list[NodeRecord]:
        def work(transaction: Transaction) -> list[NodeRecord]:
            transaction.lock(_LEASES, shared=True)
            return [NodeRecord(*row) for row in transaction.ask(_ALIVE, status=status).rows]

        return self._database.read(work)

    def send(self, box: str, bodies: Sequence[str]) -> None:
        def work(transaction: Transaction) -> None:
            transaction.ask(_SEND, box=box, bodies=list(map(to_bytes, bodies)))
            transaction.wake(BoxFilled(box))

        self._database.write(work)

    def receive(self, box: str) -> list[str]:
        sql = "DELETE FROM boxes WHERE box = %(box)s RETURNING number, body"
        rows = self._database.write(lambda transaction: transaction.ask(sql, box=box)).rows
        return [from_bytes(body) for _, body in sorted(rows)]
