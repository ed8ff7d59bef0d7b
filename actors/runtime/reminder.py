"""One message that an actor wants again, as soon as the earliest of its reasons."""

from ...messages.locks import new_lock
from .context import BaseContext
from .time.clock import NEVER
from .time.ticker import Alarm


class Reminder:
    """Any thread may ask for it. At most one copy waits, and at most one alarm is set."""

    def __init__(self, context: BaseContext, message: object) -> None:
        self._context = context
        self._message = message
        self._alarm: Alarm | None = None
        self._deadline = NEVER
        self._posted = False
        self._lock = new_lock()

    def now(self) -> None:
        if not self._posted:
            try:
                self._posted = True
                self._context.post(self._message)
            except BaseException:  # `KeyboardInterrupt`, in a call of the host's that woke us
                self._posted = False
                raise

    def by(self, deadline: int) -> None:
        """No later than this monotonic time. Later deadlines are forgotten: ask again."""
        with self._lock:
            if deadline < self._deadline:
                later, self._alarm = self._alarm, self._context.call_at(deadline, self._ring)
                self._deadline = deadline
                self._context.cancel(later)

    def taken(self) -> None:
        """Call this before acting on the message."""
        self._posted = False

    def cancel(self) -> None:
        with self._lock:
            self._context.cancel(self._alarm)
            self._deadline = NEVER

    def _ring(self) -> None:
        self.cancel()
        self.now()
