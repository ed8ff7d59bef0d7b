"""Takes what spots broadcast to their feeds. What the store doesn't take becomes a `GAP`."""

import threading
from collections.abc import Callable
from typing import Any

from ....stores.feeds import GAP, MAX_VALUES, Broadcast
from ....stores.steps import STEP_BYTES, in_steps
from .agenda import Agenda
from .rounds import Round

_MAX_BYTES = 16 * STEP_BYTES  # that one spot has waiting


class _Waiting:
    def __init__(self) -> None:
        self.values: list[str] = []
        self.size = 0


class Broadcasts:
    """`add` and `after_sending` are for any thread, and the rest for the keeper's."""

    def __init__(self, round: Round, agenda: Agenda) -> None:
        self._round = round
        self._agenda = agenda
        self._waiting: dict[tuple[str, int], _Waiting] = {}  # by id and epoch
        self._callbacks: list[Callable[[], Any]] = []
        self._lock = threading.Lock()

    def add(self, id: str, epoch: int, value: str) -> None:
        with self._lock:
            waiting = self._waiting.setdefault((id, epoch), _Waiting())
            if len(waiting.values) >= 2 * MAX_VALUES or waiting.size > _MAX_BYTES:
                newer = waiting.values[len(waiting.values) // 2 :]
                waiting.values, waiting.size = [GAP, *newer], sum(map(len, newer))
            waiting.values.append(value)
            waiting.size += len(value)
        self._agenda.wake()

    def after_sending(self, callback: Callable[[], Any]) -> None:
        """Once those so far have been tried."""
        with self._lock:
            self._callbacks.append(callback)
        self._agenda.wake()

    def send(self, *, can_work: bool = True) -> None:
        if not (self._waiting or self._callbacks):
            return
        with self._lock:
            callbacks, self._callbacks = self._callbacks, []
            waiting = self._waiting
            self._waiting = {} if can_work else waiting
        if can_work:
            self._send(waiting)
        for callback in callbacks:
            callback()

    def _send(self, waiting: dict[tuple[str, int], _Waiting]) -> None:
        round = self._round
        parts: dict[str, list[Broadcast]] = {}
        for (id, epoch), each in waiting.items():
            parts.setdefault(id, []).extend(
                Broadcast(id, epoch, it) for it in in_steps(each.values, len)
            )
        unsent = dict(parts)
        while parts:  # a call takes one part of each spot
            for step in round.by_lane([its[0] for its in parts.values()], _id_of, _size_of):
                if round.succeeds(round.store.feeds.add, step):
                    for part in step:
                        unsent[part.id] = parts[part.id][1:]
            parts = {id: unsent[id] for id, its in parts.items() if 0 < len(unsent[id]) < len(its)}
        with self._lock:
            for id, epoch, _ in (its[-1] for its in unsent.values() if its):
                self._waiting.setdefault((id, epoch), _Waiting()).values.insert(0, GAP)


def _id_of(part: Broadcast) -> str:
    return part.id


def _size_of(part: Broadcast) -> int:
    return sum(map(len, part.values))
