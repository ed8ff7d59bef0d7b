"""The actor system: the one object that a host starts and stops."""

# pyright: reportPrivateUsage=false

import asyncio
import atexit
import functools
import os
import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import attrs

from ..messages import (
    ActorNotFound,
    ActorStats,
    ActorStopped,
    Event,
    Health,
    InvalidType,
    Problem,
    StopReport,
    StoreError,
    checks,
)
from ..messages.locks import new_reentrant_lock
from ..stores import forks
from ..stores.opening import make_store
from ..stores.url import StoreUrl, parse
from .client.backlog.backlog import Backlog
from .client.connection.link import StoreLink
from .client.connection.node_lease import NodeLease
from .client.diagnosis.store_problems import outage, outbox_problems, store_problems
from .client.diagnosis.survey import Survey, most_urgent_first, node_problems
from .client.erasure.eraser import Eraser
from .client.nodes.nodes import Nodes
from .client.nodes.status import NodeStatus
from .client.spots.spots import Spots
from .client.tasks.enqueuer import Enqueuer
from .client.tasks.refs import Origin
from .client.timers.timers import Timers
from .runtime.context import BaseContext
from .runtime.execution.middleware import Layer, Middleware
from .runtime.idle import Idle
from .runtime.mail.events import Events, Subscriber
from .runtime.mail.notices import Notices
from .runtime.supervision.cell import Cell
from .runtime.supervision.health import health_of
from .runtime.supervision.ref import ActorRef
from .runtime.supervision.registry import Registry
from .runtime.supervision.services import Services
from .runtime.supervision.stopping import stop_all
from .runtime.supervision.supervisor import Supervisor
from .runtime.time.clock import Clock
from .runtime.waiting.driver import Thread
from .runtime.waiting.scheduler import Scheduler
from .runtime.waiting.twins import steps_of, twin
from .runtime.waiting.waits import Blocking, NewReply, Reply

if TYPE_CHECKING:
    from .client.capture.quarantine import Quarantine
    from .client.outbox.outbox import Outbox
    from .client.transfer.transfer import Transfer

_EXIT_TIMEOUT = 2.0  # for a system that the host never stopped


