"""Keeps a host's spots and the store's records of them in step, on one thread of its own."""

import logging
from typing import NamedTuple

from ....messages import InvalidValue, RelocateSpot, SpotState, StoreError, StoreUnavailable
from ....stores.contract import text
from ....stores.contract.spots import ASLEEP
from ....stores.contract.wakeups import Missed, SpotNews, SpotsOrphaned, WakeUp
from ...client.connection.node_lease import Membership, Role
from ...client.connection.outage import Outage
from ...runtime.execution.serial import SerialJob
from ...runtime.time.clock import NEVER, ManualClock, nanoseconds
from ...runtime.time.ticker import Alarm
from ...runtime.waiting.waits import Reply
from ..spot import Spot
from ..turns import HostedSpots, SpotCell
from .adoption import Adoption
from .agenda import Agenda
from .arrivals import Arrivals
from .broadcasts import Broadcasts
from .checkpoints import Checkpoints
from .deliveries import Deliveries
from .held import HeldSpots
from .letters import Letters
from .moves import Moves
from .news import News
from .rebalancing import Rebalancing
from .records import Records
from .replays import Replays
from .rounds import Round
from .signals import Delivered
from .sleep import Sleep

log = logging.getLogger("tickwright")

_POLL = 10**9
_TIDY_EVERY = 30 * 10**9
_DRAINING = 0.6  # of the time to stop; the rest is for saving what did not move


class KeeperOptions(NamedTuple):
    """Those of `SpotHost`, checked."""

    checkpoint: float
    lease: float
    sleep_after: float | None
    rebalance: bool


