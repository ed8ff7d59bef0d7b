"""Durable spots in PostgreSQL. Whoever changes a spot's letters has locked its row."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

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
    Verb,
    Woken,
)
from ..contract.text import from_bytes, to_bytes
from ..contract.wakeups import SpotNews
from ..rules.deliveries import ForwardPlan, Mailbox, PostPlan
from ..rules.spot_changes import Found, Plan, records_from
from .database import Database
from .queries import ROWS_A_STEP, among, one_step
from .relayed import lock_receipts, raise_receipts
from .transaction import Answer, Transaction, as_json

_EPOCHS = "epochs"  # a lock, so that no spot is made while one of its id is being deleted

_LOCKED_WAIT = 5000  # if another has locked all that are due

_LISTED = "id = ANY(%(ids)s::text[])"
_CREATE = """
INSERT INTO spots (id, type, owner, state, epoch, wake_at)
SELECT id, type, owner, state, greatest((SELECT max(epoch) FROM last_epoch), above) + 1,
       %(now)s + wake_in
FROM json_to_recordset(%(rows)s)
AS (id text, type text, owner text, state bytea, above bigint, wake_in bigint)
ON CONFLICT DO NOTHING RETURNING id, epoch
"""
_POST = """
INSERT INTO letters
SELECT * FROM json_to_recordset(%(rows)s) AS (spot text, number bigint, body bytea)
"""
_LAST_LETTER = "SELECT number FROM letters WHERE spot = {} ORDER BY number DESC LIMIT 1"
_UNREAD = "SELECT body FROM letters WHERE spot = %(id)s AND number > %(cursor)s ORDER BY number"
_FIND = f"""
SELECT id, type, owner, epoch, write, offer, cursor, coalesce(({_LAST_LETTER.format("id")}), 0)
FROM spots WHERE {_LISTED}
"""
_MAILBOXES = f"""
SELECT id, owner, cursor, coalesce(({_LAST_LETTER.format("id")}), cursor) FROM spots WHERE {_LISTED}
"""
_LOOK_ROWS = f"""
SELECT name, body, type, owner, epoch, write, offer, note, cursor, unread,
       CASE WHEN last IS NULL AND coalesce(number = cursor + 1, true) THEN state END AS state
FROM json_to_recordset(%(rows)s) AS wanted (name text, last bigint)
LEFT JOIN LATERAL (
    SELECT *, coalesce(({_LAST_LETTER.format("id")}), cursor) - greatest(last, cursor) AS unread
    FROM spots WHERE id = wanted.name OFFSET 0) AS spot ON true
LEFT JOIN LATERAL (
    SELECT number, body FROM letters WHERE letters.spot = id AND number > greatest(last, cursor)
    ORDER BY number LIMIT {LETTERS_A_LOOK}) AS letter ON true
LIMIT {ROWS_A_STEP}
"""
_LOOK = one_step(
    "name, body, type, owner, epoch, write, offer, note, cursor, state, unread",
    _LOOK_ROWS,
    "coalesce(octet_length(body), 0) + coalesce(octet_length(state), 0)",
)
_SAVE = """
UPDATE spots SET write = new.write, offer = new.offer, note = new.note,
    cursor = greatest(spots.cursor, new.cursor), state = coalesce(new.state, spots.state)
FROM (SELECT *, (SELECT ctid FROM spots WHERE id = given.id) AS place
      FROM json_to_recordset(%(rows)s)
      AS given (id text, write bigint, offer text, note text, cursor bigint, state bytea)
      OFFSET 0) AS new
WHERE spots.ctid = new.place
"""
_READ_LETTERS = """
SELECT letter.ctid FROM json_to_recordset(%(rows)s) AS read (id text, first bigint, last bigint),
LATERAL (SELECT ctid FROM letters WHERE spot = read.id AND number > first AND number <= last
         OFFSET 0) AS letter
"""
_SWITCH = """
UPDATE spots SET owner = %(owner)s, epoch = epoch + 1, write = 0, offer = '', wake_at = NULL
"""
_SET_ALARMS = """
UPDATE spots SET wake_at = %(now)s + wake_in
FROM (SELECT wake_in, (SELECT ctid FROM spots WHERE id = name) AS place
      FROM json_to_recordset(%(rows)s) AS (name text, wake_in bigint) OFFSET 0) AS new
