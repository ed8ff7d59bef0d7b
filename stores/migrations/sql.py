"""Moves the rows of formats 1 and 2 into today's tables, for both SQL stores.

The upgrade begins with one transaction, which gives the old tables other names. From then on an
older process's statements fail. Each step then moves some rows, and the last drops those tables.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..contract.notes import Notes
from ..contract.queues import load_settings
from ..contract.steps import ROWS_A_STEP
from ..contract.tasks import State, TaskRecord
from ..contract.text import tenant_of, to_bytes
from ..contract.timers import StoredTimer
from ..sql.publishing import add_ended, known_ids
from ..sql.queues import save_settings
from ..sql.records import record_row
from ..sql.settings import ask_settings, mark_stale
from ..sql.transaction import Row, Step, Transaction
from .contents import failed_attempt, id_and_content, with_plain_headers
from .old_nodes import OldNode

LoadTimers = Callable[[Any, Sequence[StoredTimer]], None]

_SIZED = Step(["content"])
_BUCKET = "queue, tenant, tokens, at, until"
_HISTORY = "queue, minute, writer, published, done, failed, dead"
_KEY = """queue, key, size, minus_priority, since, turn, until, fence, claimed_at, held, attempt,
    singly, crashed, alone, abandoned, cancelled"""


class Source(NamedTuple):
    """Its rows are read in the order of `key`. `columns` are those that the moving method takes,
    and the one that may be big is called `content`.
    """

    table: str
    key: str
    columns: str
    joins: str = ""


class OldTables(NamedTuple):
    """What differs between the two databases."""

    names: Sequence[str]  # all that there may be, with the last to go at the end
    is_under_way: Callable[[Any], bool]
    keys: Source
    entries: Source
    dead_key: str
    kept: Source
    seen: Source
    timers: Source
    history: Source
    records: Source
    digest_of: Callable[[str], bytes]  # from what `seen` has


def live_nodes(transaction: Transaction) -> list[OldNode]:
    sql = "SELECT name, until FROM nodes WHERE until > %(now)s"
    return [OldNode(*row) for row in transaction.ask(sql).rows]


class Mover:
    """Any number of them can work on one store, as each step deletes what it has moved."""

    def __init__(self, old: OldTables, load_timers: LoadTimers) -> None:
        self._old = old
        self._load_timers = load_timers
        self._after: Row | None = None  # so that no step passes over dead rows
        dead = (
            "ref, queue, key, priority, set_at, due_at, died_at, attempts, error, body AS content"
        )
        spots = "id, type, owner, epoch, write, offer, note, cursor, wake_at, state AS content"
        self._to_do: list[tuple[Source, Callable[[Transaction, list[Row]], None]]] = [
            _copy("paused", "queue, tenant", "queue, tenant", "paused_tenants"),
            (Source("queues", "queue", "queue, settings::text AS content"), _move_settings),
            (Source("buckets", "queue, tenant", f"{_BUCKET}, '' AS content"), _move_buckets),
            (old.keys, _move_keys),
            (old.entries, _move_queued),
            (Source("dead", old.dead_key, dead), _move_dead),
            (old.kept, _move_kept),
            (old.seen, self._move_seen),
            (old.history, _inserting("queue_history", _HISTORY)),
            (old.records, _move_records),
            _copy("spaces", "space", "space, holder, until, version", "record_spaces"),
            _copy("receipts", "sender", "sender, number, until", "sender_receipts"),
            _copy("holdings", "owner, type", "owner, type, spots", "spot_counts"),
            (Source("spots", "id", spots), _inserting("spot_records", spots.partition(" AS")[0])),
            (
                Source("letters", "spot, number", "spot, number, body AS content"),
                _inserting("spot_mail", "spot, number, body"),
            ),
            (old.timers, self._move_timers),
        ]

    def step(self, transaction: Transaction) -> bool:
        """Returns whether there is more to do. Make a new `Mover` after one that has failed."""
        transaction.lock("upgrading")
        if not self._old.is_under_way(transaction):
            return False
        while self._to_do:
            source, move = self._to_do[0]
            if rows := self._take(transaction, source):
                move(transaction, rows)
                return True
            self._to_do, self._after = self._to_do[1:], None
        for name in self._old.names:
            transaction.ask(f"DROP TABLE IF EXISTS old_{name}")
        return False

    def _take(self, transaction: Transaction, source: Source) -> list[Row]:
        key, width = source.key, source.key.count(",") + 1

        def compared(sign: str, name: str, row: Row | None) -> tuple[str, dict[str, Any]]:
            values = {f"{name}{n}": value for n, value in enumerate(row or ())}
            marks = ", ".join(f"%({each})s" for each in values)
            return f"({key}) {sign} ({marks})" if row else "true", values

        beyond, start = compared(">", "after", self._after)
        named = ", ".join(f"{column} AS key_{n}" for n, column in enumerate(key.split(", ")))
        table = f"old_{source.table}"
        sql = f"SELECT {named}, {source.columns} FROM {table} {source.joins} WHERE {beyond}"
        rows = transaction.ask_step(f"{sql} ORDER BY {key} LIMIT {ROWS_A_STEP}", _SIZED, **start)
        if rows:
            self._after = [
                to_bytes(value) if column.endswith("digest") else value
                for column, value in zip(key.split(", "), rows[-1], strict=False)
            ]
            up_to, end = compared("<=", "last", self._after)
            transaction.ask(f"DELETE FROM {table} WHERE {beyond} AND {up_to}", **start, **end)
        return [row[width:] for row in rows]

    def _move_seen(self, transaction: Transaction, rows: list[Row]) -> None:
        seen = [{"digest": self._old.digest_of(id), "until": until} for id, until, _ in rows]
        transaction.insert("seen_ids", seen)

    def _move_timers(self, transaction: Transaction, rows: list[Row]) -> None:
        timers = map(StoredTimer._make, rows)
        self._load_timers(
            transaction, [it._replace(content=with_plain_headers(it.content)) for it in timers]
        )


def _names(columns: str) -> list[str]:
    return [name.strip() for name in columns.split(",")]


def _inserting(table: str, columns: str) -> Callable[[Transaction, list[Row]], None]:
    def move(transaction: Transaction, rows: list[Row]) -> None:
        named = [dict(zip(_names(columns), row, strict=False)) for row in rows]
        for row in named:
            row.update({name: to_bytes(row[name]) for name in row.keys() & {"state", "body"}})
        transaction.insert(table, named)

    return move


def _copy(
    table: str, key: str, columns: str, to: str
) -> tuple[Source, Callable[[Transaction, list[Row]], None]]:
    return Source(table, key, f"{columns}, '' AS content"), _inserting(to, columns)


def _move_settings(transaction: Transaction, rows: list[Row]) -> None:
    for queue, stored in rows:
        save_settings(transaction, queue, load_settings(stored))


def _move_buckets(transaction: Transaction, rows: list[Row]) -> None:
    """A rate had tokens. Those that a bucket lacks count as started at its last use."""
    settings = {queue: ask_settings(transaction, queue) for queue in {row[0] for row in rows}}
    starts: list[dict[str, Any]] = []
    for queue, tenant, tokens, at, until, _ in rows:
        if (rate := settings[queue]().limits_of(tenant).rate) and rate.tasks > tokens:
            recent = json.dumps([[at, rate.tasks - int(tokens)]])
            starts.append({"queue": queue, "tenant": tenant, "recent": recent, "until": until})
    transaction.insert("rate_starts", starts)


def _move_keys(transaction: Transaction, rows: list[Row]) -> None:
    """Each row has `_KEY`, and then the first task if it lies there, as `_move_queued` takes it."""
    sorted_queues = set(transaction.ask("SELECT queue FROM queue_settings WHERE sorts").column)
    keys = [dict(zip(_names(_KEY), row, strict=False)) for row in rows]
    for key in keys:
        tenant = tenant_of(key["key"]) if key["queue"] in sorted_queues else None
        key.update(tenant=tenant, has_priorities=True, node="")
    transaction.insert("task_keys", keys)
    for queue in sorted_queues:
        mark_stale(transaction, queue, (key["tenant"] for key in keys if key["queue"] == queue))
    firsts = ((*row[:2], *row[len(_names(_KEY)) :]) for row in rows)
    _move_queued(transaction, [(*row, *[None] * 5) for row in firsts if row[2] is not None])


def _move_queued(transaction: Transaction, rows: list[Row]) -> None:
    records: list[TaskRecord] = []
    for queue, key, position, priority, set_at, due_at, body, _, *noted in rows:
        (id, content), (ended, untried, error, progress) = (
            id_and_content(body, f"{position:x}-0"),
            noted,
        )
        history = () if error is None else (failed_attempt(error, set_at),)
        notes = Notes(history, progress, None, 0 if untried else None, bool(ended))
        id = f"{id}-ended" if ended else id  # which leaves its id to the task that was kept
        records.append(TaskRecord(queue, key, id, priority, set_at, due_at, content, notes))
    unique = _with_unique_ids(transaction, records, [row[2] for row in rows])
    queued = [
        {name: getattr(record, name) for name in TaskRecord._fields[:6]}
        | {"content": to_bytes(record.content), "notes": record.notes.dump()}
        | {"position": row[2], "repeats": row[7]}
        for record, row in zip(unique, rows, strict=True)
    ]
    transaction.insert("queued_tasks", queued)


def _move_dead(transaction: Transaction, rows: list[Row]) -> None:
    records: list[TaskRecord] = []
    for ref, queue, key, priority, set_at, due_at, died_at, attempts, error, body in rows:
        (id, content), notes = (
            id_and_content(body, f"damaged-{ref}-0"),
            Notes((failed_attempt(error, died_at),)),
        )
        record = TaskRecord(queue, key, id, priority, set_at, due_at, content, notes)
        records.append(record._replace(state=State.DEAD, attempts=attempts, ended_at=died_at))
    add_ended(transaction, _with_unique_ids(transaction, records, [row[0] for row in rows]))


def _move_kept(transaction: Transaction, rows: list[Row]) -> None:
    spans = {queue: ask_settings(transaction, queue) for queue in {row[0] for row in rows}}
    records: list[TaskRecord] = []
    for queue, key, until, state, priority, set_at, due_at, attempts, *texts in rows:
        progress, result, body = texts
        (id, content), notes = id_and_content(body, f"{until:x}-0"), Notes((), progress, result)
        ending = (State(state), attempts, max(until - spans[queue]().keep_done, due_at), until)
        records.append(
            TaskRecord(queue, key, id, priority, set_at, due_at, content, notes, *ending)
        )
    add_ended(transaction, _with_unique_ids(transaction, records, [row[2] for row in rows]))


def _move_records(transaction: Transaction, rows: list[Row]) -> None:
    transaction.insert("named_records", [record_row(*row) for row in rows])


def _with_unique_ids(
    transaction: Transaction, records: Sequence[TaskRecord], numbers: Sequence[int]
) -> list[TaskRecord]:
    """A key could hold an id twice. The first to be moved keeps it."""
    taken: set[tuple[str, ...]] = set()
    unique: list[TaskRecord] = []
    for record, number, is_known in zip(
        records, numbers, known_ids(transaction, records), strict=True
    ):
        if is_known or record[:3] in taken:
            record = record._replace(id=f"{record.id}-{number:x}")
        taken.add(record[:3])
        unique.append(record)
    return unique