class ActorSystem(Supervisor, Enqueuer, Eraser):
    """Runs actors inside the host's process. Enter it with `with`, or with `async with` to have
    coroutine handlers run on the host's loop.

    Args:
        store: The URL of a SQLite file, Redis or PostgreSQL. It opens on first use.
        node: This system's name among those on the store. By default a unique one.
        clock: A `ManualClock`, for tests.
        create: With False, a store that doesn't exist is an error.
        middleware: Functions from a `Work` to a context manager, which is entered around each
            handler, on its thread or in its task. The first is outermost. One that has a method
            `headers()` adds what that returns to each `set` and `publish`.
        queues: Only the workers of these queues take work here. By default all do.
        concurrency: The most batches that all its workers together run at once.
        outbox: The application's `Outbox`, whose waiting calls `health` and the dashboard count.

    Attributes:
        timers: Durable timers. See `Timers`.
        backlog: Queues of tasks, by key. See `Backlog`.
        spots: Durable spots, on any node. See `Spots`.
        nodes: The live nodes, and control messages to their actors.
        idle: What the host is doing, for work that waits for a quiet moment.

    Raises:
        InvalidValue: The URL makes no sense.
    """

    # Stand-ins until `__init__` has run, so that `mock.create_autospec` knows the parts.
    timers: Timers = object.__new__(Timers)
    backlog: Backlog = object.__new__(Backlog)
    spots: Spots = object.__new__(Spots)
    nodes: Nodes = object.__new__(Nodes)

    def __init__(
        self,
        store: str = "sqlite:///tickwright.db",
        *,
        node: str | None = None,
        clock: Clock | None = None,
        create: bool = True,
        middleware: Iterable[Layer] = (),
        queues: Iterable[str] | None = None,
        concurrency: int | None = None,
        outbox: "Outbox | None" = None,
    ) -> None:
        super().__init__("system", "one_for_one", None, None)
        self._host = _Host(self)
        self.node = _unique_node() if node is None else checks.name("node", node)
        self.clock = Clock() if clock is None else checks.instance("clock", clock, Clock)
        self.queues = None if queues is None else _queue_names(queues)
        self.concurrency = None if concurrency is None else checks.whole("concurrency", concurrency)
        self.outbox = None if outbox is None else _checked_outbox(outbox)
        self._notices = Notices(self.clock)
        self._link = self._new_link(attrs.evolve(parse(store), create=create))
        self._link.middleware = Middleware(middleware)
        self._scheduler = self._link.scheduler
        self._results = {}
        self._origin = Origin(lambda: self._link, self._results)
        self.timers = Timers(self._link)
        self.backlog = Backlog(self._link, self._emit_with_fields, lambda: self.node)
        self.nodes = Nodes(self._link, self.lookup, lambda event: self._events.emit(event))
        self.spots = Spots(self._link, self.nodes, lambda event: self._events.emit(event))
        self.idle = Idle(self.clock)
        self._survey = Survey(self._link, lambda: self.stats().values())
        self._link.calls.on_first_use = self._announce
        self._events = Events()
        self._registry: Registry | None = None
        self._stopped: Reply | None = None
        self._stopper: Thread | None = None
        self._lock = new_reentrant_lock()
        self._given_name = node
        self._unwell_since: int | None = None
        self._fork_hooks = _ForkHooks(self._after_fork)

    @functools.cached_property
    def quarantine(self) -> "Quarantine":
        """The items that capture has given up on."""
        from .client.capture.quarantine import (
            Quarantine,  # few need it, and it takes a while to import
        )

        return Quarantine(self._link)

    @functools.cached_property
    def transfer(self) -> "Transfer":
        """Export and import."""
        from .client.transfer.transfer import (
            Transfer,  # few need it, and it takes a while to import
        )

        return Transfer(self._link)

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
        """Start, if that has not happened, and return the system. `spawn` does it too.

        Raises:
            ActorStopped: It has been stopped, and stays so.
        """
        self._start(None)
        return self

    @twin
    async def stop(self, timeout: checks.Duration = 10.0) -> StopReport:
        """Stop the actors, last first, each after its accepted mail, all within `timeout`.

        Returns a report that names what was left unfinished. Later calls return the same. A handler
        can't wait for its own end, so its call only begins the stop, and returns an empty report.

        Raises:
            Deadlock: It would block the loop that coroutine handlers need. Await `stop.aio`.
        """
        patience = checks.seconds("timeout", timeout, zero=True)
        caller, registry = await NewReply(), self._registry
        in_handler = registry is not None and registry.in_handler()
        if registry and not in_handler and not self._stopped:
            registry.refuse_deadlock(caller, "system.stop")
        with self._lock:
            first = self._stopped is None
            stopped = self._stopped = self._stopped or Reply()
        try:
            if first and in_handler:
                stopper = self._scheduler.new_thread("stop", lambda: self._stop(patience, stopped))
                with self._lock:
                    stopper.start()
                    self._stopper = stopper
            elif first:
                await Blocking(lambda: self._stop(patience, stopped))
        except RuntimeError as error:
            if not stopped.done:  # it has got no thread, and so is left to the next call
                self._stopped = None
                stopped.fail(error)
            raise
        if in_handler:
            return StopReport()
        await self._scheduler.answered(stopped)
        with self._lock:
            stopper = self._stopper
        if stopper:
            stopper.join()
        return stopped.result()

    def lookup(self, name: str) -> ActorRef:
        """The running actor of that `name`. Raises `ActorNotFound`."""
        cell = self._registry and self._registry.cells.get(name)
        if not cell or cell.ended.done:
            raise ActorNotFound(f"node {self.node!r} has no running actor named {name!r}")
        return cell.instances.context.ref

    def subscribe(self, callback: Callable[[Any], object], *kinds: type) -> Callable[[], None]:
        """Call `callback` with each event, or each of these `kinds`. Returns a function to end it.

        Each subscriber has its own thread. One that falls 10,000 events behind misses the oldest.
        """
        checks.function("callback", callback)
        for kind in kinds:
            if not issubclass(checks.instance("an event kind", kind, type), Event):
                raise InvalidType(f"an event kind must be a subclass of Event, not {kind!r}")
        subscriber = Subscriber(callback, kinds or (Event,), self._call_async)
        self._events.add(subscriber)
        return lambda: self._events.remove(subscriber)

    def emit(self, event: Event) -> None:
        """Log an `event`, and give it to this system's subscribers."""
        self._events.emit(checks.instance("event", event, Event))

    def stats(self) -> dict[str, ActorStats]:
        """The figures of each actor that is running or has failed, by name."""
        return {cell.name: cell.stats() for cell in self._cells()}

    @twin
    async def health(self, *, store: bool = True) -> Health:
        """How the system is, with each problem in words. It also tries a write to the store.

        The status is "ok", "degraded" for what may pass, "failed" once an actor has spent its
        restart budget or too many handlers hang, or "stopped". A store that is down is a problem,
        and raises nothing. With `store=False` it asks neither the store nor the outbox, and so
        answers at once.
        """
        health = self._own_health()
        problems = self._notices.current()
        # An actor's problem may be the store's, which to ask would then take long.
        if not store or health.status == "stopped" or set(health.problems) - set(problems):
            return health
        found = await self._survey.of_store(with_notices=False) if self._link.calls.used else []
        found += await outbox_problems(self.outbox, self.clock.now()) if self.outbox else []
        problems += map(str, most_urgent_first(found))
        return Health("degraded", tuple(problems)) if problems else health

    @twin
    async def problems(self) -> list[Problem]:
        """All that needs attention on this store, the most urgent first.

        It has what `health` has, and adds the other nodes' problems and the notices, such as dead
        letters. A store that is down is a problem, and raises nothing.
        """
        found, own = await self._survey.of_store(with_notices=True), self._own_health()
        try:
            nodes = await steps_of(Nodes, "list")(self.nodes)
        except StoreError as error:
            found = found or [outage(error)]
        else:  # what the store has of this node is some seconds old
            found[:0] = node_problems(
                [attrs.evolve(it, health=own) if it.name == self.node else it for it in nodes]
            )
        found += await outbox_problems(self.outbox, self.clock.now()) if self.outbox else []
        return most_urgent_first(found)

    def _emit_with_fields(self, event: Event, error: BaseException | None, **fields: Any) -> None:
        self._events.emit(event, error, **fields)

    def _new_link(self, url: StoreUrl) -> StoreLink:
        """The simulation overrides this, to bring its own scheduler and store."""
        return StoreLink(url, self.clock, Scheduler(), make_store)

    def _cells(self) -> list[Cell]:
        return list(self._registry.cells.values()) if self._registry else []

    def _own_health(self) -> Health:
        if self._stopped:
            return Health("stopped")
        shared: list[str] = []
        if self._registry:
            shared += self._registry.services.shortages.problems
            if problem := self._link.lease.problem:
                shared.append(f"node {self.node}: {problem}")
        return health_of(self._cells(), self._notices.current(), shared)

    def _status(self) -> str:
        health, store = self._own_health(), self._link.store
        if health.ok and store.troubled and (found := store_problems(store, self.clock.now())):
            health = Health("degraded", tuple(map(str, found)))
        now = self.clock.time_ns() // 1000
        self._unwell_since = None if health.ok else self._unwell_since or now
        return NodeStatus(health, self.stats(), self._tree(), self._unwell_since).dump()

    def _announce(self) -> None:
        """A system is a node once it has both an actor and a store."""
        if self._cells() and self._link.calls.used and not self._stopped:
            self._link.lease.renew()

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> Registry:
        with self._lock:
            if self._stopped:
                raise ActorStopped("this system has been stopped: make a new one")
            if self._registry is None:
                link = self._link
                services = Services(
                    self.node, self.clock, self._scheduler, self._events, link.middleware
                )
                link.lease = NodeLease(services, link.calls, link.messenger, self._status)
                self._registry = Registry(services)
                atexit.register(self._at_exit)
            if loop:
                self._registry.services.coroutines.adopt(loop)
            return self._registry

    def _call_async(self, name: str, coroutine: Any) -> None:
        (self._registry or self._start(None)).services.coroutines.start(name, coroutine).wait()

    def _stop(self, timeout: float, stopped: Reply) -> None:
        registry, now = self._registry, self._scheduler.monotonic
        try:
            deadline, abandoned = now() + timeout, list[str]()
            if registry:
                abandoned += stop_all(registry, timeout).abandoned
                if self._link.calls.used:
                    abandoned += self._link.lease.close(max(deadline, now() + 0.5))
            else:  # a producer has events too
                abandoned += self._events.close(deadline)
            stopped.answer(StopReport((*abandoned, *self._link.close())))
        except BaseException as error:
            stopped.fail(error)
            raise
        finally:
            if not (registry and registry.services.at_exit):
                atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        self.stop(_EXIT_TIMEOUT)
        for hand_back in list(self._registry.services.at_exit) if self._registry else []:
            hand_back()

    def _after_fork(self) -> None:
        """The child's copy becomes a new system, not yet started, under a name of its own."""
        self._inherited = self._registry
        if self._registry:
            self._registry.disown()
        self.node = _unique_node() if self._given_name is None else f"{self.node}-{os.getpid()}"
        self._registry = self._stopped = self._stopper = self._unwell_since = None
        self._children, self._events = [], self._events.for_child()
        self._lock = new_reentrant_lock()
        self._link.reset()
        self._notices.clear()
        self.idle._reset()


