"""Takes this node's share of the spots that have no live owner."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ....messages import SpotsAdopted
from ....stores.contract.spots import ASLEEP, Holding, Parking, VersionedType
from ...actor import Context
from ...client.connection.node_lease import Peer
from ...runtime.time.clock import NEVER
from .agenda import Agenda
from .held import HeldSpots
from .news import News
from .rounds import Round

_STEP = 1000
_PATIENCE = 10**9  # with nodes that don't take their share


def share(orphans: int, mine: int, loads: Sequence[int]) -> int:
    """How many to take, so that the `loads`, of which `mine` is one, end up level.

    The level stays the same while the others take theirs, so the nodes need not agree on a moment.
    """
    below = sorted(loads)
    while below[-1] * len(below) > sum(below) + orphans:
        below.pop()
    level = -(-(sum(below) + orphans) // len(below))
    return max(min(level - mine, orphans), 0)


class Origin(NamedTuple):
    """What was known of a spot when it was adopted, and its record no longer tells."""

    owner_died: bool = False
    parking: Parking = Parking()


class _Group(NamedTuple):
    partition: int
    holding: Holding


class Adoption:
    def __init__(
        self,
        context: Context,
        round: Round,
        agenda: Agenda,
        held: HeldSpots,
        news: News,
        lease: int,
    ) -> None:
        self._context = context
        self._now = context.clock.monotonic_ns
        self._round = round
        self._agenda = agenda
        self._held = held
        self._news = news
        self._lease = lease
        self._origins: dict[str, Origin] = {}  # of spots that are yet to be looked at
        self._seen_at: dict[VersionedType, int] = {}  # by type: since when it has had orphans
        self._missed = 0
        self.partitions_with_sleepers: list[int] = []  # of types that this node knows

    def take_origin(self, id: str) -> Origin:
        return self._origins.pop(id, Origin())

    def note_death(self, id: str) -> None:
        self._origins[id] = Origin(owner_died=True)

    def sweep(self) -> int:
        """Returns when to look again, if that is sooner than usual."""
        round, now = self._round, self._now()
        spots, boot = round.store.spots, round.boot
        # The owners first: a boot that is listed there and not among the nodes is dead for good.
        by_partition = {
            partition: round.attempt(spots.holdings, partition) for partition in spots.partitions
        }
        nodes = round.peers()
        if not nodes or boot not in (alive := {node.boot for node in nodes}):
            return NEVER
        groups = [
            _Group(partition, each)
            for partition, some in by_partition.items()
            for each in some or ()
        ]
        knows = self._held.lease.role.knows
        asleep = (group for group in groups if group.holding.owner == ASLEEP)
        self.partitions_with_sleepers = [
            it.partition for it in asleep if knows(VersionedType.of(it.holding.type))
        ]
        groups = [group for group in groups if group.holding.owner != ASLEEP]
        loads = Counter[str]()
        for _, holding in groups:
            loads[holding.owner] += holding.spots
        self._check_count(loads[boot])
        if round.former_boots and not self._reclaim(
            groups, complete=None not in by_partition.values()
        ):
            return NEVER

        again = now + 1000 * min(node.left for node in nodes)
        # After an outage, the others get time to come back for their own.
        lapsed = self._held.lease.lapsed_at
        waiting = lapsed is not None and now < lapsed + self._lease // 2
        orphans: dict[VersionedType, list[_Group]] = {}
        me = next(node for node in nodes if node.boot == boot)
        for group in groups:
            owner, spot_type = group.holding.owner, VersionedType.of(group.holding.type)
            if owner in alive or owner in round.former_boots or not me.takes(spot_type):
                continue
            if parking := group.holding.parking:
                if boot not in parking.boots:
                    failed = Parking(tuple(each for each in parking.boots if each in alive))
                    ids = self._take(group, group.holding.spots)
                    self._origins |= dict.fromkeys(ids, Origin(parking=failed))
            elif not (waiting and owner):
                orphans.setdefault(spot_type, []).append(group)
        self._seen_at = {kind: self._seen_at.get(kind, now) for kind in orphans}
        for spot_type, of_type in orphans.items():
            self._take_share(spot_type, of_type, nodes, loads)
            again = min(again, now + _PATIENCE // 5)
        return again

    def _take_share(
        self, spot_type: VersionedType, groups: list[_Group], nodes: list[Peer], loads: Counter[str]
    ) -> None:
        if self._held.lease.role.draining:
            return
        boot = self._round.boot
        wanted = total = sum(group.holding.spots for group in groups)
        if self._now() - self._seen_at[spot_type] < _PATIENCE:
            able = [loads[node.boot] for node in nodes if node.takes(spot_type)]
            wanted = share(total, loads[boot], able)
        taken = 0
        for group in groups:
            ids = self._take(group, min(wanted - taken, group.holding.spots))
            taken += len(ids)
            if group.holding.owner:  # it was not released
                self._origins |= dict.fromkeys(ids, Origin(owner_died=True))
        if taken:
            loads[boot] += taken
            self._held.figures["adopted"] += taken
            self._context.emit(SpotsAdopted(spot_type.name, taken))

    def _reclaim(self, groups: list[_Group], *, complete: bool) -> bool:
        """Take back what nobody else has, with its state in memory. True once that is done."""
        round = self._round
        left = [group for group in groups if group.holding.owner in round.former_boots]
        for group in left:
            self._take(group, group.holding.spots)
        if complete and not left:
            round.former_boots.clear()
            spots = self._held.by_id.values()
            self._agenda.look_at(spot.id for spot in spots if spot.life.boot != round.boot)
        elif left and not round.errors:
            self._agenda.later(self._agenda.poll_now)
        return not left

    def _take(self, group: _Group, count: int) -> list[str]:
        round, ids = self._round, list[str]()
        partition, (owner, spot_type, _) = group
        # A call may give fewer than that, as it leaves out those that a sender has locked.
        steps = iter(lambda: min(count - len(ids), _STEP), 0)
        for step in round.in_time(steps):
            some = round.attempt(
                round.store.spots.adopt, partition, owner, spot_type, round.boot, step
            )
            if not some:
                break
            ids += some
        if round.has_more:
            self._agenda.later(self._agenda.poll_now)
        return ids

    def _check_count(self, owned: int) -> None:
        """In case news was lost: the store gives us more than we hold, sweep after sweep."""
        self._missed = self._missed + 1 if owned > len(self._held.by_id) else 0
        if self._missed % 3 == 2:
            self._news.doubt_all()
