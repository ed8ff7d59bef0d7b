"""All that makes one run differ from the next: threads, real time and chance.

The runtime, the client, the scanner, the worker and the spots get these from a system's scheduler
and nowhere else. So the simulation can run a cluster in one thread, and run it again from a seed.
"""

import os
import random
import threading
import time
from collections.abc import Callable
from typing import Protocol

from .driver import Driver, PykkaDriver, Thread
from .waits import Answered, Reply, Wait


class Gate(Protocol):
    """One thread waits at it, and any other lets it through. To release it twice is an error."""

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool: ...
    def release(self) -> None: ...


class Scheduler:
    """The operating system's. Its time is real, even where the system has a `ManualClock`."""

    def __init__(self) -> None:
        self.monotonic: Callable[[], float] = time.monotonic
        self.thread_id: Callable[[], int] = threading.get_ident
        self.random: Callable[[], float] = random.random

    def new_id(self, size: int) -> str:
        """That many random bytes, in hex."""
        return os.urandom(size).hex()

    def new_thread(self, name: str, run: Callable[[], object]) -> Thread:
        return threading.Thread(target=run, name=f"tickwright-{name}", daemon=True)

    def new_driver(
        self, name: str, work: Callable[[], bool], on_escape: Callable[[BaseException], None]
    ) -> Driver:
        return PykkaDriver(f"tickwright-{name}", work, on_escape)

    def closed_gate(self) -> Gate:
        gate = threading.Lock()
        gate.acquire()
        return gate

    def answered(self, reply: Reply, timeout: float | None = None) -> Wait[bool]:
        """Waits for the reply, and tells whether it came within `timeout` seconds."""
        return Answered(reply, timeout)
