"""Makes the records of new durable spots, and chooses their nodes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....messages.state import state_json
from ....stores.contract import text
from ....stores.contract.spots import NewSpot, SavedState, VersionedType
from ....stores.contract.store import Store
from ...runtime.time.clock import Clock, ManualClock
from ...runtime.waiting.scheduler import Scheduler
from ..connection.node_lease import Peer
from ..nodes.nodes import loads, peers
from .spot_types import BaseSpot, SpotTypes, check_spot, check_spot_type

_FRESH = 0.25  # seconds for which the nodes' loads are reused


class _Loads(NamedTuple):
    read_at: float
    nodes: list[Peer]
    spots: Counter[str]  # by boot


class Starts:
    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        # A spot that is given to a node which has just left waits for a poll, and that for a clock.
        self._fresh = -1 if isinstance(clock, ManualClock) else _FRESH
        self._now = scheduler.monotonic
        self._types: dict[type, SpotTypes[Any]] = {}
        self._loads = _Loads(0, [], Counter())

    def record_of(self, id: str, spot: BaseSpot, tenant: str) -> NewSpot:
        """Raises `RelocationError` if its state can't be encoded."""
        kind = type(check_spot(spot))
        if kind not in self._types:
            check_spot_type(kind)
            self._types[kind] = SpotTypes([kind], (), tag_any=True)
        stored_id, types = text.stored_name("id", id), self._types[kind]
        its_type = types.type_of(spot)
        state = state_json(id, its_type.name, types.encode(spot), [], 0, its_type.version, ())
        saved = SavedState(state, started=False).dump()
        return NewSpot(
            stored_id, its_type.dump(), "", saved, tenant=text.stored_name("tenant", tenant)
        )

    def create(self, store: Store, spots: Sequence[NewSpot]) -> list[str | None]:
        """For each of one partition: its owner, "" if no node can run it, or None if it exists."""
        kinds, now = {new.type: VersionedType.of(new.type) for new in spots}, self._now()
        read_at, nodes, load = self._loads
        lacks_a_node = any(not any(node.takes(it) for node in nodes) for it in kinds.values())
        if now > read_at + self._fresh or lacks_a_node:
            _, nodes, load = self._loads = _Loads(now, peers(store), loads(store))
        able = {name: [n.boot for n in nodes if n.takes(kind)] for name, kind in kinds.items()}
        placed: list[NewSpot] = []
        for new in spots:
            owner = min(able[new.type], key=load.__getitem__, default="")
            load[owner] += 1
            placed.append(new._replace(owner=owner))
        owners: list[str | None] = []
        for new, epoch in zip(placed, store.spots.create(placed), strict=True):
            load[new.owner] -= not epoch
            owners.append(new.owner if epoch else None)
        return owners
