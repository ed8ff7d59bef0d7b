"""What the spots of one host share. It outlives the host's restarts."""

import threading
from typing import TYPE_CHECKING, Any

from ..runtime.actor import Context
from ..runtime.histogram import Histogram
from .fields import SpotTypes

if TYPE_CHECKING:
    from .durable.keeper import Keeper
    from .timer import SpotTimer
    from .turns import SpotCell


class Site:
    def __init__(
        self, context: Context, types: SpotTypes, resources: Any, threads: int, mailbox: int
    ) -> None:
        self.context = context
        self.clock = context.clock
        self.call_at = context.call_at
        self.submit = context.pool(threads).submit
        self.types = types
        self.resources = resources
        self.mailbox = mailbox
        self.spots: dict[str, SpotCell] = {}
        self.in_turn = context.in_turn
        self.keeper: Keeper | None = None  # if the spots are durable
        self.lateness, self.handler_time = Histogram(), Histogram()
        self.paused = False
        self.ticks = self.failures = 0
        self._parked: list[SpotTimer] = []
        self._lock = threading.Lock()

    def park(self, timer: "SpotTimer") -> None:
        """Keep a timer that came due during a pause."""
        with self._lock:
            if self.paused:
                self._parked.append(timer)
            else:
                timer.arm()

    def pause(self, paused: bool) -> None:
        with self._lock:
            self.paused = paused
            while self._parked and not paused:
                self._parked.pop().arm()
