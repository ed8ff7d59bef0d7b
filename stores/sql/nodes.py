"""Nodes' leases and boxes in SQL."""

from collections.abc import Sequence

from ..contract.nodes import BOX_US, Beat, NodeRecord
from ..contract.steps import ROWS_A_STEP
from ..contract.text import to_bytes
from ..contract.wakeups import BoxFilled, SpotsOrphaned
from .queries import AT_PLACES, SKIP_LOCKED, among, delete_step
from .transaction import Answer, Database, Step, Transaction

# Leases are renewed and judged under this lock, so no renewal that has read the clock is yet to
# commit. Each holder makes one round trip, so a frozen process can't keep it.
_LEASES = "nodes"

_BEAT = """
INSERT INTO node_leases SELECT %(name)s, %(boot)s, %(now)s + %(lease)s, %(role)s, %(status)s
WHERE %(replaces)s::text IS NOT NULL OR EXISTS (SELECT 1 FROM node_leases WHERE name = %(name)s)
ON CONFLICT (name) DO UPDATE
SET (boot, until, role, status) = (excluded.boot, excluded.until, excluded.role, excluded.status)
WHERE node_leases.boot IN (%(boot)s, %(replaces)s)
"""
_HOLDER = """
SELECT boot = %(boot)s, until, %(now)s
FROM (SELECT 1) AS one LEFT JOIN node_leases ON name = %(name)s
"""
# Its LIMIT is 0 unless a lease is about to end, so that the news are looked at only then.
_UNREAD_NEWS = f"""
SELECT ctid FROM spot_news WHERE boot NOT IN (SELECT boot FROM node_leases WHERE NOT ({{0}}))
LIMIT (SELECT count(*) FROM node_leases WHERE {{0}}) * 1000000000 {SKIP_LOCKED}
"""
_END = (f"DELETE FROM spot_news WHERE {among(_UNREAD_NEWS)}", "DELETE FROM node_leases WHERE {0}")
_OLD = "FROM {} WHERE until <= %(now)s ORDER BY until"
_HAS_LAPSED = f"""
SELECT (SELECT until {_OLD.format("node_mail")} LIMIT 1),
       (SELECT until {_OLD.format("spot_feeds")} LIMIT 1)
"""
_SOME = f"LIMIT {ROWS_A_STEP} {SKIP_LOCKED}"
_OLD_MAIL = f"SELECT ctid, octet_length(body) {_OLD.format('node_mail')} {_SOME}"
_OLD_FEEDS = f"SELECT spot {_OLD.format('spot_feeds')} {_SOME}"
# A feed's oldest go first, as it may be followed again before all have gone.
_ITS_ITEMS = f"""
SELECT ctid, octet_length(body) FROM feed_items WHERE spot = ANY(%(ids)s::text[])
ORDER BY spot, number LIMIT {ROWS_A_STEP}
"""
_END_FEEDS = """
DELETE FROM spot_feeds WHERE spot = ANY(%(ids)s::text[])
AND NOT EXISTS (SELECT 1 FROM feed_items WHERE spot = spot_feeds.spot OFFSET 0)
"""
_IN_BOX = "SELECT ctid AS place, body FROM node_mail WHERE box = %(box)s ORDER BY number"
_ALIVE = """
SELECT name, boot, until - %(now)s, role, CASE WHEN %(status)s THEN status ELSE '' END
FROM node_leases WHERE until > %(now)s ORDER BY name
"""


class SqlNodes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(
        self, name: str, boot: str, replaces: str | None, lease: int, role: str, status: str
    ) -> Beat:
        def work(transaction: Transaction) -> Answer:
            transaction.lock(_LEASES)
            _end(transaction, "until <= %(now)s")
            record = {"name": name, "boot": boot, "role": role, "status": status}
            transaction.ask(_BEAT, replaces=replaces, lease=lease, **record)
            if replaces:  # that boot has ended
                transaction.wake(SpotsOrphaned())
            return transaction.ask(_HOLDER, name=name, boot=boot)

        ((held, until, now),) = self._database.write(work, sync=False, may_land_late=True).rows
        return Beat(bool(held), until or 0, now)

    def leave(self, name: str, boot: str) -> None:
        def work(transaction: Transaction) -> None:
            transaction.lock(_LEASES)
            _end(transaction, "name = %(name)s AND boot = %(boot)s", name=name, boot=boot)
            transaction.wake(SpotsOrphaned())

        self._database.write(work, sync=False, may_land_late=True)

    def alive(self, *, status: bool = False) -> list[NodeRecord]:
        def work(transaction: Transaction) -> list[NodeRecord]:
            transaction.lock(_LEASES, shared=True)
            return [NodeRecord(*row) for row in transaction.ask(_ALIVE, status=status).rows]

        return self._database.read(work) if status else self._database.read_locked(work)

    def send(self, box: str, bodies: Sequence[str]) -> None:
        def work(transaction: Transaction) -> None:
            its = {"box": box, "until": transaction.now + BOX_US}
            transaction.insert("node_mail", [its | {"body": to_bytes(body)} for body in bodies])
            transaction.wake(BoxFilled(box))

        self._database.write(work, sync=False)

    def receive(self, box: str) -> tuple[list[str], bool]:
        def has_any(transaction: Transaction) -> bool:
            return bool(
                transaction.ask(f"SELECT place FROM ({_IN_BOX} LIMIT 1) AS m", box=box).rows
            )

        def work(transaction: Transaction) -> tuple[list[str], bool]:
            sql = f"{_IN_BOX} LIMIT {ROWS_A_STEP} FOR UPDATE"
            rows = transaction.ask_step(sql, Step(["body"]), box=box)
            sql = f"DELETE FROM node_mail WHERE {AT_PLACES}"
            transaction.ask(sql, places=[place for place, _ in rows])
            return [body for _, body in rows], has_any(transaction)

        return (
            self._database.write(work, sync=False) if self._database.peek(has_any) else ([], False)
        )

    def sweep(self) -> bool:
        def work(transaction: Transaction) -> bool:
            mail = delete_step(transaction, "node_mail", _OLD_MAIL)
            ids = transaction.ask(_OLD_FEEDS).column
            items = delete_step(transaction, "feed_items", _ITS_ITEMS, ids=ids)
            return bool(transaction.ask(_END_FEEDS, ids=ids).count or mail or items)

        has_lapsed = any(self._database.peek(lambda tx: tx.ask(_HAS_LAPSED).rows[0]))
        return has_lapsed and self._database.write(work, sync=False)


def _end(transaction: Transaction, condition: str, **values: str) -> None:
    """The leases that meet the condition, and the news that their boots have left unread."""
    for sql in _END:
        transaction.ask(sql.format(condition), **values)
