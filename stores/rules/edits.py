"""Some keys of one queue as a store has read them, changed by the rules, to be written back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...messages import MailboxFull
from ..contract.backlog import Action, ChildEnded, Finished, News, Remedy, Settlement, TaskName
from ..contract.notes import Notes
from ..contract.queues import Settings
from ..contract.tasks import State, TaskRecord
from . import backlog as rules
from . import workflows
from .backlog import Change, Ending, Key, Queued

FOREVER = 9_000_000_000_000_000  # for which a key waits while a dead letter holds it

_TO_FIND_CHILDREN = 60_000_000  # for which a cancelled task's journal stays at least

# The keys to read, each with ids of tasks to read too, be they far back or dead.
ToRead = Mapping[str, Sequence[str]]


class Ended(NamedTuple):
    """A task to put among the ended. Its content is that of its id, queued or dead."""

    key: str
    task: Queued
    state: State
    attempts: int
    at: int
    kept_until: int | None


class DeadLetter(NamedTuple):
    task: Queued
    attempts: int


class Difference(NamedTuple):
    """Between the tasks of a key before and after."""

    gone: list[Queued]
    changed: list[tuple[Queued, Queued]]  # in their notes or their position
    revived: list[Queued]  # from the dead letters


def tasks_to_read(key: Key, has_ids: bool, has_priorities: bool) -> int:
    """How many of its first tasks the rules need. lua/edit.lua counts alike."""
    first = max(key.lease.held if key.lease else 1, key.singly if has_ids else 0)
    return first + (rules.PRIORITY_LOOKAHEAD if has_priorities else 1)


def waits_until(key: Key, now: int) -> int | None:
    """The end of its lease or its backoff. None if it is ready."""
    if key.lease:
        return key.lease.until
    return FOREVER if key.blocked else key.since if key.since > now else None


def goes_to_the_back(before: Key, after: Key, now: int) -> bool:
    """Of the keys that have the same `since`."""
    has_moved_on = [task.id for task in before.tasks[:1]] != [task.id for task in after.tasks[:1]]
    return after.since != before.since or (has_moved_on and after.since == now)


def difference(before: Key, after: Key) -> Difference:
    old = {task.id: task for task in before.tasks}
    revived = [task for task in after.tasks if task.id not in old]
    pairs = [(old.pop(task.id), task) for task in after.tasks if task.id in old]
    return Difference(list(old.values()), [(a, b) for a, b in pairs if a != b], revived)


class Edit:
    """A store writes `ended`, `keys`, `renoted` and `removed` in this order, in one atomic step."""

    def __init__(
        self,
        now: int,
        settings: Settings,
        keys: Mapping[str, Key],
        dead: Mapping[TaskName, DeadLetter],
    ) -> None:
        self.now = now
        self.settings = settings
        self.before = keys
        self.dead = dead
        self.keys: dict[str, Key] = {}  # that have changed
        self.ended: list[Ended] = []
        self.renoted: dict[TaskName, Notes] = {}  # dead letters
        self.removed: list[TaskName] = []  # dead letters
        self.for_journals: list[tuple[TaskName, str]] = []
        self.journal_ends: dict[TaskName, int] = {}  # of tasks that may have none
        self.revoked: list[Settlement] = []  # of leases that a purge may have revoked
        self.counts = Counter[str]()  # "done", "failed" and "dead", for the history
        self.frees_work = False
        self.revokes_leases = False

    def settle(self, settlement: Settlement) -> int | None:
        """Returns how many tasks its key still has, or None if the fence is stale."""
        counted = self.settings.counts_leases
        change = rules.settled(self._key(settlement.key), self.now, settlement, counted=counted)
        if change is None:
            if counted and settlement.action is not Action.ABANDON:
                self.revoked.append(settlement)
            return None
        self._apply(settlement.key, change, settlement.keep)
        return change.key.size

    def recover(self, names: Iterable[str]) -> list[TaskName]:
        """End those of these keys' leases that have run out. Returns the tasks to blame."""
        buried: list[TaskName] = []
        for name in names:
            key = self._key(name)
            if key.lease and key.lease.until <= self.now:
                self._apply(name, change := rules.recovered(key, self.now))
                buried += (TaskName(name, ending.task.id) for ending in change.endings)
        return buried

    def cancel(self, name: TaskName, keep: int) -> bool:
        return self._end(name, State.CANCELLED, None, keep)

    def tell(self, name: TaskName, news: Sequence[News]) -> bool:
        key, dead = self._key(name.key), self.dead.get(name)
        queued = (it for it in key.tasks if it.id == name.id and not it.notes.is_placeholder)
        if task := next(queued, None):
            notes, texts, causes = workflows.heard(task.notes, news)
            if notes.signals > workflows.MOST_SIGNALS:
                raise MailboxFull(f"a task may be sent {workflows.MOST_SIGNALS:,} signals")
            self._apply(
                name.key, Change(rules.told(key, task._replace(notes=notes), causes, self.now))
            )
        elif dead and (ended := [each for each in news if isinstance(each, ChildEnded)]):
            self.renoted[name], texts, _ = workflows.heard(dead.task.notes, ended)
        else:
            return False
        self.for_journals += ((name, text) for text in texts)
        return task is not None

    def finish(self, key: str, finished: Finished) -> bool:
        """An id that has come again, as after a purge, is told by when it was set."""
        name, its = TaskName(key, finished.id), (finished.id, finished.set_at)
        self.journal_ends[name] = self.now + max(finished.keep, self.settings.keep_done)
        is_queued = any((task.id, task.set_at) == its for task in self._key(key).tasks)
        if is_queued and self._end(name, State.DONE, finished.result, finished.keep):
            return True
        if (dead := self.dead.get(name)) is None or dead.task.set_at != finished.set_at:
            del self.journal_ends[name]
            return False
        task = dead.task.noting(result=finished.result, holds_key=False)
        after = rules.let_go(self._key(key), dead.task, self.now)
        self._apply(key, Change(after, [Ending(task, State.DONE, dead.attempts)]), finished.keep)
        self.removed += [] if self.settings.keep_done or finished.keep else [name]
        return True

    def remedy(self, names: Iterable[TaskName], remedy: Remedy) -> int:
        by_key: dict[str, list[Queued]] = {}
        for name in (name for name in dict.fromkeys(names) if name in self.dead):
            by_key.setdefault(name.key, []).append(task := self.dead[name].task)
            if remedy is Remedy.KEEP:
                self.renoted[name] = task.notes._replace(holds_key=False)
            else:
                self.removed.append(name)
            if remedy is Remedy.DISCARD:
                self.journal_ends[name] = self.now
        for key, tasks in by_key.items():
            after = self._key(key)
            for task in tasks:
                after = rules.let_go(after, task, self.now)
            if remedy is Remedy.RETRY:
                after = rules.retried(after, tasks, self.now)
            self._apply(key, Change(after))
        return sum(map(len, by_key.values()))

    def take_in(self, record: TaskRecord) -> None:
        """What a task that has just been imported means for its key."""
        key = self._key(record.key)
        if record.state is State.DEAD:
            key = key._replace(blocked=key.blocked + 1)
        else:
            key = rules.imported(key, record.id, record.attempts)
        self._apply(record.key, Change(key))

    def _key(self, name: str) -> Key:
        return self.keys.get(name) or self.before.get(name) or Key()

    def _end(self, name: TaskName, state: State, result: str | None, keep: int) -> bool:
        key = self._key(name.key)
        if (change := rules.ended(key, name.id, state, self.now, result)) is None:
            return False
        self.revokes_leases |= any(task.id == name.id for task in key.batch)
        self._apply(name.key, change, keep)
        return True

    def _apply(self, name: str, change: Change, keep: int = 0) -> None:
        settings, now = self.settings, self.now
        keep = max(keep, settings.keep_done)
        if settings.holds_dead and change.endings:
            change = rules.holding(change)
        if change.key != self._key(name):
            self.keys[name] = change.key
            is_free = not change.key.lease and (change.key.size or settings.counts_leases)
            self.frees_work |= bool(is_free)
        self.counts["failed"] += change.has_failed
        for task, state, attempts in change.endings:
            self.counts[state.value] += state is not State.CANCELLED
            if state is State.CANCELLED:
                self.journal_ends[TaskName(name, task.id)] = now + max(keep, _TO_FIND_CHILDREN)
            elif state is State.DONE and (task.notes.has_journal or attempts != 1):
                self.journal_ends[TaskName(name, task.id)] = now + keep
            if state is State.DEAD or keep:
                until = None if state is State.DEAD else now + keep
                self.ended.append(Ended(name, task, state, attempts, now, until))
