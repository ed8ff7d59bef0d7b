"""When to claim, and how much."""

# pyright: reportPrivateUsage=false

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from ...messages import Batch, InvalidType, StoreError, Tick, WorkReport, checks
from ...stores.contract.wakeups import LeasesRevoked, Missed, WakeUp, WorkReady
from ..actor import Actor, Context
from ..client.backlog.backlog import MAX_BATCH, claim_options
from ..client.backlog.batches import START_WITHIN, ClaimOptions
from ..client.connection.fences import Fence
from ..client.connection.housekeeping import Housekeeping
from ..client.connection.outage import Outage
from ..runtime.reminder import Reminder
from ..runtime.time.clock import NEVER, ManualClock, nanoseconds
from ..runtime.waiting.waits import Reply
from .executors import Dispatcher, Executor, executor_for
from .leased_batch import LeasedBatch
from .leases import Leases
from .places import Places
from .runner import Runner
from .running_keys import RunningKeys

_HEAD_START = 100_000_000  # of the other workers, once this one has met a task that it can't run
_RECENT = 0.05  # it claims ahead twice what it finished in the last of these
_MOST_A_CLAIM = 1000  # so that one step of the store takes them all
_MOST_AHEAD = 2 * _MOST_A_CLAIM  # so that the store works on one claim, and the handlers on another
_MOST_AHEAD_IN_TURN = 640  # in a fair queue, a new tenant waits for about two claims


class _Pass:
    """There may be something to settle, renew or claim."""


class _Settled(NamedTuple):
    at: float
    batches: int


class _OfTheSystem:
    """The places of a system that has a `concurrency`."""

    def __init__(self) -> None:
        self._by_limit: dict[int, Places] = {}

    def places(self, limit: int) -> Places:
        return self._by_limit.setdefault(limit, Places(limit))


class _Work:
    """All that is under way, which a restarted worker takes over."""

    def __init__(self, context: Context, worker: "BacklogWorker", options: ClaimOptions) -> None:
        self.reminder = Reminder(context, _Pass())
        self.outage = Outage(context)
        self.changed = Reply()  # what a stopping worker waits for
        self.running_keys = context.shared(RunningKeys)
        self.scheduler = context.scheduler
        timeout = nanoseconds(checks.seconds("timeout", worker.timeout or 0, zero=True))
        self.is_chosen = context.system.queues is None or worker.queue in context.system.queues
        self.places = worker._shared_places(context)
        executor = functools.partial(worker._executor, context)
        self.runner = Runner(
            context, executor, worker.concurrency, timeout or None, self.poke, self.places
        )
        options = options._replace(is_stopping=lambda: context.is_stopping, timeout=timeout or None)
        if isinstance(
            context.clock, ManualClock
        ):  # a `ManualClock` stands still while a handler runs
            options = options._replace(on_mark=self.check_now)
        self.leases = Leases(context, options._replace(route=worker._router(options)), self.runner)
        self.recent: deque[_Settled] = deque()
        self.askers: list[tuple[Reply, list[LeasedBatch]]] = []
        self.claim_at = 0  # NEVER while the queue is known to be empty
        self.retry_at = 0  # after a failure of the store

    def check_now(self) -> None:
        self.leases.check_at = 0
        self.runner.quick_runs.end_soon()
        self.poke()

    def poke(self) -> None:
        if self.leases.stopping:
            self.changed.answer()
        else:
            self.reminder.now()


