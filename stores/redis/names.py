"""The names of function tasks in Redis, all in the first lane."""

from collections.abc import Iterator
from typing import Any

from ..contract.names import Named
from ..contract.text import from_bytes
from .server import Server


class RedisNames:
    def __init__(self, server: Server) -> None:
        self._run = server.run

    def get(self, name: str) -> Named | None:
        return _named(self._run("names", 0, "get", name))

    def swap(self, name: str, old: str | None, new: str | None, due_in: int) -> Named | None:
        return _named(self._run("names", 0, "swap", name, old or "", new or "", due_in))

    def due(self, limit: int) -> list[tuple[str, str]]:
        return _pairs(self._run("names", 0, "due", limit))

    def all(self) -> Iterator[tuple[str, str]]:
        cursor = None
        while cursor != b"0":
            cursor, rows = self._run("names", 0, "page", cursor or 0)
            yield from _pairs(rows)


def _named(reply: Any) -> Named | None:
    return reply and Named(from_bytes(reply[0]), *reply[1:])


def _pairs(rows: list[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(from_bytes(name), from_bytes(value)) for name, value in rows]
