"""How batches end or go on, in SQLite. It runs inside one transaction."""

import json
from collections import Counter
from collections.abc import Sequence
from sqlite3 import Connection

from ..contract.store import Action, Settlement
from ..contract.tasks import State
from ..rules.backlog import RENEWALS, Outcome, outcome
from ..rules.fairness import tenant_of
from . import entries, notes
from .entries import LISTED
from .notes import Marks
from .queries import array
from .turns import steering_of, turns_of

ALONE, ABANDONED = 2, 4  # values of `crashed`

_HAND_BACK = f"attempt = attempt - 1, crashed = crashed % {ABANDONED} > 0, held = 0, fence = NULL"
CHANGES = {
    Action.ABANDON: f"crashed = {ABANDONED} + (crashed % {ABANDONED} > 0)",
    Action.FAIL: "singly = max(singly, held), crashed = 0, held = 0, fence = NULL,"
    " until = :now + :delay",
    Action.RELEASE: f"{_HAND_BACK}, until = iif(:delay, :now + :delay, NULL)",
    Action.GIVE_UP: f"{_HAND_BACK}, until = NULL, singly = max(singly, held)",
    Action.TOUCH: "until = :now + :delay",
    Action.ISOLATE: f"until = :now + :delay, crashed = {ALONE}",
}
_NO_MARKS = Marks([], set())


def settle(
    connection: Connection, now: int, queue: str, settlements: Sequence[Settlement]
) -> tuple[list[int | None], bool]:
    """Returns what `BacklogStore.settle` does, and whether other workers may have more to do."""
    keys = [settlement.key for settlement in settlements]
    rows = array(
        connection,
        f"SELECT json_group_array(json_array(key, fence, size, held, until))"
        f" FROM keys WHERE {LISTED}",
        {"queue": queue, "keys": json.dumps(keys)},
    )
    states, marks = {row[0]: row for row in rows}, notes.marks(connection, queue, keys)
    settings, is_sorted = steering_of(connection, queue)
    changes = _Changes(connection, now, queue, settings.keep_done)
    counted = settings.counts_leases
    left: list[int | None] = []
    for settlement in settlements:
        key = settlement.key
        _, fence, size, held, until = states.get(key, (key, None, 0, 0, 0))
        if fence != settlement.fence or (
            counted and until <= now and settlement.action in RENEWALS
        ):
            left.append(None)
            if counted:
                _settle_revoked(connection, now, queue, settlement)
        else:
            left.append(size - changes.add(settlement, held, marks.get(key, _NO_MARKS)))
    changes.write(noted=bool(marks))
    if is_sorted:
        freed = map(tenant_of, keys) if settings.tenant_running else ()
        turns_of(connection, now, queue, settings).sort(also=freed)
    ended = set(changes.ended)
    has_more = any(count for key, count in zip(keys, left, strict=True) if key in ended)
    return left, has_more or changes.hands_back or counted


def _settle_revoked(connection: Connection, now: int, queue: str, settlement: Settlement) -> None:
    its = "WHERE queue = :queue AND key = :key AND fence = :fence"
    bound = settlement._asdict() | {"queue": queue, "now": now}
    if settlement.action in RENEWALS:
        connection.execute(
            f"UPDATE revoked SET until = :now + :delay {its} AND until > :now", bound
        )
    elif settlement.action is not Action.ABANDON:
        connection.execute(f"DELETE FROM revoked {its}", bound)


class _Changes:
    """Gathers what the settlements come to, so that a few statements make all changes."""

    def __init__(self, connection: Connection, now: int, queue: str, keep_done: int) -> None:
        self.ended: list[str] = []  # the keys whose batch is over
        self.hands_back = False
        self._connection = connection
        self._now = now
        self._queue = queue
        self._keep_done = keep_done
        self._done: list[int] = []
        self._gone: list[int] = []
        self._notes: dict[notes.Column, dict[int, object]] = {}
        self._updates: dict[tuple[Action, int], list[str]] = {}
        self._counts = Counter[str]()

    def add(self, settlement: Settlement, held: int, marks: Marks) -> int:
        """Returns how many entries go."""
        key, action = settlement.key, settlement.action
        if settlement.progress:
            self._note("progress").update(settlement.progress)
        if settlement.results and self._keep_done:
            self._note("result").update(settlement.results)
        if action is Action.ACK_ALL and held == len(settlement.done) and not marks.ended:
            self._done += settlement.done
            self._gone += settlement.done
            self.ended.append(key)
            return held
        if action is Action.TOUCH and not settlement.done:
            self._updates.setdefault((action, settlement.delay), []).append(key)
            return 0
        batch = entries.first_positions(self._connection, self._queue, key, held)
        cancelled = settlement.fence in marks.cancelled_under
        result = outcome(settlement, batch, marks.ended, cancelled=cancelled)
        self._add_outcome(settlement, batch, result)
        return len(result.gone)

    def write(self, *, noted: bool) -> None:
        connection, now, queue = self._connection, self._now, self._queue
        for column, values in self._notes.items():
            notes.write(connection, column, values)
        if self._keep_done and self._done:
            entries.keep(connection, self._done, State.DONE, now + self._keep_done)
        entries.delete(connection, self._gone, noted=noted or bool(self._notes))
        entries.end_batches(connection, now, queue, self.ended)
        for (action, delay), keys in self._updates.items():
            bound = {"queue": queue, "now": now, "delay": delay, "keys": json.dumps(keys)}
            connection.execute(f"UPDATE keys SET {CHANGES[action]} WHERE {LISTED}", bound)
        entries.count(connection, now, queue, {"done": len(self._done), **self._counts})

    def _add_outcome(self, settlement: Settlement, batch: list[int], result: Outcome) -> None:
        key, action, gone = settlement.key, result.action, set(result.gone)
        rest = [position for position in batch if position not in gone]
        self._done += result.done
        self._gone += result.gone
        if result.dead:
            entries.bury(self._connection, self._now, result.dead, settlement.error)
            self._counts.update(dead=len(result.dead), failed=1)
        if not rest:
            self.ended.append(key)
            return
        if gone:
            entries.shorten_batch(self._connection, self._queue, key, len(gone))
        if action in CHANGES:
            self._updates.setdefault((action, result.delay), []).append(key)
        self.hands_back |= action in (Action.RELEASE, Action.GIVE_UP)
        if rest[-1] in result.done:
            self._note("ended")[rest[-1]] = 1
        if action is Action.GIVE_UP:
            self._note("untried").update(dict.fromkeys(rest, 1))
        elif action is Action.FAIL:
            self._note("error")[rest[0]] = settlement.error
            self._counts.update(failed=1)

    def _note(self, column: notes.Column) -> dict[int, object]:
        return self._notes.setdefault(column, {})
