"""Durable spots in SQLite."""

import json
from collections.abc import Callable, Iterable, Sequence
from sqlite3 import Connection
from typing import Any, TypeVar

from ..contract.cluster import (
    ASLEEP,
    LETTERS_A_LOOK,
    Change,
    Forwarded,
    Forwarding,
    Holding,
    NewSpot,
    Posted,
    Posting,
    SpotRecord,
    Woken,
)
from ..contract.steps import ROW_BYTES, STEP_BYTES
from ..contract.wakeups import SpotNews
from ..rules.deliveries import ForwardPlan, Mailbox, PostPlan, check_fresh
from ..rules.spot_changes import Found, Plan, records_from
from .database import Database
from .queries import Bound, array, bytes_of, fitting, if_small, one_step, value

T = TypeVar("T")
News = list[tuple[str, str]]  # boot and spot

_LISTED = "IN (SELECT value FROM json_each(?))"
_READ = "max(coalesce(wanted.value, 0), cursor)"
_IS_FIRST = f"coalesce(number = {_READ} + 1, 1)"
_STATE = f"iif(wanted.value IS NULL AND {_IS_FIRST}, state, NULL)"
_LAST_LETTER = "coalesce((SELECT max(number) FROM letters WHERE spot = spots.id), cursor)"
_LOOK = f"""
SELECT wanted.key AS id, body, spots.type, owner, epoch, write, offer, note, cursor,
       {_STATE} AS state, iif({_IS_FIRST}, {_LAST_LETTER} - {_READ}, NULL) AS unread,
       coalesce({bytes_of("body")}, 0) + coalesce({bytes_of(_STATE)}, 0) AS size
FROM json_each(:wanted) AS wanted LEFT JOIN spots ON spots.id = wanted.key
LEFT JOIN letters ON spot = spots.id AND number > {_READ} AND number <= {_READ} + {LETTERS_A_LOOK}
LIMIT :count
"""
_LOOK_ROW = """json_array(id, CAST(body AS TEXT), type, owner, epoch, write, offer, note, cursor,
    CAST(state AS TEXT), unread)"""
# The rows are those of `spot_changes.Saved`.
_SAVE = """
UPDATE spots SET write = column2, offer = column3, note = column4,
    cursor = max(cursor, column5), state = coalesce(column6, state)
FROM (VALUES {}) WHERE id = column1
"""
_TRIM = f"""
DELETE FROM letters WHERE rowid IN (
    SELECT letters.rowid FROM spots JOIN letters ON spot = id AND number <= cursor
    WHERE id {_LISTED})
"""
_UNREAD = """
SELECT CAST(body AS TEXT) FROM letters WHERE spot = :id AND number > :cursor ORDER BY number
"""
_TELL = """
INSERT OR IGNORE INTO news SELECT * FROM (VALUES {}) WHERE column1 IN (SELECT boot FROM nodes)
"""
_SWITCH = "UPDATE spots SET owner = ?, epoch = epoch + 1, write = 0, offer = '', wake_at = NULL"
_MAILBOXES = f"""
SELECT json_group_array(json_array(id, owner, cursor, {_LAST_LETTER})) FROM spots WHERE id {_LISTED}
"""
_RECEIPTS = f"""
SELECT json_group_array(json_array(sender, number)) FROM receipts WHERE sender {_LISTED}
"""
_SET_ALARMS = """
UPDATE spots SET wake_at = column2 FROM (VALUES {}) WHERE id = column1 AND wake_at IS NULL
"""
_ALARMS = f"""
FROM spots INDEXED BY spots_by_alarm
WHERE owner = '{ASLEEP}' AND wake_at IS NOT NULL AND type = {{}}
"""
_NEXT_ALARM = f"""
SELECT min((SELECT min(wake_at) {_ALARMS.format("kind.value")})) FROM json_each(?) AS kind
"""
_HELD = """
SELECT json_group_array(id) FROM (SELECT id FROM spots WHERE owner = ? AND type = ? LIMIT ?)
"""
_DUE = f"""
SELECT json_group_array(id) FROM (
    SELECT id {_ALARMS.format("?")} AND wake_at <= ? ORDER BY wake_at LIMIT ?)
"""


