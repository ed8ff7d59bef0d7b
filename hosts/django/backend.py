"""The backend for `django.tasks`."""

# pyright: reportPrivateUsage=false

from __future__ import annotations  # Django's Task is generic only in its stubs

import json
import logging
import os
import re
from collections.abc import Iterator
from typing import Any, cast

import attrs
import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured("django.tasks needs Django 6. With Django 5.2, use outbox.publish")

from django.tasks import Task, TaskResult, TaskResultStatus, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils.json import normalize_json

from ...actors.system import ActorSystem, Context
from ...actors.worker.places import Places
from ...actors.worker.worker import BacklogWorker
from ...messages import TaskDead, TaskInfo, checks
from ...messages.instants import from_us, to_us
from . import task_calls, task_registry
from .project import current
from .settings import from_options
from .task_records import Call, Run, Runs, load_outcome, runs_of_dead, stored_time, task_result
from .task_runner import TaskRunner

log = logging.getLogger("tickwright")


@attrs.frozen(kw_only=True)
class _Options:
    concurrency: int = 8
    attempts: int = 1
    backoff: checks.Duration = 5.0
    lease: checks.Duration = 30.0
    timeout: checks.Duration | None = None
    keep_results: checks.Duration = 86400.0

    def __attrs_post_init__(self) -> None:
        checks.seconds("KEEP_RESULTS", self.keep_results, zero=True)
        self.worker("tasks", print)

    def worker(self, queue: str, handler: Any, places: Places | None = None) -> BacklogWorker:
        options = attrs.asdict(self, filter=lambda field, _: field.name != "keep_results")
        return _TaskWorker(queue, handler, batch=1, places=places, **options)


@attrs.define
class _TaskWorker(BacklogWorker):
    """The workers of one backend share its `CONCURRENCY`."""

    places: Places | None = attrs.field(default=None, kw_only=True)

    def _shared_places(self, context: Context) -> Places | None:
        return super()._shared_places(context) or self.places


@attrs.frozen
class _Found:
    payload: Any
    status: TaskResultStatus = TaskResultStatus.READY
    runs: Runs = attrs.Factory(Runs)
    value: Any = None


