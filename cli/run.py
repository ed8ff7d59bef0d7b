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

import attrs
import typer

from ..actors import ActorSystem, PrometheusCollector, TaskWorker, lifespan
from ..messages import InvalidValue, StoreUnavailable, TickwrightError
from .common import DEFAULT_STORE, Store, duration
from .known_queues import offer
from .probes import address_of, serve_probes

log = logging.getLogger("tickwright")

Node = Annotated[str | None, typer.Option(help="By default, a unique name.")]
Metrics = Annotated[str | None, typer.Option(help="PORT or HOST:PORT, for Prometheus.")]

Probes = Annotated[str | None, typer.Option(help="PORT or HOST:PORT, for /live and /ready.")]
Queues = Annotated[list[str] | None, typer.Option(help="Take only these, like pdf,mail.")]
Concurrency = Annotated[int | None, typer.Option(help="Batches at once, over all queues.")]

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LOOK_EVERY = 0.5  # seconds


def run(
    target: Annotated[str, typer.Argument(help="A module of tasks, or module:function.")],
    store: Store = DEFAULT_STORE,
    node: Node = None,
    queues: Queues = None,
    concurrency: Concurrency = None,
    health: Probes = None,
    metrics: Metrics = None,
    stop_timeout: Annotated[str, typer.Option(help="For the work in flight.")] = "10s",
) -> None:
    """Run a module's tasks, or the actors that a function spawns, until SIGTERM or SIGINT."""
    timeout = duration("--stop-timeout", stop_timeout)
    system = ActorSystem(store, node=node, queues=queue_names(queues), concurrency=concurrency)
    _log_as_a_last_resort()  # before the import, which may log
    try:
        serve(system, _find(target), timeout, health=health, metrics=metrics)
    except (TickwrightError, OSError):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
        raise InvalidValue(f"{target} raised {type(error).__name__}: {error}{where}") from error


def queue_names(given: list[str] | None) -> list[str] | None:
    return given and [name.strip() for names in given for name in names.split(",")]


def serve(
    system: ActorSystem,
    setup: Callable[[ActorSystem], Any],
    timeout: float | timedelta,
    *,
    health: str | None,
    metrics: str | None,
) -> None:
    is_serving = threading.Event()
    _log_as_a_last_resort()
    if metrics:
        _serve_metrics(system, metrics)
    if health:
        serve_probes(system, health, is_serving.is_set)
    asyncio.run(_serve(system, setup, timeout, is_serving))
    if system.stop().abandoned:
        sys.exit(1)


def _log_as_a_last_resort() -> None:
    """It gets only the records that have no handler, so the project's own set-up still works."""
    for handler in [each for each in log.handlers if type(each) is logging.NullHandler]:
        log.removeHandler(handler)
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))


def _check_queues(system: ActorSystem) -> None:
    details = [each.details for each in system.stats().values()]
    known = {str(it[name]) for it in details for name in ("queue", "idle_queue") if name in it}
    for queue in sorted((system.queues or set[str]()) - known):
        raise InvalidValue(f"--queues: no worker takes the queue {queue!r}{offer(queue, known)}")


def _find(target: str) -> Callable[[ActorSystem], Any]:
    if not re.fullmatch(r"\w[\w.]*(:\w+)?", target) or re.search(r"\.py(:|$)", target):
        raise InvalidValue(
            f"the target must read like myapp.jobs or myapp.jobs:setup, not {target!r}"
        )
    module, _, name = target.partition(":")
    sys.path.insert(0, os.getcwd())
    imported = importlib.import_module(module)
    if not name:
        worker = TaskWorker([imported])
        return lambda system: system.spawn.aio(
            attrs.evolve(worker, concurrency=system.concurrency or worker.concurrency)
        )
    function = getattr(imported, name, None)
    if not callable(function):
        raise InvalidValue(f"module {module} has no function {name}")
    return function


def _serve_metrics(system: ActorSystem, address: str) -> None:
    collector: Any = PrometheusCollector(system)
    from prometheus_client import REGISTRY, start_http_server

    host, port = address_of("--metrics", address)
    REGISTRY.register(collector)
    start_http_server(port, host)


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
    system: ActorSystem,
    setup: Callable[[ActorSystem], Any],
    timeout: float | timedelta,
    is_serving: threading.Event,
) -> None:
    loop, serving = asyncio.get_running_loop(), asyncio.current_task()
    assert serving is not None

    def stop(_number: int, _frame: object) -> None:
        """It ends a setup that hangs too. A second signal ends the process."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        is_serving.clear()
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
            _check_queues(system)
            if not log.hasHandlers():  # the project has set up no logging
                logging.getLogger().setLevel(logging.INFO)
            log.info("node %s runs %s", system.node, ", ".join(system.stats()) or "no actor")
            is_serving.set()
            while (health := await system.health.aio(store=False)).status != "failed":
                await asyncio.sleep(_LOOK_EVERY)
            raise TickwrightError(f"node {system.node} has failed: {'; '.join(health.problems)}")
    log.info("node %s has stopped", system.node)
