"""The backlog's rules, as pure functions over one key: claim order, attempts and dead letters.

Every store runs them, through `edits.py`. Only a publish, a claim and a plain acknowledgement are
written again in each store's own language, and the model test holds those to the functions here.

In short: an attempt is counted at the claim. The tasks of a batch that fails are retried singly,
and only one that fails alone becomes a dead letter. A crash is blamed on a task only if that ran
alone in its process.

A task that ends while its batch runs on, as a cancelled one does, stays as a placeholder until the
lease ends. `limits` has the rules of a queue's settings.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ..contract.backlog import CRASHED, Action, Settlement, Wanted
from ..contract.notes import NO_NOTES, Attempt, Cause, Notes
from ..contract.tasks import Hold, State, TaskRecord
from ..contract.timers import LAST_US

PRIORITY_LOOKAHEAD = 64  # tasks that set a key's priority after a batch
RENEWALS = (Action.TOUCH, Action.ISOLATE)

_FAILURES = (Action.FAIL, Action.BURY, Action.GIVE_UP)
_RAN_OUT = "its lease ran out"
_EARLY_POSITION = 2**40  # below all that a store gives out, as those go by its clock


class Queued(NamedTuple):
    """A task, without its content. Positions order the tasks of one key."""

    id: str
    position: int = 0
    priority: int = 0
    set_at: int = 0
    notes: Notes = NO_NOTES
    due_at: int | None = None  # only where the rules change it

    def noting(self, **notes: Any) -> "Queued":
        return self._replace(notes=self.notes._replace(**notes))


class Lease(NamedTuple):
    fence: int
    until: int
    held: int  # the key's first so many tasks are the batch
    node: str = ""
    claimed_at: int = 0
    alone: bool = False  # in its process, so if the lease runs out, its task is to blame
    abandoned: bool = False  # by a graceful stop, so if the lease runs out, no attempt is spent
    cancelled: bool = False  # one of its tasks is, so a failure spends no attempt either

    def attempt(self, now: int, error: str | None = None, traceback: str | None = None) -> Attempt:
        return Attempt(self.node, min(self.claimed_at, now), now, error, traceback)


class Key(NamedTuple):
    """`tasks` are its first, at least its batch and those that set the next one's priority."""

    tasks: tuple[Queued, ...] = ()
    priority: int = 0
    since: int = 0  # when it became ready, or will
    lease: Lease | None = None
    attempt: int = 0  # how many its first task has had
    singly: int = 0  # its first so many tasks are claimed one at a time
    crashed: bool = False  # its first task's last attempt ended by the lease running out
    blocked: int = 0  # so many dead letters hold it
    unread: int = 0  # it has so many more tasks

    @property
    def batch(self) -> tuple[Queued, ...]:
        return self.tasks[: self.lease.held] if self.lease else ()

    @property
    def size(self) -> int:
        return len(self.tasks) + self.unread

    @property
    def is_gone(self) -> bool:
        return not (self.size or self.blocked)

    def standing(self, index: int, notes: Notes, now: int) -> tuple[State, int]:
        """The state of its task at that index, and how many attempts that has had."""
        lease = self.lease
        if index < (lease.held if lease else 1):
            attempts = self.attempt
        else:
            attempts = int(index < self.singly) if notes.attempts is None else notes.attempts
        if lease and lease.until > now and index < lease.held:
            return State.RUNNING, attempts
        return State.RETRYING if attempts else State.WAITING, attempts

    def placing(self, record: TaskRecord, index: int, now: int) -> TaskRecord:
        """The record of its task at that index, with all that the key knows of it."""
        state, attempts = self.standing(index, record.notes, now)
        hold = Hold(is_behind=index > 0 or self.blocked > 0)
        if not (hold.is_behind or self.lease) and self.since > now:
            is_workflows = record.due_at > now and not attempts
            causes = record.notes.waits_for if is_workflows else ()
            hold = Hold(False, min(causes, key=[*Cause].index, default=Cause.BACKOFF), self.since)
        return record._replace(state=state, attempts=attempts, hold=hold)


