"""The part of `system.spots` that only looks."""

import builtins
import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ....messages import SpotCount, SpotInfo, SpotState, checks
from ....stores.contract import text
from ....stores.contract.spot_data import read_items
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
from .log import StoredLog, inline_items
from .spot_types import BaseSpot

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
    async def tails(self, id: str, n: int = 20) -> dict[str, builtins.list[Any]]:
        """The last `n` items of each `Log` that the spot of this `id` has saved, by its field.

        They are in their JSON form. It wakes no spot, and raises as `checkpoint` does.
        """
        name, count = text.stored_name("id", id), checks.whole("n", n, most=10_000)

        def read(store: Store) -> Iterator[tuple[str, builtins.list[Any]]]:
            (record,) = store.spots.look([(name, None)])
            saved = record and SpotState.from_json(SavedState.of(record.state or "").json)
            for field, data in saved.fields.items() if saved else ():
                if log := StoredLog.of(data):
                    numbers = (max(log.end - count, log.first), log.end)
                    items = read_items(store.spot_data, name, log.name, *numbers)
                    yield field, [*map(text.load_or_bytes, items)]
                elif inline := inline_items(data):
                    yield field, inline[-count:]

        return await self._link.calls.read(lambda store: dict(read(store)))

    @twin
    async def locate(self, id: str) -> str | None:
        """The name of the node that owns the spot of this `id`.

        None if it is absent, asleep or parked.
        """
        return await self._locate(id)

    @twin
    async def list(
        self,
        *,
        tenant: str | None = None,
        type: str | builtins.type[BaseSpot] | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> builtins.list[SpotInfo]:
        """Up to `limit` spots, by id. For the next page, pass the last id as `after`.

        With `tenant`, only that tenant's. With `type`, only those of that class or `spot_type`.
        """
        checks.whole("limit", limit, most=10_000)
        whose = "" if tenant is None else text.stored_name("tenant", tenant)
        kind = None if type is None else checks.name("type", getattr(type, "spot_type", type))
        size = limit if kind is None and tenant != "" else max(limit, 1000)

        def all_from(store: Store, last: str | None) -> Iterator[SpotInfo]:
            partitions = store.spots.partitions
            if kind is not None:
                found = _holdings(store)
                partitions = {n for n, it in found if VersionedType.of(it.type).name == kind}
            while True:
                pages = (store.spots.page(partition, last, size, whose) for partition in partitions)
                if not (ids := [*heapq.merge(*pages)][:size]):
                    return
                yield from _describe(store, ids)
                last = ids[-1]

        def page(store: Store) -> builtins.list[SpotInfo]:
            found = all_from(store, None if after is None else text.stored_name("after", after))
            wanted = (
                it for it in found if kind in (None, it.spot_type) and tenant in (None, it.tenant)
            )
            return [*itertools.islice(wanted, limit)]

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
        id, tenant = text.unescape(record.id), text.unescape(record.tenant)
        return SpotInfo(id, kind.name, node, record.epoch, problem, asleep=asleep, tenant=tenant)

    return [describe(records[id]) for id in ids if id in records]