WHERE spots.ctid = new.place
"""
_NEXT_ALARM = """
SELECT min((SELECT wake_at FROM spots WHERE type = kind AND wake_at IS NOT NULL
            ORDER BY type, wake_at LIMIT 1)) - %(now)s
FROM unnest(%(types)s::text[]) AS kind
"""
_DUE = """
SELECT id, kind FROM unnest(%(types)s::text[]) AS kind, LATERAL (
    SELECT id FROM spots WHERE type = kind AND wake_at <= %(now)s
    ORDER BY type, wake_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED) AS due
"""
# A row that is there is locked too, or its boot could take it and look before this has committed.
_TELL = """
INSERT INTO news SELECT * FROM json_to_recordset(%(rows)s) AS (boot text, spot text)
WHERE boot = ANY(ARRAY(SELECT boot FROM nodes))
ON CONFLICT (boot, spot) DO UPDATE SET spot = excluded.spot WHERE false
"""
_TAKE_NEWS = "SELECT ctid FROM news WHERE boot = %(boot)s ORDER BY spot LIMIT %(limit)s FOR UPDATE"
_COUNT = """
INSERT INTO holdings
SELECT * FROM json_to_recordset(%(rows)s) AS (owner text, type text, spots bigint)
ON CONFLICT (owner, type) DO UPDATE SET spots = holdings.spots + excluded.spots
"""
_HELD = """
SELECT id FROM spots WHERE owner = %(owner)s AND type = %(type)s
ORDER BY owner, type LIMIT %(limit)s
"""

Counts = Counter[tuple[str, str]]  # by owner and type


class PostgresSpots:
    lanes = (0,)

    def __init__(self, database: Database) -> None:
        self._database = database

    def lane(self, id: str) -> int:
        return 0

    def create(self, spots: Sequence[NewSpot]) -> list[int]:
        rows = as_json(
            spot._asdict() | {"state": to_bytes(spot.state), "letters": None}
            for spot in sorted(spots, key=lambda spot: spot.id)
        )

        def work(transaction: Transaction) -> list[int]:
            transaction.lock(_EPOCHS, shared=True)
            epochs = dict[str, int](transaction.ask(_CREATE, rows=rows).rows)
            new = [spot for spot in spots if spot.id in epochs]
            _post(transaction, [(s.id, *letter) for s in new for letter in enumerate(s.letters, 1)])
            _tell(transaction, ((spot.owner, spot.id) for spot in new))
            _count(transaction, Counts((spot.owner, spot.type) for spot in new))
            return [epochs.get(spot.id, 0) for spot in spots]

        return self._database.write(work)

    def change(self, changes: Sequence[Change]) -> list[list[str] | None]:
        return self._database.write(lambda transaction: _change(transaction, changes))

    def post(self, postings: Sequence[Posting]) -> list[Posted]:
        def work(transaction: Transaction) -> list[Posted]:
            plan = PostPlan(postings, _lock_mailboxes(transaction, [it.id for it in postings]))
            _append(transaction, plan.letters, plan.news)
            return plan.results

        return self._database.write(work)

    def forward(self, parts: Sequence[Forwarding], valid_until: int) -> list[Forwarded]:
        def work(transaction: Transaction) -> list[Forwarded]:
            receipts = lock_receipts(transaction, (part.sender for part in parts), valid_until)
            mailboxes = _lock_mailboxes(transaction, [part.id for part in parts])
            plan = ForwardPlan(parts, receipts, mailboxes)
            raise_receipts(transaction, plan.receipts)
            _append(transaction, plan.letters, plan.news)
            return plan.results

        return self._database.write(work)

    def look(self, wanted: Sequence[tuple[str, int | None]]) -> list[SpotRecord | None]:
        asked = as_json({"name": id, "last": last} for id, last in wanted)
        rows = self._database.read(lambda transaction: transaction.ask(_LOOK, rows=asked).rows)
        return records_from(
            (id, _text(body), *fields, _text(state), unread)
            for id, body, *fields, state, unread in rows
        )

    def news(self, lane: int, boot: str, limit: int) -> list[str]:
        sql = f"DELETE FROM news WHERE {among(_TAKE_NEWS)} RETURNING spot"
        return sorted(self._database.write(lambda tx: tx.ask(sql, boot=boot, limit=limit)).column)

    def holdings(self, lane: int) -> list[Holding]:
        sql = "SELECT owner, type, spots FROM holdings ORDER BY owner, type"
        return [Holding(*row) for row in self._database.read(lambda tx: tx.ask(sql).rows)]

    def held(self, lane: int, owner: str, type: str, limit: int) -> list[str]:
        values = {"owner": owner, "type": type, "limit": limit}
        return self._database.read(lambda transaction: transaction.ask(_HELD, **values).column)

    def adopt(self, lane: int, owner: str, type: str, boot: str, limit: int) -> list[str]:
        def work(transaction: Transaction) -> list[str]:
            group = {"owner": owner, "type": type}
            ids = transaction.ask(f"{_HELD} FOR UPDATE SKIP LOCKED", **group, limit=limit).column
            # The last one may be locked by a mere sender. To wait for one row can't deadlock.
            ids = ids or transaction.ask(f"{_HELD} FOR UPDATE", **group, limit=1).column
            transaction.ask(f"{_SWITCH} WHERE {_LISTED}", owner=boot, ids=ids)
            _tell(transaction, ((boot, id) for id in ids))
            counts = Counts({(boot, type): len(ids)})
            counts[owner, type] -= len(ids)
            _count(transaction, counts)
            return ids

        return self._database.write(work)

    def wake(self, lane: int, types: Sequence[str], boot: str, limit: int) -> Woken:
        def work(transaction: Transaction) -> Woken:
            due = transaction.ask(_DUE, types=types, limit=limit).rows
            ids = [id for id, _ in due]
            transaction.ask(f"{_SWITCH} WHERE {_LISTED}", owner=boot, ids=ids)
            wait = transaction.ask(_NEXT_ALARM, types=types)
            _tell(transaction, ((boot, id) for id in ids))
            counts = Counts((boot, type) for _, type in due)
            counts.subtract((ASLEEP, type) for _, type in due)
            _count(transaction, counts)
            return Woken(ids, wait.value if ids else _LOCKED_WAIT)

        first = self._database.read(lambda tx: tx.ask(_NEXT_ALARM, types=types).value)
        return Woken([], first) if first is None or first > 0 else self._database.write(work)

    def remind(self, lane: int, boot: str) -> None:
        its = "SELECT owner, id FROM spots WHERE owner = %(boot)s OFFSET 0"
        sql = f"INSERT INTO news SELECT * FROM ({its}) AS its ORDER BY id ON CONFLICT DO NOTHING"
        self._database.write(lambda transaction: transaction.ask(sql, boot=boot))

    def page(self, lane: int, after: str | None, limit: int) -> list[str]:
        beyond = "true" if after is None else "id > %(after)s"
        sql = f"SELECT id FROM spots WHERE {beyond} ORDER BY id LIMIT %(limit)s"
        return self._database.read(lambda tx: tx.ask(sql, after=after, limit=limit).column)


def _change(transaction: Transaction, changes: Sequence[Change]) -> list[list[str] | None]:
    if any(change.verb is Verb.DELETE for change in changes):
        transaction.lock(_EPOCHS)
    ids = [change.id for change in changes]
    _lock(transaction, ids)
    rows = transaction.ask(_FIND, ids=ids).rows
    types, records = {row[0]: row[1] for row in rows}, {row[0]: Found(*row[1:]) for row in rows}
    plan, counts = Plan(changes, records), Counts()
    for index, change in plan.to_delete.items():
        plan.results[index] = _delete(transaction, change)
        counts[records[change.id].owner, types[change.id]] -= not plan.results[index]
    if plan.saved:
        saved = (s._asdict() | {"state": s.state and to_bytes(s.state)} for s in plan.saved)
        transaction.ask(_SAVE, rows=as_json(saved))
    if plan.read:
        cursors = {saved.id: saved.cursor for saved in plan.saved}
        read = ({"id": id, "first": records[id].cursor, "last": cursors[id]} for id in plan.read)
        transaction.ask(f"DELETE FROM letters WHERE {among(_READ_LETTERS)}", rows=as_json(read))
    for type, its_ids in plan.retyped.items():
        transaction.ask(f"UPDATE spots SET type = %(type)s WHERE {_LISTED}", type=type, ids=its_ids)
        counts.update((records[id].owner, type) for id in its_ids)
        counts.subtract((records[id].owner, types[id]) for id in its_ids)
        types |= dict.fromkeys(its_ids, type)
    for owner, its_ids in plan.switched.items():
        transaction.ask(f"{_SWITCH} WHERE {_LISTED}", owner=owner, ids=its_ids)
        counts.update((owner, types[id]) for id in its_ids)
        counts.subtract((records[id].owner, types[id]) for id in its_ids)
    if plan.alarms:
        alarms = ({"name": id, "wake_in": wake_in} for id, wake_in in plan.alarms)
        transaction.ask(_SET_ALARMS, rows=as_json(alarms))
    _tell(transaction, plan.news)
    _count(transaction, counts)
    return plan.results


def _delete(transaction: Transaction, change: Change) -> list[str]:
    """Unless it has unread letters, which are then returned."""
    id, sql = change.id, one_step("body", f"{_UNREAD} LIMIT {ROWS_A_STEP}")
    if unread := transaction.ask(sql, id=id, cursor=change.cursor).column:
        return list(map(from_bytes, unread))
    transaction.ask("DELETE FROM spots WHERE id = %(id)s", id=id)
    transaction.ask("DELETE FROM letters WHERE spot = %(id)s", id=id)
    transaction.ask("UPDATE last_epoch SET epoch = %(it)s WHERE epoch < %(it)s", it=change.epoch)
    return []


def _text(raw: bytes | None) -> str | None:
    return None if raw is None else from_bytes(raw)


def _lock(transaction: Transaction, ids: list[str]) -> Answer:
    return transaction.ask(f"SELECT id FROM spots WHERE {_LISTED} ORDER BY id FOR UPDATE", ids=ids)


def _lock_mailboxes(transaction: Transaction, ids: list[str]) -> dict[str, Mailbox]:
    """Of those that exist. One that is made between the two statements is not locked."""
    locked, found = _lock(transaction, ids), transaction.ask(_MAILBOXES, ids=ids)
    existing = set(locked.column)
    return {id: Mailbox(*mailbox) for id, *mailbox in found.rows if id in existing}


def _append(
    transaction: Transaction, letters: Sequence[tuple[str, int, str]], owners: Mapping[str, str]
) -> None:
    _post(transaction, letters)
    if asleep := [id for id, owner in owners.items() if owner == ASLEEP]:
        transaction.ask(f"UPDATE spots SET wake_at = 0 WHERE {_LISTED}", ids=asleep)
    _tell(transaction, ((owner, id) for id, owner in owners.items()))


def _post(transaction: Transaction, letters: Sequence[tuple[str, int, str]]) -> None:
    if letters:
        rows = ({"spot": id, "number": n, "body": to_bytes(body)} for id, n, body in letters)
        transaction.ask(_POST, rows=as_json(rows))


def _tell(transaction: Transaction, news: Iterable[tuple[str, str]]) -> None:
    if rows := [{"boot": boot, "spot": id} for boot, id in sorted(set(news))]:
        transaction.ask(_TELL, rows=as_json(rows))
    for boot in dict.fromkeys(row["boot"] for row in rows):
        transaction.wake(SpotNews(boot, 0))


def _count(transaction: Transaction, changes: Counts) -> None:
    """Last, so that these few rows are locked only during the commit."""
    rows = [
        {"owner": owner, "type": type, "spots": spots}
        for (owner, type), spots in sorted(changes.items())
        if spots
    ]
    if rows:
        transaction.ask(_COUNT, rows=as_json(rows))
        transaction.ask("DELETE FROM holdings WHERE spots = 0")
