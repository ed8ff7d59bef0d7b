"""Spots' broadcasts in SQL."""

from collections.abc import Sequence
from typing import Any

from ..contract.feeds import GAP, MAX_VALUES, Broadcast, FeedPart, FeedPosition
from ..contract.steps import ROWS_A_STEP
from ..contract.text import to_bytes
from ..contract.wakeups import FeedGrew
from .transaction import Database, Row, Step, Transaction

_LISTED = "spot = ANY(%(ids)s::text[])"
_FOLLOW = """ON CONFLICT (spot) DO UPDATE SET until = greatest(spot_feeds.until, excluded.until)"""
_LOCK = f"""
SELECT spot, made, last, (SELECT epoch FROM spot_records WHERE id = spot) FROM spot_feeds
WHERE {_LISTED} ORDER BY spot FOR UPDATE
"""
_READ = f"""
SELECT made, last, EXISTS (SELECT 1 FROM spot_records WHERE id = %(id)s OFFSET 0) AS is_there,
       number, body
FROM (SELECT 1) AS one LEFT JOIN spot_feeds ON spot_feeds.spot = %(id)s
LEFT JOIN feed_items ON feed_items.spot = spot_feeds.spot AND number > %(after)s
LIMIT {ROWS_A_STEP}
"""


class SqlFeeds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def follow(self, ids: Sequence[str], keep: int) -> list[FeedPosition]:
        def work(transaction: Transaction) -> list[FeedPosition]:
            new = {"made": transaction.now, "last": 0, "until": transaction.now + keep}
            transaction.insert("spot_feeds", [new | {"spot": id} for id in sorted(ids)], _FOLLOW)
            feeds = transaction.ask(_LOCK, ids=list(ids))
            sql = f"DELETE FROM feed_items WHERE {_LISTED} AND at < %(now)s - %(keep)s"
            transaction.ask(sql, ids=list(ids), keep=keep)
            ends = {id: FeedPosition(made, last) for id, made, last, _ in feeds.rows}
            return [ends[id] for id in ids]

        return self._database.write(work, sync=False)

    def add(self, broadcasts: Sequence[Broadcast]) -> None:
        by_id = {each.id: each for each in broadcasts}

        def work(transaction: Transaction) -> None:
            transaction.waive_durability()
            feeds, now = transaction.ask(_LOCK, ids=list(by_id)), transaction.now
            items, ends = list[dict[str, Any]](), list[dict[str, Any]]()
            for id, _, last, epoch in feeds.rows:
                values = by_id[id].values if by_id[id].epoch in (None, epoch) else [GAP]
                for number, body in enumerate(values, last + 1):
                    items.append({"spot": id, "number": number, "at": now, "body": to_bytes(body)})
                ends.append({"spot": id, "last": last + len(values)})
                transaction.wake(FeedGrew(id))
            transaction.insert("feed_items", items)
            transaction.update("spot_feeds", ["spot"], ends)
            pushed_out = ({"spot": it["spot"], "number": it["number"] - MAX_VALUES} for it in items)
            transaction.delete("feed_items", [item for item in pushed_out if item["number"] > 0])

        self._database.write(work, sync=False)

    def read(self, wanted: Sequence[tuple[str, int]]) -> list[FeedPart]:
        given = [{"id": id, "after": after} for id, after in wanted]
        found = self._database.peek(lambda tx: tx.each(_READ, given, Step(["body"])))
        return [_part_of(rows) for rows in found if rows]


def _part_of(rows: Sequence[Row]) -> FeedPart:
    made, last, exists, number, _ = rows[-1]
    if made is None:
        return FeedPart(None, (), False, bool(exists))
    values, end = [row[4] for row in rows if row[3] is not None], number or last
    return FeedPart(FeedPosition(made, end), values, end < last, bool(exists))
