"""Claims in Redis. A Cluster's have to choose among lanes, and to ask home.py about limits."""

import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...messages import StoreError
from ..contract.backlog import (
    Action,
    Claim,
    Claimed,
    Settled,
    Settlement,
    TaskName,
    Wanted,
)
from ..contract.notes import load_notes
from ..contract.queues import WHOLE_QUEUE
from ..contract.text import from_bytes
from ..contract.tuples import new_tuple
from ..editing import keys_by_fence
from ..hints import hints_by_queue
from .home import Home, as_json
from .server import Server
from .states import TaskLine

Settle = Callable[[str, Sequence[Settlement]], Settled]
Recover = Callable[[str, list[str]], list[TaskName]]  # as `Edit.recover`, in a queue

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


class _Hints:
    unvisited: _Unvisited | None = None  # if a limit held the last claim back


class _HeldBack(NamedTuple):
    """A limit of the whole queue allows nothing more, in any lane."""

    wait: int


class Claims:
    def __init__(self, server: Server, settle: Settle, recover: Recover) -> None:
        self._server = server
        self._layout = server.layout
        self._settle = settle
        self._recover = recover
        self._hints_of = hints_by_queue(_Hints)

    def claim(self, wanted: Wanted) -> Claimed:
        if wanted.key is None and self._layout.clustered:
            return self._claim_in_any_lane(wanted)
        return self._claim_in(self._layout.lane_of(wanted.queue, wanted.key or ""), wanted)[0]

    def _claim_in_any_lane(self, wanted: Wanted) -> Claimed:
        queue, keys, errors = wanted.queue, wanted.keys, list[StoreError]()
        hints = self._hints_of(queue)
        if unvisited := hints.unvisited:
            if not (whole := Home(self._server, queue).allowances([])[WHOLE_QUEUE]).is_open:
                return Claimed([], whole.wait, [])
            hints.unvisited = None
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
                    head.lane, wanted._replace(keys=min(share, keys - len(found.claims)))
                )
            except StoreError as error:
                errors.append(error)
                del waits[head.lane]
                continue
            found = got._replace(claims=found.claims + got.claims, buried=found.buried + got.buried)
            waits[head.lane] = got.wait
            errors += [got.trouble] if got.trouble else []
            if held_back:
                hints.unvisited = unvisited._replace(heads=heads[index:])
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

    def _claim_in(self, lane: int, wanted: Wanted) -> tuple[Claimed, _HeldBack | None]:
        queue, lease = wanted.queue, wanted.lease
        first, to_ask = self._run(lane, wanted)
        if to_ask is None:
            return first, None
        home = Home(self._server, queue)
        allowed = home.allowances(to_ask)
        if not (whole := allowed[WHOLE_QUEUE]).is_open:
            return first._replace(wait=whole.wait), _HeldBack(whole.wait)
        got, _ = self._run(
            lane, wanted, as_json({t: each._asdict() for t, each in allowed.items()})
        )
        resting = [tenant for tenant, each in allowed.items() if not each.is_open]
        verdicts = [False] * len(got.claims)
        try:
            verdicts = home.admit(lane, got.claims, lease, resting)
        finally:
            refused = [claim for claim, fits in zip(got.claims, verdicts, strict=True) if not fits]
            releases = [Settlement(claim.key, claim.fence, Action.RELEASE) for claim in refused]
            trouble = self._settle(queue, releases).trouble if refused else None
        claims, wait = list(itertools.compress(got.claims, verdicts)), 0 if refused else got.wait
        return Claimed(
            claims, wait, first.buried + got.buried, trouble or got.trouble, got.start_within
        ), None

    def _run(
        self, lane: int, wanted: Wanted, allowed: str = ""
    ) -> tuple[Claimed, list[str] | None]:
        """Also returns the tenants to ask the home lane about, if that must come first."""
        queue, key, keys, limit, lease, node, after, keep = wanted
        terms, buried = (queue, key or "", keys, limit, lease, json.dumps(node)), list[TaskName]()
        *reply, left = self._server.run(
            "claim", lane, *terms, "", allowed, *to_acknowledge(after or {}, keep)
        )
        ended = acknowledged(after or {}, left)
        if run_out := list(map(from_bytes, reply[4])):
            try:
                buried = self._recover(queue, run_out)
                *reply, _ = self._server.run("claim", lane, *terms, as_json(run_out), allowed)
            except StoreError as error:
                return Claimed([], 0, buried, error, None, ended), None
        fence, wait, rows, start_within, _, to_ask = reply
        got = Claimed(_claims_of(fence, rows), wait, buried, None, start_within, ended)
        return got, None if to_ask is None else list(map(from_bytes, to_ask))


def to_acknowledge(fences: Mapping[str, int], keep: int) -> list[int | str]:
    """For lua/acknowledging.lua."""
    groups = keys_by_fence(fences).items()
    return [keep, *(it for fence, keys in groups for it in (fence, "\0".join([*keys, ""])))]


def acknowledged(fences: Mapping[str, int], left: list[tuple[bytes, int | None]]) -> dict[str, int]:
    sizes = dict.fromkeys(fences, 0)
    for key, size in left:
        if size is None:
            del sizes[from_bytes(key)]
        else:
            sizes[from_bytes(key)] = size
    return sizes


def _claims_of(fence: int, rows: bytes | list[Any]) -> list[Claim]:
    """See `take` in lua/claim.lua."""
    if isinstance(rows, bytes):
        return _simple_claims(fence, from_bytes(rows).split("\0") if rows else ())
    claims: list[Claim] = []
    for row in rows:
        if isinstance(row, bytes):
            claims += _simple_claims(fence, [from_bytes(row)])
            continue
        key, attempt, crashed, *texts = row
        lines = [TaskLine.of(line) for line in texts[::2]]
        noted = ((it.id, notes) for it, notes in zip(lines, texts[1::2], strict=True) if notes)
        progress = {id: p for id, notes in noted if (p := load_notes(from_bytes(notes)).progress)}
        tasks = [(line.id, line.set_at, line.due_at, line.content) for line in lines]
        claims.append(
            Claim(
                from_bytes(key),
                fence,
                attempt,
                bool(crashed),
                tasks,
                progress if any(texts[1::2]) else None,
            )
        )
    return claims


def _simple_claims(fence: int, rows: Iterable[str]) -> list[Claim]:
    claims: list[Claim] = []
    for row in rows:
        try:
            tenant, key, _, set_at, due_at, id, content = row.split("\t", 6)
            tasks = ((id, int(set_at), int(due_at), content),)
        except ValueError:  # damaged. Its lease runs out, and the next claim reads it the long way.
            continue
        claims.append(new_tuple(Claim, (f"{tenant}\t{key}", fence, 1, False, tasks, None)))
    return claims
