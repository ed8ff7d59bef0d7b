"""Spots' broadcasts in Redis."""

import json
from collections.abc import Sequence
from typing import Any

from ..contract.feeds import MAX_VALUES, Broadcast, FeedPart, FeedPosition
from ..contract.text import from_bytes
from .server import Server


class RedisFeeds:
    def __init__(self, server: Server) -> None:
        self._server = server

    def follow(self, ids: Sequence[str], keep: int) -> list[FeedPosition]:
        ends = self._run("follow", ids[0], ids, keep // 1000)
        return [FeedPosition(int(made), int(last)) for made, last in ends]

    def add(self, broadcasts: Sequence[Broadcast]) -> None:
        self._run("add", broadcasts[0].id, broadcasts, MAX_VALUES)

    def read(self, wanted: Sequence[tuple[str, int]]) -> list[FeedPart]:
        return [
            FeedPart(
                FeedPosition(int(made), int(last) - left) if made else None,
                [from_bytes(value.partition(b"\t")[2]) for value in values],
                left > 0,
                bool(exists),
            )
            for made, last, left, exists, values in self._run("read", wanted[0][0], wanted, 0)
        ]

    def _run(self, action: str, any_id: str, rows: Sequence[object], number: int) -> Any:
        lane, listed = self._server.layout.lane_of("", any_id), json.dumps(rows, ensure_ascii=False)
        return self._server.run("feeds", lane, action, listed, number)
