"""What Django expects around each run of a task: its context, its signals and its result."""

# pyright: reportPrivateUsage=false

from __future__ import annotations  # Django's Task is generic only in its stubs

import asyncio
import importlib
import logging
from typing import Any

import attrs
from django.db import connections
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils.json import normalize_json

from ...actors.client.backlog import batches
from ...actors.client.calls.line import Misfit
from ...actors.client.calls.options import TaskOptions
from ...actors.runtime.mail.events import in_words
from ...actors.system import ActorSystem, Context
from ...actors.tasks.children import Children
from ...actors.tasks.pipes import Request
from ...actors.tasks.running import facts_of
from ...messages import Batch, GiveUp, InvalidValue, RetryAfter, TaskDead
from . import task_calls, task_registry, task_values
from .connections import got_no_connection, lost_its_connection
from .task_records import Call, Run, Runs, dump_outcome, result_id, runs_of_dead, task_result

log = logging.getLogger("tickwright")


_MOST_CUTS = 5  # of one task's connection, after which the task is taken to be the cause
_STARTS_TO_TELL_OF = 3


@attrs.define
class DjangoTask:
    """A `Runnable`."""

    context: Context
    sender: type
    alias: str
    options: TaskOptions
    is_async = is_brief = False

    def run(self, batch: Batch, children: Children) -> None:
        try:
            call = Call.load(batch[0].payload)
        except InvalidValue as error:
            raise GiveUp(str(error)) from None
        if (task := task_registry.task_of(call, self.alias)) is None:
            raise Misfit("this node has no such task")
        if why := task_calls.misfit(task, call):
            raise Misfit(why)
        _Attempt(self, batch, task, call).run(children)

    def now(self) -> int:
        return self.context.clock.time_ns() // 1000


def signal_death(system: ActorSystem, sender: type, alias: str, event: TaskDead) -> None:
    """For a task that could not do so itself: it took too long, or crashed."""
    try:
        for dead in system.backlog.dead(event.queue, event.key, tenant=event.tenant)[-1:]:
            now = system.clock.time_ns() // 1000
            runs, was_signalled = runs_of_dead(dead.progress, dead.error, dead.traceback, now)
            call, id = Call.load(dead.payload), result_id(dead.key, dead.id)
            if not was_signalled and (task := task_registry.task_of(call, alias)):
                failed = task_result(task, id, call, TaskResultStatus.FAILED, runs)
                task_finished.send_robust(sender, task_result=failed)
    except InvalidValue:  # it is no call of a task, as its dead letter says
        pass
    finally:
        for connection in connections.all(initialized_only=True):
            if not connection.allow_thread_sharing:
                connection.close()


def call_in_child(module: str, alias: str, id: str, payload: Any, runs: Any) -> Any:
    """The node has named the `module` from its own task. Returns the packed value, or None."""
    importlib.import_module(module)
    task = task_registry.task_of(call := Call.load(payload), alias)
    assert task is not None
    running = task_result(task, id, call, TaskResultStatus.RUNNING, Runs.load(runs))
    context = [TaskContext(task_result=running)] if task.takes_context else []
    returned = task.call(*context, *call.args, **call.kwargs)
    try:
        return task_values.pack(normalize_json(returned))
    except (TypeError, ValueError, RecursionError) as error:
        raise GiveUp(f"{call.task}: its result can't be stored: {in_words(error)}") from None


def _fields_of(batch: Batch) -> dict[str, Any]:
    whose = {"queue": batch.queue, "tenant": batch.tenant, "key": batch.key}
    return whose | batches.log_fields(batch)


class _Attempt:
    def __init__(self, runner: DjangoTask, batch: Batch, task: Task[..., Any], call: Call) -> None:
        self._runner, self._batch, self._task, self._call = runner, batch, task, call
        self._held = batches.held(batch)
        self._earlier = Runs.load(batch[0].progress)
        self._runs = self._earlier.plus(Run(runner.context.system.node, runner.now()))
        self._id = result_id(batch.key, batch[0].id)

    def run(self, children: Children) -> None:
        runner, task, call = self._runner, self._task, self._call
        self._tell_of_restarts()
        self._note(self._runs)
        running = self._result(TaskResultStatus.RUNNING)
        context = [TaskContext(task_result=running)] if task.takes_context else []
        try:
            task_started.send(runner.sender, task_result=running)
            if runner.options.process:
                value = task_values.unpack(children.run(self._batch, self._request()))
            else:
                value = task_calls.call_task(task, self._held, [*context, *call.args], call.kwargs)
        except BaseException as error:
            self._handle(error)
            raise
        if not self._held.timed_out:
            self._finish(value)

    def _request(self) -> Request:
        where = {"module": self._task.func.__module__, "alias": self._runner.alias, "id": self._id}
        what = {"payload": self._call.dump(), "runs": [*map(list, self._runs.dump())]}
        return Request.to_call(call_in_child, self._call.task, where | what, facts_of(self._batch))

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
        """Raises `RetryAfter` or `Misfit` if the task is not to blame."""
        runner, batch = self._runner, self._batch
        is_cancelled = isinstance(error, asyncio.CancelledError) and batches.is_lost(batch)
        if self._held.timed_out or is_cancelled or got_no_connection(error):
            return
        if batches.put_off_by(error) is not None:
            return self._note(self._earlier)
        if why := task_calls.misfit_behind_decorator(self._task, self._call, error):
            self._note(self._earlier)
            raise Misfit(why) from error
        was_cut = lost_its_connection(error) and self._runs.cuts < _MOST_CUTS
        self._runs = self._runs.ended(runner.now(), error, was_cut=was_cut)
        self._note(self._runs)
        if was_cut:
            words = "task %r has lost its connection, and runs again"
            log.warning(words, self._call.task, extra=_fields_of(batch))
            raise RetryAfter(1) from error
        is_retried = batches.is_retried(error, runner.options.retry_on) and not batches.gives_up(
            error
        )
        if batch.attempt >= runner.options.attempts or not is_retried:
            self._signal_end(TaskResultStatus.FAILED)

    def _tell_of_restarts(self) -> None:
        """Those that have spent no attempt, and lost no connection, were cut short by a stop."""
        starts = self._runs.starts - self._runs.cuts - (self._batch.attempt - 1)
        if starts >= _STARTS_TO_TELL_OF:
            took = (self._runs.all[-1].started_at - self._runs.all[-2].started_at) / 1e6
            self._runner.context.give_notice(
                f"task {self._call.task!r} ({self._id}) has started {starts} times, as its "
                "process stopped each time: raise STOP_TIMEOUT, leave out the server's "
                "--max-requests, or run its queue with `manage.py tickwright run`",
                seconds=min(took, 3600),
                **_fields_of(self._batch),
            )

    def _note(self, runs: Runs) -> None:
        self._batch.progress(self._batch[0], runs.dump())

    def _signal_end(self, status: TaskResultStatus, value: Any = None) -> None:
        task_finished.send_robust(self._runner.sender, task_result=self._result(status, value))

    def _result(self, status: TaskResultStatus, value: Any = None) -> Any:
        return task_result(self._task, self._id, self._call, status, self._runs, value)
