"""A task's record as a line of an export, and back."""

from typing import Any

from ....messages import checks
from ....messages.instants import from_us
from ....stores.contract import text
from ....stores.contract.calls import terms_in_task
from ....stores.contract.notes import MOST_ATTEMPTS, Attempt, Notes, with_typed_waits
from ....stores.contract.tasks import State, TaskRecord
from ....stores.migrations.contents import id_and_content
from ..values.arguments import checked_priority
from ..values.stored_tasks import task_content, task_of
from .line_fields import Line, LineFields, call_fields

STATES = {
    "entry": State.WAITING,
    "dead": State.DEAD,
    "done": State.DONE,
    "cancelled": State.CANCELLED,
}


_OF_A_WORKFLOW = ("has_journal", "waits_for", "signals", "missing")


def line_of_task(record: TaskRecord) -> Line:
    (tenant, key), notes = text.split_key(record.key), record.notes
    kind = record.state.value if record.state.has_ended else "entry"
    line: Line = {"type": kind, "queue": text.unescape(record.queue), "tenant": tenant, "key": key}
    line |= {"id": text.unescape(record.id), "priority": record.priority}
    line |= _times(set_at=record.set_at, due_at=record.due_at, kept_until=record.kept_until)
    line |= _times(**{_end_field(record.state): record.ended_at})
    history = [
        each._asdict() | _times(started_at=each.started_at, ended_at=each.ended_at)
        for each in notes.history
    ]
    learnt = {"attempts": record.attempts, "history": history, "holds_key": notes.holds_key}
    learnt |= {name: getattr(notes, name) for name in _OF_A_WORKFLOW}
    line |= {name: value for name, value in learnt.items() if value}
    for name, stored in (("progress", notes.progress), ("result", notes.result)):
        value = stored and text.load_or_bytes(stored)
        line |= {name: stored if isinstance(value, bytes) else value} if stored else {}
    try:
        task = task_of(record.id, 0, 0, record.content)
    except ValueError:
        return line | {"damaged": record.content}
    line |= {"headers": task.headers} if task.headers else {}
    line |= call_fields(record.content, terms_in_task(record.content))
    return line | {"kind": task.kind, "seq": task.seq, "payload": task.payload}


def task_of_line(state: State, fields: LineFields, new_id: str) -> TaskRecord:
    """It gets the `new_id` if it has none."""
    where = (fields.name("queue"), fields.key())
    priority, due_at = checked_priority(fields.take("priority", 0)), fields.instant("due_at")
    id, content = _id_and_content(fields, new_id)
    record = TaskRecord(*where, id, priority, fields.instant("set_at", due_at), due_at, content)
    ended_at = fields.instant(_end_field(state)) if state.has_ended else None
    is_kept = state in (State.DONE, State.CANCELLED)
    return record._replace(
        notes=_notes_of(fields, state, ended_at or 0),
        state=state,
        attempts=checks.whole("attempts", fields.take("attempts", 0), 0, 10**9),
        ended_at=ended_at,
        kept_until=fields.instant("kept_until") if is_kept else None,
    )


def _end_field(state: State) -> str:
    return "died_at" if state is State.DEAD else "ended_at"


def _times(**times: int | None) -> Line:
    return {name: from_us(at).isoformat() for name, at in times.items() if at is not None}


def _id_and_content(fields: LineFields, new_id: str) -> tuple[str, str]:
    if "damaged" in fields and "id" not in fields:  # as in an export of format 1 or 2
        return new_id, id_and_content(fields.text("damaged"), new_id)[1]
    id = fields.name("id", "") or new_id
    if "damaged" in fields:
        return id, fields.text("damaged")
    seq = fields.take("seq", None)
    seq = None if seq is None else checks.whole("seq", seq, -(2**63), 2**64)
    return id, task_content(fields.name("kind", ""), seq, fields.content())


def _notes_of(fields: LineFields, state: State, ended_at: int) -> Notes:
    given = list(checks.several("history", fields.take("history", ())))[-MOST_ATTEMPTS:]
    history = [_attempt_of(LineFields(each, "an attempt")) for each in given]
    is_dead = state is State.DEAD
    if is_dead and not history:  # its error alone will do
        error = checks.instance("error", fields.take("error"), str)
        history = [Attempt("", ended_at, ended_at, error, _words(fields, "traceback"))]
    progress, result = (
        text.dump_named(name, fields.take(name)) if name in fields else None
        for name in ("progress", "result")
    )
    holds_key = is_dead and checks.instance("holds_key", fields.take("holds_key", False), bool)
    notes = Notes(tuple(history), progress, result, holds_key=holds_key)
    of_a_workflow = {name: fields.take(name) for name in _OF_A_WORKFLOW if name in fields}
    return with_typed_waits(notes._replace(**of_a_workflow))


def _attempt_of(fields: LineFields) -> Attempt:
    times = fields.instant("started_at"), fields.instant("ended_at")
    failure = _words(fields, "error"), _words(fields, "traceback")
    attempt = Attempt(_words(fields, "node") or "", *times, *failure)
    fields.check_all_taken()
    return attempt


def _words(fields: LineFields, name: str) -> str | None:
    value: Any = fields.take(name, None)
    return None if value is None else checks.instance(name, value, str)
