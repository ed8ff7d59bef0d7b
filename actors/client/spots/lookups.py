"""The part of `system.spots` that only looks."""

import builtins
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator

from ....messages import SpotCount, SpotInfo, SpotState, checks
from ....stores.contract import text
from ....stores.contract.spots import (
    ASLEEP,
    Holding,
    SavedState,
    SpotRecord,
    VersionedType,
    look_at_all,
)
from ....stores.contract.store import Store
from ...runtime.waiting.twins import HasTwins, twin
from ..connection.link import StoreLink
from ..nodes.nodes import loads, peers

NO_LETTERS = 2**40  # as the last letter read


class SpotLookups(HasTwins):
    _link: StoreLink

    @twin
    async def get(self, id: str) -> SpotInfo | None:
        """The spot of this `id` as `list` has it, or None."""
        return await self._get(id)

    @twin
    async def checkpoint(self, id: str) -> SpotState | None:
        """The fields and timers that the spot of this `id` last saved, or None if there is none.

        It doesn't wake the spot, and needs no class of it.

        Raises:
            RelocationError: What is stored is no state that this release can read.
        """
        wanted = [(text.stored_name("id", id), None)]
        (record,) = await self._link.calls.read(lambda store: store.spots.look(wanted))
        return record and SpotState.from_json(SavedState.of(record.state or "").json)

    @twin
    async def locate(self, id: str) -> str | None:
        """The name of the node that owns the spot of this `id`.

        None if it is absent, asleep or parked.
        """
        return await self._locate(id)

    @twin
    async def list(self, *, limit: int = 1000, after: str | None = None) -> builtins.list[SpotInfo]:
        """Up to `limit` spots, by id. For the next page, pass the last id as `after`."""
        checks.whole("limit", limit, most=10_000)
        last = None if after is None else text.stored_name("after", after)

        def page(store: Store) -> builtins.list[SpotInfo]:
            partitions = (
                store.spots.page(partition, last, limit) for partition in store.spots.partitions
            )
            return _describe(store, [*heapq.merge(*partitions)][:limit])

        return await self._link.calls.read(page)

    @twin
    async def stats(self) -> dict[str | None, int]:
        """How many spots each node has. Parked ones count under None, sleeping ones nowhere."""
        owned, nodes = await self._link.calls.quick(lambda store: (loads(store), peers(store)))
        del owned[ASLEEP]
        counts: dict[str | None, int] = {node.name: owned.pop(node.boot, 0) for node in nodes}
        return {name: count for name, count in (counts | {None: owned.total()}).items() if count}

    @twin
    async def counts(self) -> builtins.list[SpotCount]:
        """How many spots there are of each type: on each node, asleep, and parked."""

        def count(store: Store) -> builtins.list[SpotCount]:
            names = {node.boot: node.name for node in peers(store)}
            counts = Counter[tuple[str, str | None, bool]]()
            for _, (owner, type, spots) in _holdings(store):
                counts[VersionedType.of(type).name, names.get(owner), owner == ASLEEP] += spots
            found = (SpotCount(*group, spots) for group, spots in counts.items() if spots)
            return sorted(found, key=lambda each: (each.spot_type, each.node or "", each.asleep))

        return await self._link.calls.read(count)

    @twin
    async def parked(self, *, limit: int = 100) -> builtins.list[SpotInfo]:
        """Up to `limit` of the spots that no node runs and that aren't asleep, by id."""
        checks.whole("limit", limit, most=10_000)

        def find(store: Store) -> builtins.list[SpotInfo]:
            cared_for, ids = {ASLEEP, *(node.boot for node in peers(store))}, builtins.list[str]()
            for partition, holding in _holdings(store):
                if holding.owner not in cared_for and len(ids) < limit:
                    ids += store.spots.held(
                        partition, holding.owner, holding.type, limit - len(ids)
                    )
            return [spot for spot in _describe(store, sorted({*ids})) if spot.problem is not None]

        return await self._link.calls.read(find)

    async def _locate(self, id: str) -> str | None:
        found = await self._get(id)
        return found and found.node

    async def _get(self, id: str) -> SpotInfo | None:
        name = text.stored_name("id", id)
        found = await self._link.calls.quick(lambda store: _describe(store, [name]))
        return found[0] if found else None


def _holdings(store: Store) -> Iterator[tuple[int, Holding]]:
    return (
        (partition, holding)
        for partition in store.spots.partitions
        for holding in store.spots.holdings(partition)
    )


def _describe(store: Store, ids: Iterable[str]) -> list[SpotInfo]:
    ids, partitions = list(ids), dict[int, list[tuple[str, int | None]]]()
    for id in ids:
        partitions.setdefault(store.spots.partition(id), []).append((id, NO_LETTERS))
    records = {r.id: r for wanted in partitions.values() for r in look_at_all(store.spots, wanted)}
    names = {node.boot: node.name for node in peers(store)}

    def describe(record: SpotRecord) -> SpotInfo:
        kind, node, problem = VersionedType.of(record.type), names.get(record.owner), None
        asleep = record.owner == ASLEEP
        if record.parking:
            problem = text.unescape(record.note)
        elif node is None and not asleep:
            problem = f"it waits for a node that has the type {kind}"
        id = text.unescape(record.id)
        return SpotInfo(id, kind.name, node, record.epoch, problem, asleep=asleep)

    return [describe(records[id]) for id in ids if id in records]
