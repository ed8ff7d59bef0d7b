"""Which keys a claim takes.

Claims on a plain queue run side by side, and pass over each other's rows. Those on a sorted queue,
which is one with limits, take its lock in turn.
"""

from typing import NamedTuple

from ..contract.backlog import Claimed, TaskName, Wanted
from ..contract.queues import Settings, load_settings
from ..contract.steps import ROWS_A_STEP
from ..contract.text import tenant_of
from ..editing import KEYS_AN_EDIT
from ..hints import hints_by_queue
from ..rules.edits import FOREVER
from .fairness import IS_SORTED, fairness_of
from .frontier import SECONDS_SO_FAR, Frontier
from .keys import edit_keys
from .leasing import FROM_RANK, RANK, READY, Leasing, ReadyRank
from .queries import AT_PLACES, ITS, SKIP_LOCKED
from .settings import lock_queue, mark_stale
from .transaction import Database, Row, Transaction

_LEASED = "queue = %(queue)s AND fence IS NOT NULL"
_DELAYED = f"queue = %(queue)s AND fence IS NULL AND until IS NOT NULL AND until < {FOREVER}"
_FIRST_END = "(SELECT until FROM task_keys WHERE {} AND %(from_head)s ORDER BY until LIMIT 1)"
_LOOK = f"""
SELECT (SELECT settings FROM queue_settings WHERE queue = %(queue)s), {IS_SORTED},
       {_FIRST_END.format(_LEASED)}, {_FIRST_END.format(_DELAYED)}, %(now)s,
       head.*, {SECONDS_SO_FAR}
FROM (SELECT 1) AS one LEFT JOIN (
    SELECT key, {RANK} FROM task_keys WHERE {READY} AND {FROM_RANK} ORDER BY {RANK} LIMIT 1
) AS head ON true
"""
_OVER = f"""
SELECT ctid, key, tenant FROM task_keys WHERE {{}} AND until <= %(now)s
ORDER BY until LIMIT %(count)s {SKIP_LOCKED}
"""
_LOCK_ONE = f"""
SELECT ctid, key, tenant, fence FROM task_keys WHERE {ITS} AND until + 0 <= %(now)s FOR UPDATE
"""


class _Look(NamedTuple):
    settings: Settings
    is_sorted: bool
    lease_ends: int | None  # the first to do so
    backoff_ends: int | None
    now: int
    head: str | None  # the first ready key that is not sorted
    rank: ReadyRank
    seconds: float  # that the look took

    @property
    def has_overdue(self) -> bool:
        """Whether a lease or a backoff is over."""
        ends = (self.lease_ends, self.backoff_ends)
        return any(end is not None and end <= self.now for end in ends)

    @property
    def wait(self) -> int | None:
        ends = (self.lease_ends, self.backoff_ends, None if self.head is None else self.now)
        return min((end - self.now for end in ends if end is not None), default=None)


class _Hints:
    def __init__(self) -> None:
        self.frontier = Frontier[ReadyRank]()
        self.passed_over: str | None = None  # the head, if another had locked it
        self.is_new = True  # so that any head may have been passed over
        self.was_sorted = False

    def must_wait_for(self, head: str) -> bool:
        """No head is passed over twice, or a key that is always published to would starve."""
        return self.is_new or self.passed_over == head


