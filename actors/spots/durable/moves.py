"""Which spots move, where to, and for how long each may take. `life` has the steps of a move."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from ....messages import (
    DrainReport,
    RelocateSpot,
    RelocationError,
    SpotParked,
    StoreUnavailable,
    TickwrightError,
)
from ....stores.contract import text
from ....stores.contract.spots import Parking
from ...actor import Context
from ...client.connection.node_lease import Peer
from ...client.nodes.nodes import loads
from ...client.spots.parked import WAITS_FOR_NEWER
from ...runtime.time.clock import NEVER, nanoseconds
from ...runtime.waiting.waits import Reply
from ..turns import SpotCell
from .agenda import Agenda
from .held import HeldSpots
from .life import Phase
from .replays import Replays
from .rounds import STEP, Round
from .signals import Move, MoveAsked, MoveCancelled, MoveTimedOut
from .spot import DurableSpot, Waiter

_AT_ONCE = 2000  # in a drain: enough to keep both nodes at work; more makes each pause longer
_DRAIN_TIMEOUT = 5 * 10**9  # for a turn to end, and again for the target to take any spot


class _Request(NamedTuple):
    cell: SpotCell
    command: RelocateSpot
    tell: Callable[[str, BaseException | None], None]  # the node that has it, or why not


class _Plan(NamedTuple):
    """Of a move. The spots of a drain share theirs."""

    target: Peer | None
    deadline: int
    done: Waiter
    in_drain: bool = False


@attrs.define
class _Drain:
    askers: list[Reply] = attrs.Factory(list[Reply])
    waiting: deque[DurableSpot] = attrs.Factory(deque[DurableSpot])
    failed_at: dict[DurableSpot, set[str]] = attrs.Factory(dict[DurableSpot, set[str]])  # boots
    silent: set[str] = attrs.Factory(set[str])  # the boots that neither accepted nor declined
    took_at: dict[str, int] = attrs.Factory(dict[str, int])  # when each boot last took a spot
    moved: int = 0
    unreported: int = 0


class Moves:
    """For the keeper's thread."""

    def __init__(
        self, context: Context, round: Round, agenda: Agenda, held: HeldSpots, replays: Replays
    ) -> None:
        self.next_deadline = NEVER
        self._context = context
        self._now = context.clock.monotonic_ns
        self._round = round
        self._agenda = agenda
        self._held = held
        self._replays = replays
        self._numbers = itertools.count()
        self._moving: dict[DurableSpot, _Plan] = {}
        self._requests: list[_Request] = []
        self._drain: _Drain | None = None
        self._released: Reply | None = None
        self._unsaveable: set[DurableSpot] = set()
        held.on_move_end.append(self._ended)

    @property
    def is_busy(self) -> bool:
        return bool(self._moving or self._requests or self._drain)

    def relocate(self, cell: SpotCell, command: RelocateSpot, reply: Reply | None) -> None:
        def tell(node: str, error: BaseException | None) -> None:
            if reply:
                reply.answer(node) if error is None else reply.fail(error)
            elif isinstance(error, TickwrightError):
                self._context.dead_letter(command, None, error)

        self._requests.append(_Request(cell, command, tell))

    def drain(self, reply: Reply | None) -> None:
        lease = self._held.lease
        lease.role = lease.role._replace(draining=True)
        lease.renew()
        self._drain = self._drain or _Drain()
        self._drain.askers += [reply] if reply else []

    def undrain(self, reply: Reply | None) -> None:
        """The moves that have begun go on."""
        lease, drain, self._drain = self._held.lease, self._drain, None
        lease.role = lease.role._replace(draining=False)
        lease.renew()
        self._agenda.poll_now()
        for asker in drain.askers if drain else ():
            asker.fail(RelocationError("the drain was undone before it had ended"))
        if reply:
            reply.answer()

    def release(self, done: Reply) -> None:
        """Save all that is left, and give it up for the next node to start."""
        self._drain, self._released = None, done
        for spot in list(self._moving):
            self._held.apply(spot, MoveCancelled("this node is stopping"))

    def report_release(self) -> None:
        if self._released and all(
            spot in self._unsaveable and spot.life.phase is Phase.RUNNING
            for spot in self._held.by_id.values()
        ):
            self._released.answer()

    def begin_more(self) -> None:
        if self._released:
            for spot in self._held.by_id.values():
                if is_free(spot) and spot not in self._unsaveable:
                    done = functools.partial(self._note_release, spot)
                    self._begin(spot, _Plan(None, NEVER, done))
        elif self._requests or (self._drain and len(self._moving) <= _AT_ONCE - STEP):
            nodes = self._round.peers()
            load = None if nodes is None else self._round.attempt(loads, self._round.store)
            if nodes is None or load is None:
                return
            others = [node for node in nodes if node.boot != self._round.boot]
            load.update(target.boot for target in self._targets().values())
            self._begin_requested(others, load)
            if self._drain:
                self._drain_more(self._drain, others, load)

    def park_misfits(self) -> None:
        """Each is left to a node that has not yet tried its next letter."""
        misfits = self._held.misfits
        for spot, why in list(misfits.items()):
            if spot.life.phase is Phase.GONE:
                del misfits[spot]
            elif is_free(spot) and spot not in self._unsaveable:
                letter, before = spot.was_parked or (None, Parking())
                tried = before.boots if letter == spot.last_handled else ()
                owner = Parking((*tried, self._round.boot)).as_owner()
                plan = _Plan(None, NEVER, functools.partial(self._note_release, spot))
                self._begin(spot, plan, parking=(owner, WAITS_FOR_NEWER + text.escape(why)))
                self._context.emit(SpotParked(spot.cell.id, WAITS_FOR_NEWER + why))

    def check_targets(self) -> None:
        """A node that has left will never answer its offers, as when it stopped with this one."""
        if (targets := self._targets()) and (nodes := self._round.peers()) is not None:
            alive = {node.boot for node in nodes}
            for spot, target in targets.items():
                if target.boot not in alive:
                    why = f"node {target.name!r} left before it took it"
                    self._held.apply(spot, MoveCancelled(why))

    def may_give(self, spot: DurableSpot) -> bool:
        return is_free(spot) and not (spot.cell.holding or self._replays.is_searching(spot))

    def give(self, spot: DurableSpot, target: Peer, done: Waiter) -> None:
        self._begin(spot, _Plan(target, self._now() + _DRAIN_TIMEOUT, done))

    def put_to_sleep(self, spot: DurableSpot, done: Waiter) -> None:
        plan = _Plan(None, self._now() + _DRAIN_TIMEOUT, done)
        self._begin(spot, plan, idle_since=spot.cell.finished)

    def refuse_requests(self) -> None:
        while self._requests:
            error = StoreUnavailable("the spot stays, as the store is failing")
            self._requests.pop().tell("", error)

    def time_out(self, now: int) -> None:
        """`now` is from before the last look at the store, however long ago that was."""
        if now < self.next_deadline:
            return
        self.next_deadline = NEVER
        for spot, plan in list(self._moving.items()):
            if (deadline := self._deadline_of(spot, plan, now)) > now:
                self.next_deadline = min(self.next_deadline, deadline)
                continue
            move = spot.life.move
            if self._drain and spot.life.phase is Phase.OFFERED and move and move.target:
                self._drain.silent.add(move.target.boot)
            self._held.apply(spot, MoveTimedOut())
        self._agenda.wake()

    def _deadline_of(self, spot: DurableSpot, plan: _Plan, now: int) -> int:
        """In a drain, a target has its time anew with each offer, and each spot that it takes."""
        move = spot.life.move
        if spot.life.phase is Phase.WITHDRAWING:
            return NEVER
        if not (plan.in_drain and move and move.target):
            return plan.deadline
        if spot.life.phase is Phase.OFFERING:  # that wait is not the target's doing
            return now + _DRAIN_TIMEOUT
        took_at = self._drain.took_at.get(move.target.boot, -NEVER) if self._drain else -NEVER
        latest = took_at if move.offered_at is None else max(took_at, move.offered_at)
        return max(plan.deadline, latest + _DRAIN_TIMEOUT)

    def _targets(self) -> dict[DurableSpot, Peer]:
        return {spot: plan.target for spot, plan in self._moving.items() if plan.target}

    def _begin_requested(self, others: list[Peer], load: Counter[str]) -> None:
        requests, self._requests, here = self._requests, [], self._context.system.node
        for cell, command, tell in requests:
            kind, to = cell.host.types.type_of(cell.spot), command.to
            spot = self._held.by_id.get(text.escape(cell.id))
            named = [node for node in others if to in (None, node.name)]
            able = [node for node in named if node.takes(kind)]
            if to == here:
                tell(here, None)
            elif spot is None or spot.cell is not cell or not is_free(spot):
                why = "is starting, stopping or already moving"
                tell("", RelocationError(f"spot {command.id!r} {why}"))
            elif self._replays.is_searching(spot):
                why = (
                    "stays while it handles, one by one, the mail that two of its owners died with"
                )
                tell("", RelocationError(f"spot {command.id!r} {why}"))
            elif not able:
                why = f"no other live node takes {kind}" if to is None else f"node {to!r} "
                if to is not None:
                    why += "is not alive" if not named else f"is draining or has no type {kind}"
                tell("", RelocationError(f"spot {command.id!r} stays: {why}"))
            else:
                target = _least_loaded(able, load)
                deadline = self._now() + nanoseconds(command.timeout)
                self._begin(spot, _Plan(target, deadline, functools.partial(tell, target.name)))

    def _drain_more(self, drain: _Drain, others: list[Peer], load: Counter[str]) -> None:
        held = self._held.by_id
        others = [node for node in others if node.boot not in drain.silent]
        takers: dict[str, list[Peer]] = {}  # by the name of a type

        def targets(spot: DurableSpot) -> list[Peer]:
            if (name := spot.cell.spot.spot_type) not in takers:
                takers[name] = [node for node in others if node.takes(spot.type)]
            if failed_at := drain.failed_at.get(spot):
                return [node for node in takers[name] if node.boot not in failed_at]
            return takers[name]

        def ended(error: BaseException | None) -> None:
            drain.moved += error is None
            drain.unreported -= 1

        deadline = self._now() + _DRAIN_TIMEOUT
        plans = {node.boot: _Plan(node, deadline, ended, in_drain=True) for node in others}
        if not drain.waiting:
            drain.waiting += (spot for spot in held.values() if is_free(spot) and targets(spot))
        enough = len(self._moving) + STEP  # so that the target has work while more are captured
        while drain.waiting and len(self._moving) < enough:
            spot = drain.waiting.popleft()
            if is_free(spot) and (able := targets(spot)):
                drain.unreported += 1
                self._begin(spot, plans[_least_loaded(able, load).boot])
        self._round.has_more |= bool(drain.waiting) and len(self._moving) <= _AT_ONCE - STEP
        unsettled = self._moving or any(s.life.phase is Phase.ACCEPTING for s in held.values())
        if not unsettled and not drain.unreported:
            self._drain = None
            for asker in drain.askers:
                asker.answer(DrainReport(drain.moved, len(held)))

    def _begin(self, spot: DurableSpot, plan: _Plan, **particulars: Any) -> None:
        self._moving[spot] = plan
        self.next_deadline = min(self.next_deadline, plan.deadline)
        move = Move(next(self._numbers), plan.target, self._round.boot, **particulars)
        self._held.apply(spot, MoveAsked(move))

    def _ended(self, spot: DurableSpot, error: BaseException | None) -> None:
        if (plan := self._moving.pop(spot, None)) is None:  # it was lost, and had no move
            return
        if self._drain and plan.target:
            if error is None:
                self._drain.took_at[plan.target.boot] = self._now()
            elif plan.in_drain:
                self._drain.failed_at.setdefault(spot, set()).add(plan.target.boot)
        self._agenda.later(plan.done, error)  # once its mail has been sent after it

    def _note_release(self, spot: DurableSpot, error: BaseException | None) -> None:
        if error:
            self._unsaveable.add(spot)


def is_free(spot: DurableSpot) -> bool:
    return spot.life.phase is Phase.RUNNING and not spot.cell.closing


def _least_loaded(nodes: list[Peer], load: Counter[str]) -> Peer:
    """It also counts one more spot for that node."""
    target = min(nodes, key=lambda node: load[node.boot])
    load[target.boot] += 1
    return target
