"""The tasks that the project has defined. A stored name is looked up here, and never imported."""

from __future__ import annotations  # Django's Task is generic only in its stubs

import dataclasses
import sys
from typing import Any, cast

from django.conf import settings
from django.tasks import Task
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

from .task_records import Call, project_time

_defined: dict[str, Task[..., Any]] = {}


def note(task: Task[..., Any]) -> None:
    _defined.setdefault(task.module_path, task)


def load_definitions() -> None:
    """Imports each app's `tasks` module, and the views."""
    autodiscover_modules("tasks")
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns


def task_of(call: Call, backend: str) -> Task[..., Any] | None:
    """With the options that it was enqueued with."""
    module, _, name = call.task.rpartition(".")
    # One that was defined for another backend has not passed through ours.
    found: Any = _defined.get(call.task) or getattr(sys.modules.get(module), "__dict__", {}).get(
        name
    )
    if not isinstance(found, Task):
        return None
    task = cast("Task[..., Any]", found)
    options = {"priority": call.priority, "queue_name": call.queue_name, "backend": backend}
    return dataclasses.replace(task, run_after=project_time(call.run_after), **options)
