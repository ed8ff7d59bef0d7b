"""The batches that a worker holds: claiming, renewing and settling them. It outlives restarts."""

import operator
import threading
from collections import Counter
from typing import Any

from ...messages import BatchFailed, LeaseLost, StoreError, TaskDead
from ...messages.locks import new_lock
from ...stores.contract import text
from ...stores.contract.backlog import CRASHED, Action, Claimed, Settlement, Wanted
from ...stores.contract.steps import in_steps
from ...stores.rules.backlog import RENEWALS
from ..actor import Context
from ..client.backlog import batches
from ..client.backlog.batches import START_WITHIN, ClaimOptions
from ..client.connection.fences import Handler
from ..runtime.mail.events import in_words
from ..runtime.time.ticker import Alarm
from .after_stop import settle_later
from .leased_batch import LeasedBatch, Terms, is_simple
from .lost_leases import LostLeases
from .misfits import LeftToAnother
from .quick_leases import QuickLeases
from .runner import Runner
from .running_keys import QueueKey, RunningKeys

_ALONE_PATIENCE = 10 * 10**9  # a last attempt that hasn't had its turn by then is handed back
_ALONE_RETRY_US = 5_000_000
_OUTLASTED = "its lease ran out before it could be renewed: did the handler keep the GIL?"
_FENCED_RETRY_US = 1_000_000
_BUSY_RETRY_US = 1_000_000
_CHECK_EVERY = 500_000_000
_DEFERS_FOR = 30 * 10**9
_FOR_LOST_LEASES = 100_000_000  # of each pass, so that the leases that it still has are renewed

_size_of = operator.attrgetter("size")
_ACK_ALL = Action.ACK_ALL  # to look up a member takes long enough for a drain to feel it


