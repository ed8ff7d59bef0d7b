"""Takes this node's share of the spots that have no live owner."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....messages import SpotsAdopted
from ....stores import text
from ....stores.cluster import UNDECODABLE, Holding
from ...access.nodes import peers
from ...access.presence import Peer
from ...runtime.clock import NEVER

if TYPE_CHECKING:
    from .keeper import Keeper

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


class Adoption:
    def __init__(self, keeper: "Keeper") -> None:
        self.former: set[str] = set()  # this host's earlier boots, which may still own spots
        self.parked_by: dict[str, str] = {}  # by spot: "!" and the boots that couldn't decode it
        self.from_dead: set[str] = set()  # spots that were adopted, and are yet to be looked at
        self._keeper = keeper
        self._seen_at: dict[str, int] = {}  # by type: since when it has had orphans
        self._missed = 0

    def sweep(self) -> int:
        """Returns when to look again, if that is sooner than usual."""
        keeper = self._keeper
        spots, now = keeper.store.spots, keeper.now()
        # The owners first: a boot that is listed there and not among the nodes is dead for good.
        held = {
            lane: keeper.attempt(lambda lane=lane: spots.holdings(lane)) for lane in spots.lanes
        }
        nodes = keeper.attempt(lambda: peers(keeper.store))
        if not nodes or keeper.boot not in (alive := {node.boot for node in nodes}):
            return NEVER
        holdings = [(lane, holding) for lane, some in held.items() for holding in some or ()]
        loads = Counter[str]()
        for _, holding in holdings:
            loads[holding.owner] += holding.spots
        self._check_count(loads[keeper.boot])
        if self.former and not self._reclaim(holdings, complete=None not in held.values()):
            return NEVER

        again = now + 1000 * min(node.left for node in nodes)
        # After an outage, the others get time to come back for their own.
        lapsed = keeper.presence.lapsed_at
        waiting = lapsed is not None and now < lapsed + keeper.lease // 2
        orphans: dict[str, list[tuple[int, Holding]]] = {}
        me = next(node for node in nodes if node.boot == keeper.boot)
        for lane, holding in holdings:
            owner, spot_type = holding.owner, text.unescape(holding.type)
            if owner in alive or owner in self.former or not me.takes(spot_type):
                continue
            if holding.undecodable:
                if keeper.boot not in owner:
                    failed = UNDECODABLE + "".join(
                        f"{b}," for b in owner[1:].split(",") if b in alive
                    )
                    self.parked_by |= dict.fromkeys(
                        self._take(lane, holding, holding.spots), failed
                    )
            elif not (waiting and owner):
                orphans.setdefault(spot_type, []).append((lane, holding))
        self._seen_at = {kind: self._seen_at.get(kind, now) for kind in orphans}
        for spot_type, groups in orphans.items():
            self._take_share(spot_type, groups, nodes, loads)
            again = min(again, now + _PATIENCE // 5)
        return again

    def _take_share(
        self,
        spot_type: str,
        groups: list[tuple[int, Holding]],
        nodes: list[Peer],
        loads: Counter[str],
    ) -> None:
        keeper = self._keeper
        if keeper.presence.role.draining:
            return
        wanted = total = sum(holding.spots for _, holding in groups)
        if keeper.now() - self._seen_at[spot_type] < _PATIENCE:
            able = [loads[node.boot] for node in nodes if node.takes(spot_type)]
            wanted = share(total, loads[keeper.boot], able)
        taken = 0
        for lane, holding in groups:
            ids = self._take(lane, holding, min(wanted - taken, holding.spots))
            taken += len(ids)
            if holding.owner:  # it was not released
                self.from_dead.update(ids)
        if taken:
            loads[keeper.boot] += taken
            keeper.figures["adopted"] += taken
            keeper.context.emit(SpotsAdopted(spot_type, taken))

    def _reclaim(self, holdings: list[tuple[int, Holding]], *, complete: bool) -> bool:
        """Take back what nobody else has, with its state in memory. True once that is done."""
        keeper = self._keeper
        left = [(lane, holding) for lane, holding in holdings if holding.owner in self.former]
        for lane, holding in left:
            self._take(lane, holding, holding.spots)
        if complete and not left:
            self.former.clear()
            keeper.wanted.update(t.id for t in keeper.tenures.values() if t.boot != keeper.boot)
        elif left and not keeper.failing:
            keeper.later(keeper.poll_now)
        return not left

    def _take(self, lane: int, holding: Holding, count: int) -> list[str]:
        keeper, ids = self._keeper, list[str]()
        while (step := min(count - len(ids), _STEP)) > 0:
            some = keeper.attempt(
                lambda step=step: keeper.store.spots.adopt(lane, *holding[:2], keeper.boot, step)
            )
            if not some:
                break
            ids += some
        return ids

    def _check_count(self, owned: int) -> None:
        """A net under lost news: the store gives us more than we hold, sweep after sweep."""
        keeper = self._keeper
        self._missed = self._missed + 1 if owned > len(keeper.tenures) else 0
        if self._missed % 3 == 2:
            keeper.doubt(keeper.store.spots.lanes)
