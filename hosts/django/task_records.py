"""A call of a `django.tasks` task as it is stored, and the `TaskResult` that is made of it."""

from __future__ import annotations  # Django's Task is generic only in its stubs

import json
from datetime import datetime
from typing import Any, NamedTuple, Self

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

from ...messages import InvalidValue
from ...messages.instants import from_us, to_us

FORMAT = 1

_MOST_RUNS = 20  # that are told of
_TRACEBACK_LENGTH = 4000
_RUNS_NOTE = "Runs: "


def stored_time(instant: datetime) -> int:
    return to_us(instant if timezone.is_aware(instant) else timezone.make_aware(instant))


def project_time(stored: int | None) -> datetime | None:
    if stored is None:
        return None
    return from_us(stored) if settings.USE_TZ else timezone.make_naive(from_us(stored))


class Call(NamedTuple):
    """A task's payload. Its times are in microseconds."""

    task: str
    args: list[Any]
    kwargs: dict[str, Any]
    queue_name: str
    priority: int
    enqueued_at: int
    run_after: int | None

    def dump(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._asdict()}

    @classmethod
    def load(cls, payload: Any) -> Self:
        """Raises `InvalidValue`."""
        try:
            if payload["format"] == FORMAT:
                return cls._make(payload[name] for name in cls._fields)
        except (TypeError, LookupError):
            raise InvalidValue("its payload is no call of a task") from None
        raise InvalidValue(
            f"it has format {payload['format']!r}, and this Tickwright reads {FORMAT}: upgrade it"
        )


class Run(NamedTuple):
    """One attempt. The runs so far are a task's progress, and in the end a part of its result."""

    worker: str
    started_at: int
    ended_at: int | None = None
    error: str | None = None  # the path of its class
    traceback: str = ""


def load_runs(stored: Any) -> list[Run]:
    return [Run(*each) for each in stored or ()]


def dump_runs(runs: list[Run]) -> list[Run]:
    """Within the size of a task's progress: only the latest keep their tracebacks."""
    kept = runs[:1] + runs[1:][1 - _MOST_RUNS :]
    return [
        run._replace(traceback=run.traceback[-_TRACEBACK_LENGTH:] if run in kept[-2:] else "")
        for run in kept
    ]


def as_note(runs: list[Run]) -> str:
    """A dead letter keeps no progress. So its runs become the last line of its traceback."""
    return _RUNS_NOTE + json.dumps([run[:4] for run in dump_runs(runs)])


def runs_of_dead(error: str, traceback: str, died_at: int) -> list[Run]:
    before, _, note = traceback.rstrip().rpartition(f"\n{_RUNS_NOTE}")
    if not before:  # it has killed its process, or taken too long
        return [Run("", died_at, died_at, "builtins.RuntimeError", traceback or error)]
    *earlier, last = load_runs(json.loads(note))
    return [*earlier, last._replace(traceback=before)]


def task_result(
    task: Task[..., Any],
    id: str,
    call: Call,
    status: TaskResultStatus,
    runs: list[Run],
    value: Any = None,
) -> TaskResult[..., Any]:
    has_ended = status in (TaskResultStatus.SUCCESSFUL, TaskResultStatus.FAILED)
    result: TaskResult[..., Any] = TaskResult(
        task=task,
        id=id,
        status=status,
        enqueued_at=project_time(call.enqueued_at),
        started_at=project_time(runs[0].started_at) if runs else None,
        last_attempted_at=project_time(runs[-1].started_at) if runs else None,
        finished_at=project_time(runs[-1].ended_at) if runs and has_ended else None,
        args=call.args,
        kwargs=call.kwargs,
        backend=task.backend,
        errors=[
            TaskError(exception_class_path=run.error, traceback=run.traceback)
            for run in runs
            if run.error
        ],
        worker_ids=[run.worker for run in runs],
    )
    object.__setattr__(result, "_return_value", value)  # as Django's own backends do
    return result
