"""What the store says of a system's health."""

from ...messages import StoreError
from ...stores.cluster import VersionedType
from ...stores.contract import Store
from .nodes import peers

_OVERDUE = 5.0


def store_problems(store: Store) -> list[str]:
    try:
        store.probe()
        return [*_late_timers(store), *_parked_spots(store)]
    except StoreError as error:
        return [str(error)]


def _late_timers(store: Store) -> list[str]:
    late = store.timers.overdue_by() / 1e6
    problem = f"timers are overdue by {late:.0f} s: no ShardScanner runs, or none keeps up"
    return [problem] if late > _OVERDUE else []


def _parked_spots(store: Store) -> list[str]:
    holdings = [holding for lane in store.spots.lanes for holding in store.spots.holdings(lane)]
    nodes = peers(store) if holdings else []
    alive = {node.boot for node in nodes}
    parked: dict[str, int] = {}
    for holding in holdings:
        kind = VersionedType.of(holding.type)
        if holding.parking:
            why = f"of type {kind} can't be decoded"
        elif holding.owner not in alive and not any(node.takes(kind) for node in nodes):
            why = f"of type {kind} have no node that takes them"
        else:
            continue
        parked[why] = parked.get(why, 0) + holding.spots
    return [f"spots are parked: {count:,} {why}" for why, count in parked.items()]
