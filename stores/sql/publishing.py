"""Adds tasks, each at most once."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from ..contract.backlog import NewTask
from ..contract.tasks import TaskRecord
from ..contract.text import to_bytes
from ..contract.tuples import new_tuple
from ..rules.edits import FOREVER
from .keys import REPLACE_ENDED
from .queries import HAS_ID, IS_THAT_TASK, ITS, digest_of
from .settings import add_to_history
from .transaction import Appended, HotStatements, Transaction

T = TypeVar("T", NewTask, TaskRecord)

_KNOWN = f"""
SELECT 1 WHERE EXISTS (SELECT 1 FROM task_keys WHERE {ITS} AND first_id = %(id)s)
    OR EXISTS (SELECT 1 FROM queued_tasks WHERE {IS_THAT_TASK})
    OR EXISTS (SELECT 1 FROM ended_tasks WHERE {ITS} AND {HAS_ID}
               AND coalesce(kept_until, {FOREVER}) > %(now)s)
"""


def publish(transaction: Transaction, hot: HotStatements, tasks: Sequence[NewTask]) -> None:
    if any(task.may_repeat for task in tasks):
        tasks = _unknown(transaction, hot, tasks, [task.may_repeat for task in tasks])

    hot.append(
        transaction, [new_tuple(Appended, (*task[:5], None, None, None, None)) for task in tasks]
    )
    for queue, count in Counter(task.queue for task in tasks).items():
        add_to_history(transaction, queue, {"published": count})


def add_records(
    transaction: Transaction, hot: HotStatements, records: Sequence[TaskRecord]
) -> list[TaskRecord]:
    """Those whose ids their keys don't know."""
    new = _unknown(transaction, hot, records, [True] * len(records))
    queued = [
        Appended(r.queue, r.key, r.priority, r.id, r.content, r.set_at, r.due_at, r.notes.dump())
        for r in new
        if not r.state.has_ended
    ]
    hot.append(transaction, queued)
    add_ended(transaction, [record for record in new if record.state.has_ended])
    return new


def add_ended(transaction: Transaction, records: Sequence[TaskRecord]) -> None:
    rows = [
        {name: value for name, value in record._asdict().items() if name != "hold"}
        | {"content": to_bytes(record.content), "notes": record.notes.dump()}
        | {"state": record.state.value, "number": number}
        for record, number in zip(records, transaction.numbers(len(records)), strict=True)
    ]
    transaction.insert("ended_tasks", rows, REPLACE_ENDED)


def known_ids(transaction: Transaction, tasks: Sequence[NewTask | TaskRecord]) -> list[bool]:
    """For each, whether its key has a task of that id, queued or ended."""
    given = [{"queue": task.queue, "key": task.key, "id": task.id} for task in tasks]
    return list(map(bool, transaction.each(_KNOWN, given)))


def _unknown(
    transaction: Transaction, hot: HotStatements, tasks: Sequence[T], may_repeat: Sequence[bool]
) -> list[T]:
    """To remember an id locks it, so that of two calls with one id, the second sees the first."""
    doubtful = list(itertools.compress(tasks, may_repeat))
    digests = [digest_of(f"{task.queue}\t{task.key}\t{task.id}") for task in doubtful]
    read_unseen = hot.see(transaction, sorted(set(digests)))
    verdicts = zip(digests, known_ids(transaction, doubtful), strict=True)
    unseen, new = set(read_unseen()), list[T]()
    for task, is_doubtful in zip(tasks, may_repeat, strict=True):
        if is_doubtful:
            digest, is_known = next(verdicts)
            if is_known or digest not in unseen:
                continue
            unseen.remove(digest)
        new.append(task)
    return new