@attrs.define
class BacklogWorker(Actor):
    """The actor that runs a queue's tasks. It answers `Tick` with a `WorkReport`.

    Args:
        queue: To take tasks from.
        handler: Plain or `async`, and given a `Batch`. If it raises, the batch has failed.
        concurrency: How many keys run at once.
        batch: The most tasks of one key in a call, up to 1,000.
        lease: Renewed while the handler runs. It is how long a dead node's keys wait.
        attempts: How many a task has before it becomes a dead letter.
        backoff: How long a key waits after its first failure. It doubles, up to an hour.
        timeout: A batch that runs for longer has failed. By default there is none. A handler that
            runs on gives up its place, and keeps only its key.
        interval: The polling, for a wake-up that was missed.

    Example:
        system.spawn(BacklogWorker("emails", lambda batch: [send(t.payload) for t in batch]))
    """

    _is_built_in = True
    queue: str
    handler: Callable[[Batch], Any]
    concurrency: int = attrs.field(default=8, kw_only=True)
    batch: int = attrs.field(default=32, kw_only=True)
    lease: checks.Duration = attrs.field(default=120.0, kw_only=True)
    attempts: int = attrs.field(default=4, kw_only=True)
    backoff: checks.Duration = attrs.field(default=5.0, kw_only=True)
    timeout: checks.Duration | None = attrs.field(default=None, kw_only=True)
    interval: checks.Duration = attrs.field(default=2.0, kw_only=True)
    _options: ClaimOptions = attrs.field(init=False, repr=False)
    _work: _Work = attrs.field(init=False, repr=False)
    _stop_listening: Callable[[], None] = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self._options = claim_options(self.queue, self.lease, self.attempts, self.backoff)
        checks.function("handler", self.handler)
        checks.whole("concurrency", self.concurrency, most=10_000)
        checks.whole("batch", self.batch, most=MAX_BATCH)
        checks.seconds("interval", self.interval)
        if self.timeout is not None:
            checks.seconds("timeout", self.timeout)

    def on_start(self) -> None:
        context = self.context
        self._work = context.kept(
            "work", lambda: _Work(context, self, self._options), close=self._close
        )
        context.link.fences.join(context.name, context.post)
        context.tick_by_default(self.interval)
        self._work.running_keys.watchers.append(self._work.poke)
        self._stop_listening = context.link.wakeups.listen(self._hear)
        self._hear(Missed())

    def on_receive(self, message: Any) -> None:
        work = self._work
        if isinstance(message, Tick):
            work.claim_at = work.retry_at = work.leases.check_at = 0
            reply = self.context.reply_later()
            claimed, error = self._pass(claim=True, is_asked=reply is not None)
            if reply and error and not claimed:
                reply.fail(error)
            elif reply:
                work.askers.append((reply, claimed))
            if not error:
                self.context.skip_idle_ticks()
        elif isinstance(message, Fence):
            work.leases.fence(message.tenant)
            message.done.answer()
        elif isinstance(message, _Pass):
            work.reminder.taken()
            self._pass(claim=not (self.context.paused or self.context.is_stopping))
        else:
            raise InvalidType(f"a BacklogWorker takes Tick, not {type(message).__name__}")
        self._answer_askers()
        housekeeping = self.context.shared(Housekeeping)
        if not work.outage.lasts and housekeeping.step(
            self.context.link, ticked=isinstance(message, Tick)
        ):
            work.reminder.now()

    def on_pause(self, paused: bool) -> None:
        if paused:
            self._work.runner.recall(NEVER)
        self._hear(Missed())

    def details(self) -> Mapping[str, Any]:
        runner = self._work.runner
        if not self._work.is_chosen:
            return {"idle_queue": self.queue}
        now = {"queue": self.queue, "running": runner.active, "waiting": runner.unstarted}
        times = {
            "lateness": runner.lateness.figures(),
            "handler_time": runner.handler_time.figures(),
        }
        return now | times | self._work.leases.figures

    def running(self) -> Iterable[tuple[object, int]]:
        return list(self._work.runner.running.items())

    def on_stop(self) -> None:
        self._stop_listening()
        self._work.running_keys.watchers.remove(self._work.poke)

    def _shared_places(self, context: Context) -> Places | None:
        if (limit := context.system.concurrency) is None:
            return None
        return context.shared(_OfTheSystem).places(limit)

    def _executor(self, context: Context, dispatcher: Dispatcher) -> Executor:
        return executor_for(context, self.handler, self.concurrency, dispatcher)

    def _router(self, options: ClaimOptions) -> Callable[[str, str], ClaimOptions]:
        why = "it is a function task, and so needs a TaskWorker"
        foreign = options._replace(misfit=why, is_quick=False)
        return lambda _, terms: foreign if terms else options

    def _close(self, work: _Work) -> None:
        context, leases = self.context, work.leases
        leases.stopping = True
        self._pass_on_places(is_asking=False)
        work.reminder.cancel()
        work.runner.recall(NEVER)
        leases.quick.end_all()
        leases.start_last_attempts(give_up=True)
        while self._wind_down(min(context.time_left or 0, 0.1)) and context.time_left:
            pass
        unfinished = [leased for leased in leases.held.values() if not leased.ended]
        leases.excuse()
        for leased in unfinished:
            leased.call_off()
        for patience in (0.05, 0.05) if unfinished else ():
            self._wind_down(patience)
        try:
            leases.leave_running()
        except StoreError as error:
            context.abandon(f"{context.name}: the store missed what its handlers had done: {error}")
        self._wind_down(0)
        for leased in unfinished:
            if not (leased.ended and leased.completed):
                context.abandon(leased.as_abandoned())
        if unsettled := sum(leased.ended for leased in leases.held.values()):
            context.abandon(f"{context.name}: {unsettled} batches whose outcome the store missed")
        leases.close()
        context.link.fences.leave(context.name)
        if work.places:
            with work.running_keys.lock:
                work.places.leave(work.runner)
        self._answer_askers()

    def _wind_down(self, patience: float) -> bool:
        """Settle and renew, and wait a little for more to end. Returns whether any are left."""
        work = self._work
        work.changed = Reply()
        with contextlib.suppress(StoreError):  # tried until the deadline, then named as abandoned
            work.leases.settle()
            work.leases.renew()
            work.leases.check()
        if work.leases.held:
            work.scheduler.answered(work.changed, patience).block()
        return bool(work.leases.held)

    def _hear(self, wakeup: WakeUp) -> None:
        queue = self._options.queue
        if type(wakeup) is Missed or (type(wakeup) is WorkReady and wakeup.queue == queue):
            self._work.claim_at = 0
            self._work.reminder.now()
        elif type(wakeup) is LeasesRevoked and wakeup.queue == queue:
            self._work.runner.revoke()
            self._work.check_now()

    def _pass(
        self, *, claim: bool, is_asked: bool = False
    ) -> tuple[list[LeasedBatch], StoreError | None]:
        work, now = self._work, self.context.clock.monotonic_ns()
        runner, leases = work.runner, work.leases
        claimed: list[LeasedBatch] = []
        errors: list[StoreError] = []
        runner.recall(now - START_WITHIN)

        def settle() -> None:
            if ran := leases.settle():
                work.recent.append(_Settled(work.scheduler.monotonic(), ran))

        def claim_first() -> None:
            """One call to the store, during which the handlers work on the claim before."""
            if not self._claim(claimed, quickly=True):
                leases.acknowledge()

        if now >= work.retry_at:
            may_claim = claim and work.is_chosen
            steps: list[Callable[[], object]] = [
                leases.acknowledge,
                settle,
                leases.renew,
                leases.check,
            ]
            if may_claim and runner.quick_runs.waiting and not is_asked:
                steps[0] = claim_first
            elif may_claim:
                steps.append(lambda: self._claim(claimed, quickly=not is_asked))
            steps.append(lambda: leases.start_last_attempts(give_up=False))
            for step in steps:
                try:
                    step()
                except StoreError as error:
                    errors.append(error)
                    leases.excuse()  # before a later step blames a handler
            if errors:
                retry_at = work.outage.failed(errors[0])
                # A partition that is down must not hold up the others, nor their leases.
                if not self.context.link.store.is_partitioned:
                    work.retry_at = 0 if claimed else retry_at
                elif leases.held:
                    retry_at = min(retry_at, now + self._options.lease * 1000 // 3)
                work.reminder.by(retry_at)
            else:
                work.outage.worked()
                if (may_claim and leases.may_have_freed) or leases.has_more_to_settle:
                    work.reminder.now()
        runner.start_more()
        self._pass_on_places(is_asking=claim and not errors and work.claim_at <= now)
        self._plan(now)
        return claimed, errors[0] if errors else None

    def _pass_on_places(self, *, is_asking: bool) -> None:
        work = self._work
        if work.places:
            with work.running_keys.lock:
                if not (is_asking and self._own_room() > 0):
                    work.places.withdraw(work.runner)
                work.places.wake_waiting()

    def _own_room(self) -> int:
        work = self._work
        is_held = work.running_keys.holds_back_others(self.context.clock.monotonic_ns())
        return 0 if is_held or work.runner.waiting else self.concurrency - work.runner.active

    def _room(self) -> int:
        """How many keys to claim: for the free threads, and what it will start in a moment."""
        work = self._work
        while work.recent and work.recent[0].at < work.scheduler.monotonic() - _RECENT:
            work.recent.popleft()
        if work.places:  # it claims nothing ahead, as the next place may be another's
            with work.running_keys.lock:
                own = self._own_room()
                return min(own, work.places.ask(work.runner)) if own > 0 else 0
        ahead = 2 * sum(settled.batches for settled in work.recent)
        if (within := work.leases.start_within) is not None:
            half_of_what_may_wait = int(ahead * within / 1e6 / (2 * _RECENT) / 2)
            ahead = min(half_of_what_may_wait, _MOST_AHEAD_IN_TURN)
        ahead, waiting = min(ahead, _MOST_AHEAD), work.runner.unstarted
        held = work.running_keys.holds_back_others(self.context.clock.monotonic_ns())
        if held or waiting > ahead // 2:
            return 0
        free = self.concurrency - work.runner.active
        return min(free + ahead - waiting, max(free, _MOST_A_CLAIM))

    def _claim(self, claimed: list[LeasedBatch], *, quickly: bool) -> bool:
        """Returns whether another pass follows at once."""
        work, clock = self._work, self.context.clock
        if work.leases.may_have_freed:  # those keys may have more, or be backing off
            work.claim_at, work.leases.may_have_freed = 0, False
        if work.claim_at > clock.monotonic_ns() or (room := self._room()) <= 0:
            return False
        work.claim_at = NEVER  # before the look, so that news during it is kept
        try:
            got, group = work.leases.claim(room, self.batch, quickly=quickly)
        except StoreError:
            work.claim_at = 0
            raise
        claimed += group
        if got.wait is not None:
            now = clock.monotonic_ns()
            late_by = _HEAD_START if got.wait > 0 and now < work.leases.defers_until else 0
            work.claim_at = min(work.claim_at, now + got.wait * 1000 + late_by)
            if got.wait <= 0:
                work.reminder.now()
        if got.trouble:
            work.claim_at = 0
            raise got.trouble
        return got.wait is not None and got.wait <= 0

    def _plan(self, now: int) -> None:
        work = self._work
        times = [work.claim_at, work.retry_at]
        if work.leases.needs_renewals:
            times += (work.leases.renew_at, work.leases.check_at)
        times.append(work.running_keys.next_look(now))
        times += (run.over_at for run in work.runner.quick_runs.runs)
        with contextlib.suppress(IndexError):
            times.append(work.runner.waiting[0].claimed + START_WITHIN)
        work.reminder.by(min((at for at in times if at > now), default=NEVER))

    def _answer_askers(self) -> None:
        work = self._work
        for asker in work.askers[:]:
            reply, group = asker
            if not any(work.leases.held.get(leased.key) is leased for leased in group):
                work.askers.remove(asker)
                sizes = [len(leased.batch) for leased in group if leased.batch]
                reply.answer(WorkReport(len(sizes), sum(sizes)))
