"""The problems of the store itself, and of its timers, spots and outbox."""

import itertools
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from ....messages import Problem, SourceError, StoreError
from ....stores.contract import text
from ....stores.contract.scope import Scope
from ....stores.contract.spots import VersionedType
from ....stores.contract.store import Store
from ....stores.contract.timers import LAST_US
from ...runtime.waiting.twins import steps_of
from ..capture.quarantine import quarantined_items
from ..nodes.nodes import peers

if TYPE_CHECKING:
    from ..outbox.outbox import Outbox

_OVERDUE = 5.0
_NAMED = 5  # of the parked timers


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def outage(error: StoreError) -> Problem:
    return Problem("store", "urgent", str(error))


def store_problems(store: Store, now: datetime) -> list[Problem]:
    try:
        store.probe()
        return [*_late_timers(store, now), *_parked_timers(store), *_parked_spots(store)]
    except StoreError as error:
        return [outage(error)]


async def outbox_problems(outbox: "Outbox", now: datetime) -> list[Problem]:
    from ..outbox.outbox import Outbox  # which its maker has imported, and few others need

    try:
        stats = await steps_of(Outbox, "stats")(outbox)
    except SourceError as error:
        return [Problem("outbox", "urgent", str(error))]
    found: list[Problem] = []
    if stats.oldest_age > _OVERDUE:
        title = f"{stats.waiting:,} calls wait in the outbox, for up to {stats.oldest_age:.0f} s"
        since = now - timedelta(seconds=stats.oldest_age)
        why = "no node's relay runs or keeps up"
        found.append(Problem("outbox", "urgent", title, why, since=since))
    if stats.refused:
        title = f"{stats.refused:,} calls are set aside in the outbox"
        found.append(Problem("outbox", "warning", title))
    return found


def quarantine_problems(store: Store) -> Iterator[Problem]:
    if errors := Counter(found.error for _, found in quarantined_items(store)):
        title = f"{counted(errors.total(), 'file')} in quarantine"
        yield Problem("quarantine", "notice", title, errors.most_common(1)[0][0])


def _late_timers(store: Store, now: datetime) -> Iterator[Problem]:
    if (late := store.timers.overdue_by() / 1e6) > _OVERDUE:
        title, why = f"timers are overdue by {late:.0f} s", "no ShardScanner runs, or none keeps up"
        yield Problem("timers", "urgent", title, why, since=now - timedelta(seconds=late))


def _parked_timers(store: Store) -> Iterator[Problem]:
    last = store.timers.scan(Scope(), (LAST_US - 1, "", "", ""), _NAMED)
    for timer in itertools.islice(last, _NAMED):
        if timer.cron and timer.due == LAST_US:
            queue, key = text.unescape(timer.queue), text.split_key(timer.key)[1]
            title = (
                f"timer {text.unescape(timer.name)!r} of key {key!r} in queue {queue!r} is parked, "
                f"as its zone and cron {timer.cron!r} can't be read"
            )
            yield Problem("timers", "warning", title, "set it again, or cancel it", subject=queue)


def _parked_spots(store: Store) -> Iterator[Problem]:
    holdings = [
        holding
        for partition in store.spots.partitions
        for holding in store.spots.holdings(partition)
    ]
    nodes = peers(store) if holdings else []
    alive, parked = {node.boot for node in nodes}, Counter[str]()
    for holding in holdings:
        kind = VersionedType.of(holding.type)
        if holding.parking:
            parked[f"of type {kind} can't be decoded"] += holding.spots
        elif holding.owner not in alive and not any(node.takes(kind) for node in nodes):
            parked[f"of type {kind} have no node that takes them"] += holding.spots
    for why, count in parked.items():
        yield Problem("spots", "warning", "spots are parked", f"{count:,} {why}")
