"""Claims in Redis. A Cluster's have to choose among lanes, and to ask home.py about limits."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...messages import StoreError
from ..contract.store import CRASHED, Action, Claim, Claimed, Settlement
from ..contract.text import from_bytes
from ..rules.limits import WHOLE_QUEUE
from .entries import entry_of
from .home import Home, as_json
from .server import Server

_FRESH = 1.0  # seconds for which a throttled queue goes on with its last look at the lanes


class _Head(NamedTuple):
    """What a lane has next. The first two fields are the order among lanes."""

    minus_priority: int
    since: int
    keys: int  # how many are as good; below 0 if its keys are sorted by tenant
    lane: int


class _Unvisited(NamedTuple):
    looked_at: float
    heads: list[_Head]


class _HeldBack(NamedTuple):
    """A limit of the whole queue allows nothing more, in any lane."""

    wait: int


class Claims:
    def __init__(
        self, server: Server, settle: Callable[[str, Sequence[Settlement]], object]
    ) -> None:
        self._server = server
        self._layout = server.layout
        self._settle = settle
        self._throttled: dict[str, _Unvisited] = {}

    def claim(self, queue: str, key: str | None, keys: int, limit: int, lease: int) -> Claimed:
        if key is None and self._layout.clustered:
            return self._claim_in_any_lane(queue, keys, limit, lease)
        lane = 0 if key is None else self._layout.lane_of(queue, key)
        return self._claim_in(lane, queue, key, keys, limit, lease)[0]

    def _claim_in_any_lane(self, queue: str, keys: int, limit: int, lease: int) -> Claimed:
        errors: list[StoreError] = []
        if unvisited := self._throttled.get(queue):
            if not (whole := Home(self._server, queue).allowances([])[WHOLE_QUEUE]).is_open:
                return Claimed([], whole.wait, [])
            self._throttled.pop(queue, None)
        if unvisited and unvisited.heads and time.monotonic() < unvisited.looked_at + _FRESH:
            waits: dict[int, int | None] = dict.fromkeys(self._layout.lanes, 0)
        else:
            unvisited, waits = self._look_at_lanes(queue, errors)
        found, heads = Claimed([], None, []), unvisited.heads
        for index, head in enumerate(heads):
            if len(found.claims) == keys:
                break
            share = -(-keys // len(heads)) if head.keys < 0 else head.keys
            try:
                got, held_back = self._claim_in(
                    head.lane, queue, None, min(share, keys - len(found.claims)), limit, lease
                )
            except StoreError as error:
                errors.append(error)
                del waits[head.lane]
                continue
            found = got._replace(claims=found.claims + got.claims, buried=found.buried + got.buried)
            waits[head.lane] = got.wait
            if held_back:
                self._throttled[queue] = unvisited._replace(heads=heads[index:])
                waits = {head.lane: held_back.wait}
                break
        wait = min((wait for wait in waits.values() if wait is not None), default=None)
        return found._replace(wait=wait, trouble=errors[0] if errors else None)

    def _look_at_lanes(
        self, queue: str, errors: list[StoreError]
    ) -> tuple[_Unvisited, dict[int, int | None]]:
        """Those that have something, best first, and how long each has until it does."""
        heads: list[_Head] = []
        waits: dict[int, int | None] = {}
        for lane in self._layout.lanes:
            try:
                waits[lane], priority, since, keys = self._server.run("peek", lane, queue)
            except StoreError as error:
                errors.append(error)
            else:
                heads += [_Head(-priority, since, keys, lane)] if keys else []
        if not waits:
            raise errors[0]
        return _Unvisited(time.monotonic(), sorted(heads)), waits

    def _claim_in(
        self, lane: int, queue: str, key: str | None, keys: int, limit: int, lease: int
    ) -> tuple[Claimed, _HeldBack | None]:
        options = (queue, key or "", keys, limit, lease, CRASHED)
        first, to_ask = self._run(lane, *options)
        if to_ask is None:
            return first, None
        home = Home(self._server, queue)
        allowed = home.allowances(to_ask)
        if not (whole := allowed[WHOLE_QUEUE]).is_open:
            return first._replace(wait=whole.wait), _HeldBack(whole.wait)
        got, _ = self._run(
            lane, *options, as_json({t: each._asdict() for t, each in allowed.items()})
        )
        resting = [tenant for tenant, each in allowed.items() if not each.is_open]
        verdicts = [False] * len(got.claims)
        try:
            verdicts = home.admit(lane, got.claims, lease, resting)
        finally:
            refused = [claim for claim, fits in zip(got.claims, verdicts, strict=True) if not fits]
            if refused:
                self._settle(queue, [Settlement(c.key, c.fence, Action.RELEASE) for c in refused])
        claims, wait = list(itertools.compress(got.claims, verdicts)), 0 if refused else got.wait
        return got._replace(claims=claims, buried=first.buried + got.buried, wait=wait), None

    def _run(self, lane: int, *args: Any) -> tuple[Claimed, list[str] | None]:
        """Also returns the tenants to ask the home lane about, if that must come first."""
        fence, wait, buried, rows, start_within, to_ask = self._server.run("claim", lane, *args)
        claims = [_claim_of(lane, fence, row) for row in rows]
        got = Claimed(claims, wait, list(map(from_bytes, buried)), None, start_within)
        return got, None if to_ask is None else list(map(from_bytes, to_ask))


def _claim_of(lane: int, fence: int, row: bytes | list[Any]) -> Claim:
    """The row has its key, attempt, crashes and entries, and then any progress of those.

    That of an untried key with one entry is the key, a newline and the entry.
    """
    if isinstance(row, bytes):
        key, _, raw = row.partition(b"\n")
        return Claim(from_bytes(key), lane, fence, 1, False, (entry_of(raw),))
    entries, progress = [entry_of(raw) for raw in row[3]], None
    if len(row) > 4:
        progress = {e.position: from_bytes(p) for e, p in zip(entries, row[4:], strict=True) if p}
    return Claim(from_bytes(row[0]), lane, fence, row[1], row[2] > 0, entries, progress)
