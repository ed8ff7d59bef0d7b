"""Which keys a claim takes, in PostgreSQL.

Claims on a plain queue run side by side, and pass over each other's rows. Those on a sorted queue,
which is one with limits, take its lock in turn.
"""

from collections import defaultdict
from typing import NamedTuple

from ..contract.store import Claim, Claimed
from ..rules.fairness import tenant_of
from ..rules.limits import Settings
from .database import Database
from .frontier import SECONDS_SO_FAR, Frontier
from .keys import mark_stale
from .leasing import FROM_RANK, RANK, READY, Leasing, Rank
from .queries import ROWS_A_STEP, among
from .settlements import recover
from .transaction import Transaction
from .turns import IS_SORTED, lock_queue, turns_of

_LEASED = "queue = %(queue)s AND fence IS NOT NULL"
_DELAYED = "queue = %(queue)s AND fence IS NULL AND until IS NOT NULL"
_FIRST_END = "(SELECT until FROM keys WHERE {} AND %(from_head)s ORDER BY until LIMIT 1)"
_LOOK = f"""
SELECT (SELECT settings::text FROM queues WHERE queue = %(queue)s), {IS_SORTED},
       {_FIRST_END.format(_LEASED)}, {_FIRST_END.format(_DELAYED)}, %(now)s,
       head.*, {SECONDS_SO_FAR}
FROM (SELECT) AS one LEFT JOIN (
    SELECT key, {RANK} FROM keys WHERE {READY} AND {FROM_RANK} ORDER BY {RANK} LIMIT 1
) AS head ON true
"""
_OVER = """SELECT {} FROM keys WHERE {} AND until <= %(now)s
    ORDER BY until LIMIT %(count)s FOR UPDATE SKIP LOCKED"""
_END_BACKOFFS = (
    f"UPDATE keys SET until = NULL WHERE {among(_OVER.format('ctid', _DELAYED))} RETURNING tenant"
)
_ITS = "queue = %(queue)s AND key = %(key)s"
_LOCK_ONE = f"SELECT fence IS NOT NULL, until <= %(now)s FROM keys WHERE {_ITS} FOR UPDATE"


class _Wanted(NamedTuple):
    queue: str
    key: str | None
    keys: int
    limit: int
    lease: int


class _Look(NamedTuple):
    settings: Settings
    is_sorted: bool
    lease_ends: int | None  # the first to do so
    backoff_ends: int | None
    now: int
    head: str | None  # the first ready key that is not sorted
    rank: Rank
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


class Claims:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._frontiers = defaultdict[str, Frontier[Rank]](Frontier)
        self._passed_over: dict[str, str] = {}  # by queue, the head that another had locked
        self._sorted: set[str] = set()  # the queues that were at their last claim

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        wanted = _Wanted(queue, key, min(keys, ROWS_A_STEP), limit, lease)
        while (claimed := self._database.write(lambda tx: self._claim(tx, wanted))) is None:
            pass
        return claimed

    def _claim(self, transaction: Transaction, wanted: _Wanted) -> Claimed | None:
        """None if it must begin again, with the queue's lock to itself."""
        queue = wanted.queue
        is_exclusive = queue in self._sorted
        lock_queue(transaction, queue, shared=not is_exclusive)
        is_bulk = wanted.keys > 1 and self._database.has_real_clock and not is_exclusive
        start = self._frontiers[queue].place() if is_bulk else None
        look = _look(transaction, queue, start)
        if is_bulk and start is None:
            self._frontiers[queue].searched_from_head(look.seconds)
        if look.settings.paused:
            return Claimed([], None, [])
        if not look.is_sorted:
            self._sorted.discard(queue)
            claimed, following = self._claim_in_order(transaction, wanted, look)
            if is_bulk:
                self._frontiers[queue].ended_at(following)
            return claimed._replace(wait=0) if start else claimed
        self._sorted.add(queue)
        return _claim_in_turn(transaction, wanted, look) if is_exclusive else None

    def _claim_in_order(
        self, transaction: Transaction, wanted: _Wanted, look: _Look
    ) -> tuple[Claimed, Rank | None]:
        """Also returns the rank of the next ready key."""
        queue, key, count, limit, lease = wanted
        if look.wait is None or look.wait > 0:
            return Claimed([], look.wait, []), None
        first, buried = _end_waits(transaction, wanted, look, count)
        has_changed = look.has_overdue
        if key is not None:
            first = [key]
        elif look.head is not None and self._passed_over.get(queue) == look.head:
            first = [*first, look.head][:count]  # or a key that is always published to would starve
        leasing, start = Leasing(transaction, queue, limit), Rank() if has_changed else look.rank
        leasing.lock_chosen(dict.fromkeys(first, limit))
        if key is None:
            leasing.lock_next(start, count)
        claims = leasing.lease(lease, is_sorted=False)
        self._note_head(queue, look.head if key is None else None, claims)
        after = _look(transaction, queue, None if has_changed else start)
        if not has_changed:
            ends = [*filter(None, [look.lease_ends]), *[look.now + lease] * bool(claims)]
            after = after._replace(
                lease_ends=min(ends, default=None), backoff_ends=look.backoff_ends
            )
        return Claimed(claims, after.wait, buried), None if after.head is None else after.rank

    def _note_head(self, queue: str, head: str | None, claims: list[Claim]) -> None:
        if head is None or any(claim.key == head for claim in claims):
            self._passed_over.pop(queue, None)
        else:
            self._passed_over[queue] = head


