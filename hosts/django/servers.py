"""How a node learns that its web server has loaded the project, and that it is stopping."""

import asyncio
import concurrent.futures.process  # pyright: ignore[reportUnusedImport]
import concurrent.futures.thread  # noqa: F401  # pyright: ignore[reportUnusedImport]
import contextlib
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from django.apps import apps

# These load the project in the process that serves it. gunicorn may fork afterwards.
_SERVERS = ("uvicorn", "daphne", "granian", "hypercorn", "waitress")

Action = Callable[[], object]


def hook_into_server(start: Action, stop: Action) -> None:
    """Call it as Django is set up. It does nothing unless a server is doing that.

    A script may load the WSGI application too, so that alone says nothing.
    """
    frames = _stack_of(inspect.currentframe())
    packages = {_module_of(frame).partition(".")[0] for frame in frames}
    its_own = (frame for frame in frames if _module_of(frame) == "gunicorn.app.base")
    if application := next(filter(None, (frame.f_locals.get("self") for frame in its_own)), None):
        _hook_into_gunicorn(application, start, stop)
    elif packages.intersection(_SERVERS) or {"runserver", "--noreload"} <= set(sys.argv):
        stop_at_sigterm(stop)
        loader = threading.get_ident()
        starter = threading.Thread(
            target=lambda: _await_loading(loader) or start(), name="tickwright-start", daemon=True
        )
        starter.start()


def stop_before_exit(stop: Action) -> None:
    """While thread pools still work. `atexit` is too late for that.

    These hooks run last first, and the pools' own are registered by the imports above.
    """
    with contextlib.suppress(RuntimeError):  # it is exiting already
        threading._register_atexit(stop)  # pyright: ignore


def stop_at_sigterm(stop: Action) -> None:
    """For a server that lets the signal end its process, which then runs no hook.

    uvicorn first stops serving. Then it puts back the handler that it found, and raises the signal.
    """
    pid, handler = os.getpid(), signal.getsignal(signal.SIGTERM)
    server: Any = getattr(handler, "__self__", None)

    def stop_and_end(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            if os.getpid() == pid:  # and not a task's child
                stop()
        finally:
            signal.raise_signal(number)

    if handler == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, stop_and_end)
    elif any(kind.__module__ == "uvicorn.server" for kind in type(server).__mro__):
        shut_down = server.shutdown  # it has found the default handler already

        async def shut_down_and_stop(*args: Any, **options: Any) -> None:
            try:
                await shut_down(*args, **options)
            finally:
                await asyncio.to_thread(stop)

        server.shutdown = shut_down_and_stop


def _hook_into_gunicorn(application: Any, start: Action, stop: Action) -> None:
    """At SIGHUP it reads its settings anew, and with `--preload` loads no project again."""
    reload = application.reload

    def reload_and_hook() -> None:
        reload()
        _chain_hooks(application.cfg, start, stop)

    application.reload = reload_and_hook
    _chain_hooks(application.cfg, start, stop)


def _chain_hooks(config: Any, start: Action, stop: Action) -> None:
    """The project's own hooks go on running."""
    its_start, its_exit = config.post_worker_init, config.worker_exit

    def post_worker_init(worker: Any) -> None:
        its_start(worker)
        stop_at_sigterm(stop)
        start()

    def worker_exit(arbiter: Any, worker: Any) -> None:
        try:
            stop()
        finally:
            its_exit(arbiter, worker)

    config.set("post_worker_init", post_worker_init)
    config.set("worker_exit", worker_exit)


def _await_loading(loader: int) -> None:
    """Two threads that import the project at once could see each other's modules half made."""
    while not apps.ready or any(
        _module_of(frame).startswith("importlib") for frame in _frames_of(loader)
    ):
        time.sleep(0.02)


def _frames_of(thread: int) -> list[FrameType]:
    return _stack_of(sys._current_frames().get(thread))  # pyright: ignore[reportPrivateUsage]


def _stack_of(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
