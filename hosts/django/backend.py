"""The backend for `django.tasks`."""

# pyright: reportPrivateUsage=false

from __future__ import annotations  # Django's Task is generic only in its stubs

import functools
import json
import logging
import os
from collections.abc import Iterator
from typing import Any, cast

import attrs
import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured("django.tasks needs Django 6. With Django 5.2, use our own @task")

from django.tasks import Task, TaskResult, TaskResultStatus, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils.json import normalize_json

from ...actors.client.calls.call import Call as BoundCall
from ...actors.client.calls.options import Order, TaskOptions
from ...actors.client.tasks.definitions import check_importable
from ...actors.client.values.arguments import micros
from ...actors.client.values.stored_tasks import task_info
from ...actors.runtime.waiting.waits import run_blocking
from ...actors.system import ActorSystem
from ...actors.tasks.worker import LEASE
from ...messages import TaskDead, TaskInfo, checks
from ...messages.instants import from_us, to_us
from ...stores.contract import text
from ...stores.enqueueing import NameKind, find_by_name
from . import task_calls, task_registry
from .project import current
from .settings import from_options
from .task_attempts import signal_death
from .task_class import TaskWithOptions, call_options, definition_options
from .task_records import (
    Call,
    Run,
    Runs,
    is_result_id,
    load_outcome,
    result_id,
    runs_of_dead,
    stored_time,
    task_result,
)
from .task_worker import BackendWorker

log = logging.getLogger("tickwright")


@attrs.frozen(kw_only=True)
class _Options:
    concurrency: int = 8
    attempts: int = 1
    backoff: checks.Duration = 5.0
    lease: checks.Duration = LEASE
    timeout: checks.Duration | None = None
    keep_results: checks.Duration = 86400.0

    def __attrs_post_init__(self) -> None:
        checks.seconds("KEEP_RESULTS", self.keep_results, zero=True)
        checks.whole("concurrency", self.concurrency, most=10_000)
        checks.seconds("lease", self.lease)
        TaskOptions(name="any", **self.of_each_task())

    def of_each_task(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("attempts", "backoff", "timeout")}
        return own | {"keep": self.keep_results}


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
    task_class = TaskWithOptions

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._options = from_options(_Options, f"the OPTIONS of TASKS[{alias!r}]", self.options)

    def validate_task(self, task: Task[..., Any]) -> None:
        """Django calls it as a `task` is defined, which is how a node comes to know that."""
        super().validate_task(task)
        if self._options_of(task).process:
            check_importable(task.func)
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
        its, given = self._options_of(task), call_options(task)
        options: Any = {"key": None if "unique" in given else id, "priority": call.priority} | given
        options["at"] = call.run_after and from_us(call.run_after)
        bound = BoundCall[Any](Order(its.name, its.queue, its.keep_us, call.dump()))
        run_blocking(outbox._enqueue(bound, options, id, needs_alias=bool(given)))
        result = task_result(task, id, call, TaskResultStatus.READY, Runs())
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        """The result of that `result_id`. Raises `TaskResultDoesNotExist`."""
        found = next(self._look_for(result_id), None) if is_result_id(result_id) else None
        if found is None:
            raise TaskResultDoesNotExist(result_id)
        call = Call.load(found.payload)
        if not (task := task_registry.task_of(call, self.alias)):
            task_registry.load_definitions()
        if not (task := task or task_registry.task_of(call, self.alias)):
            raise TaskResultDoesNotExist(f"{result_id}: the project defines no task {call.task!r}")
        return task_result(task, result_id, call, found.status, found.runs, found.value)

    def _options_of(self, task: Task[..., Any]) -> TaskOptions:
        given = self._options.of_each_task() | definition_options(task)
        return TaskOptions(
            name=task.module_path, queue=self._stored_queue(task.queue_name), **given
        )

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
        for row, refusal in project.outbox._callers_table.containing(f'"{id}"'):
            stored = json.loads(row)
            if id not in (stored.get("new_id"), stored["with"].get("key")):
                continue
            payload = stored.get("order", stored["with"]).get("payload")
            if refusal:
                runs, _ = runs_of_dead(None, refusal, None, project.outbox._time().now)
                yield _Found(payload, TaskResultStatus.FAILED, runs)
            yield _Found(payload)
        for queue in self._stored_queues():
            for timer in project.system.timers.list(queue, id, tenant=""):
                yield _Found(timer.payload)
        yield from self._in_backlog(project.system, id)

    def _in_backlog(self, system: ActorSystem, id: str) -> Iterator[_Found]:
        for queue in self._stored_queues():
            for info in system.backlog.list(queue, key=id):
                if result_id(info.key, info.id) == id:
                    yield _found_in_backlog(system, info)
        for queue in map(text.escape, self._stored_queues()):
            find = functools.partial(
                find_by_name, queue=queue, tenant="", kind=NameKind.ALIAS, text=id
            )
            if record := system._link.calls.run(find):
                yield _found_in_backlog(system, task_info(record))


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
        _spawn_worker(system, backend)


def _spawn_worker(system: ActorSystem, backend: Backend) -> None:
    options, queues = backend._options, backend._stored_queues()

    def on_death(event: TaskDead) -> None:
        if event.queue in queues:
            signal_death(system, type(backend), backend.alias, event)

    system.subscribe(on_death, TaskDead)
    worker = BackendWorker(
        [],
        queues=queues,
        concurrency=system.concurrency or options.concurrency,
        lease=options.lease,
        sender=type(backend),
        alias=backend.alias,
        options_of=backend._options_of,
        keep=micros("KEEP_RESULTS", options.keep_results, zero=True),
    )
    system.spawn(worker, name=f"backend {backend.alias}")
