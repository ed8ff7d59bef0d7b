"""A task's content as it is stored, and the public values that are made of its record."""

from typing import Any

import attrs

from ....messages import DeadTask, Task, TaskAttempt, TaskInfo
from ....messages.instants import from_us
from ....stores.contract import text
from ....stores.contract.calls import CallTerms, load_terms, terms_in, terms_in_task
from ....stores.contract.notes import Attempt
from ....stores.contract.tasks import State, TaskRecord
from .addresses import Address

_NO_FAILURE = Attempt("", 0, 0)


def task_content(kind: str, seq: int | None, content: str) -> str:
    """From a stored kind, and what `text.content_of` has given."""
    return f"{kind}\t{'' if seq is None else seq}\t{content}"


def task_of(id: str, set_at: int, due_at: int, content: str, progress: str | None = None) -> Task:
    """Raises `ValueError` if it is damaged."""
    kind, seq, payload = content.split("\t", 2)
    if kind[:1] == "\n":
        raise ValueError("its record is damaged")
    if not (progress or "\t" in payload or "\\" in id or "\\" in kind):  # which drains feel
        return Task(id, kind, text.load(payload), int(seq) if seq else None, set_at, due_at)
    value, headers = text.load_content(payload)
    terms = terms_in(payload)
    return Task(
        text.unescape(id),
        load_terms(terms).function if terms else text.unescape(kind),
        value,
        int(seq) if seq else None,
        set_at,
        due_at,
        headers=headers,
        progress=progress and text.load(progress),
    )


def terms_of(record: TaskRecord) -> CallTerms | None:
    """None unless it is a function task, and whole."""
    try:
        return load_terms(stored) if (stored := terms_in_task(record.content)) else None
    except ValueError:
        return None


def keep_of(record: TaskRecord) -> int:
    return terms.keep if (terms := terms_of(record)) else 0


def last_failure(record: TaskRecord) -> Attempt:
    """The attempt that it waits after, or has died of. Its error is None for any other task."""
    has_failed = record.state is State.DEAD or (not record.state.has_ended and record.attempts)
    return record.notes.history[-1] if has_failed and record.notes.history else _NO_FAILURE


def dead_task(record: TaskRecord) -> DeadTask:
    failure = last_failure(record)
    return DeadTask(
        **_common_fields(record),
        error=failure.error or "",
        died_at=from_us(record.ended_at or 0),
        traceback=failure.traceback,
    )


def task_info(record: TaskRecord) -> TaskInfo:
    failure, result = last_failure(record), record.notes.result
    return TaskInfo(
        **_common_fields(record),
        state=record.state.value,
        priority=record.priority,
        error=failure.error,
        traceback=failure.traceback,
        ref_id=str(Address.of(*record[:3], None)) if terms_of(record) else None,
        result=result and text.load_or_bytes(result),
        history=tuple(
            TaskAttempt(node, from_us(started_at), from_us(ended_at), *its_failure)
            for node, started_at, ended_at, *its_failure in record.notes.history
        ),
    )


def _common_fields(record: TaskRecord) -> dict[str, Any]:
    """Damaged content becomes the payload."""
    times, progress = (record.set_at, record.due_at), record.notes.progress
    try:
        task = task_of(record.id, *times, record.content)
    except ValueError:
        task = Task(text.unescape(record.id), "", text.to_bytes(record.content), None, *times)
    tenant, key = text.split_key(record.key)
    return attrs.asdict(task, recurse=False) | {
        "queue": text.unescape(record.queue),
        "tenant": tenant,
        "key": key,
        "attempts": record.attempts,
        "progress": progress and text.load_or_bytes(progress),
    }