class Context(BaseContext):
    """An actor's view of its system, as `self.context`. It outlives restarts, and any thread may
    use it.

    Attributes:
        system: The `ActorSystem`.
        ref: The actor's own `ActorRef`.
        name: The actor's name.
        clock: The system's clock, with `now()`.

    Its other attributes serve the built-in actors, and may change.
    """

    def __init__(self, cell: Cell, ref: ActorRef, system: ActorSystem) -> None:
        super().__init__(cell, ref, system._host)
        self.system = system
        self.link = system._link
        self.give_notice = system._notices.give


class _Host:
    """The system, as the runtime sees it."""

    def __init__(self, system: ActorSystem) -> None:
        self._system = system

    def registry(self) -> Registry:
        return self._system._start(None)

    def new_context(self, cell: Cell, ref: ActorRef) -> Context:
        return Context(cell, ref, self._system)

    def actor_started(self) -> None:
        self._system._announce()


class _ForkHooks:
    def __init__(self, in_child: Callable[[], None]) -> None:
        self._in_child = in_child
        forks.watch(self)

    def before_fork(self) -> None:
        """The parent goes on as it is."""

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._in_child()


def _checked_outbox(outbox: "Outbox") -> "Outbox":
    from .client.outbox.outbox import Outbox  # few need it, and it takes a while to import

    return checks.instance("outbox", outbox, Outbox)


def _queue_names(queues: Iterable[str]) -> frozenset[str]:
    return frozenset(checks.name("each queue", it) for it in checks.several("queues", queues))


def _unique_node() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(3).hex()}"
