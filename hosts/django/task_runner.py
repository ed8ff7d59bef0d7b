"""The handler that runs the tasks of `django.tasks`, and sends their signals."""

# pyright: reportPrivateUsage=false

from __future__ import annotations  # Django's Task is generic only in its stubs

import asyncio
import logging
from typing import Any

import attrs
from django.db import connections
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils.json import normalize_json

from ...actors.client.backlog import batches
from ...actors.runtime.mail.events import in_words
from ...actors.system import ActorSystem
from ...messages import Batch, GiveUp, InvalidValue, RetryAfter, StoreError, TaskDead, checks
from . import task_calls, task_registry
from .connections import got_no_connection, lost_its_connection
from .task_records import Call, Run, Runs, dump_outcome, runs_of_dead, task_result

log = logging.getLogger("tickwright")

_UNFIT_WAITS = 5.0  # seconds, for a node that can run it
_MOST_CUTS = 5  # of one task's connection, after which the task is taken to be the cause
_STARTS_TO_TELL_OF = 3


@attrs.define
class TaskRunner:
    """Each call has a key of its own, which is its id."""

    system: ActorSystem
    sender: type
    alias: str
    queue: str
    attempts: int
    keep: checks.Duration
    _is_configured: bool = attrs.field(default=False, init=False)

    def __call__(self, batch: Batch) -> None:
        self._configure()
        try:
            call = Call.load(batch[0].payload)
        except InvalidValue as error:
            raise GiveUp(str(error)) from None
        if (task := task_registry.task_of(call, self.alias)) is None:
            raise self.unfit(batch, call, "this node has no such task")
        if why := task_calls.misfit(task, call):
            raise self.unfit(batch, call, why)
        _Attempt(self, batch, task, call).run()

    def on_death(self, event: TaskDead) -> None:
        """Signals the end of a task that could not do so itself: it took too long, or crashed."""
        if event.queue != self.queue:
            return
        try:
            for dead in self.system.backlog.dead(event.queue, event.key, tenant=event.tenant)[-1:]:
                runs, was_signalled = runs_of_dead(
                    dead.progress, dead.error, dead.traceback, self.now()
                )
                call = Call.load(dead.payload)
                if not was_signalled and (task := task_registry.task_of(call, self.alias)):
                    failed = task_result(task, dead.key, call, TaskResultStatus.FAILED, runs)
                    task_finished.send_robust(self.sender, task_result=failed)
        except InvalidValue:  # it is no call of a task, as its dead letter says
            pass
        finally:
            for connection in connections.all(initialized_only=True):
                if not connection.allow_thread_sharing:
                    connection.close()

    def unfit(self, batch: Batch, call: Call, why: str) -> RetryAfter:
        """It may be of a deploy that is under way, or rolled back."""
        self.give_notice(batch, f"task {call.task[:200]!r} waits for a node that can run it: {why}")
        return RetryAfter(_UNFIT_WAITS)

    def give_notice(self, batch: Batch, text: str, seconds: float = 0) -> None:
        self.system._notices.give(text, seconds=seconds, **_fields_of(batch))

    def now(self) -> int:
        return self.system.clock.time_ns() // 1000

    def _configure(self) -> None:
        """Here rather than at the start, so that a node can start while the store is down."""
        if not self._is_configured:
            try:
                self.system.backlog.configure(self.queue, keep_done=self.keep)
            except StoreError as error:
                raise RetryAfter(1) from error
            self._is_configured = True


def _fields_of(batch: Batch) -> dict[str, Any]:
    whose = {"queue": batch.queue, "tenant": batch.tenant, "key": batch.key}
    return whose | {"task_id": batch[0].id, "attempt": batch.attempt}


class _Attempt:
    def __init__(self, runner: TaskRunner, batch: Batch, task: Task[..., Any], call: Call) -> None:
        self._runner, self._batch, self._task, self._call = runner, batch, task, call
        self._held = batches.held(batch)
        self._earlier = Runs.load(batch[0].progress)
        self._runs = self._earlier.plus(Run(runner.system.node, runner.now()))

    def run(self) -> None:
        runner, task, call = self._runner, self._task, self._call
        self._tell_of_restarts()
        self._note(self._runs)
        running = self._result(TaskResultStatus.RUNNING)
        context = [TaskContext(task_result=running)] if task.takes_context else []
        try:
            task_started.send(runner.sender, task_result=running)
            value = task_calls.call_task(task, self._held, [*context, *call.args], call.kwargs)
        except BaseException as error:
            self._handle(error)
            raise
        if not self._held.timed_out:
            self._finish(value)

    def _finish(self, returned: object) -> None:
        """Its work is done, so it must not run again, whatever becomes of its result."""
        batch, now = self._batch, self._runner.now()
        try:
            value, self._runs = normalize_json(returned), self._runs.ended(now)
            batch.done(batch[0], result=dump_outcome(self._runs, value))
        except (TypeError, ValueError, RecursionError) as error:
            self._runs = self._runs.ended(now, error)
            batch.done(batch[0], result=dump_outcome(self._runs, None))
            words = "task %r has run, and its result can't be stored: %s"
            log.error(words, self._call.task, in_words(error), extra=_fields_of(batch))
            self._signal_end(TaskResultStatus.FAILED)
        else:
            self._signal_end(TaskResultStatus.SUCCESSFUL, value)

    def _handle(self, error: BaseException) -> None:
        """Raises `RetryAfter` if the task is not to blame."""
        runner, batch = self._runner, self._batch
        is_cancelled = isinstance(error, asyncio.CancelledError) and batches.is_lost(batch)
        if self._held.timed_out or is_cancelled or got_no_connection(error):
            return
        if batches.put_off_by(error) is not None:
            return self._note(self._earlier)
        if why := task_calls.misfit_behind_decorator(self._task, self._call, error):
            self._note(self._earlier)
            raise runner.unfit(batch, self._call, why) from error
        was_cut = lost_its_connection(error) and self._runs.cuts < _MOST_CUTS
        self._runs = self._runs.ended(runner.now(), error, was_cut=was_cut)
        self._note(self._runs)
        if was_cut:
            words = "task %r has lost its connection, and runs again"
            log.warning(words, self._call.task, extra=_fields_of(batch))
            raise RetryAfter(1) from error
        if batch.attempt >= runner.attempts or batches.gives_up(error):
            self._signal_end(TaskResultStatus.FAILED)

    def _tell_of_restarts(self) -> None:
        """Those that have spent no attempt, and lost no connection, were cut short by a stop."""
        starts = self._runs.starts - self._runs.cuts - (self._batch.attempt - 1)
        if starts >= _STARTS_TO_TELL_OF:
            took = (self._runs.all[-1].started_at - self._runs.all[-2].started_at) / 1e6
            self._runner.give_notice(
                self._batch,
                f"task {self._call.task!r} ({self._batch.key}) has started {starts} times, as its "
                "process stopped each time: raise STOP_TIMEOUT, leave out the server's "
                "--max-requests, or run its queue with `manage.py tickwright run`",
                seconds=min(took, 3600),
            )

    def _note(self, runs: Runs) -> None:
        self._batch.progress(self._batch[0], runs.dump())

    def _signal_end(self, status: TaskResultStatus, value: Any = None) -> None:
        task_finished.send_robust(self._runner.sender, task_result=self._result(status, value))

    def _result(self, status: TaskResultStatus, value: Any = None) -> Any:
        return task_result(self._task, self._batch.key, self._call, status, self._runs, value)
