"""A system's way to its store, in parts that each have one job."""

from ....stores.contract.store import Store
from ....stores.opening import OpenStore
from ....stores.url import StoreUrl
from ...runtime.execution.middleware import Middleware
from ...runtime.time.clock import Clock
from ...runtime.waiting.scheduler import Scheduler
from .calls import StoreCalls
from .declarations import Declarations
from .fences import Fences
from .messenger import Messenger
from .node_lease import NodeLease
from .wakeups import WakeUps
from .watches import Watches


class StoreLink:
    """`calls` go out to the store, `wakeups` come in from it, and the `messenger` carries asks
    through it. What an actor does while it is down is in `outage`.
    """

    lease: NodeLease  # once the system has started
    middleware = Middleware(())  # for the headers that it adds

    def __init__(
        self, url: StoreUrl, clock: Clock, scheduler: Scheduler, open_store: OpenStore
    ) -> None:
        self.url = url
        self.clock = clock
        self.scheduler = scheduler
        self.wakeups = WakeUps(clock, lambda: self.store.listen())
        self.calls = StoreCalls(url, clock, scheduler, open_store, self.wakeups.deliver)
        self.declarations = Declarations(scheduler, clock)
        self.fences = Fences(clock)
        self.messenger = Messenger(self.calls, self.wakeups, scheduler)
        self.watches = Watches(self.calls, self.wakeups, self.messenger, scheduler, clock)

    @property
    def store(self) -> Store:
        """For an actor, whose thread may block."""
        return self.calls.store

    def headers(self) -> dict[str, str]:
        """The middleware's, for a caller that is about to store work. Raises if it may not."""
        if self.fences.handlers:
            self.fences.check_caller()
        return self.middleware.headers()

    def reset(self) -> None:
        """In a forked child: use nothing of the parent's, and close nothing of it either."""
        self.wakeups.reset()
        self.calls.reset()
        self.messenger.reset()
        self.watches.reset()
        self.fences.reset()

    def close(self) -> list[str]:
        """Returns the calls that are still running."""
        self.wakeups.close()
        abandoned = self.watches.close() + self.calls.close()
        self.messenger.close()
        return abandoned
