"""The calls of an outbox or a spot, in Redis. A run of one kind is a script call in each lane."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ...messages import StoreUnavailable
from ..contract.backlog import NewTask
from ..contract.relayed import Numbered
from ..contract.timers import NewTimer
from ..rules.deliveries import STALE
from .backlog import arguments_to_publish
from .server import Server
from .timers import CALL, calls_to_set


class RedisRelayed:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._layout = server.layout

    def now(self) -> int:
        return self._server.run("nodes", 0, "now")

    def apply(self, sender: str, calls: Sequence[Numbered], valid_until: int) -> None:
        for _, run in groupby(calls, lambda each: type(each.call)):
            by_lane: dict[int, list[Numbered]] = {}
            for each in run:
                by_lane.setdefault(self._layout.lane_of(*each.call[:2]), []).append(each)
            for lane, its_calls in by_lane.items():
                self._apply_in(lane, sender, its_calls, valid_until)

    def receipt(self, partition: int, sender: str) -> int:
        return self._server.run("receipt", partition, sender)

    def retire(self, partition: int, receipts: Sequence[tuple[str, int]], keep: int) -> None:
        self._server.run("retire", partition, keep, *(part for it in receipts for part in it))

    def _apply_in(self, lane: int, sender: str, calls: list[Numbered], valid_until: int) -> None:
        at_once = CALL if type(calls[0].call) in (NewTimer, NewTask) else 1
        while calls:
            if (receipt := self._send(lane, sender, calls[:at_once], valid_until)) is None:
                raise StoreUnavailable(STALE)
            if receipt < calls[0].number:  # they would replace timers that are too big together
                at_once = max(at_once // 4, 1)
            calls = [each for each in calls if each.number > receipt]

    def _send(
        self, lane: int, sender: str, numbered: list[Numbered], valid_until: int
    ) -> int | None:
        """All take effect or none. Returns the receipt, or None if they are stale."""
        calls: list[Any] = [each.call for each in numbered]
        run = self._server.run
        receipt = (sender, numbered[0].number, numbered[-1].number, valid_until)
        if type(calls[0]) is NewTask:
            return run("once publish", lane, *arguments_to_publish(calls), *receipt)
        if type(calls[0]) is NewTimer:
            ((_, shards, args),) = calls_to_set(self._layout, calls)
            return run("once set", lane, bytes(shards), *args, *receipt, shards=list(shards))
        shard = self._layout.shard(*calls[0][:2])
        return run("once timers", lane, "cancel", "\t".join(calls[0]), *receipt, shards=[shard])
