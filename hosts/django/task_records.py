"""A call of a `django.tasks` task as it is stored, and the `TaskResult` that is made of it."""

from __future__ import annotations  # Django's Task is generic only in its stubs

import re
import traceback
from datetime import datetime
from typing import Any, NamedTuple, Self

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

from ...messages import InvalidValue
from ...messages.instants import from_us, to_us
from ...stores.migrations.contents import split_django_runs
from . import task_values

_PLAIN, _PACKED = 1, 2  # the formats. The second has its values as `task_values` packs them.


_MOST_RUNS = 20  # that are told of
_TRACEBACK_LENGTH = 4000


def is_result_id(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch("[0-9a-f]{32}", text))


def result_id(key: str, task_id: str) -> str:
    """A task that was stored in format 2 or before has it as its key."""
    return key if is_result_id(key) and not is_result_id(task_id) else task_id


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

    @classmethod
    def of_schedule(cls, task: Task[..., Any]) -> Self:
        """It has no time of its own."""
        return cls(task.module_path, [], {}, task.queue_name, int(task.priority), 0, None)

    def dump(self) -> dict[str, Any]:
        if not task_values.needs_packing([self.args, self.kwargs]):
            return {"format": _PLAIN, **self._asdict()}
        args, kwargs = task_values.pack([self.args, self.kwargs])
        return {"format": _PACKED, **self._asdict(), "args": args, "kwargs": kwargs}

    @classmethod
    def load(cls, payload: Any) -> Self:
        """Raises `InvalidValue`."""
        try:
            if payload["format"] in (_PLAIN, _PACKED):
                call = cls._make(payload[name] for name in cls._fields)
                if payload["format"] == _PLAIN:
                    return call
                args, kwargs = task_values.unpack([call.args, call.kwargs])
                return call._replace(args=args, kwargs=kwargs)
        except (TypeError, LookupError, ValueError):
            raise InvalidValue("its payload is no call of a task") from None
        raise InvalidValue(
            f"it has format {payload['format']!r}, and this Tickwright reads {_PACKED}: upgrade it"
        )


class Run(NamedTuple):
    """One start of a task."""

    worker: str
    started_at: int
    ended_at: int | None = None
    error: str | None = None  # the path of its class
    traceback: str = ""
    left_out: int = 0  # so many runs before it are no longer told of
    cuts: int = 0  # so many runs, up to this one, have lost their connection


class Runs(NamedTuple):
    """Those so far are a task's progress, and in the end a part of its result."""

    all: tuple[Run, ...] = ()

    @classmethod
    def load(cls, stored: Any) -> Self:
        return cls(tuple(Run(*each) for each in stored or ()))

    @property
    def starts(self) -> int:
        return sum(1 + run.left_out for run in self.all)

    @property
    def cuts(self) -> int:
        return self.all[-1].cuts if self.all else 0

    def plus(self, run: Run) -> Runs:
        """The first and the latest are kept."""
        runs = [*self.all, run._replace(cuts=self.cuts)]
        if len(runs) > _MOST_RUNS:
            runs[1:3] = [runs[2]._replace(left_out=runs[1].left_out + 1)]
        return Runs(tuple(runs))

    def ended(self, at: int, error: BaseException | None = None, *, was_cut: bool = False) -> Runs:
        last = self.all[-1]._replace(ended_at=at, cuts=self.cuts + was_cut)
        if error is not None:
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            last = last._replace(error=path, traceback="".join(traceback.format_exception(error)))
        return Runs((*self.all[:-1], last))

    def dump(self) -> list[Run]:
        """Within the size of a task's progress: only the latest keep their tracebacks."""
        bare = [run._replace(traceback="") for run in self.all[:-2]]
        return bare + [
            r._replace(traceback=r.traceback[-_TRACEBACK_LENGTH:]) for r in self.all[-2:]
        ]


def runs_of_dead(
    progress: Any, error: str, its_traceback: str | None, died_at: int
) -> tuple[Runs, bool]:
    """And whether the task has raised that error, rather than crashed or taken too long."""
    shown = its_traceback or ""
    if progress is None:
        shown, progress = split_django_runs(shown)
    *earlier, last = Runs.load(progress).all or [Run("", died_at)]
    if last.error:
        return Runs((*earlier, last._replace(traceback=shown or last.traceback))), True
    kind = "TimeoutError" if error.startswith("TimeoutError") else "RuntimeError"
    last = last._replace(ended_at=died_at, error=f"builtins.{kind}", traceback=shown or error)
    return Runs((*earlier, last)), False


def dump_outcome(runs: Runs, value: Any) -> dict[str, Any]:
    if task_values.needs_packing(value):
        return {"packed": task_values.pack(value), "runs": runs.dump()}
    return {"value": value, "runs": runs.dump()}


def load_outcome(stored: Any) -> tuple[Runs, Any]:
    if stored is None:  # it was acknowledged by hand
        return Runs(), None
    value = task_values.unpack(stored["packed"]) if "packed" in stored else stored["value"]
    return Runs.load(stored["runs"]), value


def task_result(
    task: Task[..., Any],
    id: str,
    call: Call,
    status: TaskResultStatus,
    its_runs: Runs,
    value: Any = None,
) -> TaskResult[..., Any]:
    runs = its_runs.all
    has_ended = status in (TaskResultStatus.SUCCESSFUL, TaskResultStatus.FAILED)
    result: TaskResult[..., Any] = TaskResult(
        task=task,
        id=id,
        status=status,
        enqueued_at=project_time(call.enqueued_at or (runs[0].started_at if runs else None)),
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
        worker_ids=[worker for run in runs for worker in [*[""] * run.left_out, run.worker]],
    )
    object.__setattr__(result, "_return_value", value)  # as Django's own backends do
    return result
