"""Durable spots in SQL. Whoever changes a spot's letters has locked its row."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..contract.spots import (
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
from ..contract.steps import ROW_BYTES, ROWS_A_STEP, in_steps
from ..contract.text import to_bytes
from ..contract.wakeups import SpotNews
from ..rules.deliveries import ForwardPlan, Mailbox, PostPlan
from ..rules.spot_changes import Found, Plan, record_from
from .queries import AT_PLACES, SKIP_LOCKED
from .relayed import lock_receipts, raise_receipts
from .spot_data import remove_data, remove_litter, write_data
from .transaction import Database, Step, Transaction

_EPOCHS = "epochs"  # a lock, so that no spot is made while one of its id is being deleted

_CREATORS = 16  # locks, of which whoever makes a spot holds that of its id
_LOCKED_WAIT = 5000  # if another has locked all that are due

_LISTED = "id = ANY(%(ids)s::text[])"
_LOCK = f"SELECT id FROM spot_records WHERE {_LISTED} ORDER BY id FOR UPDATE"
_ITS_MAIL = "FROM spot_mail WHERE spot = id"
_LAST_LETTER = f"(SELECT number {_ITS_MAIL} ORDER BY number DESC LIMIT 1)"
_UNREAD = f"""
SELECT body FROM spot_mail WHERE spot = %(id)s AND number > %(cursor)s
ORDER BY number LIMIT {ROWS_A_STEP}
"""
_FIND = f"""
SELECT id, type, owner, epoch, write, offer, cursor, coalesce({_LAST_LETTER}, 0)
FROM spot_records WHERE {_LISTED}
"""
_MAILBOXES = f"""
SELECT id, owner, cursor, coalesce({_LAST_LETTER}, cursor), tenant FROM spot_records WHERE {_LISTED}
"""
# As `record_from` takes them. `last` is below 0 where the state is wanted.
_READ = "greatest(%(last)s, cursor)"
_IS_FIRST = f"coalesce(number = {_READ} + 1, true)"
_LOOK = f"""
SELECT id, body, type, owner, epoch, write, offer, note, cursor,
       CASE WHEN %(last)s < 0 AND {_IS_FIRST} THEN state END AS state,
       CASE WHEN {_IS_FIRST} THEN coalesce({_LAST_LETTER}, cursor) - {_READ} END AS unread,
       tenant
FROM spot_records LEFT JOIN spot_mail
    ON spot = id AND number > {_READ} AND number <= {_READ} + {LETTERS_A_LOOK}
