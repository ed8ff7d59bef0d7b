"""Gives spots to nodes that have fewer. Each node decides for itself, from the same figures."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping

from ...client.connection.node_lease import Peer
from ...client.nodes.nodes import loads
from .held import HeldSpots
from .moves import Moves
from .rounds import Round
from .spot import DurableSpot

_SECOND = 10**9
_PACE = 200  # spots a second, from one node
_TOLERANCE = 1.1
# In leases:
_STAY = 1.5  # that a spot is left alone after it has come from another node
_STAY_AFTER_REFUSAL = 30


def is_level(load: Mapping[str, int]) -> bool:
    least, most = min(load.values()), max(load.values())
    return most <= max(least + 1, least * _TOLERANCE)


def gifts(giver: str, load: Mapping[str, int]) -> Counter[str]:
    """How many spots that node gives to each other, so that all end within one of each other.

    The surpluses and the shortfalls are lined up in one order, so no two givers fill the same gap.
    """
    nodes = sorted(load, key=lambda node: (-load[node], node))
    level, extra = divmod(sum(load.values()), len(nodes))
    surplus = {node: load[node] - level - (rank < extra) for rank, node in enumerate(nodes)}
    ahead = sum(max(surplus[node], 0) for node in nodes[: nodes.index(giver)])
    left, given = max(surplus[giver], 0), Counter[str]()
    for node in reversed(nodes):
        shortfall = max(-surplus[node], 0)
        given[node] = min(max(shortfall - ahead, 0), left)
        ahead, left = max(ahead - shortfall, 0), left - given[node]
    return +given


class Rebalancing:
    """It begins once the loads have been uneven for a lease, and then goes on until they are equal.

    So a deploy, whose drains fill each new node anyway, mostly passes without it.
    """

    def __init__(
        self, round: Round, held: HeldSpots, moves: Moves, now: Callable[[], int], lease: int
    ) -> None:
        self.due_at = 0
        self._round = round
        self._held = held
        self._moves = moves
        self._now = now
        self._lease = lease
        self._period = min(lease // 4, _SECOND)
        self._uneven_since: int | None = None
        self._draining_load = 0
        self._under_way = 0
        held.on_begin.append(self._note_arrival)

    def step(self) -> None:
        round, now = self._round, self._now()
        if now < self.due_at:
            return
        self.due_at, role = now + self._period, self._held.lease.role
        if role.draining or self._under_way:
            return
        nodes, counts = round.peers(), round.attempt(loads, round.store)
        if not nodes or counts is None:
            return
        alike = {
            node.boot: node
            for node in nodes
            if not node.role.draining and not {*node.role.types}.isdisjoint(role.types)
        }
        load = {boot: counts[boot] for boot in alike}
        draining = sum(counts[node.boot] for node in nodes if node.role.draining)
        is_draining, self._draining_load = 0 < draining != self._draining_load, draining
        if round.boot not in load or not (given := gifts(round.boot, load)):
            self._uneven_since = None
        elif self._uneven_since is None:
            self._uneven_since = None if is_level(load) else now
        elif now >= self._uneven_since + self._lease and not is_draining:
            self._give(given, alike, now)

    def _give(self, given: Counter[str], nodes: Mapping[str, Peer], now: int) -> None:
        """Those that have been here longest go first. Those with tasks to cancel go last."""
        room = max(_PACE * self._period // _SECOND, 1)
        for with_tasks in (False, True):
            for spot in list(self._held.by_id.values()):
                if not (given and self._under_way < room):
                    return
                if spot.stays_until > now or bool(spot.cell.tasks) != with_tasks:
                    continue
                able = (boot for boot, _ in given.most_common() if nodes[boot].takes(spot.type))
                if self._moves.may_give(spot) and (boot := next(able, None)):
                    given -= {boot: 1}
                    self._under_way += 1
                    self._moves.give(spot, nodes[boot], functools.partial(self._note_end, spot))

    def _note_arrival(self, spot: DurableSpot) -> None:
        if spot.has_moved:
            spot.stays_until = self._now() + int(_STAY * self._lease)

    def _note_end(self, spot: DurableSpot, error: BaseException | None) -> None:
        self._under_way -= 1
        if error:
            spot.stays_until = self._now() + _STAY_AFTER_REFUSAL * self._lease
