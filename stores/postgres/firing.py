"""How due timers become tasks."""

from collections.abc import Sequence
from typing import NamedTuple

from ..contract.calls import DELAYED
from ..contract.steps import ROWS_A_STEP, in_steps
from ..contract.timers import Fired
from ..contract.wakeups import WorkReady
from ..rules.cron import next_or_parked
from ..sql.frontier import SECONDS_SO_FAR, Frontier
from ..sql.settings import add_to_history
from ..sql.transaction import Row
from .database import PostgresDatabase
from .hot import append_from
from .transaction import PostgresTransaction, as_json

ORDER = "due, queue, key, name"
FIELDS = "ctid, due, every, cron, octet_length(content)"

_AFTER_ANOTHER_SCANNER = 5000  # microseconds, until a look at what that one had locked
_FROM = f"({ORDER}) >= (%(due)s, %(queue)s, %(key)s, %(name)s)"
_FIRST = f"SELECT {ORDER} FROM waiting_timers WHERE {_FROM} ORDER BY {ORDER} LIMIT 1"
_LOOK = (
    f"SELECT *, %(now)s, {SECONDS_SO_FAR} FROM (SELECT) AS one LEFT JOIN ({_FIRST}) AS t ON true"
)
_DUE = f"""
SELECT {FIELDS} FROM waiting_timers WHERE {_FROM} AND due <= %(now)s
ORDER BY {ORDER} LIMIT %(limit)s FOR UPDATE SKIP LOCKED
"""
# A repeating timer adds no task while its last one waits outside the key's running batch.
_LAST_ONE_WAITS = """
SELECT k.held <= num_nonnulls(k.first_position) + (SELECT count(*) FROM (
           SELECT FROM queued_tasks WHERE queue = k.queue AND key = k.key AND position >= k.floor
           AND position < last.position ORDER BY position LIMIT 1000) AS earlier)
FROM (SELECT position FROM queued_tasks WHERE queue = t.queue AND key = t.key AND repeats = t.name
      ORDER BY position DESC LIMIT 1) AS last,
     (SELECT * FROM task_keys WHERE queue = t.queue AND key = t.key OFFSET 0) AS k
"""
_AS_TASKS = f"""
ended AS (DELETE FROM waiting_timers WHERE ctid = ANY(%(once)s::tid[]) RETURNING *),
fired AS (
    SELECT *, NULL::text AS repeats FROM ended UNION ALL
    SELECT *, name FROM waiting_timers AS t
    WHERE ctid = ANY(%(repeating)s::tid[]) AND ({_LAST_ONE_WAITS}) IS NOT true),
new AS (
    SELECT queue, key, priority, set_at, least(due, %(now)s) AS due_at,
           CASE WHEN repeats IS NULL AND starts_with(name, '{DELAYED}')
                THEN nullif(substr(name, {len(DELAYED) + 1}), '') END AS given_id,
           repeats, NULL::text AS notes,
           convert_to(name || chr(9) || chr(9), 'UTF8') || content AS content
    FROM fired ORDER BY {ORDER})
"""
_REPEAT = """
UPDATE waiting_timers SET due = next.due, first_set_at = set_at
FROM json_to_recordset(%(rows)s) AS next (place tid, due bigint)
WHERE waiting_timers.ctid = next.place
"""


class _Place(NamedTuple):
    due: int = -1
    queue: str = ""
    key: str = ""
    name: str = ""


class _Locked(NamedTuple):
    """A row of `FIELDS`."""

    place: str
    due: int
    every: int | None
    cron: str | None
    size: int

    def next_due(self, now: int) -> int:
        if self.every and self.every > 0:
            return self.due + ((now - self.due) // self.every + 1) * self.every
        return next_or_parked(self.cron or "", now)


class Firing:
    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self._frontier = Frontier[_Place]()

    def fire_due(self, limit: int) -> Fired:
        database, frontier = self._database, self._frontier
        start = frontier.place() if database.has_real_clock else None
        ((*first, now, seconds),) = database.read(
            lambda transaction: (
                transaction.ask_prepared(_LOOK, **(start or _Place())._asdict()).rows
            )
        )
        if start is None:
            frontier.searched_from_head(seconds)
        frontier.ended_at(None)
        if first[0] is None or first[0] > now:
            return Fired(0, 0 if start else first[0] and first[0] - now, now)
        step, following = database.write(
            lambda transaction: _fire_from(transaction, _Place(*first), limit)
        )
        if following and following.due <= step.now:
            frontier.ended_at(following)
            return step
        return step._replace(wait=0) if start else step


def _fire_from(
    transaction: PostgresTransaction, first: _Place, limit: int
) -> tuple[Fired, _Place | None]:
    due = transaction.ask_prepared(_DUE, limit=min(limit, ROWS_A_STEP), **first._asdict()).rows
    taken = next(in_steps(due, lambda row: row[-1]), list[Row]())
    fired, now = fire(transaction, taken), transaction.now
    rows = transaction.ask_prepared(_FIRST, **first._asdict()).rows
    following = _Place(*rows[0]) if rows else None
    wait = following and following.due - now
    if wait is not None and wait <= 0 and not taken:
        wait = _AFTER_ANOTHER_SCANNER
    return Fired(fired, wait, now, limit - len(taken) if taken else 0), following


def fire(transaction: PostgresTransaction, rows: Sequence[Row]) -> int:
    """For locked timers, as rows of `FIELDS`. Returns how many tasks they make."""
    if not rows:
        return 0
    once = [place for place, _, every, cron, _ in rows if every is None and cron is None]
    repeating = [_Locked(*row) for row in rows if row[2] is not None or row[3] is not None]
    places = [timer.place for timer in repeating]
    fired = append_from(transaction, _AS_TASKS, once=once, repeating=places).rows
    for queue, count in fired:
        transaction.wake(WorkReady(queue))
        add_to_history(transaction, queue, {"published": count})
    now = transaction.now
    if moved := [{"place": t.place, "due": t.next_due(now)} for t in repeating if t.due <= now]:
        transaction.ask(_REPEAT, rows=as_json(moved))
    return sum(count for _, count in fired)