WHERE id = %(id)s
"""
_MANY = 50
_PLAIN = {
    with_state: f"""
    SELECT id, type, owner, epoch, write, offer, note, cursor, {state} AS state, tenant
    FROM spot_records WHERE {_LISTED} AND {is_small} AND {_LAST_LETTER} IS NULL
    """
    for with_state, state, is_small in (
        (True, "state", "octet_length(state) <= 2000"),
        (False, "NULL::bytea", "true"),
    )
}
_SWITCH = f"""
UPDATE spot_records SET owner = %(owner)s, epoch = epoch + 1, write = 0, offer = '', wake_at = NULL
WHERE {_LISTED}
"""
_ALARMS = "FROM spot_records WHERE type = %(type)s AND wake_at IS NOT NULL"
_NEXT_ALARM = f"SELECT wake_at - %(now)s {_ALARMS} ORDER BY type, wake_at LIMIT 1"
_DUE = f"""
SELECT id {_ALARMS} AND wake_at <= %(now)s ORDER BY type, wake_at LIMIT %(limit)s {SKIP_LOCKED}
"""
# A row that is there is locked too, or its boot could take it and look before this has committed.
_TELL = "ON CONFLICT (boot, spot) DO UPDATE SET spot = excluded.spot WHERE false"
_TELL_NOBODY = """
DELETE FROM spot_news WHERE boot = %(boot)s
AND NOT EXISTS (SELECT 1 FROM node_leases WHERE boot = %(boot)s)
"""
_NEWS = "SELECT ctid, spot FROM spot_news WHERE boot = %(boot)s ORDER BY spot LIMIT %(limit)s"
_REMIND = """
INSERT INTO spot_news
SELECT * FROM (SELECT owner, id FROM spot_records WHERE owner = %(boot)s OFFSET 0) AS its
WHERE true ORDER BY id ON CONFLICT DO NOTHING
"""
_COUNT = "ON CONFLICT (owner, type) DO UPDATE SET spots = spot_counts.spots + excluded.spots"
_HELD = """
SELECT id FROM spot_records WHERE owner = %(owner)s AND type = %(type)s
ORDER BY owner, type LIMIT %(limit)s
"""

_OF_TENANT = "tenant > '' AND tenant = %(tenant)s"
_TO_ERASE = f"""
SELECT id, owner, type, epoch, coalesce({_LAST_LETTER}, cursor) - cursor FROM spot_records
WHERE {_OF_TENANT} ORDER BY tenant, id LIMIT 100 FOR UPDATE
"""

Counts = Counter[tuple[str, str]]  # by owner and type


class SqlSpots:
    partitions = (0,)

    def __init__(self, database: Database) -> None:
        self._database = database

    def partition(self, id: str) -> int:
        return 0

    def create(self, spots: Sequence[NewSpot]) -> list[int]:
        def work(transaction: Transaction) -> list[int]:
            transaction.lock(_EPOCHS, shared=True)
            for lock in sorted({zlib.crc32(to_bytes(spot.id)) % _CREATORS for spot in spots}):
                transaction.lock(f"creating\t{lock}")
            least = transaction.ask("SELECT max(epoch) + 1 FROM last_epoch")
            sql = f"SELECT id FROM spot_records WHERE {_LISTED}"
            taken = set(transaction.ask(sql, ids=[spot.id for spot in spots]).column)
            new = [spot for spot in spots if spot.id not in taken]
            epochs = {spot.id: max(least.value, spot.above + 1) for spot in new}
            transaction.insert("spot_records", [_row_of(transaction, s, epochs[s.id]) for s in new])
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
        return self._database.read(lambda transaction: _look(transaction, wanted))

    def news(self, partition: int, boot: str, limit: int) -> list[str]:
        def work(transaction: Transaction) -> list[str]:
            rows = transaction.ask(f"{_NEWS} FOR UPDATE", boot=boot, limit=limit).rows
            sql = f"DELETE FROM spot_news WHERE {AT_PLACES}"
            transaction.ask(sql, places=[place for place, _ in rows])
            return [id for _, id in rows]

        has_any = self._database.peek(lambda tx: tx.ask(_NEWS, boot=boot, limit=1).rows)
        return self._database.write(work, sync=False) if has_any else []

    def holdings(self, partition: int) -> list[Holding]:
        sql = "SELECT owner, type, spots FROM spot_counts ORDER BY owner, type"
        return [Holding(*row) for row in self._database.peek(lambda tx: tx.ask(sql).rows)]

    def held(self, partition: int, owner: str, type: str, limit: int) -> list[str]:
        values = {"owner": owner, "type": type, "limit": limit}
        return self._database.read(lambda transaction: transaction.ask(_HELD, **values).column)

    def adopt(self, partition: int, owner: str, type: str, boot: str, limit: int) -> list[str]:
        def work(transaction: Transaction) -> list[str]:
            group = {"owner": owner, "type": type}
            ids = transaction.ask(f"{_HELD} FOR UPDATE SKIP LOCKED", **group, limit=limit).column
            # The last one may be locked by a mere sender. To wait for one row can't deadlock.
            ids = ids or transaction.ask(f"{_HELD} FOR UPDATE", **group, limit=1).column
            transaction.ask(_SWITCH, owner=boot, ids=ids)
            _tell(transaction, ((boot, id) for id in ids))
            counts = Counts({(boot, type): len(ids)})
            counts[owner, type] -= len(ids)
            _count(transaction, counts)
            return ids

        return self._database.write(work)

    def wake(self, partition: int, types: Sequence[str], boot: str, limit: int) -> Woken:
        given = [{"type": type} for type in types]

        def wait(transaction: Transaction) -> int | None:
            alarms = transaction.each(_NEXT_ALARM, given)
            return min((wait for rows in alarms for (wait,) in rows), default=None)

        def work(transaction: Transaction) -> Woken:
            found = zip(types, transaction.each(_DUE, given, limit=limit), strict=True)
            due = {id: type for type, rows in found for (id,) in rows}
            transaction.ask(_SWITCH, owner=boot, ids=list(due))
            _tell(transaction, ((boot, id) for id in due))
            woken = Woken(list(due), wait(transaction) if due else _LOCKED_WAIT)
            counts = Counts((boot, type) for type in due.values())
            counts.subtract((ASLEEP, type) for type in due.values())
            _count(transaction, counts)
            return woken

        first = self._database.peek(wait)
        return Woken([], first) if first is None or first > 0 else self._database.write(work)

    def remind(self, partition: int, boot: str) -> None:
        self._database.write(lambda transaction: transaction.ask(_REMIND, boot=boot), sync=False)

    def page(self, partition: int, after: str | None, limit: int, tenant: str = "") -> list[str]:
        beyond = "true" if after is None else "id > %(after)s"
        rest = f"{_OF_TENANT} AND {beyond} ORDER BY tenant," if tenant else f"{beyond} ORDER BY"
        sql = f"SELECT id FROM spot_records WHERE {rest} id LIMIT %(limit)s"
        values = {"after": after, "limit": limit, "tenant": tenant}
        return self._database.read(lambda transaction: transaction.ask(sql, **values).column)

    def erase(self, partition: int, tenant: str) -> Iterator[int]:
        while count := self._database.write(lambda transaction: _erase(transaction, tenant)):
            yield count
        while self._database.write(remove_litter):
            yield 0


def _row_of(transaction: Transaction, spot: NewSpot, epoch: int) -> dict[str, Any]:
    wake_at = None if spot.wake_in is None else transaction.now + spot.wake_in
    names = {"id": spot.id, "type": spot.type, "owner": spot.owner, "tenant": spot.tenant}
    return names | {"state": to_bytes(spot.state), "epoch": epoch, "wake_at": wake_at}


def _look(
    transaction: Transaction, wanted: Sequence[tuple[str, int | None]]
) -> list[SpotRecord | None]:
    """In a drain, most spots have no mail and a small state. One plain query reads all those."""
    plain: dict[str, SpotRecord] = {}
    if len(wanted) >= _MANY:
        for with_state in (True, False):
            if ids := [id for id, last in wanted if (last is None) == with_state]:
                rows = transaction.ask(_PLAIN[with_state], ids=ids).rows
                plain |= {row[0]: SpotRecord._make([*row[:9], [], False, row[9]]) for row in rows}
    given = [{"id": id, "last": -1 if at is None else at} for id, at in wanted if id not in plain]
    others = iter(transaction.each(_LOOK, given, Step(["body", "state"])) if given else ())
    records: list[SpotRecord | None] = []
    for id, _ in wanted:
        if id in plain:
            records.append(plain[id])
        elif (rows := next(others, None)) is not None:
            records.append(record_from(rows))
        else:
            break
    return records


def _change(transaction: Transaction, changes: Sequence[Change]) -> list[list[str] | None]:
    if any(change.verb is Verb.DELETE for change in changes):
        transaction.lock(_EPOCHS)
    ids = [change.id for change in changes]
    transaction.ask(f"SELECT count(*) FROM ({_LOCK}) AS locked", ids=ids)
    rows = transaction.ask(_FIND, ids=ids).rows
    types, records = {row[0]: row[1] for row in rows}, {row[0]: Found(*row[1:]) for row in rows}
    plan, counts = Plan(changes, records), Counts()
    for index, change in plan.to_delete.items():
        plan.results[index] = _delete(transaction, change)
        counts[records[change.id].owner, types[change.id]] -= not plan.results[index]
    _save(transaction, plan, records)
    write_data(transaction, plan.with_data)
    for type, its_ids in plan.retyped.items():
        transaction.ask(
            f"UPDATE spot_records SET type = %(type)s WHERE {_LISTED}", type=type, ids=its_ids
        )
        counts.update((records[id].owner, type) for id in its_ids)
        counts.subtract((records[id].owner, types[id]) for id in its_ids)
        types |= dict.fromkeys(its_ids, type)
    for owner, its_ids in plan.switched.items():
        transaction.ask(_SWITCH, owner=owner, ids=its_ids)
        counts.update((owner, types[id]) for id in its_ids)
        counts.subtract((records[id].owner, types[id]) for id in its_ids)
    alarms = [{"id": id, "wake_at": transaction.now + wake_in} for id, wake_in in plan.alarms]
    transaction.update("spot_records", ["id"], alarms)
    _tell(transaction, plan.news)
    _count(transaction, counts)
    return plan.results


def _save(transaction: Transaction, plan: Plan, records: Mapping[str, Found]) -> None:
    with_state, without, read = (list[dict[str, Any]]() for _ in range(3))
    for id, write, offer, note, cursor, state in plan.saved:
        before, last_letter = records[id].cursor, records[id].last_letter
        row: dict[str, Any] = {"id": id, "write": write, "offer": offer, "note": note}
        row["cursor"] = max(cursor, before)
        if state is not None:
            row["state"] = to_bytes(state)
        (without if state is None else with_state).append(row)
        if cursor > before:
            numbers = range(before + 1, min(cursor, last_letter) + 1)
            read += ({"spot": id, "number": number} for number in numbers)
    for rows in (with_state, without):
        transaction.update("spot_records", ["id"], rows)
    transaction.delete("spot_mail", read)


def _delete(transaction: Transaction, change: Change) -> list[str]:
    """Unless it has unread letters, which are then returned."""
    id = change.id
    if unread := transaction.ask_step(_UNREAD, Step(["body"]), id=id, cursor=change.cursor):
        return [body for (body,) in unread]
    _remove(transaction, [id], change.epoch)
    return []


def _erase(transaction: Transaction, tenant: str) -> int:
    transaction.lock(_EPOCHS)
    found = transaction.ask(_TO_ERASE, tenant=tenant).rows
    if rows := next(in_steps(found, lambda row: row[-1] * ROW_BYTES), None):
        ids = [row[0] for row in rows]
        _remove(transaction, ids, max(row[3] for row in rows))
        for table in ("spot_feeds", "feed_items"):
            transaction.ask(f"DELETE FROM {table} WHERE spot = ANY(%(ids)s::text[])", ids=ids)
        counts = Counts()
        counts.subtract((owner, type) for _, owner, type, *_ in rows)
        _tell(transaction, ((owner, id) for id, owner, *_ in rows))
        _count(transaction, counts)
    return len(rows or ())


def _remove(transaction: Transaction, ids: list[str], epoch: int) -> None:
    transaction.ask(f"DELETE FROM spot_records WHERE {_LISTED}", ids=ids)
    transaction.ask("DELETE FROM spot_mail WHERE spot = ANY(%(ids)s::text[])", ids=ids)
    transaction.ask("UPDATE last_epoch SET epoch = %(it)s WHERE epoch < %(it)s", it=epoch)
    remove_data(transaction, ids)


def _lock_mailboxes(transaction: Transaction, ids: list[str]) -> dict[str, Mailbox]:
    """Of those that exist. One that is made between the two statements is not locked."""
    locked, found = transaction.ask(_LOCK, ids=ids), transaction.ask(_MAILBOXES, ids=ids)
    existing = set(locked.column)
    return {id: Mailbox(*mailbox) for id, *mailbox in found.rows if id in existing}


def _append(
    transaction: Transaction, letters: Sequence[tuple[str, int, str]], owners: Mapping[str, str]
) -> None:
    _post(transaction, letters)
    if asleep := [id for id, owner in owners.items() if owner == ASLEEP]:
        transaction.ask(f"UPDATE spot_records SET wake_at = 0 WHERE {_LISTED}", ids=asleep)
    _tell(transaction, ((owner, id) for id, owner in owners.items()))


def _post(transaction: Transaction, letters: Sequence[tuple[str, int, str]]) -> None:
    rows = [{"spot": id, "number": n, "body": to_bytes(body)} for id, n, body in letters]
    transaction.insert("spot_mail", rows)


def _tell(transaction: Transaction, news: Iterable[tuple[str, str]]) -> None:
    """Only a boot that has a lease keeps its news."""
    pairs = sorted(set(news))
    rows = [{"boot": boot, "spot": id} for boot, id in pairs if boot not in ("", ASLEEP)]
    transaction.insert("spot_news", rows, _TELL)
    for boot in dict.fromkeys(boot for boot, _ in pairs):
        if boot not in ("", ASLEEP):
            transaction.ask_prepared(_TELL_NOBODY, boot=boot)
        transaction.wake(SpotNews(boot, 0))


def _count(transaction: Transaction, changes: Counts) -> None:
    """Last, so that these few rows are locked only during the commit."""
    rows = [
        {"owner": owner, "type": type, "spots": spots}
        for (owner, type), spots in sorted(changes.items())
        if spots
    ]
    if rows:
        transaction.insert("spot_counts", rows, _COUNT)
        transaction.ask("DELETE FROM spot_counts WHERE spots = 0")
