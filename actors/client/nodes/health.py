"""What the store says of a system's health."""

import itertools
from typing import TYPE_CHECKING

from ....messages import SourceError, StoreError
from ....stores.contract import text
from ....stores.contract.scope import Scope
from ....stores.contract.spots import VersionedType
from ....stores.contract.store import Store
from ....stores.contract.timers import LAST_US
from ...runtime.waiting.twins import steps_of
from .nodes import peers

if TYPE_CHECKING:
    from ..outbox.outbox import Outbox

_OVERDUE = 5.0
_NAMED = 5  # of the parked timers


def store_problems(store: Store) -> list[str]:
    try:
        store.probe()
        return [*_late_timers(store), *_parked_timers(store), *_parked_spots(store)]
    except StoreError as error:
        return [str(error)]


async def outbox_problems(outbox: "Outbox") -> list[str]:
    from ..outbox.outbox import Outbox  # which its maker has imported, and few others need

    try:
        stats = await steps_of(Outbox, "stats")(outbox)
    except SourceError as error:
        return [str(error)]
    waiting = (
        f"{stats.waiting:,} calls wait in the outbox, for up to {stats.oldest_age:.0f} s: "
        "no node's relay runs or keeps up"
    )
    refused = f"{stats.refused:,} calls are set aside in the outbox"
    return [waiting] * (stats.oldest_age > _OVERDUE) + [refused] * bool(stats.refused)


def _late_timers(store: Store) -> list[str]:
    late = store.timers.overdue_by() / 1e6
    problem = f"timers are overdue by {late:.0f} s: no ShardScanner runs, or none keeps up"
    return [problem] if late > _OVERDUE else []


def _parked_timers(store: Store) -> list[str]:
    last = store.timers.scan(Scope(), (LAST_US - 1, "", "", ""), _NAMED)
    return [
        f"timer {text.unescape(timer.name)!r} of key {text.split_key(timer.key)[1]!r} in queue "
        f"{text.unescape(timer.queue)!r} is parked, as its zone and cron {timer.cron!r} can't be "
        "read: set it again, or cancel it"
        for timer in itertools.islice(last, _NAMED)
        if timer.cron and timer.due == LAST_US
    ]


def _parked_spots(store: Store) -> list[str]:
    holdings = [
        holding
        for partition in store.spots.partitions
        for holding in store.spots.holdings(partition)
    ]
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
