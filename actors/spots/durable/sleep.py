"""When idle spots leave memory, and when this node takes sleeping ones back."""

import functools
import heapq
from collections.abc import Callable, Iterable

from ....messages import StoreUnavailable
from ....stores.contract.spots import ASLEEP, Change, Verb, VersionedType
from ...runtime.time.clock import NEVER
from ...runtime.waiting.waits import Reply
from .agenda import Agenda
from .held import HeldSpots
from .moves import Moves, is_free
from .pauses import WAKE_EARLY, next_tick
from .rounds import STEP, Round
from .spot import DurableSpot


class Sleep:
    """For the keeper's thread. Every node wakes spots, whether or not it puts any to sleep."""

    def __init__(
        self,
        round: Round,
        agenda: Agenda,
        held: HeldSpots,
        moves: Moves,
        now: Callable[[], int],
        sleep_after: int | None,
    ) -> None:
        self.is_used = sleep_after is not None  # by any node, as far as this one has seen
        self._round = round
        self._agenda = agenda
        self._held = held
        self._moves = moves
        self._now = now
        self._after = sleep_after or NEVER
        self._checks: list[tuple[int, str]] = []  # a heap: when to see whether each spot is idle
        self._planned: set[str] = set()
        self._wake_at: dict[int, int] = {}  # by partition
        self._wanted: list[tuple[str, Reply]] = []  # for commands to this host
        self._taken: list[Reply] = []
        if sleep_after is not None:
            held.on_begin.append(self._plan_check)

    @property
    def next_deadline(self) -> int:
        return min(self._checks[0][0] if self._checks else NEVER, *self._wake_at.values(), NEVER)

    def expect(self, partitions: Iterable[int]) -> None:
        """These may have a spot that is due."""
        self._wake_at |= dict.fromkeys(partitions, 0)
        self.is_used |= bool(self._wake_at)

    def rouse(self, id: str, done: Reply) -> None:
        """Answered once the spot runs here, or is known not to be asleep."""
        self._wanted.append((id, done))

    def put_idle_to_sleep(self) -> None:
        now, checks = self._now(), self._checks
        for _ in range(STEP):
            if not checks or checks[0][0] > now:
                return
            self._planned.remove(id := heapq.heappop(checks)[1])
            if (spot := self._held.by_id.get(id)) is None:
                continue
            if spot.cell.finished + self._after > now:
                self._plan_check(spot, spot.cell.finished)
            elif self._may_sleep(spot, now):
                self._moves.put_to_sleep(spot, functools.partial(self._note_outcome, spot))
            else:
                self._plan_check(spot)

    def wake_due(self) -> None:
        round, role, now = self._round, self._held.lease.role, self._now()
        for partition in [partition for partition, at in self._wake_at.items() if at <= now]:
            del self._wake_at[partition]  # after a failure, the next poll brings it back
            if role.draining:
                continue
            types = [
                VersionedType(name, version).dump()
                for name, newest in role.versions.items()
                for version in range(1, newest + 1)
            ]
            if woken := round.attempt(round.store.spots.wake, partition, types, round.boot, STEP):
                self._agenda.look_at(woken.ids)
                self._held.figures["woken"] += len(woken.ids)
                if woken.wait is not None:
                    self._wake_at[partition] = now + max(woken.wait, 0) * 1000
        wanted, self._wanted = self._wanted, []
        for id, done in wanted:
            spot = self._held.by_id.get(id)
            if spot and spot.life.move and spot.life.move.idle_since is not None:
                self._wanted.append((id, done))
            elif spot or round.succeeds(self._take, id):
                self._taken.append(done)
            else:
                done.fail(round.errors[-1])

    def answer_taken(self) -> None:
        """Once their records have been read."""
        while self._taken:
            self._taken.pop().answer()

    def refuse_requests(self) -> None:
        while self._wanted:
            self._wanted.pop()[1].fail(
                StoreUnavailable("the spot may be asleep in a failing store")
            )

    def _take(self, id: str) -> None:
        spots, boot, role = self._round.store.spots, self._round.boot, self._held.lease.role
        (record,) = spots.look([(id, None)])
        if record and record.owner == ASLEEP and role.knows(VersionedType.of(record.type)):
            spots.change([Change(id, record.epoch, record.write + 1, Verb.GIVE, boot)])
        if record:
            self._agenda.look_at([id])

    def _may_sleep(self, spot: DurableSpot, now: int) -> bool:
        cell = spot.cell
        is_busy = cell.tasks or spot.has_parcels or spot.last_fetched > spot.last_handled
        ticks_soon = (next_tick(cell) or NEVER) < now + 2 * WAKE_EARLY
        return is_free(spot) and not (is_busy or ticks_soon or cell.is_in_handler or cell.holding)

    def _note_outcome(self, spot: DurableSpot, error: BaseException | None) -> None:
        if error is None:
            self._held.figures["put_to_sleep"] += 1
        else:
            self._plan_check(spot)

    def _plan_check(self, spot: DurableSpot, since: int | None = None) -> None:
        if spot.id not in self._planned:
            self._planned.add(spot.id)
            heapq.heappush(self._checks, ((since or self._now()) + self._after, spot.id))
