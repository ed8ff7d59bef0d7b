"""When a process becomes a node, and which actors it then runs."""

# pyright: reportPrivateUsage=false

import contextlib
import inspect
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Generator
from datetime import UTC, datetime
from typing import Any

import attrs
import django
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import close_old_connections
from django.utils.module_loading import autodiscover_modules

from ...actors.client.tasks.definitions import AnyTaskFunction
from ...actors.relay.relay import OutboxRelay
from ...actors.runtime.time.clock import ManualClock
from ...actors.runtime.waiting.waits import running_loop
from ...actors.scanner import ShardScanner
from ...actors.tasks.worker import DEFAULT_CONCURRENCY, TaskWorker, tasks_in
from ...messages import InvalidValue
from . import servers
from .connections import TestConnections
from .project import Project, current
from .settings import is_under_test, read_settings

log = logging.getLogger("tickwright")

_TRY_AGAIN_AFTER = 10.0  # seconds, when a server's node could not start


@attrs.define
class _Process:
    """Whether this one is a node. The child of a fork has another id, and begins anew."""

    project: Project | None = None  # once it is
    next_try: float = 0.0
    starting: threading.RLock = attrs.Factory(threading.RLock)


_processes: dict[int, _Process] = {}


def _this_process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def spawn_actors(project: Project) -> Any:
    """Returns what `SETUP` does, which may have to be awaited."""
    system = project.system
    system.spawn(ShardScanner(), name="scanner of timers")
    system.spawn(OutboxRelay(project.outbox), name="relay of the outbox")
    setup = project.settings.load_setup()
    result = setup and setup(system)
    taken = {name for it in system.stats().values() for name in it.details.get("functions", ())}
    if functions := [it for it in _functions_of_apps() if it.name not in taken]:
        concurrency = system.concurrency or DEFAULT_CONCURRENCY
        system.spawn(TaskWorker(functions, concurrency=concurrency), name="functions")
    if django.VERSION >= (6,):
        from .backend import spawn_workers

        spawn_workers(system)
    return result


def _functions_of_apps() -> list[AnyTaskFunction]:
    """Those with our own `@task`, in each app's `tasks` module."""
    autodiscover_modules("tasks")
    modules = (sys.modules.get(f"{app.name}.tasks") for app in apps.get_app_configs())
    return tasks_in(filter(None, modules))


def _spawn_and_wait(project: Project) -> None:
    if inspect.iscoroutine(result := spawn_actors(project)):
        project.system._call_async("SETUP", result)


def start() -> None:
    """Make this process a node, unless it is one. It stops as the process exits.

    A server's process does so by itself, as it loads the project or at its first request. It raises
    what `SETUP` does.
    """
    process = _this_process()
    with process.starting:
        if process.project:
            return
        project = current.get()
        try:
            _spawn_and_wait(project)
        except BaseException:
            current.replace(None)
            project.system.stop()
            raise
        process.project = project
        servers.stop_before_exit(_stop)


def _stop() -> None:
    """Finish the running tasks, if this process is a node. It won't become one afterwards."""
    process = _this_process()
    process.next_try = math.inf
    with process.starting:
        project = process.project
    if project:
        project.system.stop(project.settings.stop_timeout)


def on_setup() -> None:
    with contextlib.suppress(ImproperlyConfigured):  # the checks and the first request tell of it
        if read_settings().start_with_server:
            servers.hook_into_server(_start_with_server, _stop)


def on_request(sender: Any, **_: Any) -> None:
    if isinstance(sender, type) and issubclass(sender, WSGIHandler | ASGIHandler):
        _start_with_server()


def on_development_server(**_: Any) -> None:
    """Only the reloader's child gets here, and it exits in order at each reload."""
    _start_with_server()


def _start_with_server() -> None:
    """A node that can't start takes no request down with it."""
    process = _this_process()
    if process.project or time.monotonic() < process.next_try or is_under_test():
        return
    process.next_try = time.monotonic() + _TRY_AGAIN_AFTER
    try:
        if read_settings().start_with_server:
            current.get().connections.let_the_site_connect_first()
            start()
    except Exception:
        log.exception("this process runs no background work yet, and a later request tries again")
    finally:
        if not running_loop():
            close_old_connections()


@contextlib.contextmanager
def manual_node(start: datetime | None = None) -> Generator[ManualClock]:
    """For a test: a node on an empty store in memory, whose `ManualClock` it gives.

    Work runs when that is advanced, on the test's own database connections. The clock begins at
    `start`, and by default at the present time, as `timezone.now()` has it.

    Example:
        with manual_node() as clock:
            self.client.post("/orders")
            clock.advance(0)
    """
    if running_loop():  # its connections are not those of the test's transaction
        raise InvalidValue("for an async test, enter manual_node() in setUp")
    clock, lent = ManualClock(start or datetime.now(UTC)), TestConnections()
    with contextlib.closing(lent), contextlib.ExitStack() as stack:
        settings = attrs.evolve(read_settings(), store="sqlite:///:memory:")
        project = Project(settings, lent, clock=clock)
        stack.callback(current.replace, current.replace(project))
        stack.enter_context(project.system)
        _spawn_and_wait(project)
        clock.advance(0)
        yield clock
