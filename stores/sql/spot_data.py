"""Spots' logs and stored answers in SQL. Whoever changes a log's items has locked its row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..contract.spot_data import Answer, LogWrite
from ..contract.spots import Change
from ..contract.steps import ROWS_A_STEP
from ..contract.text import to_bytes
from .queries import SKIP_LOCKED, delete_step
from .transaction import Database, Step, Transaction

_GONE = 2**62  # as a log's `first`
_DROPPED_AT_ONCE = 100  # items, in the write that trims them. `remove_litter` gets any more.

_LISTED = "spot = ANY(%(ids)s::text[])"
_LOGS = f"SELECT spot, log, first, has_litter FROM spot_logs WHERE {_LISTED} AND first < {_GONE}"
_ITEMS = "FROM log_items WHERE spot = %(spot)s AND log = %(log)s"
_READ = f"""
SELECT number, body {_ITEMS} AND number >= %(start)s AND number < %(stop)s
ORDER BY number LIMIT {ROWS_A_STEP}
"""
_LITTERED = f"SELECT spot, log, first FROM spot_logs WHERE has_litter LIMIT 100 {SKIP_LOCKED}"
_LITTER = f"""
SELECT ctid, octet_length(body) {_ITEMS} AND number < %(first)s ORDER BY number LIMIT %(limit)s
"""
_NEW_LOG = "ON CONFLICT (spot, log) DO UPDATE SET first = excluded.first"
_NEW_ITEM = "ON CONFLICT (spot, log, number) DO UPDATE SET body = excluded.body"
_NEW_ANSWER = (
    "ON CONFLICT (spot, digest) DO UPDATE SET until = excluded.until, body = excluded.body"
)
_ANSWERS = "FROM spot_answers WHERE spot = %(spot)s AND until + 0 > %(now)s"
_ANSWER = f"SELECT (SELECT body {_ANSWERS} AND digest = %(digest)s) AS body"
_PAGE = f"""
SELECT digest, body, until - %(now)s AS lasts {_ANSWERS} AND digest > %(after)s
ORDER BY digest LIMIT {ROWS_A_STEP}
"""


class SqlSpotData:
    def __init__(self, database: Database) -> None:
        self._database = database

    def logs(self, id: str) -> dict[str, int]:
        rows = self._database.peek(lambda transaction: transaction.ask(_LOGS, ids=[id]).rows)
        return {log: first for _, log, first, _ in rows}

    def read(self, id: str, log: str, start: int, stop: int) -> list[str]:
        values = {"spot": id, "log": log, "start": start, "stop": stop}
        rows = self._database.read(lambda tx: tx.ask_step(_READ, Step(["body"]), **values))
        return [body for wanted, (number, body) in enumerate(rows, start) if number == wanted]

    def answers(self, wanted: Sequence[tuple[str, str]]) -> list[str | None]:
        given = [{"spot": id, "digest": digest} for id, digest in wanted]
        found = self._database.read(lambda tx: tx.each(_ANSWER, given, Step(["body"])))
        return [rows[0][0] for rows in found if rows]

    def having_answers(self, ids: Sequence[str]) -> list[str]:
        sql = "SELECT spot FROM spot_answers WHERE spot = %(spot)s ORDER BY digest LIMIT 1"
        found = self._database.read(lambda tx: tx.each(sql, [{"spot": id} for id in ids]))
        return [rows[0][0] for rows in found if rows]

    def all_answers(self, id: str) -> Iterator[Answer]:
        def page(transaction: Transaction) -> list[Any]:
            return transaction.ask_step(_PAGE, Step(["body"]), spot=id, after=after)

        after = ""
        while rows := self._database.read(page):
            yield from map(Answer._make, rows)
            after = rows[-1][0]

    def load(self, id: str, logs: Sequence[LogWrite], answers: Sequence[Answer]) -> bool:
        def work(transaction: Transaction) -> bool:
            if transaction.ask("SELECT 1 FROM spot_records WHERE id = %(id)s", id=id).rows:
                return False
            _write_logs(transaction, {id: logs}, whole=[])
            _write_answers(transaction, {id: answers})
            return True

        return self._database.write(work)


def write_data(transaction: Transaction, changes: Sequence[Change]) -> None:
    """For those that hold."""
    if renewed := [
        {"id": it.id, "tenant": it.anew_for} for it in changes if it.anew_for is not None
    ]:
        transaction.update("spot_records", ["id"], renewed)
        ids = [row["id"] for row in renewed]
        transaction.ask(f"DELETE FROM spot_answers WHERE {_LISTED}", ids=ids)
    if logs := {it.id: it.logs for it in changes if it.logs is not None}:
        whole = [it.id for it in changes if it.id in logs and it.state is not None]
        _write_logs(transaction, logs, whole)
    _write_answers(transaction, {it.id: it.answers for it in changes if it.answers})


def remove_data(transaction: Transaction, ids: list[str]) -> None:
    """Of spots that are being deleted."""
    transaction.ask(f"DELETE FROM spot_answers WHERE {_LISTED}", ids=ids)
    sql = f"UPDATE spot_logs SET first = {_GONE}, has_litter = true WHERE {_LISTED}"
    if transaction.ask(sql, ids=ids).count:
        remove_litter(transaction)


def remove_litter(transaction: Transaction) -> bool:
    """A step of the items that were trimmed, or whose logs have gone. False if it finds none."""
    littered, limit = transaction.ask(_LITTERED).rows, ROWS_A_STEP
    for spot, log, first in littered:
        its = {"spot": spot, "log": log}
        limit -= len(
            delete_step(transaction, "log_items", _LITTER, **its, first=first, limit=limit)
        )
        if transaction.ask(_LITTER, **its, first=first, limit=1).rows:
            break
        if first == _GONE:
            transaction.delete("spot_logs", [its])
        else:
            transaction.update("spot_logs", list(its), [its | {"has_litter": False}])
    return bool(littered)


def _write_logs(
    transaction: Transaction, logs: Mapping[str, Sequence[LogWrite]], whole: Sequence[str]
) -> None:
    """The spots that are listed as `whole` have no other logs."""
    rows = transaction.ask(f"{_LOGS} ORDER BY spot, log FOR UPDATE", ids=list(logs)).rows
    stored = {(spot, log): (first, bool(has_litter)) for spot, log, first, has_litter in rows}
    new, trimmed, items, dropped = (list[dict[str, Any]]() for _ in range(4))
    for spot, (log, first, start, bodies) in ((id, it) for id in logs for it in logs[id]):
        its = {"spot": spot, "log": log}
        if (spot, log) not in stored:
            new.append(its | {"first": max(first, start)})
        elif first > (before := stored[spot, log][0]):
            has_litter = stored[spot, log][1] or first - before > _DROPPED_AT_ONCE
            trimmed.append(its | {"first": first, "has_litter": has_litter})
            dropped += (its | {"number": n} for n in range(before, first)[:_DROPPED_AT_ONCE])
        stored.pop((spot, log), None)
        numbered = enumerate(bodies, start)
        items += (its | {"number": n, "body": to_bytes(it)} for n, it in numbered if n >= first)
    gone = [{"spot": spot, "log": log} for spot, log in stored if spot in whole]
    trimmed += (its | {"first": _GONE, "has_litter": True} for its in gone)
    transaction.insert("spot_logs", new, _NEW_LOG)
    transaction.update("spot_logs", ["spot", "log"], trimmed)
    transaction.delete("log_items", dropped)
    transaction.insert("log_items", items, _NEW_ITEM)
    if gone:
        remove_litter(transaction)


def _write_answers(transaction: Transaction, answers: Mapping[str, Sequence[Answer]]) -> None:
    rows = [
        {"spot": spot, "digest": digest, "until": transaction.now + lasts, "body": to_bytes(body)}
        for spot, its in answers.items()
        for digest, body, lasts in {it.digest: it for it in its}.values()
    ]
    transaction.insert("spot_answers", rows, _NEW_ANSWER)
