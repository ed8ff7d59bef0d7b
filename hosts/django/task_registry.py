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
    for name in (task.module_path, *(getattr(task, "aliases", None) or ())):
        _defined.setdefault(name, task)


def defined() -> list[Task[..., Any]]:
    return [task for name, task in list(_defined.items()) if name == task.module_path]


def load_definitions() -> None:
    """Imports each app's `tasks` module, and the views."""
    autodiscover_modules("tasks")
    if getattr(settings, "ROOT_URLCONF", None):
        _ = get_resolver().url_patterns


def named(path: str) -> Task[..., Any] | None:
    module, _, name = path.rpartition(".")
    # One that was defined for another backend has not passed through ours.
    found: Any = _defined.get(path) or getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return cast("Task[..., Any]", found) if isinstance(found, Task) else None


def task_of(call: Call, backend: str) -> Task[..., Any] | None:
    """With the options that it was enqueued with."""
    if (task := named(call.task)) is None:
        return None
    options = {"priority": call.priority, "queue_name": call.queue_name, "backend": backend}
    return dataclasses.replace(task, run_after=project_time(call.run_after), **options)
