"""Queues that are behind, tasks that keep failing, and dead letters."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ....messages import InvalidValue, Problem
from ....messages.instants import from_us
from ....stores.contract import text
from ....stores.contract.backlog import QueueCounts
from ....stores.contract.notes import Cause
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.contract.tasks import Listing, State, TaskRecord
from ..backlog.reasons import explained
from ..values.stored_tasks import last_failure
from ..workflows.outside import steps_of
from .store_problems import counted

# Seconds that a task may be ready for
_UNSERVED = 30.0  # with no worker, so that a deploy's gap is no alarm
_BEHIND = 300.0
_HELD_BACK = 3600.0  # by a pause or a limit

_MANY_FAILING = 10  # tasks of a queue. Fewer are told of from their third attempt on.
_MANY_ATTEMPTS = 3

_SAMPLE = 100  # tasks
_MOST_QUEUES = 50  # that are looked into, for each kind of problem
_MOST_FAILING, _MOST_JOURNALS, _MOST_DEAD = 500, 20, 2000  # of a queue, for the commonest error

Counts = Mapping[str, QueueCounts]


class _Failure(NamedTuple):
    record: TaskRecord
    error: str
    attempts: int


def late_queues(store: Store, counts: Counts, served: set[str], now: datetime) -> Iterator[Problem]:
    """`served` are the queues that a live worker takes."""
    for stored in heapq.nlargest(_MOST_QUEUES, counts, key=lambda name: counts[name].oldest_age):
        its, queue = counts[stored], text.unescape(stored)
        if (waited := its.oldest_age / 1e6) <= _UNSERVED:
            return
        settings, title = store.queues.settings(stored), f"queue {queue!r} has fallen behind"
        severity, patience, why = "warning", _BEHIND, "its workers don't keep up"
        if settings.paused:
            patience, why = _HELD_BACK, "it is paused"
        elif queue not in served and not _is_claimed_by_hand(store, stored):
            severity, patience = "urgent" if waited > _BEHIND else "notice", _UNSERVED
            title, why = f"no worker takes the queue {queue!r}", "no live node has one running"
        elif settings.has_limits:
            patience, why = _HELD_BACK, "its limits hold it back"
        elif store.queues.paused_tenants(stored) and not _keeps_others_waiting(store, stored, now):
            patience, why = _HELD_BACK, "a tenant of it is paused"
        if waited > patience:
            detail = f"it has {counted(its.depth, 'task')}, and {why}"
            since = now - timedelta(seconds=waited)
            yield Problem("queue", severity, title, detail, subject=queue, since=since)


def failing_tasks(store: Store, counts: Counts) -> Iterator[Problem]:
    with_tasks = (name for name in counts if counts[name].depth)
    for stored in heapq.nlargest(_MOST_QUEUES, with_tasks, key=lambda name: counts[name].depth):
        put_off = store.tasks.failing(stored, _MOST_FAILING)
        found = [_Failure(it, last_failure(it).error or "", it.attempts) for it in put_off]
        found = [failure for failure in found if failure.error]
        at_steps = [it for it in put_off if not it.attempts and Cause.BACKOFF in it.notes.waits_for]
        count = len(found) + len(at_steps)
        found += itertools.chain(*(_step_failure(store, it) for it in at_steps[:_MOST_JOURNALS]))
        is_many = count >= _MANY_FAILING
        if found and (is_many or any(it.attempts >= _MANY_ATTEMPTS for it in found)):
            queue, (example, detail) = text.unescape(stored), _commonest(found)
            more = " or more" * (count == _MOST_FAILING)
            yield Problem(
                "failing",
                "warning" if is_many else "notice",
                f"{counted(count, 'failing task')}{more} in queue {queue!r}",
                detail,
                subject=queue,
                example=explained(store, [example])[0],
            )


def dead_letters(store: Store, counts: Counts) -> Iterator[Problem]:
    with_dead = (name for name in counts if counts[name].dead)
    for stored in heapq.nlargest(_MOST_QUEUES, with_dead, key=lambda name: counts[name].dead):
        dead = itertools.islice(store.tasks.dead(stored, Scope()), _MOST_DEAD)
        by_error: dict[str, _Failure] = {}  # so that it keeps one record for each
        errors = ((it, last_failure(it).error or "") for it in dead)
        if found := [by_error.setdefault(error, _Failure(it, error, 0)) for it, error in errors]:
            queue, (example, detail) = text.unescape(stored), _commonest(found)
            yield Problem(
                "dead",
                "notice",
                f"{counted(counts[stored].dead, 'dead letter')} in queue {queue!r}",
                detail,
                subject=queue,
                since=from_us(found[0].record.ended_at or 0),
                example=explained(store, [example])[0],
            )


def _some_tasks(store: Store, queue: str, listing: Listing) -> list[TaskRecord]:
    found, after = store.tasks.page(queue, listing, Scope(), None, _SAMPLE)
    for _ in range(store.partitions):  # a page lies in one of them
        if after and len(found) < _SAMPLE:
            more, after = store.tasks.page(queue, listing, Scope(), after, _SAMPLE - len(found))
            found += more
    return found


def _is_claimed_by_hand(store: Store, queue: str) -> bool:
    return any(it.state is State.RUNNING for it in _some_tasks(store, queue, Listing.LEASED))


def _keeps_others_waiting(store: Store, queue: str, now: datetime) -> bool:
    tasks = explained(store, _some_tasks(store, queue, Listing.QUEUED))
    ages = (now - task.due_at for task in tasks if task.waits_for == "worker")
    return any(age.total_seconds() > _BEHIND for age in ages)


def _step_failure(store: Store, record: TaskRecord) -> list[_Failure]:
    try:
        retrying = [step for step in steps_of(store, record) if step.state == "retrying"]
    except InvalidValue as damage:
        return [_Failure(record, str(damage), 0)]
    return [_Failure(record, step.error or "", step.attempts) for step in retrying[:1]]


def _commonest(failures: Sequence[_Failure]) -> tuple[TaskRecord, str]:
    ((error, count),) = Counter(failure.error for failure in failures).most_common(1)
    example = next(failure.record for failure in failures if failure.error == error)
    share = f"{count:,} of {len(failures):,} have " * (count < len(failures))
    return example, f"{share}{error[:1000]}"
