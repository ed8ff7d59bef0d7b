"""Nodes' leases and boxes in PostgreSQL."""

from collections.abc import Sequence

from ..contract.cluster import BOX_US, Beat, NodeRecord
from ..contract.text import from_bytes, to_bytes
from ..contract.wakeups import BoxFilled, SpotsOrphaned
from .database import Database
from .queries import ROWS_A_STEP, among, one_step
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
_OLD = "FROM {} WHERE until <= %(now)s ORDER BY until"
_HAS_LAPSED = f"""
SELECT (SELECT until {_OLD.format("boxes")} LIMIT 1), (SELECT until {_OLD.format("feeds")} LIMIT 1)
"""
_SOME = f"LIMIT {ROWS_A_STEP} FOR UPDATE SKIP LOCKED"
_OLD_IN_BOXES = f"SELECT ctid AS place, body {_OLD.format('boxes')} {_SOME}"
# A feed's oldest go first, as it may be followed again before all have gone.
_OLD_IN_FEEDS = f"""
SELECT its.* FROM (SELECT spot {_OLD.format("feeds")} {_SOME}) AS feed, LATERAL (
    SELECT ctid AS place, body FROM feed_values WHERE spot = feed.spot ORDER BY number OFFSET 0
) AS its LIMIT {ROWS_A_STEP}
"""
_SWEEP = (
    f"DELETE FROM boxes WHERE {among(one_step('place', _OLD_IN_BOXES))}",
    f"DELETE FROM feed_values WHERE {among(one_step('place', _OLD_IN_FEEDS))}",
    f"DELETE FROM feeds WHERE {among('SELECT ctid ' + _OLD.format('feeds') + ' ' + _SOME)}"
    " AND NOT EXISTS (SELECT FROM feed_values WHERE spot = feeds.spot OFFSET 0)",
)
_IN_BOX = "SELECT ctid AS place, body FROM boxes WHERE box = %(box)s ORDER BY number"
_RECEIVE = f"""
DELETE FROM boxes WHERE {among(one_step("place", f"{_IN_BOX} LIMIT {ROWS_A_STEP}"))}
RETURNING number, body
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

    def receive(self, box: str) -> tuple[list[str], bool]:
        def work(transaction: Transaction) -> tuple[Answer, Answer]:
            taken = transaction.ask(_RECEIVE, box=box)
            return taken, transaction.ask(f"SELECT place FROM ({_IN_BOX} LIMIT 1) AS next", box=box)

        taken, following = self._database.write(work)
        return [from_bytes(body) for _, body in sorted(taken.rows)], bool(following.rows)

    def sweep(self) -> bool:
        if not any(self._database.read(lambda transaction: transaction.ask(_HAS_LAPSED).rows[0])):
            return False
        steps = self._database.write(lambda tx: [*map(tx.ask, _SWEEP)], may_land_late=True)
        return any(step.count for step in steps)
