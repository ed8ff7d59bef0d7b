"""Spots' logs and stored answers in Redis, in the lanes of their spots."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..contract.spot_data import Answer, LogWrite
from ..contract.text import from_bytes
from .home import as_json
from .server import Server


class RedisSpotData:
    def __init__(self, server: Server) -> None:
        self._server = server

    def logs(self, id: str) -> dict[str, int]:
        flat = self._run(id, "logs", id)
        return dict(zip(map(from_bytes, flat[::2]), map(int, flat[1::2]), strict=True))

    def read(self, id: str, log: str, start: int, stop: int) -> list[str]:
        return list(map(from_bytes, self._run(id, "read", id, log, start, stop)))

    def answers(self, wanted: Sequence[tuple[str, str]]) -> list[str | None]:
        bodies = self._run(wanted[0][0], "answers", as_json(wanted))
        return [from_bytes(body) if body else None for body in bodies]

    def having_answers(self, ids: Sequence[str]) -> list[str]:
        return list(map(from_bytes, self._run(ids[0], "having", *ids)))

    def all_answers(self, id: str) -> Iterator[Answer]:
        cursor = None
        while cursor != b"0":
            cursor, rows = self._run(id, "page", id, cursor or 0)
            for digest, body, lasts in rows:
                yield Answer(from_bytes(digest), from_bytes(body), lasts)

    def load(self, id: str, logs: Sequence[LogWrite], answers: Sequence[Answer]) -> bool:
        return bool(self._run(id, "load", id, as_json(logs), as_json(answers)))

    def _run(self, id: str, action: str, *args: Any) -> Any:
        return self._server.run("spot_data", self._server.layout.lane_of("", id), action, *args)
