"""The `TaskWorker` of a backend for `django.tasks`."""

# pyright: reportPrivateUsage=false

from __future__ import annotations  # Django's Task is generic only in its stubs

from collections.abc import Callable
from typing import Any

import attrs
from django.tasks import Task

from ...actors.client.calls.options import Order, TaskOptions
from ...actors.client.nodes.functions import ANY_FUNCTION, Schedule
from ...actors.tasks.queue_worker import Routes
from ...actors.tasks.worker import TaskWorker
from . import task_registry
from .task_attempts import DjangoTask
from .task_records import Call


@attrs.define
class BackendWorker(TaskWorker):
    """It finds its tasks as the project defines them, which may be after it has started."""

    sender: type = attrs.field(kw_only=True)
    alias: str = attrs.field(kw_only=True)
    options_of: Callable[[Task[..., Any]], TaskOptions] = attrs.field(kw_only=True)
    keep: int = attrs.field(kw_only=True)

    def _new_routes(self) -> Routes:
        return attrs.evolve(TaskWorker._new_routes(self), find=self._find, plain_keep=self.keep)

    def _find(self, name: str) -> DjangoTask | None:
        if (task := task_registry.named(name)) is None:
            return None
        return DjangoTask(self.context, self.sender, self.alias, self.options_of(task))

    def _names(self) -> list[str]:
        return [ANY_FUNCTION]

    def _modules_for_children(self) -> set[str]:
        return {task.func.__module__ for task, options in self._own() if options.process}

    def _schedules(self) -> list[Schedule]:
        return [
            Schedule(Order(it.name, it.queue, it.keep_us, Call.of_schedule(task).dump()), it)
            for task, it in self._own()
            if it.has_schedule
        ]

    def _own(self) -> list[tuple[Task[..., Any], TaskOptions]]:
        tasks = (task for task in task_registry.defined() if task.backend == self.alias)
        return [(task, self.options_of(task)) for task in tasks]

    def _usual_keep(self, queue: str) -> int:
        return self.keep

    def _name_of_worker(self, queue: str) -> str:
        return queue

    def _spawn_helpers(self) -> None:
        """The project's node has a scanner, and these tasks are no workflows."""
