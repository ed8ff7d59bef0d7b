"""Named records in Redis, all in the first lane."""

import itertools
from collections.abc import Mapping

from ..contract.text import from_bytes
from .server import Server


class RedisRecords:
    def __init__(self, server: Server) -> None:
        self._run = server.run

    def hold(self, space: str, holder: str, lease: int, replaces: str = "") -> tuple[str, int]:
        current, version = self._run("records", 0, "hold", space, holder, lease, replaces)
        return from_bytes(current), version

    def release(self, space: str, holder: str) -> None:
        self._run("records", 0, "release", space, holder)

    def write(
        self, space: str, holder: str | None, changes: Mapping[str, str | None]
    ) -> tuple[int, int] | None:
        pairs = itertools.chain.from_iterable(
            (name, value or "") for name, value in changes.items()
        )
        version = self._run("records", 0, "write", space, holder or "", *pairs)
        return None if version is None else (version - 1, version)

    def read(self, space: str) -> dict[str, str]:
        records, cursor = dict[str, str](), None
        while cursor != b"0":
            cursor, flat = self._run("records", 0, "read", space, cursor or 0)
            texts = map(from_bytes, flat)
            records.update(zip(texts, texts, strict=True))
        return records

    def spaces(self, prefix: str) -> list[str]:
        every = map(from_bytes, self._run("records", 0, "spaces", ""))
        return [space for space in every if space.startswith(prefix)]
