"""Spots' broadcasts in SQLite."""

import json
from collections.abc import Sequence
from sqlite3 import Connection

from ..contract.feeds import GAP, MAX_VALUES, Broadcast, FeedPart, Place
from ..contract.steps import ROW_BYTES, STEP_BYTES
from ..contract.wakeups import FeedGrew
from .database import Database
from .queries import array, one_step

_LISTED = "spot IN (SELECT value FROM json_each(:ids))"
_FOLLOW = """
INSERT INTO feeds SELECT value, :now, 0, :now + :keep FROM json_each(:ids) WHERE true
ON CONFLICT DO UPDATE SET until = max(until, excluded.until)
"""
_FIND = """
SELECT json_group_array(json_array(made, last, epoch)) FROM json_each(:ids) AS wanted
LEFT JOIN feeds ON spot = wanted.value LEFT JOIN spots ON spots.id = wanted.value
"""
_ADD = "INSERT INTO feed_values SELECT ?, ? + key + 1, ?, value FROM json_each(?)"
_VALUES = (
    "SELECT number, body FROM feed_values WHERE spot = :id AND number > :after ORDER BY number"
)


class SqliteFeeds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def follow(self, ids: Sequence[str], keep: int) -> list[Place]:
        def work(connection: Connection, now: int) -> list[Place]:
            bound = {"ids": json.dumps(ids), "now": now, "keep": keep}
            connection.execute(_FOLLOW, bound)
            old = f"DELETE FROM feed_values WHERE {_LISTED} AND at < :now - :keep"
            connection.execute(old, bound)
            return [Place(made, last) for made, last, _ in array(connection, _FIND, bound)]

        return self._database.write(work, sync=False)

    def add(self, broadcasts: Sequence[Broadcast]) -> None:
        bound = {"ids": json.dumps([each.id for each in broadcasts])}

        def work(connection: Connection, now: int) -> list[str]:
            grown: list[str] = []
            feeds = array(connection, _FIND, bound)
            for (id, epoch, values), (_, last, its_epoch) in zip(broadcasts, feeds, strict=True):
                if last is None:
                    continue
                values = values if epoch == its_epoch else [GAP]
                connection.execute(_ADD, (id, last, now, json.dumps(values)))
                last += len(values)
                connection.execute("UPDATE feeds SET last = ? WHERE spot = ?", (last, id))
                sql = "DELETE FROM feed_values WHERE spot = ? AND number <= ?"
                connection.execute(sql, (id, last - MAX_VALUES))
                grown.append(id)
            return grown

        for id in self._database.write(work, sync=False):
            self._database.wakeups.send(FeedGrew(id))

    def read(self, wanted: Sequence[tuple[str, int]]) -> list[FeedPart]:
        def work(connection: Connection, _: int) -> list[FeedPart]:
            parts, room = list[FeedPart](), STEP_BYTES
            feeds = array(connection, _FIND, {"ids": json.dumps([id for id, _ in wanted])})
            for (id, after), (made, last, epoch) in zip(wanted, feeds, strict=True):
                is_behind = made is not None and last > after
                rows = (
                    one_step(connection, _VALUES, {"id": id, "after": after}) if is_behind else []
                )
                end = None if made is None else Place(made, rows[-1][0] if rows else last)
                values = [body for _, body in rows]
                parts.append(FeedPart(end, values, bool(end and end.number < last), bool(epoch)))
                if (room := room - sum(len(body) + ROW_BYTES for body in values)) <= 0:
                    break
            return parts

        return self._database.run(work)
