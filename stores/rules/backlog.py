"""The backlog's rules, as pure functions over one key: claim order, attempts and dead letters.

This is the specification of `BacklogStore`. Each store does the same in its own language, for many
keys in one step, and tests/test_backlog_model.py holds it to that. The last three functions are the
claimer's part of the rules, which workers call.

In short: an attempt is counted at the claim. The entries of a batch that fails are retried singly,
and only one that fails alone becomes a dead letter. A crash is blamed on an entry only if that ran
alone in its process.

A task that ends while its batch runs on, as a cancelled one does, stays as a placeholder until the
lease ends. `limits` has the rules of a queue's settings.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..contract.store import PRIORITY_LOOKAHEAD, Action, Settlement


class Entry(NamedTuple):
    position: int
    priority: int = 0
    ended: bool = False  # it is only a placeholder
    untried: bool = False  # it is tried singly although it has had no attempt


class Lease(NamedTuple):
    fence: int
    until: int
    held: int  # the key's first so many entries are the batch
    alone: bool = False  # in its process, so if the lease runs out, its entry is to blame
    abandoned: bool = False  # by a graceful stop, so if the lease runs out, no attempt is spent
    cancelled: bool = False  # one of its tasks is, so a failure spends no attempt either


class Key(NamedTuple):
    entries: tuple[Entry, ...] = ()
    priority: int = 0
    since: int = 0  # when it became ready, or will
    lease: Lease | None = None
    attempt: int = 0  # how many its first entry has had
    singly: int = 0  # its first so many entries are claimed one at a time
    crashed: bool = False  # its first entry's last attempt ended by the lease running out

    @property
    def batch(self) -> tuple[Entry, ...]:
        return self.entries[: self.lease.held] if self.lease else ()


class Rank(NamedTuple):
    is_free: bool  # so a key whose lease has run out goes before all that are
    minus_priority: int
    since: int


class Dead(NamedTuple):
    position: int
    attempts: int


class Outcome(NamedTuple):
    """What a settlement comes to. The lists have positions."""

    action: Action
    delay: int
    done: list[int]
    dead: list[int]
    gone: list[int]  # from the key. One that is done and not gone becomes a placeholder.


_FAILURES = (Action.FAIL, Action.BURY, Action.GIVE_UP)
RENEWALS = (Action.TOUCH, Action.ISOLATE)


def outcome(
    settlement: Settlement, batch: Sequence[int], ended: Collection[int], *, cancelled: bool
) -> Outcome:
    action, delay, named = settlement.action, settlement.delay, set(settlement.done)
    if action is Action.ACK_ALL:
        named = set(batch)
    elif cancelled and action in _FAILURES:
        action, delay, named = Action.RELEASE, 0, set[int]() if action is Action.BURY else named
    fresh = [position for position in batch if position in named and position not in ended]
    done, dead = ([], fresh) if action is Action.BURY else (fresh, [])
    if action not in (*RENEWALS, Action.ABANDON):
        named.update(ended)
    gone = [position for position in batch if position in named]
    rest = [position for position in batch if position not in named]
    if action in RENEWALS and not rest:
        gone.pop()
    elif action is Action.GIVE_UP and len(rest) == 1:
        dead, gone = rest, list(batch)
    return Outcome(action, delay, done, dead, gone)


def published(key: Key, entry: Entry, since: int) -> Key:
    """`since` is when the entry was due. Its priority counts until the key's next batch ends."""
    if not key.entries:
        return Key((entry,), entry.priority, since)
    return key._replace(entries=(*key.entries, entry), priority=max(key.priority, entry.priority))


def rank(key: Key, now: int) -> Rank | None:
    """Claims take the lowest first, and equal ones in any order. None if it can't be claimed."""
    if key.lease:
        return Rank(False, 0, key.lease.until) if key.lease.until <= now else None
    return Rank(True, -key.priority, key.since) if key.entries and key.since <= now else None


def claimed(key: Key, now: int, fence: int, limit: int, lease: int) -> tuple[Key, list[Dead]]:
    """For a key that has a rank. It gets no lease if its only entry turns out to be dead."""
    key, dead = recovered(key, now)
    if not key.entries:
        return key, dead
    held = 1 if key.singly else min(len(key.entries), limit)
    return key._replace(lease=Lease(fence, now + lease, held), attempt=key.attempt + 1), dead


