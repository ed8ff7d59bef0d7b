"""What the actors of one running system share."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...messages.locks import new_reentrant_lock
from .clock import Activity, Clock, ManualClock
from .coroutines import Coroutines
from .deadlocks import Waiter
from .events import Events
from .middleware import Middleware
from .pool import Pool
from .scheduler import Scheduler
from .shortages import Shortages
from .ticker import Ticker
from .wall import WallWatch

T = TypeVar("T")


class Services:
    def __init__(
        self, node: str, clock: Clock, scheduler: Scheduler, events: Events, middleware: Middleware
    ) -> None:
        self.middleware = middleware if middleware.layers else None
        self.node = node
        self.clock = clock
        self.scheduler = scheduler
        self.events = events
        self.lock = new_reentrant_lock()  # for starting and ending actors
        self.in_turn: dict[object, Waiter] = {}  # the spots that are running, by thread id or task
        self.at_exit: dict[Callable[[], None], None] = {}  # for work that has outlasted a stop
        self.ticker = Ticker(clock, scheduler)
        self.wall = WallWatch(clock, self.ticker)
        self.activity = Activity(clock) if isinstance(clock, ManualClock) else None
        self.shortages = events.shortages = Shortages(clock, self.ticker)
        self.coroutines = Coroutines(self.activity, self.shortages)
        self._shared: dict[type, Any] = {}

    def new_pool(self, name: str, threads: int) -> Pool:
        """One whose jobs a `ManualClock` waits for."""
        return Pool(name, threads, self.scheduler, self.activity, self.shortages)

    def shared(self, kind: type[T]) -> T:
        """This system's one object of that class, for actors that must work together."""
        return self._shared.get(kind) or self._shared.setdefault(kind, kind())
