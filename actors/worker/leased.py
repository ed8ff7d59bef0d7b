"""A batch, from its claim until the store knows how it went."""

import asyncio
from collections.abc import Callable

import attrs

from ...messages import Batch
from ..client import batches
from ..runtime.coroutines import Running
from ..runtime.ticker import Alarm
from .running import QueueKey


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class LeasedBatch:
    batch: Batch
    held: batches.Held
    key: QueueKey
    claimed: int  # when the claim's answer came, on the monotonic clock
    expires: int  # the soonest that its lease can end
    start_by: int  # or else it is handed back
    marks_stored: int = 0
    ran: bool = False
    ended: bool = False  # its outcome is known
    error: BaseException | None = None
    excused: bool = False  # a stop or an outage has come since its lease was last renewed
    timed_out: bool = False
    cancelled: bool = False  # one of its tasks is
    coroutine: Running | None = None
    thread: str = ""  # the name of a plain handler's
    alarm: Alarm | None = None  # for its timeout
    on_return: Callable[[], None] | None = None  # if its worker has stopped

    def __str__(self) -> str:
        return f"key {self.batch.key!r} of queue {self.batch.queue!r}"

    @property
    def called_off(self) -> bool:
        return batches.is_lost(self.batch)

    @property
    def completed(self) -> bool:
        """Whether its handler did all its work. One that was told to stop may have left early."""
        told = batches.loss_was_seen(self.batch) or (self.coroutine and self.coroutine.cancelled)
        return self.ran and self.error is None and not told

    @property
    def failed(self) -> bool:
        """Whether its handler raised, other than `RetryAfter` or by our cancelling it."""
        cancelled = self.called_off and isinstance(self.error, asyncio.CancelledError)
        return self.error is not None and not cancelled and batches.put_off_by(self.error) is None

    @property
    def blameless(self) -> bool:
        """Whether it was called off through no fault of its own, and so spends no attempt."""
        return self.cancelled or (self.called_off and self.excused and not self.timed_out)

    def as_abandoned(self) -> str:
        """For a stop's report. Its pool or its loop names it in the same words."""
        if self.coroutine:
            return f"{self} (cancelled)"
        if self.thread and not self.ended:
            return f"{self} (thread {self.thread})"
        return f"{self} (called off)"

    def call_off(self) -> None:
        self.batch.lost = True
        if self.coroutine:
            self.coroutine.cancel()
