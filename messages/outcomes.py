"""What a backlog handler can raise, to say what is to become of its batch."""

from . import checks
from .errors import TickwrightError


class RetryAfter(TickwrightError):
    """The tasks that are not marked as done wait for `delay`, in their place.

    No attempt is spent, and it counts as no failure.
    """

    def __init__(self, delay: checks.Duration) -> None:
        self.delay = checks.seconds("delay", delay, zero=True)
        super().__init__(self.delay)


class GiveUp(TickwrightError):
    """The task becomes a dead letter at once, with this `reason`.

    If several are not marked as done, they are first tried again singly, with no attempt spent.
    So only the one that gives up dies.
    """

    def __init__(self, reason: str) -> None:
        self.reason = checks.instance("reason", reason, str)
        super().__init__(reason)