class Backend(BaseTaskBackend):
    """Runs `django.tasks` on the project's nodes. To enqueue is a part of the open transaction.

    Django makes it from the `alias` and the `params` of an entry in `TASKS`.
    """

    supports_defer = supports_priority = supports_async_task = supports_get_result = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._options = from_options(_Options, f"the OPTIONS of TASKS[{alias!r}]", self.options)

    def validate_task(self, task: Task[..., Any]) -> None:
        """Django calls it as a `task` is defined, which is how a node comes to know that."""
        super().validate_task(task)
        task_registry.note(task)

    def enqueue(self, task: Task[..., Any], args: Any, kwargs: Any) -> TaskResult[..., Any]:
        """Have the `task` called with `args` and `kwargs`, if the open transaction commits."""
        self.validate_task(task)
        outbox, id = current.get().outbox, os.urandom(16).hex()
        call = Call(
            task.module_path,
            cast("list[Any]", normalize_json(args)),
            cast("dict[str, Any]", normalize_json(kwargs)),
            task.queue_name,
            int(task.priority),
            outbox._time().now,
            task.run_after and stored_time(task.run_after),
        )
        if why := task_calls.misfit(task, call):  # it would wait for ever for a node that takes it
            raise TypeError(f"{task.module_path}(): {why}")
        queue = self._stored_queue(task.queue_name)
        if call.run_after is None:
            outbox.publish(queue, id, call.dump(), kind=call.task, priority=call.priority)
        else:
            at = from_us(call.run_after)
            outbox.set(
                queue, id, at=at, name=call.task, payload=call.dump(), priority=call.priority
            )
        result = task_result(task, id, call, TaskResultStatus.READY, Runs())
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        """The result of that `result_id`. Raises `TaskResultDoesNotExist`."""
        is_ours = isinstance(result_id, str) and re.fullmatch("[0-9a-f]{32}", result_id)  # pyright: ignore[reportUnnecessaryIsInstance]
        found = next(self._look_for(result_id), None) if is_ours else None
        if found is None:
            raise TaskResultDoesNotExist(result_id)
        call = Call.load(found.payload)
        if not (task := task_registry.task_of(call, self.alias)):
            task_registry.load_definitions()
        if not (task := task or task_registry.task_of(call, self.alias)):
            raise TaskResultDoesNotExist(f"{result_id}: the project defines no task {call.task!r}")
        return task_result(task, result_id, call, found.status, found.runs, found.value)

    def _stored_queue(self, name: str) -> str:
        """Where any name is allowed, no node could know them all. So they share one queue."""
        prefix = "tasks" if self.alias == "default" else f"tasks.{self.alias}"
        return f"{prefix}.{name if self.queues else 'default'}"

    def _stored_queues(self) -> list[str]:
        return [*map(self._stored_queue, sorted(self.queues) or [""])]

    def _look_for(self, id: str) -> Iterator[_Found]:
        """First where most are, and then in the order in which a call moves."""
        project = current.get()
        yield from self._in_backlog(project.system, id)
        for row, refusal in project.outbox._callers_table.containing(f'"key":"{id}"'):
            if (arguments := json.loads(row)["with"])["key"] != id:
                continue
            if refusal:
                runs, _ = runs_of_dead(None, refusal, None, project.outbox._time().now)
                yield _Found(arguments["payload"], TaskResultStatus.FAILED, runs)
            yield _Found(arguments["payload"])
        for queue in self._stored_queues():
            for timer in project.system.timers.list(queue, id, tenant=""):
                yield _Found(timer.payload)
        yield from self._in_backlog(project.system, id)

    def _in_backlog(self, system: ActorSystem, id: str) -> Iterator[_Found]:
        for queue in self._stored_queues():
            for info in system.backlog.list(queue, key=id):
                yield _found_in_backlog(system, info)


def _found_in_backlog(system: ActorSystem, info: TaskInfo) -> _Found:
    now = to_us(system.clock.now())
    match info.state:
        case "done":
            runs, value = load_outcome(info.result)
            is_lost = runs.all and runs.all[-1].error  # its result could not be stored
            status = TaskResultStatus.FAILED if is_lost else TaskResultStatus.SUCCESSFUL
            return _Found(info.payload, status, runs, value)
        case "dead" | "cancelled":
            runs, _ = runs_of_dead(
                info.progress, info.error or "it was cancelled", info.traceback, now
            )
            return _Found(info.payload, TaskResultStatus.FAILED, runs)
        case "running":
            runs = Runs.load(info.progress)
            if not runs.all or runs.all[-1].ended_at:  # its worker has not said so yet
                runs = runs.plus(Run("", now))
            return _Found(info.payload, TaskResultStatus.RUNNING, runs)
        case _:
            return _Found(info.payload, TaskResultStatus.READY, Runs.load(info.progress))


def stored_queues_of(name: str) -> list[str]:
    """Ours for a queue of Django's, in any backend that lists it."""
    return [each._stored_queue(name) for each in _our_backends() if name in each.queues]


def _our_backends() -> list[Backend]:
    found: list[object] = []
    for alias in task_backends:
        try:
            found.append(task_backends[alias])
        except InvalidTaskBackend as error:  # the others' tasks must run all the same
            log.warning("TASKS[%r] is left out: %s", alias, error)
    return [each for each in found if isinstance(each, Backend)]


def spawn_workers(system: ActorSystem) -> None:
    if ours := _our_backends():
        task_registry.load_definitions()
    for backend in ours:
        options, queues = backend._options, backend._stored_queues()
        options = attrs.evolve(options, concurrency=system.concurrency or options.concurrency)
        places = Places(options.concurrency) if len(queues) > 1 else None
        rules = (options.attempts, options.keep_results)
        for queue in queues:
            runner = TaskRunner(system, type(backend), backend.alias, queue, *rules)
            system.subscribe(runner.on_death, TaskDead)
            system.spawn(options.worker(queue, runner, places), name=queue)
