"""Durable spots in Redis. Records cross as JSON, which costs less than as many arguments."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...messages import StoreUnavailable
from ..contract.spots import (
    LETTERS_A_LOOK,
    MAX_LETTERS,
    Change,
    Forwarded,
    Forwarding,
    Holding,
    NewSpot,
    Posted,
    Posting,
    SpotRecord,
    Woken,
)
from ..contract.text import from_bytes
from ..rules.deliveries import STALE
from .server import Server


class RedisSpots:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout
        self.partitions = server.layout.lanes

    def partition(self, id: str) -> int:
        return self._layout.shard("", id) if self._layout.clustered else 0

    def create(self, spots: Sequence[NewSpot]) -> list[int]:
        return self._batch("create", spots)

    def change(self, changes: Sequence[Change]) -> list[list[str] | None]:
        results = self._batch("change", changes)
        return [letters and list(map(from_bytes, letters)) for letters in results]

    def post(self, postings: Sequence[Posting]) -> list[Posted]:
        lane, fields = self.partition(postings[0].id), (field for it in postings for field in it)
        return list(map(Posted, self._server.run("post", lane, MAX_LETTERS, *fields)))

    def forward(self, parts: Sequence[Forwarding], valid_until: int) -> list[Forwarded]:
        listed, lane = json.dumps(parts, ensure_ascii=False), self.partition(parts[0].id)
        if (rows := self._server.run("forward", lane, listed, MAX_LETTERS, valid_until)) is None:
            raise StoreUnavailable(STALE)
        return [Forwarded(receipt, Posted(posted)) for receipt, posted in rows]

    def look(self, wanted: Sequence[tuple[str, int | None]]) -> list[SpotRecord | None]:
        rows = json.loads(from_bytes(self._batch("look", wanted, LETTERS_A_LOOK)))
        return [SpotRecord._make([*row[:9], row[11:], *row[9:11]]) if row else None for row in rows]

    def news(self, partition: int, boot: str, limit: int) -> list[str]:
        return self._texts(partition, "news", boot, limit)

    def holdings(self, partition: int) -> list[Holding]:
        flat = self._texts(partition, "holdings")
        groups = (group.split("\t") for group in flat[::2])
        return [
            Holding(owner, type, int(n))
            for (owner, type), n in zip(groups, flat[1::2], strict=True)
        ]

    def held(self, partition: int, owner: str, type: str, limit: int) -> list[str]:
        return self._texts(partition, "held", owner, type, limit)[:limit]

    def adopt(self, partition: int, owner: str, type: str, boot: str, limit: int) -> list[str]:
        return self._texts(partition, "adopt", owner, type, boot, limit)

    def wake(self, partition: int, types: Sequence[str], boot: str, limit: int) -> Woken:
        wait, *ids = self._server.run("spots", partition, "wake", boot, limit, *types)
        return Woken(list(map(from_bytes, ids)), wait)

    def remind(self, partition: int, boot: str) -> None:
        self._texts(partition, "remind", boot)

    def page(self, partition: int, after: str | None, limit: int, tenant: str = "") -> list[str]:
        return self._texts(partition, "page", "-" if after is None else f"({after}", limit, tenant)

    def erase(self, partition: int, tenant: str) -> Iterator[int]:
        while count := self._server.run("spots", partition, "erase", tenant):
            yield count

    def _batch(self, action: str, rows: Sequence[Sequence[Any]], *args: Any) -> Any:
        listed = json.dumps(rows, ensure_ascii=False, separators=(",", ":"))
        return self._server.run("spots", self.partition(rows[0][0]), action, listed, *args)

    def _texts(self, lane: int, action: str, *args: Any) -> list[str]:
        return list(map(from_bytes, self._server.run("spots", lane, action, *args)))
