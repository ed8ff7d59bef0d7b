"""What the spots of one host share. It outlives the host's restarts."""

from collections.abc import Callable
from typing import Any

from ...messages.locks import new_lock
from ..actor import Context
from ..client.spots.spot_types import SpotTypes
from ..client.spots.starts import Starts
from ..runtime.time.histogram import Histogram


class HostServices:
    def __init__(
        self, context: Context, types: SpotTypes[Any], resources: Any, threads: int, mailbox: int
    ) -> None:
        self.context = context
        self.clock = context.clock
        self.call_at = context.call_at
        self.submit = context.pool(threads).submit
        self.thread_id = context.scheduler.thread_id
        self.middleware = context.middleware
        self.types = types
        self.starts = Starts(context.scheduler, context.clock)
        self.resources = resources
        self.mailbox = mailbox
        self.in_turn = context.in_turn
        self.lateness, self.handler_time = Histogram(), Histogram()
        self.paused = False
        self.ticks = self.failures = 0
        self._on_resume: list[Callable[[], None]] = []
        self._lock = new_lock()

    def when_resumed(self, arm: Callable[[], None]) -> None:
        """For a timer that came due during a pause."""
        with self._lock:
            if self.paused:
                self._on_resume.append(arm)
            else:
                arm()

    def pause(self, paused: bool) -> None:
        with self._lock:
            self.paused = paused
            while self._on_resume and not paused:
                self._on_resume.pop()()