def _look(transaction: Transaction, queue: str, start: Rank | None) -> _Look:
    """From a `start`, it passes over leases and backoffs too."""
    values = {"queue": queue, "from_head": start is None} | (start or Rank())._asdict()
    ((settings, *fields, minus_priority, since, turn, seconds),) = transaction.ask_prepared(
        _LOOK, **values
    ).rows
    return _Look._make(
        [Settings.load(settings), *fields, Rank(minus_priority, since, turn), seconds]
    )


def _claim_in_turn(transaction: Transaction, wanted: _Wanted, look: _Look) -> Claimed:
    queue, key, count, limit, lease = wanted
    recovered, buried = _end_waits(transaction, wanted, look, ROWS_A_STEP)
    turns = turns_of(transaction, queue, look.settings)
    turns.sort(also=[*map(tenant_of, recovered), *turns.rested()])
    chosen = turns.choose(count, limit) if key is None else {key: turns.allowed_for(key, limit)}
    leasing = Leasing(transaction, queue, limit)
    leasing.lock_chosen({key: size for key, size in chosen.items() if size})
    claims = leasing.lease(lease, is_sorted=True)
    turns.spend({claim.key: len(claim.entries) for claim in claims})
    wait = turns.wait(_look(transaction, queue, None).wait)
    return Claimed(claims, wait, buried, None, look.settings.start_within)


def _end_waits(
    transaction: Transaction, wanted: _Wanted, look: _Look, most: int
) -> tuple[list[str], list[str]]:
    """End the backoffs that are over, and the `most` leases that ran out first.

    Returns the keys of those leases, and the ones of them whose first entry was buried.
    """
    queue, key, now = wanted.queue, wanted.key, look.now
    expired: list[str] = []
    woken: list[str | None] = []
    if key is not None:
        for is_leased, is_over in transaction.ask(_LOCK_ONE, queue=queue, key=key).rows:
            if is_over and is_leased:
                expired = [key]
            elif is_over:
                sql = f"UPDATE keys SET until = NULL WHERE {_ITS} RETURNING tenant"
                woken = transaction.ask(sql, queue=queue, key=key).column
    else:
        if look.backoff_ends is not None and look.backoff_ends <= now:
            woken = transaction.ask(_END_BACKOFFS, queue=queue, count=ROWS_A_STEP).column
        if look.lease_ends is not None and look.lease_ends <= now:
            expired = transaction.ask(_OVER.format("key", _LEASED), queue=queue, count=most).column
    mark_stale(transaction, queue, woken)
    return expired, recover(transaction, queue, expired)