def settled(
    key: Key, now: int, settlement: Settlement, *, counted: bool = False
) -> tuple[Key, list[Dead]] | None:
    """None if the fence is stale. A lease that has run out is good until a claim takes over.

    Only one that a running limit has `counted` can't be renewed then, as its place may be taken.
    """
    if key.lease is None or key.lease.fence != settlement.fence:
        return None
    if counted and key.lease.until <= now and settlement.action in RENEWALS:
        return None
    batch, ended = [e.position for e in key.batch], [e.position for e in key.batch if e.ended]
    action, delay, done, buried, gone = outcome(
        settlement, batch, ended, cancelled=key.lease.cancelled
    )
    dead = [Dead(position, key.attempt) for position in buried]
    key = _without(_marked(key, done, ended=True), gone, now)
    if (lease := key.lease) is None:
        return key, dead
    match action:
        case Action.FAIL:
            key = _failed(key, lease)._replace(since=now + delay, crashed=False)
        case Action.RELEASE:
            key = _handed_back(key)._replace(since=now + delay if delay else key.since)
        case Action.TOUCH:
            key = key._replace(lease=lease._replace(until=now + delay))
        case Action.ISOLATE:
            lease = lease._replace(until=now + delay, alone=True, abandoned=False)
            key = key._replace(lease=lease, crashed=True)
        case Action.GIVE_UP:
            key = _marked(key, [entry.position for entry in key.batch], untried=True)
            key = _handed_back(key)._replace(singly=max(key.singly, lease.held))
        case Action.ABANDON:
            key = key._replace(lease=lease._replace(alone=False, abandoned=True))
        case Action.ACK_ALL | Action.ACK | Action.BURY:
            pass
    return key, dead


def cancelled(key: Key, position: int, now: int) -> Key | None:
    """None if that entry has already ended."""
    waiting = [entry.position for entry in key.entries if not entry.ended]
    if position not in waiting:
        return None
    index = [entry.position for entry in key.entries].index(position)
    if key.lease and index < key.lease.held:
        lease = key.lease._replace(alone=False, abandoned=True, cancelled=True)
        return _marked(key, [position], ended=True)._replace(lease=lease)
    if index == 0 and key.attempt:  # its backoff goes with it
        return _without(key._replace(lease=Lease(0, now, held=1)), [position], now)
    entries = key.entries[:index] + key.entries[index + 1 :]
    return key._replace(entries=entries, singly=key.singly - (index < key.singly))


def recovered(key: Key, now: int) -> tuple[Key, list[Dead]]:
    """End a lease that has run out. A queue with limits does so before it ranks its keys."""
    if key.lease:
        key = _without(key, [entry.position for entry in key.batch if entry.ended], now)
    if key.lease is None:
        return key, []
    if key.lease.alone:
        position = key.entries[0].position
        return _without(key, [position], now), [Dead(position, key.attempt)]
    if key.lease.abandoned:
        return _handed_back(key), []
    return _failed(key, key.lease)._replace(crashed=True), []


def _marked(key: Key, positions: Collection[int], **marks: bool) -> Key:
    entries = (e._replace(**marks) if e.position in positions else e for e in key.entries)
    return key._replace(entries=tuple(entries))


def _failed(key: Key, lease: Lease) -> Key:
    return key._replace(lease=None, singly=max(key.singly, lease.held))


def _handed_back(key: Key) -> Key:
    return key._replace(lease=None, attempt=key.attempt - 1)


def _without(key: Key, gone: Collection[int], now: int) -> Key:
    """With the last entry of its batch, the lease ends and the key goes to the back."""
    assert key.lease is not None
    entries = tuple(entry for entry in key.entries if entry.position not in gone)
    held, singly = key.lease.held - len(gone), max(key.singly - len(gone), 0)
    if held:
        return key._replace(entries=entries, singly=singly, lease=key.lease._replace(held=held))
    priority = max((entry.priority for entry in entries[:PRIORITY_LOOKAHEAD]), default=0)
    # An entry that waits to be retried singly has had one attempt, in the batch that failed.
    attempt = 1 if singly and not entries[0].untried else 0
    return Key(entries, priority, now, attempt=attempt, singly=singly)


def batch_limit(wanted: int, attempts: int) -> int:
    """A batch that fails is tried again singly, which takes a second attempt."""
    return wanted if attempts > 1 else 1


def must_run_alone(crashed: bool, attempt: int, attempts: int) -> bool:
    """Whether the claimer must `ISOLATE` this batch, and run nothing beside it."""
    return crashed and attempt >= attempts


def action_after_failure(tasks: int, done: int, attempt: int, attempts: int) -> Action:
    """For a batch of so many `tasks`, of which the handler has marked so many as `done`."""
    return Action.BURY if tasks == 1 and not done and attempt >= attempts else Action.FAIL
