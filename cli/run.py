"""`tickwright run`: a node in a process of its own."""

import asyncio
import contextlib
import importlib
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Annotated, Any

import typer

from ..actors import ActorSystem, PrometheusCollector, lifespan
from ..messages import InvalidValue, StoreUnavailable, TickwrightError
from .common import DEFAULT_STORE, Store, duration

log = logging.getLogger("tickwright")

Node = Annotated[str | None, typer.Option(help="By default, a unique name.")]
Metrics = Annotated[str | None, typer.Option(help="PORT or HOST:PORT, for Prometheus.")]

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(
    target: Annotated[str, typer.Argument(help="module:function. It is given the system.")],
    store: Store = DEFAULT_STORE,
    node: Node = None,
    metrics: Metrics = None,
    stop_timeout: Annotated[str, typer.Option(help="For the work in flight.")] = "10s",
) -> None:
    """Run a node, whose actors the function spawns, until SIGTERM or SIGINT."""
    timeout, system = duration("--stop-timeout", stop_timeout), ActorSystem(store, node=node)
    _log_to_the_console()  # before the import, which may log
    try:
        serve(system, _find(target), metrics, timeout)
    except (TickwrightError, OSError):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
        raise InvalidValue(f"{target} raised {type(error).__name__}: {error}{where}") from error


def serve(
    system: ActorSystem,
    setup: Callable[[ActorSystem], Any],
    metrics: str | None,
    timeout: float | timedelta,
) -> None:
    _log_to_the_console()
    if metrics:
        _serve_metrics(system, metrics)
    asyncio.run(_serve(system, setup, timeout))
    if system.stop().abandoned:
        sys.exit(1)


def _log_to_the_console() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


def _find(target: str) -> Callable[[ActorSystem], Any]:
    if not re.fullmatch(r"\w[\w.]*:\w+", target) or ".py:" in target:
        raise InvalidValue(f"the target must read like myapp.jobs:setup, not {target!r}")
    module, name = target.split(":")
    sys.path.insert(0, os.getcwd())
    function = getattr(importlib.import_module(module), name, None)
    if not callable(function):
        raise InvalidValue(f"module {module} has no function {name}")
    return function


def _serve_metrics(system: ActorSystem, address: str) -> None:
    collector: Any = PrometheusCollector(system)
    from prometheus_client import REGISTRY, start_http_server

    host, _, port = address.rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise InvalidValue(f"--metrics must read like 9464 or 0.0.0.0:9464, not {address!r}")
    REGISTRY.register(collector)
    start_http_server(int(port), host.strip("[]") or "127.0.0.1")


def _spare_children() -> None:
    """A child that a handler forks would inherit our signal handlers, and ignore `terminate()`."""
    masks = threading.local()

    def before() -> None:  # or a signal that comes at once would still meet them
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        after()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)


async def _serve(
    system: ActorSystem, setup: Callable[[ActorSystem], Any], timeout: float | timedelta
) -> None:
    loop, serving = asyncio.get_running_loop(), asyncio.current_task()
    assert serving is not None

    def stop(_number: int, _frame: object) -> None:
        """It ends a setup that hangs too. A second signal ends the process."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(serving.cancel)

    def keep_waking() -> None:
        """Python runs `stop` only on this thread, which a signal to another one doesn't wake."""
        loop.call_later(0.25, keep_waking)

    keep_waking()
    _spare_children()
    for number in _SIGNALS:
        signal.signal(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        try:
            await system.timers.get.aio("", "")  # opens the store, so that `status` shows this node
        except StoreUnavailable as error:
            log.warning("%s", error)
        async with lifespan(system, setup, timeout=timeout)(None):
            log.info("node %s runs %s", system.node, ", ".join(system.stats()) or "no actor")
            await asyncio.Event().wait()
    log.info("node %s has stopped", system.node)
