"""How an actor sits out a store's failure."""

from ....messages import StoreFailed, StoreRecovered
from ...runtime.context import BaseContext
from ...runtime.supervision.policy import exponential
from ...runtime.time.clock import nanoseconds


def backoff(first: float, limit: float, step: int, chance: float) -> float:
    """`chance` is from 0 to 1, so that those who failed together don't come back together."""
    return exponential(first, limit, step) * (0.8 + chance / 5)


class Outage:
    """Shows in `health()` while it lasts, and is an event when it begins and ends."""

    def __init__(self, context: BaseContext) -> None:
        self._context = context
        self._failures: dict[object, int] = {}

    @property
    def lasts(self) -> bool:
        return bool(self._failures)

    def failed(self, error: Exception, part: object = None) -> int:
        """Returns when to try this part of the store again, on the monotonic clock."""
        context = self._context
        if not self._failures:
            context.emit(StoreFailed(context.name, str(error)))
        context.problem("store", str(error))
        step = self._failures.get(part, 0)
        self._failures[part] = step + 1
        wait = backoff(0.05, 2, step, context.services.scheduler.random())
        return context.clock.monotonic_ns() + nanoseconds(wait)

    def worked(self, part: object = None) -> None:
        if self._failures.pop(part, None) and not self._failures:
            self._context.problem("store", None)
            self._context.emit(StoreRecovered(self._context.name))