class Leases:
    """For the worker's own thread. The methods that call the store raise `StoreError`."""

    def __init__(self, context: Context, options: ClaimOptions, runner: Runner) -> None:
        self.held: dict[QueueKey, LeasedBatch] = {}
        self.figures = Counter(batches=0, tasks=0, failures=0, dead=0, lost=0, put_off=0)
        self.renew_at = self.check_at = 0
        self.start_within: int | None = None  # as the queue's settings were at the last claim
        self.defers_until = 0  # to other workers, which may be able to run what this one can't
        self.stopping = False
        self.may_have_freed = False  # a key or a place within a limit, since this was last reset
        self._has_no_limits = False  # as far as the last claim has shown
        self._context = context
        self._emit = context.emit
        self._now = context.clock.monotonic_ns
        self._store = context.link.store
        self._fences = context.link.fences
        self._running_keys = context.shared(RunningKeys)
        self._options = options
        self._runner = runner
        self._unsettled: dict[LeasedBatch, Settlement] = {}
        self._lost = LostLeases(self._store)
        self._alone: list[LeasedBatch] = []
        self._watchdog: Alarm | None = None
        self._decoding = new_lock()
        self.quick = QuickLeases(runner, self._running_keys, self.held)

    @property
    def needs_renewals(self) -> bool:
        is_counted = self._lost.running and self.start_within is not None
        return bool(self.held or self._runner.quick_runs.runs or is_counted)

    @property
    def has_more_to_settle(self) -> bool:
        return not self._lost.are_settled

    def claim(self, keys: int, limit: int, *, quickly: bool) -> tuple[Claimed, list[LeasedBatch]]:
        """Also returns the batches, unless they go `quickly`: see `quick_runs.py`."""
        options, now, revocations = self._options, self._now(), self._runner.revocations
        wanted = (options.batch_limit(limit), options.lease, self._context.system.node)
        with self.quick.acknowledging(now) as done:
            after = (done.fences, options.keep)
            got = self._store.backlog.claim(Wanted(options.queue, None, keys, *wanted, *after))
            done.ended = got.acknowledged
        for name in got.buried:
            fields = batches.log_fields_of_dead(self._store, options.queue, name)
            self._dead(name.key, CRASHED, None, fields)
        if self._fences.closed:
            got = self._without_the_fenced(got)
        if not self.needs_renewals:
            self.renew_at, self.check_at = now + options.lease * 1000 // 3, now + _CHECK_EVERY
        if got.claims:
            self.start_within = got.start_within
        self._has_no_limits = bool(got.claims) and got.start_within is None
        answered, expires = self._now(), now + options.lease * 1000
        start_by = min(expires, answered + START_WITHIN)
        terms = Terms(options, self._decoding, answered, expires, start_by)
        within = None if got.start_within is None else now + got.start_within * 1000
        group: list[LeasedBatch] = []
        if got.claims and not (
            quickly and self.quick.start(got.claims, terms, revocations, within)
        ):
            self.quick.end_all()
            got = self._admit(got, terms, revocations, within, group)
        if got.claims and self._watchdog is None:
            self._watch()
        return got, group

    def _admit(
        self,
        got: Claimed,
        terms: Terms,
        revocations: int,
        within: int | None,
        group: list[LeasedBatch],
    ) -> Claimed:
        """Adds its batches to the `group`."""
        options, ordinary = self._options, list[LeasedBatch]()
        for claim in got.claims:
            batch = None
            if not is_simple(claim):
                try:
                    batch, held = batches.open_batch(self._store, options, claim)
                except StoreError as error:  # that key waits for its lease to end; the others run
                    got = got._replace(trouble=error)
                    continue
                if held.damage:
                    fields = batches.log_fields_of_damaged(claim, held)
                    self._dead(claim.key, held.damage, None, fields)
                if not batch.tasks:
                    continue
            key = QueueKey(f"{options.queue}\t{claim.key}")
            leased = LeasedBatch.of(key, claim, terms, batch)
            if earlier := self.held.get(key):
                self._lose(earlier)
            self.held[key] = leased
            group.append(leased)
            if claim.crashed and batches.must_run_alone(leased.held.options, claim):
                self._alone.append(leased)
                self._running_keys.last_attempts.append(leased)
            else:
                ordinary.append(leased)
        self._runner.admit(ordinary, revocations, within)
        return got

    def _without_the_fenced(self, got: Claimed) -> Claimed:
        fenced = {it.key: it for it in got.claims if self._fences.is_closed(text.tenant_of(it.key))}
        back = [
            Settlement(key, claim.fence, Action.RELEASE, delay=_FENCED_RETRY_US)
            for key, claim in fenced.items()
        ]
        trouble = self._store.backlog.settle(self._options.queue, back).trouble if back else None
        claims = [claim for claim in got.claims if claim.key not in fenced]
        return got._replace(claims=claims, trouble=got.trouble or trouble)

    def fence(self, tenant: str) -> None:
        """Call off that tenant's batches. The handlers that run on can store nothing more."""
        self.quick.end_all()
        running, coroutines = self._runner.running, self._context.coroutines

        def handler_of(leased: LeasedBatch) -> Handler:
            def is_caller() -> bool:
                is_its_thread = threading.current_thread().name == leased.thread
                is_its_thread &= not leased.held.options.is_async  # or that has moved on
                return is_its_thread or coroutines.calling_handler() is leased

            return Handler(lambda: not leased.ended or leased in running, is_caller)

        for leased in dict.fromkeys([*self.held.values(), *list(running)]):
            if text.tenant_of(leased.claim.key) == tenant and (
                leased in running or not leased.ended
            ):
                leased.excused = True
                self._fences.silence(handler_of(leased))
                leased.call_off()

    def acknowledge(self) -> None:
        """Tell the store what the quick runs have done. A claim does so too."""
        with self.quick.acknowledging(self._now()) as done:
            if done.fences:
                self.may_have_freed |= not self._has_no_limits
                queue, keep = self._options.queue, self._options.keep
                done.ended = self._store.backlog.acknowledge(queue, done.fences, keep)

    def settle(self) -> int:
        """Tell the store how the other batches went. Returns how many have run, with those."""
        ended, unsettled = self._runner.finished, self._unsettled
        count = len(ended)  # first, as a batch leaves its quick run before it ends
        self.quick.hold_those_that_left()
        ran, self.quick.acknowledged = self.quick.acknowledged, 0
        self.figures.update(batches=ran, tasks=ran)
        for _ in range(count):
            leased = ended.popleft()
            ran += leased.ran
            if self.held.get(leased.key) is leased:
                try:
                    unsettled[leased] = self._outcome(leased)
                except BaseException as error:  # as from the host's logging; it must still end
                    delay = batches.retry_delay(leased.batch, 1)
                    unsettled[leased] = batches.failure(leased.batch, leased.error or error, delay)
                    raise
            else:
                self.may_have_freed = True
                if leased in self._lost.running:
                    self._lost.note_end(leased, has_limits=self.start_within is not None)
                if leased.failed:  # its lease is gone, and the error must not go with it
                    self._report_failure(leased, None)
        if unsettled:
            self.may_have_freed |= not self._has_no_limits
            self._send(dict(unsettled))
        until = self._now() + _FOR_LOST_LEASES
        self.figures["tasks"] += self._lost.settle(lambda: self.stopping or self._now() < until)
        return ran

    def renew(self) -> None:
        """Extend the leases together, each before much more than a third of it has passed.

        To renew a batch costs many times as much as to acknowledge it. So this leaves out those
        that have ended, and the young ones, as most that are claimed ahead end in a moment.
        """
        if self.needs_renewals and (now := self._now()) >= self.renew_at:
            third = self._options.lease * 1000 // 3
            if self._watchdog is None:  # it can miss a batch that is leaving its quick run
                self._watch()
            due_at = {it: it.expires - 2 * third for it in self.held.values() if not it.ended}
            soon = now + third // 2
            self._touch([leased for leased, at in due_at.items() if at <= soon])
            if self.start_within is not None:
                self._lost.renew()
            self.renew_at = min([now + third, *(at for at in due_at.values() if at > soon)])

    def check(self) -> None:
        """Twice a second, store what the running handlers have marked, and look for cancels."""
        if not self.held or (now := self._now()) < self.check_at:
            return
        self.check_at = now + _CHECK_EVERY  # first, so that a call for another during it is kept
        going_on = [leased for leased in self.held.values() if not leased.ended]
        self._touch([each for each in going_on if each.has_new_marks])
        queue = self._options.queue
        keys = [leased.claim.key for leased in going_on]
        for key, fence in self._store.backlog.cancelled_leases(queue, keys) if keys else ():
            leased = self.held.get(QueueKey(f"{queue}\t{key}"))
            if leased and leased.claim.fence == fence and not leased.cancelled:
                leased.cancelled = True
                leased.call_off()

    def start_last_attempts(self, *, give_up: bool) -> None:
        """Start a last attempt once nothing else runs, and have the store note that it is alone."""
        running_keys = self._running_keys
        for leased in self._alone[:]:
            if leased.ran or leased.ended:
                continue
            now = self._now()
            if give_up or leased.called_off or now - leased.claimed > _ALONE_PATIENCE:
                with running_keys.lock:
                    self._runner.end(leased, None)
            elif running_keys.hold_for(leased, leased.claimed, now) and self._runner.has_room_for(
                leased
            ):
                if self._is_paused(leased):  # since its claim, which may be seconds ago
                    with running_keys.lock:
                        self._runner.end(leased, None)
                    continue
                self._send(
                    {leased: batches.settlement(leased.batch, Action.ISOLATE, self._options.lease)}
                )
                if not leased.called_off:
                    leased.ran, running_keys.started = True, leased
                    self._runner.start_alone(leased)

    def excuse(self) -> None:
        """It is no fault of the running handlers if they are called off before the next renewal."""
        self.quick.end_all()
        for leased in self.held.values():
            leased.excused |= not leased.ended or leased.called_off

    def leave_running(self) -> None:
        """The worker stops now. Store what the handlers that are still running have marked."""
        with self._running_keys.lock:
            running = [leased for leased in self.held.values() if not leased.ended]
            for leased in [*running, *(each for each in self._lost.running if not each.ended)]:
                settle_later(leased, self._context)
        for leased in running:
            self._forget(leased)
        for step in in_steps(running, _size_of):
            marks = [batches.handing_back(leased.batch, Action.ABANDON) for leased in step]
            if trouble := self._store.backlog.settle(self._options.queue, marks).trouble:
                raise trouble

    def close(self) -> None:
        self._context.cancel(self._watchdog)
        for leased in list(self.held.values()):
            self._forget(leased)

    def _is_paused(self, leased: LeasedBatch) -> bool:
        queues, queue = self._store.queues, self._options.queue
        tenant = text.escape(leased.batch.tenant)
        return queues.settings(queue).paused or tenant in queues.paused_tenants(queue)

    def _touch(self, group: list[LeasedBatch]) -> None:
        marks, lease = [leased.held.marks for leased in group], self._options.lease
        outcomes = {each: batches.settlement(each.batch, Action.TOUCH, lease) for each in group}
        self._send(outcomes)
        for leased, count in zip(group, marks, strict=True):
            leased.marks_stored = count
            if self.held.get(leased.key) is leased:  # or else the store has not taken them
                leased.held.forget_results(outcomes[leased].done)

    def _outcome(self, leased: LeasedBatch) -> Settlement:
        if leased.completed:
            return leased.acknowledgement()
        batch = leased.batch
        if not batch.tasks:
            return batches.burial(leased.claim, leased.held)
        if leased.error and batches.put_off_by(leased.error) is not None:
            self.figures["put_off"] += 1
            if isinstance(leased.error, LeftToAnother):
                self.defers_until = self._now() + _DEFERS_FOR
            return batches.failure(batch, leased.error, 0)
        if leased.error and leased.failed and not leased.blameless:
            delay = batches.retry_delay(batch, self._context.scheduler.random())
            outcome = batches.failure(batch, leased.error, delay)
            self._report_failure(leased, outcome)
            return outcome
        if leased.failed:
            self._report_failure(leased, batches.handing_back(batch))
        elif leased.ran and not leased.blameless:
            # Without an attempt spent, a handler that always does this would run for ever.
            self._report_loss(leased)
            return batches.failure(batch, _OUTLASTED, 0)
        delay = _BUSY_RETRY_US if leased.key in self._running_keys.keys else 0
        if leased in self._alone and not leased.ran and not self.stopping:
            delay = _ALONE_RETRY_US
        return batches.handing_back(batch, delay=delay)

    def _report_failure(self, leased: LeasedBatch, outcome: Settlement | None) -> None:
        batch, error = leased.batch, leased.error
        assert error is not None
        last = outcome is not None and batches.buries(batch, outcome)
        retry_in = None if last else outcome.delay / 1e6 if outcome else 0.0
        self.figures["failures"] += 1
        where = (batch.queue, batch.tenant, batch.key)
        event = BatchFailed(*where, batch.attempt, in_words(error), retry_in)
        self._emit(event, error, **batches.log_fields(batch))

    def _send(self, outcomes: dict[LeasedBatch, Settlement]) -> None:
        """A part of the store that fails holds up no other."""
        error = None
        for group in in_steps(outcomes, _size_of):
            if error and not self._store.is_partitioned:
                break
            expires = self._now() + self._options.lease * 1000
            left, trouble = self._store.backlog.settle(
                self._options.queue, [outcomes[each] for each in group]
            )
            error, batches_done, tasks_done = error or trouble, 0, 0
            for leased in group:
                outcome = outcomes[leased]
                if trouble and outcome.key not in left:
                    continue
                count = left[outcome.key]
                if count != 0 and outcome.action not in RENEWALS:
                    self.may_have_freed = True
                if count is None:
                    self._lose(leased)
                elif outcome.action is _ACK_ALL:
                    self._forget(leased)
                    batches_done, tasks_done = batches_done + 1, tasks_done + len(outcome.done)
                elif outcome.action in RENEWALS:
                    leased.expires = expires
                    leased.excused &= leased.called_off
                else:
                    self._ended_early(leased, outcome)
            self.figures.update(batches=batches_done, tasks=tasks_done)
        if error:
            raise error

    def _ended_early(self, leased: LeasedBatch, outcome: Settlement) -> None:
        self._forget(leased)
        if outcome.action is not Action.BURY:
            self.figures["tasks"] += len(outcome.done)
        if batches.buries(leased.batch, outcome):
            fields = batches.log_fields(leased.batch)
            if not leased.batch.tasks:
                fields = batches.log_fields_of_damaged(leased.claim, leased.held)
            self._dead(outcome.key, outcome.error, leased.error if leased.failed else None, fields)

    def _lose(self, leased: LeasedBatch) -> None:
        has_outcome = leased in self._unsettled
        if leased in self._alone and not leased.ran:  # nobody else would end it
            with self._running_keys.lock:
                self._runner.end(leased, None)
        self._forget(leased)
        if not leased.held.ended_by_hand:
            if has_outcome:
                self._lost.note_refusal(leased)
            else:
                self._lost.running[leased] = None
            leased.call_off()
            self._report_loss(leased)

    def _report_loss(self, leased: LeasedBatch) -> None:
        batch = leased.batch
        self.figures["lost"] += 1
        event = LeaseLost(batch.queue, batch.tenant, batch.key, batch.fence)
        self._emit(event, **batches.log_fields(batch))

    def _forget(self, leased: LeasedBatch) -> None:
        del self.held[leased.key]
        self._unsettled.pop(leased, None)
        if self._alone and leased in self._alone:
            self._alone.remove(leased)
            self._running_keys.withdraw(leased)

    def _dead(
        self, key: str, error: str, cause: BaseException | None, fields: dict[str, Any]
    ) -> None:
        self.figures["dead"] += 1
        event = TaskDead(self._options.given_queue, *text.split_key(key), error)
        self._emit(event, cause, **fields)

    def _watch(self) -> None:
        """Call off the handlers whose leases may have run out.

        This runs on the ticker, as the worker's thread may be waiting for the store just then.
        """
        self._watchdog, now = None, self._now()
        ends: list[int] = []
        quick_runs = self._runner.quick_runs
        held = list(self.held.values())
        for run in quick_runs.runs:
            if run.terms.expires > now:
                ends.append(run.terms.expires)
            else:
                held += (*quick_runs.take_out_all(run), *list(run.left.values()))
        for leased in held:
            if leased.expires > now:
                ends.append(leased.expires)
            elif not leased.ended:
                leased.call_off()
        if ends:
            self._watchdog = self._context.call_at(min(ends), self._watch)
