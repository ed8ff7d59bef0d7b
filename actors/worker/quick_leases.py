"""The worker's own side of its quick runs: it starts them, and sees to what comes out of them."""

import contextlib
from collections import deque
from collections.abc import Collection, Generator, Iterable, Sequence

import attrs

from ...stores.contract.backlog import Claim
from .leased_batch import LeasedBatch, Terms, is_simple
from .quick_runs import QuickRun, Waiting
from .runner import Runner
from .running_keys import QueueKey, RunningKeys

_LONGEST_RUN = 100_000_000  # as nothing renews or checks its batches meanwhile


@attrs.define
class ToAcknowledge:
    fences: dict[str, int]
    ended: Collection[str] = ()  # as the store has answered


class QuickLeases:
    """For the worker's own thread. A batch that needs more than an acknowledgement is `held`."""

    def __init__(
        self, runner: Runner, running_keys: RunningKeys, held: dict[QueueKey, LeasedBatch]
    ) -> None:
        self.acknowledged = 0  # batches, since this was last reset
        self._runner = runner
        self._runs = runner.quick_runs
        self._running_keys = running_keys
        self._held = held

    def start(
        self, claims: Sequence[Claim], terms: Terms, revocations: int, within: int | None
    ) -> bool:
        """Returns False if they must go the long way. With limits, they start `within` a time."""
        queue, held = terms.options.queue, self._held
        with contextlib.suppress(ValueError, IndexError):  # the first tells what most are like
            if not terms.options.of_task(claims[0].tasks[0][-1]).is_quick:
                return False
        waiting = deque([(QueueKey(f"{queue}\t{it.key}"), it) for it in claims if is_simple(it)])
        if len(waiting) < len(claims) or (held and any(key in held for key, _ in waiting)):
            return False
        terms = attrs.evolve(terms, start_by=min(terms.start_by, within or terms.start_by))
        span = min(_LONGEST_RUN, terms.options.lease * 1000 // 3)
        over_at = min(terms.claimed + span, terms.start_by)
        run = QuickRun(terms, over_at, waiting, len(waiting), revocations)
        return self._runner.admit_quickly(run)

    def end_all(self) -> None:
        for run in reversed(self._runs.runs):
            self._hold_done(self._collect(run, is_over=True), run.terms)

    @contextlib.contextmanager
    def acknowledging(self, now: int) -> Generator[ToAcknowledge]:
        """Gives the batches that are done. Those that have not ended by its end are held."""
        runs = self._runs
        runs.has_news = False
        if self._running_keys.last_attempts or any(run.over_at <= now for run in runs.runs):
            self.end_all()
        groups = [(self._collect(run, is_over=False), run.terms) for run in runs.runs]
        asked = ToAcknowledge({it.key: it.fence for done, _ in groups for _, it in done})
        try:
            yield asked
        finally:
            self.acknowledged += len(asked.ended)
            if len(asked.ended) < len(asked.fences):
                ended = set(asked.ended)
                for done, terms in groups:
                    self._hold_done((each for each in done if each[1].key not in ended), terms)

    def hold_those_that_left(self) -> None:
        for run in self._runs.runs:
            self._held |= {each.key: each for each in self._runs.take_leaving(run)}

    def _collect(self, run: QuickRun, *, is_over: bool) -> list[Waiting]:
        """Returns those that are done."""
        done, unstarted, leased = self._runs.collect(run, is_over=is_over)
        waiting = [LeasedBatch.of(key, claim, run.terms, None) for key, claim in unstarted]
        self._held |= {each.key: each for each in (*leased, *waiting)}
        if waiting:
            self._runner.readmit(waiting, run)
        return done

    def _hold_done(self, done: Iterable[Waiting], terms: Terms) -> None:
        with self._running_keys.lock:
            for key, claim in done:
                leased = self._held[key] = LeasedBatch.of(key, claim, terms, None)
                leased.ran = True
                self._runner.end(leased, None)
