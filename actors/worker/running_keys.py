"""What all the backlog workers of one system are running, and what may start."""

import time
from collections.abc import Callable
from typing import NewType

from ...messages.locks import new_lock

_SECOND = 10**9

# A last attempt after a crash runs alone, so that a second crash shows who is to blame. All other
# work is held back for it, but not for long. These times count from the start of such a hold.
_LAST_START = 3 * _SECOND  # of a last attempt, so that it has a second to itself
_HOLD_ENDS = 4 * _SECOND
_NEXT_HOLD = 5 * _SECOND
_PATIENCE = 2 * _SECOND  # with the handlers that are running


QueueKey = NewType("QueueKey", str)  # both as they are stored, joined by a tab


class RunningKeys:
    """No key runs twice at once here, even after its lease was lost. Times are monotonic."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.keys: set[QueueKey] = set()
        self.last_attempts: list[object] = []  # in turn; only the first can be running
        self.started: object = None  # the last of those to have done so
        self.watchers: list[Callable[[], None]] = []
        self._held_at = -_NEXT_HOLD

    def wait_until_unlocked(self) -> None:
        """For a thread that takes the lock in a tight loop.

        One that waits in `acquire` gets the lock before it has the GIL. So the next has to wait
        too, and from then on each batch would cost a switch of threads.
        """
        while not self.lock.acquire(blocking=False):
            time.sleep(0)
        self.lock.release()

    def notify(self) -> None:
        for watcher in self.watchers[:]:
            watcher()

    def holds_back_others(self, now: int) -> bool:
        return bool(self.last_attempts) and now < self._held_at + _HOLD_ENDS

    def hold_for(self, attempt: object, claimed: int, now: int) -> bool:
        """Hold back the other work, if this last attempt is next. Returns whether it may start."""
        may_hold_again = now >= self._held_at + _NEXT_HOLD
        if may_hold_again:
            self.withdraw(self.started)  # a long one has had its time alone
        if self.last_attempts[0] is not attempt:
            return False
        if may_hold_again:
            self._held_at = now
        waited_enough = now >= max(self._held_at, claimed) + _PATIENCE
        return now < self._held_at + _LAST_START and (waited_enough or not self.keys)

    def withdraw(self, attempt: object) -> None:
        with self.lock:
            if attempt not in self.last_attempts:
                return
            self.last_attempts.remove(attempt)
            self.started = None if self.started is attempt else self.started
        self.notify()

    def next_look(self, now: int) -> int:
        """When a worker should look again, as either answer may have changed; or 0."""
        if not self.last_attempts:
            return 0
        quarter = _SECOND // 4
        return now + quarter - (now - self._held_at) % quarter