class Rank(NamedTuple):
    is_free: bool  # so a key whose lease has run out goes before all that are
    minus_priority: int
    since: int


class Ending(NamedTuple):
    task: Queued
    state: State
    attempts: int


class Change(NamedTuple):
    key: Key
    endings: Sequence[Ending] = ()
    has_failed: bool = False  # an attempt


def published(key: Key, task: Queued, since: int) -> Key:
    """`since` is when the task was due. Its priority counts until the key's next batch ends."""
    if key.is_gone:
        return Key((task,), task.priority, since)
    return key._replace(tasks=(*key.tasks, task), priority=max(key.priority, task.priority))


def rank(key: Key, now: int) -> Rank | None:
    """Claims take the lowest first, and equal ones in any order. None if it can't be claimed."""
    if key.lease:
        return Rank(False, 0, key.lease.until) if key.lease.until <= now else None
    is_ready = key.tasks and key.since <= now and not key.blocked
    return Rank(True, -key.priority, key.since) if is_ready else None


def claimed(key: Key, fence: int, now: int, wanted: Wanted) -> Key:
    """For a key that has a rank and no lease."""
    held = 1 if key.singly else min(len(key.tasks), wanted.limit)
    lease = Lease(fence, now + wanted.lease, held, wanted.node, now)
    return key._replace(lease=lease, attempt=key.attempt + 1)


def settled(key: Key, now: int, settlement: Settlement, *, counted: bool) -> Change | None:
    """None if the fence is stale. A lease that has run out is good until a claim takes over.

    Only one that a running limit has `counted` can't be renewed then, as its place may be taken.
    """
    lease = key.lease
    if lease is None or lease.fence != settlement.fence:
        return None
    if counted and lease.until <= now and settlement.action in RENEWALS:
        return None
    action, delay, named = settlement.action, settlement.delay, set(settlement.done)
    if action is Action.ACK_ALL:
        named = {task.id for task in key.batch}
    elif lease.cancelled and action in _FAILURES:
        action, delay, named = Action.RELEASE, 0, set[str]() if action is Action.BURY else named
    if progress := settlement.progress:
        key = _with_each(key, progress, lambda task: task.noting(progress=progress[task.id]))
    if settlement.has_journal:
        key = _with_each(key, (it.id for it in key.batch), lambda it: it.noting(has_journal=True))
    ending = [task for task in key.batch if task.id in named and not task.notes.is_placeholder]
    if action not in (*RENEWALS, Action.ABANDON):
        named.update(task.id for task in key.batch if task.notes.is_placeholder)
    gone = [task.id for task in key.batch if task.id in named]
    rest = [task for task in key.batch if task.id not in named]
    done, dead = ([], ending) if action is Action.BURY else (ending, [])
    if action in RENEWALS and not rest:
        key = _with_each(key, [gone.pop()], _as_placeholder)
    elif action is Action.GIVE_UP and len(rest) == 1:
        dead, gone = rest, [task.id for task in key.batch]
    failure = lease.attempt(now, settlement.error, settlement.traceback)
    success, results = lease.attempt(now), settlement.results or {}
    endings = [
        Ending(_tried(task, success, results.get(task.id)), State.DONE, key.attempt)
        for task in done
    ]
    endings += (Ending(_tried(task, failure), State.DEAD, key.attempt) for task in dead)
    key = _without(key, gone, now)
    has_failed = bool(dead) or (action is Action.FAIL and key.lease is not None)
    if action is Action.WAIT and key.lease:
        return Change(_waiting(key, now, delay, settlement.waits_for), endings)
    return Change(_going_on(key, action, now, delay, failure), endings, has_failed)


def recovered(key: Key, now: int) -> Change:
    """End a lease that has run out. A queue with limits does so before it ranks its keys."""
    if key.lease:
        key = _without(key, [task.id for task in key.batch if task.notes.is_placeholder], now)
    if (lease := key.lease) is None:
        return Change(key)
    if lease.alone:
        ending = Ending(_tried(key.tasks[0], lease.attempt(now, CRASHED)), State.DEAD, key.attempt)
        return Change(_without(key, [ending.task.id], now), [ending], has_failed=True)
    if lease.abandoned:
        return Change(_handed_back(key))
    failed = _failed(key, lease, lease.attempt(now, _RAN_OUT))
    return Change(failed._replace(crashed=True), has_failed=True)


