"""Spots' broadcasts in PostgreSQL."""

from collections.abc import Sequence

from ..contract.feeds import GAP, MAX_VALUES, Broadcast, FeedPart, Place
from ..contract.wakeups import FeedGrew
from .database import Database
from .queries import among, one_step
from .transaction import Transaction, as_json

_LISTED = "spot = ANY(%(ids)s::text[])"
_FOLLOW = """
INSERT INTO feeds SELECT unnest(%(ids)s::text[]), %(now)s, 0, %(now)s + %(keep)s
ON CONFLICT (spot) DO UPDATE SET until = greatest(feeds.until, excluded.until)
RETURNING spot, made, last
"""
_LOCK = f"""
SELECT spot, last, (SELECT epoch FROM spots WHERE id = spot) FROM feeds WHERE {_LISTED}
ORDER BY spot FOR UPDATE
"""
_ADD = """
INSERT INTO feed_values SELECT spot, number, %(now)s, body
FROM json_to_recordset(%(rows)s) AS (spot text, number bigint, body text)
"""
# By the numbers that have just been pushed out, so that it passes no dead row.
_PUSHED_OUT = f"""
SELECT old.ctid FROM json_to_recordset(%(rows)s) AS new (spot text, number bigint), LATERAL (
    SELECT ctid FROM feed_values WHERE spot = new.spot AND number = new.number - {MAX_VALUES}
    OFFSET 0) AS old
"""
_UNREAD = "FROM feed_values WHERE spot = name AND number > after"
_PARTS = f"""
SELECT * FROM json_to_recordset(%(rows)s) AS wanted (name text, after bigint)
LEFT JOIN LATERAL (SELECT made, last FROM feeds WHERE spot = name OFFSET 0) AS feed ON true,
LATERAL (SELECT max(number) AS up_to, coalesce(sum(size), 0) AS size FROM (
    {one_step("number, octet_length(body) AS size", f"SELECT * {_UNREAD} ORDER BY number")}
) AS step) AS part
"""
_READ = one_step(
    "made, last, EXISTS (SELECT FROM spots WHERE id = name OFFSET 0), up_to,"
    f" ARRAY(SELECT body {_UNREAD} AND number <= up_to ORDER BY number)",
    _PARTS,
    "size",
)


class PostgresFeeds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def follow(self, ids: Sequence[str], keep: int) -> list[Place]:
        def work(transaction: Transaction) -> list[Place]:
            feeds = transaction.ask(_FOLLOW, ids=sorted(ids), keep=keep)
            sql = f"DELETE FROM feed_values WHERE {_LISTED} AND at < %(now)s - %(keep)s"
            transaction.ask(sql, ids=list(ids), keep=keep)
            ends = {id: Place(made, last) for id, made, last in feeds.rows}
            return [ends[id] for id in ids]

        return self._database.write(work)

    def add(self, broadcasts: Sequence[Broadcast]) -> None:
        by_id = {each.id: each for each in broadcasts}

        def work(transaction: Transaction) -> None:
            transaction.ask("SET LOCAL synchronous_commit = off")  # nobody relies on it being kept
            for id, last, epoch in transaction.ask(_LOCK, ids=list(by_id)).rows:
                values = by_id[id].values if by_id[id].epoch == epoch else [GAP]
                numbered = enumerate(values, last + 1)
                rows = as_json({"spot": id, "number": n, "body": body} for n, body in numbered)
                transaction.ask(_ADD, rows=rows)
                if last + len(values) > MAX_VALUES:
                    transaction.ask(
                        f"DELETE FROM feed_values WHERE {among(_PUSHED_OUT)}", rows=rows
                    )
                sql = "UPDATE feeds SET last = %(last)s WHERE spot = %(id)s"
                transaction.ask(sql, id=id, last=last + len(values))
                transaction.wake(FeedGrew(id))

        self._database.write(work)

    def read(self, wanted: Sequence[tuple[str, int]]) -> list[FeedPart]:
        asked = as_json({"name": id, "after": after} for id, after in wanted)
        rows = self._database.read(lambda transaction: transaction.ask(_READ, rows=asked).rows)
        return [
            FeedPart(None, (), False, exists)
            if made is None
            else FeedPart(
                Place(made, number or last), bodies or (), (number or last) < last, exists
            )
            for made, last, exists, number, bodies in rows
        ]
