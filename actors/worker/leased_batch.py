"""A batch, from its claim until the store knows how it went."""

import asyncio
from collections.abc import Callable

import attrs

from ...messages import Batch
from ...messages.locks import Lock
from ...stores.contract.backlog import Action, Claim, Settlement
from ...stores.contract.steps import ROW_BYTES
from ..client.backlog import batches
from ..runtime.execution.coroutines import Running
from ..runtime.time.ticker import Alarm
from .running_keys import QueueKey

_ACK_ALL = Action.ACK_ALL  # to look up a member takes long enough for a drain to feel it


def is_simple(claim: Claim) -> bool:
    """Whether it is the usual one: a single small task, and no crash before it."""
    tasks = claim.tasks
    return len(tasks) == 1 and len(tasks[0][-1]) <= ROW_BYTES and not claim.crashed


@attrs.define
class Terms:
    """What the batches of one claim have in common. Times are on the monotonic clock."""

    options: batches.ClaimOptions
    decoding: Lock  # the worker's, so that two threads don't each keep a `Batch`
    claimed: int  # when the claim's answer came
    expires: int  # the soonest that their leases can end
    start_by: int  # or else they are handed back


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class LeasedBatch:
    """A simple claim is a `Batch` only while its handler runs.

    So it is decoded while the worker waits for the store. And the garbage collector, whose time
    goes by the objects that wait, has far fewer to look at.
    """

    claim: Claim
    options: batches.ClaimOptions
    _decoding: Lock
    _batch: Batch | None  # only a simple claim's may be None
    key: QueueKey
    claimed: int
    expires: int
    start_by: int
    marks_stored: int = 0
    ran: bool = False
    ended: bool = False  # its outcome is known
    error: BaseException | None = None
    excused: bool = False  # a stop or an outage has come since its lease was last renewed
    cancelled: bool = False  # one of its tasks is
    coroutine: Running | None = None
    thread: str = ""  # the name of a plain handler's
    alarm: Alarm | None = None  # for its timeout
    on_return: Callable[[], None] | None = None  # if its worker has stopped

    @classmethod
    def of(cls, key: QueueKey, claim: Claim, terms: Terms, batch: Batch | None) -> "LeasedBatch":
        times = (terms.claimed, terms.expires, terms.start_by)
        return cls(claim, terms.options, terms.decoding, batch, key, *times)

    def __str__(self) -> str:
        return f"key {self.batch.key!r} of queue {self.batch.queue!r}"

    @property
    def batch(self) -> Batch:
        if (batch := self._batch) is None:
            decoded = batches.decode_single(self.options, self.claim)
            with self._decoding:
                if (batch := self._batch) is None:
                    batch = self._batch = decoded
        return batch

    @property
    def held(self) -> batches.Held:
        return batches.held(self.batch)

    @property
    def size(self) -> int:
        """What settling it may have to read or write."""
        return len(self.claim.tasks[0][-1]) if self._batch is None else self.held.size

    @property
    def has_new_marks(self) -> bool:
        return self._batch is not None and self.held.marks != self.marks_stored

    @property
    def called_off(self) -> bool:
        return (batch := self._batch) is not None and batches.is_lost(batch)

    @property
    def completed(self) -> bool:
        """Whether its handler did all its work. One that was told to stop may have left early."""
        saw_loss = (batch := self._batch) is not None and batches.loss_was_seen(batch)
        told = saw_loss or (self.coroutine and self.coroutine.cancelled)
        return self.ran and self.error is None and not told

    @property
    def failed(self) -> bool:
        """Whether its handler raised, other than `RetryAfter` or by our cancelling it."""
        cancelled = self.called_off and isinstance(self.error, asyncio.CancelledError)
        return self.error is not None and not cancelled and batches.put_off_by(self.error) is None

    @property
    def blameless(self) -> bool:
        """Whether it was called off through no fault of its own, and so spends no attempt."""
        return self.cancelled or (self.called_off and self.excused and not self.held.timed_out)

    def acknowledgement(self) -> Settlement:
        if (batch := self._batch) is not None:
            return batches.settlement(batch, _ACK_ALL)
        claim = self.claim
        return Settlement(
            claim.key, claim.fence, _ACK_ALL, (claim.tasks[0][0],), keep=self.options.keep
        )

    def drop_batch(self) -> None:
        """Its handler has returned. The `Batch` goes, unless it says more than the claim does."""
        if (batch := self._batch) is not None and batches.is_untouched(batch):
            is_usual = is_simple(self.claim) and batches.held(batch).options.is_quick
            self._batch = None if is_usual else batch

    def as_abandoned(self) -> str:
        """For a stop's report. Its pool or its loop names it in the same words."""
        if self.coroutine:
            return f"{self} (cancelled)"
        if self.thread and not self.ended:
            return f"{self} (thread {self.thread})"
        return f"{self} (called off)"

    def call_off(self) -> None:
        self.batch.lost = True
        for hear in self.held.on_call_off:
            hear()
        if self.coroutine:
            self.coroutine.cancel()