def ended(key: Key, id: str, state: State, now: int, result: str | None = None) -> Change | None:
    """As by a cancel, from outside any lease that the task is under. None if it has ended."""
    index = next((n for n, task in enumerate(key.tasks) if task.id == id), None)
    if index is None or (task := key.tasks[index]).notes.is_placeholder:
        return None
    endings = [Ending(task.noting(result=result), state, key.standing(index, task.notes, now)[1])]
    if key.lease and index < key.lease.held:
        lease = key.lease._replace(alone=False, abandoned=True, cancelled=True)
        return Change(_with_each(key, [id], _as_placeholder)._replace(lease=lease), endings)
    is_put_off = key.attempt or task.notes.waits_for or key.since > now
    if index == 0 and is_put_off:  # its wait goes with it
        return Change(_without(key._replace(lease=Lease(0, now, held=1)), [id], now), endings)
    key = key._replace(
        tasks=key.tasks[:index] + key.tasks[index + 1 :], singly=key.singly - (index < key.singly)
    )
    if index == 0 and key.tasks:
        key = key._replace(attempt=key.tasks[0].notes.attempts or 0)
    return Change(key, endings)


def told(key: Key, task: Queued, causes: Collection[Cause], now: int) -> Key:
    """That `task` has new notes, as something has come that it may wait for."""
    is_first, notes = key.tasks[0].id == task.id, task.notes
    if any(each.id == task.id for each in key.batch):
        task = task.noting(news=tuple(it for it in Cause if it in causes or it in notes.news))
    elif is_first and not key.attempt and key.since > now and {*causes} & {*notes.waits_for}:
        key, task = key._replace(since=now), task._replace(due_at=now)
    return _with_each(key, [task.id], lambda _: task)


def holding(change: Change) -> Change:
    """In a queue whose dead letters hold their keys."""
    endings = [
        ending._replace(task=ending.task.noting(holds_key=ending.state is State.DEAD))
        for ending in change.endings
    ]
    blocked = change.key.blocked + sum(ending.state is State.DEAD for ending in endings)
    return change._replace(key=change.key._replace(blocked=blocked), endings=endings)


def let_go(key: Key, dead: Queued, now: int) -> Key:
    """That dead letter holds the key no longer, if it did."""
    if not (dead.notes.holds_key and key.blocked):
        return key
    return key._replace(blocked=key.blocked - 1, since=max(key.since, now))


def retried(key: Key, dead: Sequence[Queued], now: int) -> Key:
    """They go ahead of its waiting tasks, with new attempts, and so behind a batch that runs."""
    batch, waiting = key.batch, key.tasks[len(key.batch) :]
    is_singly = key.singly > len(batch)
    if waiting and not batch and (key.attempt or is_singly):
        waiting = (waiting[0].noting(attempts=key.attempt), *waiting[1:])
    again = [task.noting(attempts=0 if is_singly else None, holds_key=False) for task in dead]
    first = (key.tasks[0].position if key.tasks else _EARLY_POSITION) - len(batch) - len(again)
    ahead = (task._replace(position=n) for n, task in enumerate([*batch, *again], first))
    priorities = [task.priority for task in dead] + [key.priority] * bool(key.tasks)
    key = key._replace(
        tasks=(*ahead, *waiting),
        priority=max(priorities),
        singly=key.singly + len(again) * is_singly,
    )
    if batch:
        return key
    return key._replace(since=min(key.since, now) if waiting else now, attempt=0, crashed=False)


def imported(key: Key, id: str, attempts: int) -> Key:
    """That task has had attempts in another store, which count once it is the key's first."""
    if key.tasks and key.tasks[0].id == id and not key.lease:
        return key._replace(attempt=attempts, singly=max(key.singly, 1))
    return key


