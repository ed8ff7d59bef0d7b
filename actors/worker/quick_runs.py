"""The short way through a worker, for a claim of many simple batches whose handler is quick.

Threads take such batches straight from their claim, with no lock and no `LeasedBatch` for each.
Whatever is unusual leaves the run as a `LeasedBatch`, and goes the long way from there. That is a
batch that fails or gets a mark, and all that is left of a run once its short time is over.
"""

import contextlib
import operator
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import attrs

from ...messages import Batch
from ...stores.contract.backlog import Claim
from .leased_batch import LeasedBatch, Terms
from .running_keys import QueueKey, RunningKeys

T = TypeVar("T")
Waiting = tuple[QueueKey, Claim]

_key_of = operator.itemgetter(0)


class Collected(NamedTuple):
    done: list[Waiting]
    unstarted: list[Waiting]
    leased: list[LeasedBatch]  # whose handlers run, or have ended in some unusual way


class Started(NamedTuple):
    claim: Claim
    batch: Batch
    at: int
    thread: str


@attrs.define(eq=False)
class QuickRun:
    """The batches of one claim. Their keys count as running until they have left it.

    Whoever pops a batch from one of these collections has it, so no lock is needed.
    """

    terms: Terms
    over_at: int
    waiting: deque[Waiting]
    count: int  # of the batches that the worker has not had back
    revocations: int  # the runner's, before the claim
    running: dict[QueueKey, Started] = attrs.Factory(dict[QueueKey, Started])
    done: deque[Waiting] = attrs.Factory(deque[Waiting])
    left: dict[QueueKey, LeasedBatch] = attrs.Factory(dict[QueueKey, LeasedBatch])  # as they ran
    leaving: deque[LeasedBatch] = attrs.Factory(deque[LeasedBatch])  # for the worker to hold


class QuickRuns:
    """Those of one worker, oldest first."""

    def __init__(self, running_keys: RunningKeys, on_leave: Callable[[LeasedBatch, int], None]):
        self.runs: list[QuickRun] = []  # never changed, but replaced
        self.has_news = False  # since the worker last collected what is done
        self._running_keys = running_keys
        self._on_leave = on_leave

    @property
    def waiting(self) -> int:
        return sum(len(run.waiting) for run in self.runs)

    def next_to_work_on(self, now: int) -> QuickRun | None:
        if self._running_keys.last_attempts:
            return None
        return next((run for run in self.runs if run.waiting and now < run.terms.start_by), None)

    def recall(self, claimed_by: int) -> None:
        """Start no more of those that were claimed by then."""
        for run in self.runs:
            if run.terms.claimed <= claimed_by:
                run.terms.start_by = run.over_at = 0

    def end_soon(self) -> None:
        for run in self.runs:
            run.over_at = 0

    def take_out(self, run: QuickRun, key: QueueKey) -> LeasedBatch | None:
        """A batch whose handler runs, or has just returned. Call it under `RunningKeys.lock`."""
        if started := run.running.pop(key, None):
            leased = run.left[key] = LeasedBatch.of(key, started.claim, run.terms, started.batch)
            leased.ran, leased.thread = bool(started.batch.tasks), started.thread
            self._on_leave(leased, started.at)
            run.leaving.append(leased)
        return run.left.get(key)

    def collect(self, run: QuickRun, *, is_over: bool) -> Collected:
        """For the worker's thread: what has come out of a run, or all of one that `is_over`."""
        got = Collected([], [], [])
        while True:
            if is_over:
                got.unstarted.extend(_pop_all(run.waiting))
                self.take_out_all(run)
            got.done.extend(_pop_all(run.done))
            got.leased.extend(_pop_all(run.leaving))
            if not is_over or sum(map(len, got)) == run.count:
                break
            time.sleep(0)  # a thread has one in hand, between two of the run's collections
        with self._running_keys.lock:
            self._running_keys.keys.difference_update(map(_key_of, (*got.done, *got.unstarted)))
        self._count_off(run, sum(map(len, got)))
        return got

    def take_leaving(self, run: QuickRun) -> list[LeasedBatch]:
        self._count_off(run, len(leased := _pop_all(run.leaving)))
        return leased

    def take_out_all(self, run: QuickRun) -> list[LeasedBatch]:
        with self._running_keys.lock:
            return [leased for key in list(run.running) if (leased := self.take_out(run, key))]

    def _count_off(self, run: QuickRun, count: int) -> None:
        run.count -= count
        self.runs = [each for each in self.runs if each.count]


def _pop_all(items: deque[T]) -> list[T]:
    """While other threads may pop and append too."""
    popped: list[T] = []
    with contextlib.suppress(IndexError):
        for _ in range(len(items)):
            popped.append(items.popleft())
    return popped
