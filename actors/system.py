"""The actor system: the one object that a host starts and stops."""

import asyncio
import atexit
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import attrs

from ..messages import (
    ActorNotFound,
    ActorStats,
    ActorStopped,
    Event,
    Health,
    InvalidType,
    StopReport,
    StoreError,
    checks,
)
from ..stores import forks
from ..stores.url import parse
from .access.backlog import Backlog
from .access.export import Transfer
from .access.health import store_problems
from .access.link import StoreLink
from .access.nodes import Nodes, status_of
from .access.presence import Presence
from .access.timers import Timers
from .capture.quarantine import Quarantine
from .runtime.clock import Clock
from .runtime.events import Events, Subscriber
from .runtime.idle import Idle
from .runtime.ref import ActorRef
from .runtime.services import Services
from .runtime.stopping import stop_all
from .runtime.supervisor import Supervisor
from .runtime.waits import Answered, Blocking, NewReply, Reply, twin
from .spots.directory import Spots

_EXIT_TIMEOUT = 2.0  # for a system that the host never stopped


class ActorSystem(Supervisor):
    """Runs actors inside the host's process. Enter it with `with`, or with `async with` to have
    coroutine handlers run on the host's loop.

    The store opens on first use. With `create=False`, one that doesn't exist is an error.
    """

    def __init__(
        self,
        store: str = "sqlite:///tickwright.db",
        *,
        node: str | None = None,
        clock: Clock | None = None,
        create: bool = True,
    ) -> None:
        super().__init__("system", "one_for_one", None, None)
        self.node = _unique_node() if node is None else checks.name("node", node)
        self.clock = Clock() if clock is None else checks.instance("clock", clock, Clock)
        self._link = StoreLink(attrs.evolve(parse(store), create=create), self.clock)
        self.timers = Timers(self._link)
        self.backlog = Backlog(self._link, lambda event, error: self._events.emit(event, error))
        self.nodes = Nodes(self._link, self.lookup)
        self.spots = Spots(self._link, self.nodes, lambda event: self._events.emit(event))
        self.idle = Idle(self.clock)
        self.quarantine = Quarantine(self._link)
        self.transfer = Transfer(self._link)
        self._link.on_first_use = self._announce
        self._events = Events()
        self._services: Services | None = None
        self._stopped: Reply | None = None
        self._stopper: threading.Thread | None = None
        self._lock = threading.RLock()
        self._given_name = node
        self._fork_hooks = _ForkHooks(self._after_fork)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        self._start(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop.aio()

    def start(self) -> Self:
        """Start, if that has not happened; `spawn` does it too. A stopped system stays stopped."""
        self._start(None)
        return self

    @twin
    async def stop(self, timeout: checks.Duration = 10.0) -> StopReport:
        """Stop the actors, last first, each after its accepted mail, all within `timeout`.

        Later calls return the same report. A handler can't wait for its own end, so its call only
        begins the stop, and returns an empty report.
        """
        patience = checks.seconds("timeout", timeout, zero=True)
        caller, services = await NewReply(), self._services
        in_handler = services is not None and services.in_handler()
        if services and not in_handler and not self._stopped:
            services.refuse_deadlock(caller, "system.stop")
        with self._lock:
            first = self._stopped is None
            stopped = self._stopped = self._stopped or Reply()
            if first and in_handler:
                self._stopper = threading.Thread(
                    target=self._stop, args=(patience, stopped), name="tickwright-stop", daemon=True
                )
                self._stopper.start()
        if in_handler:
            return StopReport()
        if first:
            await Blocking(lambda: self._stop(patience, stopped))
        await Answered(stopped)
        if self._stopper:
            self._stopper.join()
        return stopped.result()

    def lookup(self, name: str) -> ActorRef:
        """The running actor of that name. Raises `ActorNotFound`."""
        cell = self._services and self._services.cells.get(name)
        if not cell or cell.ended.done:
            raise ActorNotFound(f"node {self.node!r} has no running actor named {name!r}")
        return cell.context.ref

    def subscribe(self, callback: Callable[[Any], object], *kinds: type) -> Callable[[], None]:
        """Call back with each event, or each of these kinds. Returns a function that ends it.

        Each subscriber has its own thread. One that falls 10,000 events behind misses the oldest.
        """
        checks.function("callback", callback)
        for kind in kinds:
            if not issubclass(checks.instance("an event kind", kind, type), Event):
                raise InvalidType(f"an event kind must be a subclass of Event, not {kind!r}")
        subscriber = Subscriber(callback, kinds or (Event,), self._call_async)
        self._events.add(subscriber)
        return lambda: self._events.remove(subscriber)

    def stats(self) -> dict[str, ActorStats]:
        """The figures of each actor that is running or has failed, by name."""
        cells = dict(self._services.cells) if self._services else {}
        return {name: cell.stats() for name, cell in cells.items()}

    @twin
    async def health(self) -> Health:
        """Says "failed" once an actor has spent its budget, and "degraded" for what may pass."""
        health = self._own_health()
        if health.ok and self._link.used and (problems := await self._store_problems()):
            return Health("degraded", tuple(problems))
        return health

    def _own_health(self) -> Health:
        if self._stopped:
            return Health("stopped")
        failed: list[str] = []
        passing: list[str] = []
        for cell in list(self._services.cells.values()) if self._services else []:
            if cell.given_up:
                failed.append(f"{cell.name} has failed for good: {cell.last_error}")
            elif cell.state == "restarting":
                passing.append(f"{cell.name} is restarting: {cell.last_error}")
            passing += (f"{cell.name}: {text}" for text in [*cell.problems.values(), *cell.stuck()])
        if self._services and (problem := self._link.presence.problem):
            passing.append(f"node {self.node}: {problem}")
        return Health("failed" if failed else "degraded" if passing else "ok", (*failed, *passing))

    def _status(self) -> str:
        health, store = self._own_health(), self._link.store
        if health.ok and store.troubled and (problems := store_problems(store)):
            health = Health("degraded", tuple(problems))
        return status_of(health, self.stats())

    def _announce(self) -> None:
        """A system is a node once it has both an actor and a store."""
        if self._services and self._services.cells and self._link.used and not self._stopped:
            self._link.presence.beat()

    async def _store_problems(self) -> list[str]:
        try:
            return await self._link.read(store_problems)
        except StoreError as error:
            return [str(error)]

    def _running(self) -> "tuple[ActorSystem, Services]":
        return self, self._start(None)

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> Services:
        with self._lock:
            if self._stopped:
                raise ActorStopped("this system has been stopped: make a new one")
            if self._services is None:
                services = Services(self.node, self.clock, self._events)
                self._link.presence = Presence(services, self._link, self._status)
                self._services = services
                atexit.register(self._at_exit)
            if loop:
                self._services.coroutines.adopt(loop)
            return self._services

    def _call_async(self, name: str, coroutine: Any) -> None:
        (self._services or self._start(None)).coroutines.start(name, coroutine).wait()

    def _stop(self, timeout: float, stopped: Reply) -> None:
        try:
            deadline, abandoned = time.monotonic() + timeout, list[str]()
            if self._services:
                abandoned += stop_all(self._services, timeout).abandoned
                if self._link.used:
                    abandoned += self._link.presence.close(max(deadline, time.monotonic() + 0.5))
            else:  # a producer has events too
                abandoned += self._events.close(deadline)
            stopped.answer(StopReport((*abandoned, *self._link.close())))
        except BaseException as error:
            stopped.fail(error)
            raise
        finally:
            if not self._link.at_exit:
                atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        self.stop(_EXIT_TIMEOUT)
        for hand_back in list(self._link.at_exit):
            hand_back()

    def _after_fork(self) -> None:
        """The child's copy becomes a new system, not yet started, under a name of its own."""
        self._inherited = self._services
        if self._services:
            self._services.disown()
        self.node = _unique_node() if self._given_name is None else f"{self.node}-{os.getpid()}"
        self._services = self._stopped = self._stopper = None
        self._children, self._events = [], self._events.for_child()
        self._lock = threading.RLock()
        self._link.renew()
        self.idle._reset()  # pyright: ignore[reportPrivateUsage]


class _ForkHooks:
    def __init__(self, in_child: Callable[[], None]) -> None:
        self._in_child = in_child
        forks.watch(self)

    def before_fork(self) -> None:
        """The parent goes on as it is."""

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._in_child()


def _unique_node() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(3).hex()}"
