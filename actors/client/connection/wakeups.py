"""Hands the store's wake-ups to those of this system who listen."""

import contextlib
from collections.abc import Callable

from ....stores.contract.wakeups import OnWake, WakeUp
from ...runtime.time.clock import Clock, ManualClock


class WakeUps:
    def __init__(self, clock: Clock, hear_other_processes: Callable[[], None]) -> None:
        self._hear_other_processes = hear_other_processes
        # Systems that share a ManualClock hear each other directly, so that `advance` sees it.
        self._listeners: list[OnWake] = (
            clock._listeners if isinstance(clock, ManualClock) else []  # pyright: ignore[reportPrivateUsage]
        )
        self._own: list[OnWake] = []

    def listen(self, listener: OnWake) -> Callable[[], None]:
        """Hear wake-ups, on any thread, until the returned function is called."""

        def stop() -> None:
            with contextlib.suppress(ValueError):  # `close` has done it
                self._own.remove(listener)
                self._listeners.remove(listener)

        self._own.append(listener)
        self._listeners.append(listener)
        self._hear_other_processes()
        return stop

    def deliver(self, wakeup: WakeUp) -> None:
        for listener in self._listeners[:]:
            listener(wakeup)

    def reset(self) -> None:
        """In a forked child, which has none of the listeners' threads."""
        self._listeners.clear()
        self._own = []

    def close(self) -> None:
        while self._own:
            self._listeners.remove(self._own.pop())