class Keeper:
    """Wires the parts of this folder, and gives each its turn in `_work`. None of them knows it.

    The public methods are for the host's thread.
    """

    def __init__(self, hosted: HostedSpots, options: KeeperOptions) -> None:
        checkpoint, lease, sleep_after, rebalance = options
        context = self._context = hosted.context
        self._lease = context.link.lease
        if running := self._lease.spot_host:
            raise InvalidValue(f"a node has one durable SpotHost: add the types to {running!r}")
        self._lease.spot_host = context.name
        now = self._now = context.clock.monotonic_ns
        wake = SerialJob("keeping spots", context.pool(1).submit, self._run).poke
        agenda = self._agenda = Agenda(wake)
        round = self._round = Round(context.link.store, context.scheduler.monotonic)
        news = self._news = News(round, agenda)
        letters = self._letters = Letters(context, round, agenda)
        replays = self._replays = Replays(letters, agenda, now)
        self._deliveries, self._broadcasts = Deliveries(hosted, round), Broadcasts(round, agenda)
        held = HeldSpots(context, agenda, letters, replays, self._deliveries, self._broadcasts)
        self._held = held
        self._adoption = Adoption(context, round, agenda, held, news, nanoseconds(lease))
        self._arrivals = Arrivals(hosted, round, agenda, held, self._adoption, letters, replays)
        self._records = Records(round, agenda, held, self._arrivals, letters, replays, now)
        self._checkpoints = Checkpoints(held, nanoseconds(checkpoint))
        moves = self._moves = Moves(context, round, agenda, held, self._replays)
        idle = None if sleep_after is None else nanoseconds(sleep_after)
        self._sleep = Sleep(round, agenda, held, moves, now, idle)
        self._rebalancing = (
            Rebalancing(round, held, moves, now, nanoseconds(lease)) if rebalance else None
        )
        self.figures = held.figures
        self._joined = Reply()
        role = Role(tuple(hosted.types.by_name), versions=hosted.types.versions)
        self._membership = Membership(lease, role, wake, self._joined)
        self._outage = Outage(context)
        self._retry_at = 0
        self._sweep_by = NEVER  # as the last look for spots with no owner has found
        self._alarm: Alarm | None = None
        self._alarm_at = NEVER
        self._closed = False
        self._tidy_at = 0
        self._stop_listening = context.link.wakeups.listen(self._hear)
        context.link.fences.join(context.name, lambda fence: agenda.later(held.fence, fence))

    def join(self) -> Reply:
        """Answered once the node has its name, or fails if another process keeps it."""
        self._lease.begin(self._membership)
        return self._joined

    def start(self, id: str, spot: Spot, state: SpotState | None, reply: Reply | None) -> None:
        self._arrivals.start(id, spot, state, reply)

    def rouse(self, id: str) -> None:
        """If that spot is asleep, bring it here. It blocks, so the host's mail keeps its order."""
        if self._sleep.is_used:
            self._agenda.later(self._sleep.rouse, text.escape(id), done := Reply())
            patience = 2 * self._context.link.url.timeout
            if not self._context.scheduler.answered(done, patience).block():
                raise StoreUnavailable(f"spot {id!r} may be asleep, and has not woken in time")
            done.result()

    def relocate(self, cell: SpotCell, command: RelocateSpot, reply: Reply | None) -> None:
        self._agenda.later(self._moves.relocate, cell, command, reply)

    def drain(self, reply: Reply | None) -> None:
        self._agenda.later(self._moves.drain, reply)

    def undrain(self, reply: Reply | None) -> None:
        self._agenda.later(self._moves.undrain, reply)

    def catch_up(self) -> Reply:
        """Poll and save now. Answered once the checkpoints are stored."""
        saved = Reply()
        self._agenda.later(self._agenda.poll_now)
        self._agenda.later(lambda: self._checkpoints.take(self._now(), saved))
        return saved

    def leave(self) -> None:
        """Move what can be moved, and release the rest. Blocks up to the shutdown's deadline."""
        context = self._context
        if self._joined.done and not self._joined.error and self._round.boot:
            for step, share in ((self._moves.drain, _DRAINING), (self._release, 1)):
                self._agenda.later(step, done := Reply())
                context.scheduler.answered(done, (context.time_left or 0) * share).block()
        self._closed = True
        context.link.fences.leave(context.name)
        self._stop_listening()
        context.cancel(self._alarm)
        self._lease.spot_host = ""
        self._lease.begin(Membership())  # the boot ends, so that others adopt what it still owns

    def _release(self, done: Reply) -> None:
        self._replays.forgive()
        self._moves.release(done)

    def _hear(self, wakeup: WakeUp) -> None:
        if type(wakeup) is SpotNews and wakeup.boot == self._round.boot:
            self._agenda.later(self._news.waiting.add, wakeup.partition)
        elif type(wakeup) is SpotNews and wakeup.boot == ASLEEP:
            self._agenda.later(self._sleep.expect, [wakeup.partition])
        elif type(wakeup) is Missed:  # the connection was lost
            self._agenda.later(self._records.rewinds.suspect)
            self._agenda.later(self._agenda.poll_now)
        elif type(wakeup) is SpotsOrphaned:
            self._agenda.later(self._agenda.poll_now)

    def _run(self) -> None:
        if self._closed:
            return
        if self._held.is_resting:
            self._checkpoints.skip_to(self._now())
        self._agenda.run_calls()
        now, (boot, until) = self._now(), self._lease.current
        can_work = self._joined.done and now < until and now >= self._retry_at
        if can_work:
            try:
                self._work(boot, now)
            except Exception as error:  # it must not end the rounds, or do so in silence
                log.exception("a round of keeping spots has failed")
                self._round.errors.append(StoreError(f"keeping spots has failed: {error!r}"))
            self._note_outage()
        if self._round.errors or self._lease.problem:  # rather than a lease that is taken anew
            self._moves.refuse_requests()
            self._sleep.refuse_requests()
            if not can_work:
                self._arrivals.deny_all()
        if not can_work:
            self._broadcasts.give_up_waiting()
        self._moves.time_out(now)
        self._held.retry_stalled()
        self._plan(now, may_rest=can_work)

    def _work(self, boot: str, now: int) -> None:
        agenda, round = self._agenda, self._round
        if boot != round.boot:
            agenda.poll_now()
        if boot != round.boot or round.errors:
            self._records.rewinds.suspect()
        round.begin(boot)
        round.has_more |= self._checkpoints.take_if_due(now)
        self._held.begin_saves()
        self._write()
        self._arrivals.create_records()
        if now >= agenda.poll_at:
            self._sweep_by = self._adoption.sweep()
            agenda.poll_at = min(now + _POLL, self._sweep_by)
            self._news.expect_all()
            self._moves.check_targets()
            self._sleep.expect(self._adoption.partitions_with_sleepers)
            self._deliveries.poll()
            agenda.look_at(self._held.put_off)
            self._held.put_off.clear()
        self._sleep.wake_due()
        self._news.fetch()
        self._records.read()
        self._sleep.answer_taken()
        self._moves.park_misfits()
        self._moves.begin_more()
        self._sleep.put_idle_to_sleep()
        if self._rebalancing:
            self._rebalancing.step()
        self._replays.advance()
        self._write()
        for spot in self._deliveries.deliver():
            self._held.apply(spot, Delivered())
            agenda.wake()
        if now >= self._tidy_at:
            self._tidy(now)
        if self._lease.role.draining:
            self._deliveries.retire()
        if not agenda.has_calls and not self._letters.unsent:
            self._moves.report_release()
        if round.has_more or ((self._news.waiting or agenda.to_look_at) and not round.errors):
            agenda.wake()

    def _write(self) -> None:
        self._broadcasts.send()  # first, as after a write a spot may be elsewhere
        self._records.write()
        self._letters.send()

    def _tidy(self, now: int) -> None:
        """Old answers and trimmed items go too, and this node may have no worker to see to that."""
        wait = self._round.attempt(self._round.store.tasks.tidy)
        has_more = wait is not None and wait <= 0
        self._tidy_at = now if has_more else now + _TIDY_EVERY
        self._round.has_more |= has_more

    def _note_outage(self) -> None:
        if not self._round.errors:
            self._outage.worked()
            return
        if not self._deliveries.is_idle:
            self._lease.renew()  # the store's clock may have jumped, so that deliveries seem stale
        retry_at = self._outage.failed(self._round.errors[0])
        # With many partitions, one that is down must not slow the others.
        self._retry_at = retry_at if not self._round.store.is_partitioned else 0
        self._agenda.poll_at = min(self._agenda.poll_at, retry_at)

    def _rests_until(self) -> int:
        """A `ManualClock` loses no wake-up, so an idle keeper polls only as its `advance` ends."""
        clock, held = self._context.clock, self._held
        if not isinstance(clock, ManualClock):
            return 0
        held.is_resting = True  # first, so that a change from now on wakes us
        is_busy = held.changed or held.to_write or self._round.errors or self._moves.is_busy
        held.is_resting = not is_busy and self._deliveries.is_idle
        return min(clock._target, self._sweep_by) * held.is_resting  # pyright: ignore[reportPrivateUsage]

    def _plan(self, now: int, *, may_rest: bool) -> None:
        self._held.is_resting = False
        poll_at = max(self._agenda.poll_at, self._rests_until() if may_rest else 0)
        save_at = NEVER if self._held.is_resting else self._checkpoints.due_at
        times = (save_at, poll_at, self._retry_at, self._moves.next_deadline)
        sleep_at = self._sleep.next_deadline
        times += (sleep_at, self._rebalancing.due_at if self._rebalancing else NEVER)
        at = min((at for at in times if at > now), default=NEVER)
        if min(poll_at, sleep_at) <= now < self._lease.current.until and self._retry_at <= now:
            at = now
        if at != self._alarm_at or at <= now:
            self._context.cancel(self._alarm)
            self._alarm_at = at
            self._alarm = self._context.call_at(at, self._agenda.wake) if at < NEVER else None