class SqliteSpots:
    lanes = (0,)

    def __init__(self, database: Database) -> None:
        self._database = database

    def lane(self, id: str) -> int:
        return 0

    def create(self, spots: Sequence[NewSpot]) -> list[int]:
        def work(connection: Connection, now: int, news: News) -> list[int]:
            sql = f"SELECT json_group_array(id) FROM spots WHERE id {_LISTED}"
            taken = set(array(connection, sql, (json.dumps([spot.id for spot in spots]),)))
            epoch = value(connection, "SELECT value + 1 FROM meta WHERE name = 'epoch'")
            new = [spot for spot in spots if spot.id not in taken]
            rows = [(*spot[:4], max(epoch, spot.above + 1)) for spot in new]
            _values(connection, "INSERT INTO spots (id, type, owner, state, epoch) VALUES {}", rows)
            first = [(spot.id, *letter) for spot in new for letter in enumerate(spot.letters, 1)]
            _values(connection, "INSERT INTO letters VALUES {}", first)
            alarms = [(spot.id, now + spot.wake_in) for spot in new if spot.wake_in is not None]
            _values(connection, _SET_ALARMS, alarms)
            news += ((spot.owner, spot.id) for spot in new)
            return [0 if spot.id in taken else max(epoch, spot.above + 1) for spot in spots]

        return self._write(work)

    def change(self, changes: Sequence[Change]) -> list[list[str] | None]:
        return self._write(lambda connection, now, news: _change(connection, now, news, changes))

    def post(self, postings: Sequence[Posting]) -> list[Posted]:
        def work(connection: Connection, _: int, news: News) -> list[Posted]:
            plan = PostPlan(postings, _mailboxes(connection, [it.id for it in postings]))
            _values(connection, "INSERT INTO letters VALUES {}", plan.letters)
            news += ((owner, id) for id, owner in plan.news.items())
            return plan.results

        return self._write(work)

    def forward(self, parts: Sequence[Forwarding], valid_until: int) -> list[Forwarded]:
        def work(connection: Connection, now: int, news: News) -> list[Forwarded]:
            check_fresh(now, valid_until)
            receipts = array(connection, _RECEIPTS, (json.dumps([it.sender for it in parts]),))
            boxes = _mailboxes(connection, [it.id for it in parts])
            plan = ForwardPlan(parts, dict(receipts), boxes)
            _values(connection, "INSERT INTO letters VALUES {}", plan.letters)
            risen = list(plan.receipts.items())
            _values(connection, "REPLACE INTO receipts (sender, number) VALUES {}", risen)
            news += ((owner, id) for id, owner in plan.news.items())
            return plan.results

        return self._write(work)

    def look(self, wanted: Sequence[tuple[str, int | None]]) -> list[SpotRecord | None]:
        def read(connection: Connection, _: int) -> list[Any]:
            bound: Bound = {"wanted": json.dumps(dict(wanted)), "count": STEP_BYTES // ROW_BYTES}
            if (rows := if_small(connection, _LOOK_ROW, _LOOK, bound)) is not None:
                return rows
            bound["count"] = fitting(connection, _LOOK, bound) or bound["count"]
            return array(connection, f"SELECT json_group_array({_LOOK_ROW}) FROM ({_LOOK})", bound)

        return records_from(self._database.read(read))

    def news(self, lane: int, boot: str, limit: int) -> list[str]:
        some = "SELECT spot FROM news WHERE boot = :boot LIMIT :limit"
        bound = {"boot": boot, "limit": limit}

        def work(connection: Connection, _: int) -> list[str]:
            ids = array(connection, f"SELECT json_group_array(spot) FROM ({some})", bound)
            connection.execute(f"DELETE FROM news WHERE boot = :boot AND spot IN ({some})", bound)
            return ids

        first = self._database.run(lambda c, _: value(c, some, {"boot": boot, "limit": 1}))
        return [] if first is None else self._database.write(work, sync=False)

    def holdings(self, lane: int) -> list[Holding]:
        sql = "SELECT json_group_array(json_array(owner, type, spots)) FROM holdings"
        return [Holding(*row) for row in self._database.run(lambda c, _: array(c, sql))]

    def held(self, lane: int, owner: str, type: str, limit: int) -> list[str]:
        return self._database.read(lambda c, _: array(c, _HELD, (owner, type, limit)))

    def adopt(self, lane: int, owner: str, type: str, boot: str, limit: int) -> list[str]:
        def work(connection: Connection, _: int, news: News) -> list[str]:
            ids = array(connection, _HELD, (owner, type, limit))
            connection.execute(f"{_SWITCH} WHERE id {_LISTED}", (boot, json.dumps(ids)))
            news += ((boot, id) for id in ids)
            return ids

        return self._write(work)

    def wake(self, lane: int, types: Sequence[str], boot: str, limit: int) -> Woken:
        def wait(connection: Connection, now: int) -> int | None:
            due = value(connection, _NEXT_ALARM, (json.dumps(types),))
            return None if due is None else due - now

        def work(connection: Connection, now: int, news: News) -> Woken:
            ids = [id for type in types for id in array(connection, _DUE, (type, now, limit))]
            connection.execute(f"{_SWITCH} WHERE id {_LISTED}", (boot, json.dumps(ids)))
            news += ((boot, id) for id in ids)
            return Woken(ids, wait(connection, now))

        first = self._database.run(wait)
        return Woken([], first) if first is None or first > 0 else self._write(work)

    def remind(self, lane: int, boot: str) -> None:
        sql = "INSERT OR IGNORE INTO news SELECT owner, id FROM spots WHERE owner = ?"
        self._database.write_one(lambda c, _: c.execute(sql, (boot,)).rowcount, sync=False)

    def page(self, lane: int, after: str | None, limit: int) -> list[str]:
        beyond = "id >= ''" if after is None else "id > :after"
        some = f"SELECT id FROM spots WHERE {beyond} ORDER BY id LIMIT :n"
        sql = f"SELECT json_group_array(id) FROM ({some})"
        return self._database.run(lambda c, _: array(c, sql, {"after": after, "n": limit}))

    def _write(self, work: Callable[[Connection, int, News], T]) -> T:
        news: News = []

        def transaction(connection: Connection, now: int) -> T:
            news.clear()
            result = work(connection, now, news)
            _values(connection, _TELL, news)
            return result

        result = self._database.write(transaction)
        for boot in dict.fromkeys(boot for boot, _ in news):
            self._database.wakeups.send(SpotNews(boot, 0))
        return result


def _values(connection: Connection, sql: str, rows: Sequence[Iterable[Any]]) -> None:
    for start in range(0, len(rows), 200):
        step = rows[start : start + 200]
        flat = [field for row in step for field in row]
        row = f"({','.join('?' * (len(flat) // len(step)))})"
        connection.execute(sql.format(",".join([row] * len(step))), flat)


def _change(
    connection: Connection, now: int, news: News, changes: Sequence[Change]
) -> list[list[str] | None]:
    rows = array(
        connection,
        "SELECT json_group_array(json_array(id, type, owner, epoch, write, offer, cursor,"
        " coalesce((SELECT max(number) FROM letters WHERE spot = id), 0)))"
        f" FROM spots WHERE id {_LISTED}",
        (json.dumps([change.id for change in changes]),),
    )
    plan = Plan(changes, {row[0]: Found(*row[1:]) for row in rows})
    for index, change in plan.to_delete.items():
        unread = one_step(connection, _UNREAD, {"id": change.id, "cursor": change.cursor})
        plan.results[index] = [body for (body,) in unread]
        if not unread:
            connection.execute("DELETE FROM spots WHERE id = ?", (change.id,))
    _values(connection, _SAVE, plan.saved)
    if plan.read:
        connection.execute(_TRIM, (json.dumps(plan.read),))
    for type, ids in plan.retyped.items():
        connection.execute(f"UPDATE spots SET type = ? WHERE id {_LISTED}", (type, json.dumps(ids)))
    for to, ids in plan.switched.items():
        connection.execute(f"{_SWITCH} WHERE id {_LISTED}", (to, json.dumps(ids)))
    _values(connection, _SET_ALARMS, [(id, now + wake_in) for id, wake_in in plan.alarms])
    news += plan.news
    return plan.results


def _mailboxes(connection: Connection, ids: list[str]) -> dict[str, Mailbox]:
    return {id: Mailbox(*box) for id, *box in array(connection, _MAILBOXES, (json.dumps(ids),))}