class Claims:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._hints_of = hints_by_queue(_Hints)

    def claim(self, wanted: Wanted) -> Claimed:
        """It isn't synced."""
        wanted, write = wanted._replace(keys=min(wanted.keys, ROWS_A_STEP)), self._database.write
        hints = self._hints_of(wanted.queue)
        while (claimed := write(lambda tx: self._claim(tx, wanted, hints), sync=False)) is None:
            pass
        return claimed

    def _claim(self, transaction: Transaction, wanted: Wanted, hints: _Hints) -> Claimed | None:
        """None if it must begin again, with the queue's lock to itself."""
        queue = wanted.queue
        is_exclusive = hints.was_sorted
        lock_queue(transaction, queue, shared=not is_exclusive)
        is_bulk = wanted.keys > 1 and self._database.has_dead_rows and not is_exclusive
        start = hints.frontier.place() if is_bulk else None
        look = _look(transaction, queue, start)
        if is_bulk and start is None:
            hints.frontier.searched_from_head(look.seconds)
        if look.settings.paused:
            return Claimed([], None, [])
        hints.was_sorted = look.is_sorted
        if not look.is_sorted:
            claimed, following = self._claim_in_order(transaction, wanted, look, hints)
            if is_bulk:
                hints.frontier.ended_at(following)
            return claimed._replace(wait=0) if start else claimed
        return _claim_sorted(transaction, wanted, look) if is_exclusive else None

    def _claim_in_order(
        self, transaction: Transaction, wanted: Wanted, look: _Look, hints: _Hints
    ) -> tuple[Claimed, ReadyRank | None]:
        """Also returns the rank of the next ready key."""
        queue, key, has_changed = wanted.queue, wanted.key, look.has_overdue
        if look.wait is None or look.wait > 0:
            return Claimed([], look.wait, []), None
        count = min(wanted.keys, KEYS_AN_EDIT) if has_changed else wanted.keys
        first, buried = _end_waits(transaction, wanted, look, count)
        if key is not None:
            first = [key]
        elif look.head is not None and hints.must_wait_for(look.head):
            head = _look(transaction, queue, None).head if has_changed else look.head
            first = first if head is None else [*first, head][:count]
        leasing, start = Leasing(transaction, wanted), ReadyRank() if has_changed else look.rank
        leasing.lock_chosen(dict.fromkeys(first, wanted.limit))
        if key is None:
            leasing.lock_next(start, count)
        claims = leasing.lease(is_sorted=False)
        if key is None:
            missed_head = all(claim.key != look.head for claim in claims)
            hints.passed_over, hints.is_new = look.head if missed_head else None, False
        after = _look(transaction, queue, None if has_changed else start)
        if not has_changed:
            ends = [*filter(None, [look.lease_ends]), *[look.now + wanted.lease] * bool(claims)]
            after = after._replace(
                lease_ends=min(ends, default=None), backoff_ends=look.backoff_ends
            )
        return Claimed(claims, after.wait, buried), None if after.head is None else after.rank


def wait_to_claim(transaction: Transaction, queue: str) -> int | None:
    """How long until a claim could find something. It writes nothing."""
    look = _look(transaction, queue, None)
    if look.settings.paused:
        return None
    return (
        fairness_of(transaction, queue, look.settings).wait(look.wait)
        if look.is_sorted
        else look.wait
    )


def _look(transaction: Transaction, queue: str, start: ReadyRank | None) -> _Look:
    """From a `start`, it passes over leases and backoffs too."""
    values = {"queue": queue, "from_head": start is None} | (start or ReadyRank())._asdict()
    ((settings, *fields, minus_priority, since, turn, seconds),) = transaction.ask_prepared(
        _LOOK, **values
    ).rows
    rank = ReadyRank(minus_priority, since, turn)
    return _Look._make([load_settings(settings), *fields, rank, seconds])


def _claim_sorted(transaction: Transaction, wanted: Wanted, look: _Look) -> Claimed:
    queue, key, limit = wanted.queue, wanted.key, wanted.limit
    recovered, buried = _end_waits(transaction, wanted, look, KEYS_AN_EDIT)
    fairness = fairness_of(transaction, queue, look.settings)
    fairness.sort(also=[*map(tenant_of, recovered), *fairness.rested()])
    if key is None:
        chosen = fairness.choose(wanted.keys, limit)
    else:
        chosen = {key: fairness.allowed_for(key, limit)}
    leasing = Leasing(transaction, wanted)
    leasing.lock_chosen({key: size for key, size in chosen.items() if size})
    claims = leasing.lease(is_sorted=True)
    fairness.spend({claim.key: len(claim.tasks) for claim in claims})
    wait = fairness.wait(_look(transaction, queue, None).wait)
    return Claimed(claims, wait, buried, None, look.settings.start_within)


def _end_waits(
    transaction: Transaction, wanted: Wanted, look: _Look, most: int
) -> tuple[list[str], list[TaskName]]:
    """End the backoffs that are over, and the `most` leases that ran out first.

    Returns the keys of those leases, and the tasks that were to blame.
    """
    queue, now = wanted.queue, look.now
    expired, rested = list[Row](), list[Row]()
    if wanted.key is not None:
        for row in transaction.ask(_LOCK_ONE, queue=queue, key=wanted.key).rows:
            (rested if row[3] is None else expired).append(row)
    else:
        if look.backoff_ends is not None and look.backoff_ends <= now:
            rested = transaction.ask(_OVER.format(_DELAYED), queue=queue, count=ROWS_A_STEP).rows
        if look.lease_ends is not None and look.lease_ends <= now:
            expired = transaction.ask(_OVER.format(_LEASED), queue=queue, count=most).rows
    if rested:
        sql = f"UPDATE task_keys SET until = NULL WHERE {AT_PLACES}"
        transaction.ask(sql, places=[row[0] for row in rested])
        mark_stale(transaction, queue, (row[2] for row in rested))
    if not (keys := [row[1] for row in expired]):
        return [], []
    return keys, edit_keys(transaction, queue, dict.fromkeys(keys, ()), lambda e: e.recover(keys))
