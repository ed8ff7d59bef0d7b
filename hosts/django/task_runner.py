"""The handler that runs the tasks of `django.tasks`, and sends their signals."""

from __future__ import annotations  # Django's Task is generic only in its stubs

import traceback
from typing import Any

from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils.json import normalize_json

from ...actors.system import ActorSystem
from ...messages import Batch, GiveUp, InvalidValue, RetryAfter, StoreError, checks
from . import task_registry
from .task_records import Call, Run, as_note, dump_runs, load_runs, task_result

# A task that this node doesn't know may be of a deploy that is under way.
_UNKNOWN_WAITS, _UNKNOWN_DIES_AFTER = 5.0, 600.0


class TaskRunner:
    def __init__(
        self, system: ActorSystem, sender: type, alias: str, attempts: int, keep: checks.Duration
    ) -> None:
        self._system = system
        self._sender = sender
        self._alias = alias
        self._attempts = attempts
        self._keep = keep
        self._is_configured = False

    def __call__(self, batch: Batch) -> None:
        """Each call has a key of its own, which is its id."""
        self._configure(batch.queue)
        try:
            call = Call.load(batch[0].payload)
        except InvalidValue as error:
            raise GiveUp(str(error)) from None
        if task := task_registry.task_of(call, self._alias):
            return self._run(batch, task, call)
        if (self._now() - batch[0].due_at_unix_us) / 1e6 < _UNKNOWN_DIES_AFTER:
            raise RetryAfter(_UNKNOWN_WAITS)
        raise GiveUp(f"the project defines no task {call.task!r}")

    def _configure(self, queue: str) -> None:
        """Here rather than at the start, so that a node can start while the store is down."""
        if not self._is_configured:
            try:
                self._system.backlog.configure(queue, keep_done=self._keep)
            except StoreError as error:
                raise RetryAfter(1) from error
            self._is_configured = True

    def _run(self, batch: Batch, task: Task[..., Any], call: Call) -> None:
        stored, earlier = batch[0], load_runs(batch[0].progress)
        run = Run(self._system.node, self._now())

        def result(status: TaskResultStatus, value: Any = None) -> Any:
            return task_result(task, batch.key, call, status, [*earlier, run], value)

        batch.progress(stored, dump_runs([*earlier, run]))
        running = result(TaskResultStatus.RUNNING)
        task_started.send(self._sender, task_result=running)
        context = [TaskContext(task_result=running)] if task.takes_context else []
        try:
            value = normalize_json(task.call(*context, *call.args, **call.kwargs))
            run = run._replace(ended_at=self._now())
            outcome = {"value": value, "runs": dump_runs([*earlier, run])}
            batch.done(stored, result=outcome)
        except BaseException as error:
            if isinstance(error, RetryAfter) or _is_exiting(error):
                batch.progress(stored, dump_runs(earlier))
                raise error if isinstance(error, RetryAfter) else RetryAfter(1) from None
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            run = Run(
                run.worker,
                run.started_at,
                self._now(),
                path,
                "".join(traceback.format_exception(error)),
            )
            batch.progress(stored, dump_runs([*earlier, run]))
            if batch.attempt >= self._attempts or isinstance(error, GiveUp):
                task_finished.send_robust(self._sender, task_result=result(TaskResultStatus.FAILED))
                error.add_note(as_note([*earlier, run]))
            raise
        done = result(TaskResultStatus.SUCCESSFUL, value)
        task_finished.send_robust(self._sender, task_result=done)

    def _now(self) -> int:
        return self._system.clock.time_ns() // 1000


def _is_exiting(error: BaseException) -> bool:
    """An async task needs a new thread, which Python refuses once the main one has ended."""
    return type(error) is RuntimeError and "interpreter shutdown" in str(error)