def batch_limit(wanted: int, attempts: int) -> int:
    """A batch that fails is tried again singly, which takes a second attempt."""
    return wanted if attempts > 1 else 1


def must_run_alone(crashed: bool, attempt: int, attempts: int) -> bool:
    """Whether the claimer must `ISOLATE` this batch, and run nothing beside it."""
    return crashed and attempt >= attempts


def action_after_failure(tasks: int, done: int, attempt: int, attempts: int) -> Action:
    """For a batch of so many `tasks`, of which the handler has marked so many as `done`."""
    return Action.BURY if tasks == 1 and not done and attempt >= attempts else Action.FAIL


def _going_on(key: Key, action: Action, now: int, delay: int, failure: Attempt) -> Key:
    """What a settlement does to a lease that still has tasks."""
    if (lease := key.lease) is None:
        return key
    match action:
        case Action.FAIL:
            return _failed(key, lease, failure)._replace(since=now + delay, crashed=False)
        case Action.RELEASE:
            return _handed_back(key)._replace(since=now + delay if delay else key.since)
        case Action.TOUCH:
            return key._replace(lease=lease._replace(until=now + delay))
        case Action.ISOLATE:
            lease = lease._replace(until=now + delay, alone=True, abandoned=False)
            return key._replace(lease=lease, crashed=True)
        case Action.GIVE_UP:
            key = _with_each(key, [t.id for t in key.batch], lambda task: task.noting(attempts=0))
            return _handed_back(key)._replace(singly=max(key.singly, lease.held))
        case Action.ABANDON:
            return key._replace(lease=lease._replace(alone=False, abandoned=True))
        case Action.ACK_ALL | Action.ACK | Action.BURY | Action.WAIT:
            return key


def _waiting(key: Key, now: int, delay: int, causes: tuple[Cause, ...]) -> Key:
    first = key.tasks[0]
    since = now if {*causes} & {*first.notes.news} else min(now + delay, LAST_US - 1)
    first = first.noting(waits_for=causes, news=(), attempts=None)._replace(due_at=since)
    tasks = (first, *key.tasks[1:])
    return key._replace(tasks=tasks, since=since, lease=None, attempt=0, crashed=False)


def _with_each(key: Key, ids: Iterable[str], change: Callable[[Queued], Queued]) -> Key:
    wanted = set(ids)
    return key._replace(tasks=tuple(change(t) if t.id in wanted else t for t in key.tasks))


def _as_placeholder(task: Queued) -> Queued:
    return task.noting(is_placeholder=True)


def _tried(task: Queued, attempt: Attempt, result: str | None = None) -> Queued:
    if task.notes is NO_NOTES:  # as most are, which a drain feels
        return Queued(*task[:4], Notes((attempt,), None, result))
    return task._replace(notes=task.notes.after(attempt)._replace(result=result))


def _failed(key: Key, lease: Lease, attempt: Attempt) -> Key:
    tasks = (_tried(key.tasks[0], attempt), *key.tasks[1:])
    return key._replace(tasks=tasks, lease=None, singly=max(key.singly, lease.held))


def _handed_back(key: Key) -> Key:
    return key._replace(lease=None, attempt=key.attempt - 1)


def _without(key: Key, gone: Collection[str], now: int) -> Key:
    """With the last task of its batch, the lease ends and the key goes to the back."""
    assert key.lease is not None
    ids = set(gone)
    tasks = tuple(task for task in key.tasks if task.id not in ids)
    held, singly = key.lease.held - len(gone), max(key.singly - len(gone), 0)
    if held:
        return key._replace(tasks=tasks, singly=singly, lease=key.lease._replace(held=held))
    priority = max((task.priority for task in tasks[:PRIORITY_LOOKAHEAD]), default=0)
    # A task that waits to be retried singly has had one attempt, in the batch that failed.
    noted = tasks[0].notes.attempts if tasks else None
    attempt = int(singly > 0) if noted is None else noted
    return Key(tasks, priority, now, None, attempt, singly, False, key.blocked, key.unread)
