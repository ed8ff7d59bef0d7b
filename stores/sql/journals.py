"""Journals and outcomes, in SQL."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..contract.backlog import TaskName
from ..contract.journals import (
    OUTCOME_LEASE_US,
    Addition,
    Outcomes,
    Owner,
    Page,
    Reading,
    Taken,
    Written,
)
from ..contract.notes import load_notes
from ..contract.scope import Scope
from ..contract.steps import ROW_BYTES, ROWS_A_STEP, STEP_BYTES, in_steps
from ..contract.tasks import State, TaskRecord
from ..contract.text import to_bytes
from .queries import AT_PLACES, ITS, SKIP_LOCKED, delete_step, within
from .transaction import Database, HotStatements, Row, Step, Transaction

_OF_ONE = f"journal_entries WHERE {ITS} AND id = %(id)s"

_READ = f"""
SELECT number, at, content FROM {_OF_ONE} AND number > %(after)s
ORDER BY number LIMIT {ROWS_A_STEP}
"""
_PLACES = f"SELECT ctid, octet_length(content) FROM {_OF_ONE} ORDER BY number LIMIT %(count)s"
_ENDED = f"""
SELECT queue, key, id FROM journal_ends WHERE until <= %(now)s
ORDER BY until LIMIT 200 {SKIP_LOCKED}
"""
_USUAL_LENGTH = 20  # of a journal
_NEXT_OWNER = """
SELECT queue, key, id FROM journal_entries WHERE (key, queue, id) > (%(key)s, %(queue)s, %(id)s)
ORDER BY key, queue, id LIMIT 1
"""
_IN_SCOPE = f"""
SELECT ctid, octet_length(content) FROM journal_entries WHERE {{}}
ORDER BY key LIMIT {ROWS_A_STEP}
"""
OUTCOME_COLUMNS = ("queue", "key", "id", "content", "notes", "state")
_FIRST_OUTCOME = "SELECT until - %(now)s FROM task_outcomes ORDER BY until LIMIT 1"
_ALL_OUTCOMES = f"""
SELECT number, {", ".join(OUTCOME_COLUMNS)} FROM task_outcomes WHERE number > %(after)s
ORDER BY number LIMIT {ROWS_A_STEP}
"""
_FREE_OUTCOMES = f"""
SELECT number, {", ".join(OUTCOME_COLUMNS)} FROM task_outcomes WHERE until <= %(now)s
ORDER BY until, number LIMIT {ROWS_A_STEP} {SKIP_LOCKED}
"""
_LISTED = "number = ANY(%(numbers)s::bigint[])"


class SqlJournals:
    def __init__(self, database: Database, hot: HotStatements) -> None:
        self._database = database
        self._hot = hot

    def add(self, additions: Sequence[Addition]) -> Taken:
        def work(transaction: Transaction) -> Callable[[], Taken]:
            if additions[0].fence is not None:
                return self._hot.add_steps(transaction, additions)
            add_entries(transaction, additions)
            taken: Taken = [transaction.now for _ in additions]
            return lambda: taken

        return self._database.write(work, may_land_late=True)()

    def read(self, readings: Sequence[Reading]) -> list[Page]:
        given = [owner._asdict() | {"after": after} for owner, after in readings]

        def work(transaction: Transaction) -> list[Page]:
            lists = transaction.each(_READ, given, Step(["content"]))
            weight = sum(len(to_bytes(row[2])) + ROW_BYTES for rows in lists for row in rows)
            whole = len(lists) - (weight >= STEP_BYTES)
            lists += [[]] * (len(given) - len(lists))
            return [
                Page([*map(Written._make, rows)], index >= whole, transaction.now)
                for index, rows in enumerate(lists)
            ]

        return self._database.read(work)

    def end(self, owner: Owner, kept_until: int) -> None:
        ends = {TaskName(owner.key, owner.id): kept_until}
        self._database.write(lambda tx: end_journals(tx, owner.queue, ends), may_land_late=True)

    def owners(self) -> Iterator[Owner]:
        last = Owner("", "", "")._asdict()
        while rows := self._database.read(lambda tx, it=last: tx.ask(_NEXT_OWNER, **it).rows):
            yield (owner := Owner._make(rows[0]))
            last = owner._asdict()

    def purge(self, scope: Scope) -> Iterator[None]:
        condition, values = within(scope)
        sql = _IN_SCOPE.format(condition)
        while self._database.write(lambda tx: delete_step(tx, "journal_entries", sql, **values)):
            yield
        sql = f"SELECT ctid, 0 FROM journal_ends WHERE {condition} ORDER BY key LIMIT {ROWS_A_STEP}"
        while self._database.write(lambda tx: delete_step(tx, "journal_ends", sql, **values)):
            yield

    def take_outcomes(self, partition: int) -> Outcomes:
        def take(transaction: Transaction) -> Outcomes:
            rows = transaction.ask_step(_FREE_OUTCOMES, Step(["content", "notes"]))
            sql = f"UPDATE task_outcomes SET until = %(now)s + {OUTCOME_LEASE_US} WHERE {_LISTED}"
            transaction.ask(sql, numbers=[row[0] for row in rows])
            return Outcomes({row[0]: _record_of(row) for row in rows}, 0 if rows else 50_000)

        wait = self._database.peek(lambda transaction: transaction.ask(_FIRST_OUTCOME).value)
        if wait is None or wait > 0:
            return Outcomes({}, wait)
        return self._database.write(take, sync=False, may_land_late=True)

    def all_outcomes(self, partition: int) -> Iterator[dict[int, TaskRecord]]:
        def page(transaction: Transaction) -> list[Row]:
            return transaction.ask_step(_ALL_OUTCOMES, Step(["content", "notes"]), after=after)

        after = 0
        while rows := self._database.read(page):
            yield {row[0]: _record_of(row) for row in rows}
            after = rows[-1][0]

    def forget_outcomes(self, partition: int, numbers: Sequence[int]) -> None:
        sql = f"DELETE FROM task_outcomes WHERE {_LISTED}"
        self._database.write(
            lambda tx: tx.ask(sql, numbers=numbers), sync=False, may_land_late=True
        )


def add_entries(transaction: Transaction, additions: Sequence[Addition]) -> None:
    rows = [
        {"queue": queue, "key": key, "id": id, "at": at or transaction.now, "content": to_bytes(it)}
        for (queue, key, id), _, it, at in additions
    ]
    transaction.insert("journal_entries", rows)


def end_journals(
    transaction: Transaction, queue: str, ends: Mapping[TaskName, int]
) -> list[TaskName]:
    """Returns those that have one."""
    given = [name._asdict() for name in ends]
    found = transaction.each(f"SELECT 1 FROM {_OF_ONE} ORDER BY number LIMIT 1", given, queue=queue)
    names = sorted(name for name, rows in zip(ends, found, strict=True) if rows)
    rows = [{"queue": queue, **name._asdict(), "until": ends[name]} for name in names]
    replace = "ON CONFLICT (key, queue, id) DO UPDATE SET until = excluded.until"
    transaction.insert("journal_ends", rows, replace)
    return names


def remove_ended_journals(transaction: Transaction) -> bool:
    """A step of many short ones, or of one long one. Returns whether it has found any."""
    owners = [Owner._make(row)._asdict() for row in transaction.ask(_ENDED).rows]
    lists = transaction.each(_PLACES, owners, count=_USUAL_LENGTH)
    if lists and len(lists[0]) == _USUAL_LENGTH:
        rows = delete_step(transaction, "journal_entries", _PLACES, count=ROWS_A_STEP, **owners[0])
        return bool(rows)
    short = [each for each in zip(owners, lists, strict=True) if len(each[1]) < _USUAL_LENGTH]
    step = next(in_steps(short, lambda each: sum(row[1] for row in each[1])), list[Any]())
    if places := [row[0] for _, rows in step for row in rows]:
        transaction.ask(f"DELETE FROM journal_entries WHERE {AT_PLACES}", places=places)
    transaction.delete("journal_ends", [owner for owner, _ in step])
    return bool(step)


def _record_of(row: Row) -> TaskRecord:
    _, queue, key, id, content, notes, state = row
    return TaskRecord(queue, key, id, 0, 0, 0, content, load_notes(notes), State(state))
