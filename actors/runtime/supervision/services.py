"""What the actors of one running system share."""

from collections.abc import Callable
from typing import Any, TypeVar

from ....messages.locks import new_reentrant_lock
from ..execution.coroutines import Coroutines
from ..execution.middleware import Middleware
from ..execution.pool import Pool
from ..execution.shortages import Shortages
from ..mail.events import Events
from ..time.clock import Activity, Clock, ManualClock
from ..time.ticker import Ticker
from ..time.wall import WallWatch
from ..waiting.deadlocks import Waiter
from ..waiting.scheduler import Scheduler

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
