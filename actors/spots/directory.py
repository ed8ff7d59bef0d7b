"""`system.spots`: durable spots, from any process on the store."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from ...messages import (
    DeadLetter,
    Event,
    MailboxFull,
    RelocateSpot,
    RelocationError,
    SendToSpot,
    SpotExists,
    SpotInfo,
    SpotNotFound,
    SpotState,
    checks,
)
from ...stores import text
from ...stores.cluster import MAX_LETTERS, Change, NewSpot, Posted, SpotRecord, Verb
from ...stores.contract import Store
from ...stores.steps import in_steps
from ..access.link import StoreLink
from ..access.nodes import Nodes, loads, peers
from ..access.post import Envelope
from ..access.presence import Peer
from ..runtime.ref import TIMEOUT
from ..runtime.waits import NewReply, Reply, twin
from .durable.arrivals import UNSTARTED
from .durable.parking import still_queued, why_hopeless
from .fields import SpotTypes, check_spot_type
from .spot import Spot

_FRESH = 0.25  # seconds for which the nodes' loads are reused
_NO_LETTERS = 2**40  # as the last letter read


class Spots:
    """Mail goes through the store, wherever the spot is, and so keeps its order over a move.

    Each call may raise `StoreUnavailable`, after which it may or may not have happened.
    """

    def __init__(self, link: StoreLink, nodes: Nodes, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._nodes = nodes
        self._link = link
        self._post = link.post
        self._types: dict[type, SpotTypes] = {}
        self._placing: tuple[float, list[Peer], Counter[str]] = (0, [], Counter())

    def register(self, *messages: type) -> None:
        """List attrs classes that may cross nodes, in a process that has no `SpotHost` to do it."""
        self._post.register(messages)

    @twin
    async def start(
        self,
        id: str,
        spot: Spot,
        *,
        if_exists: Literal["error", "keep"] = "error",
        timeout: checks.Duration | None = TIMEOUT,
    ) -> bool:
        """Start a spot on the least loaded node, and wait for its `on_start`.

        Returns whether it is new, or raises `SpotExists`. With no node for its type, it is parked.
        """
        checks.choice("if_exists", if_exists, ("error", "keep"))
        new, patience = self._new(id, spot), checks.timeout(timeout)
        reply = await NewReply()
        ping = self._post.envelope("ping", None, reply).dump()
        try:
            owner = await self._link.call(
                lambda store: self._create(store, new._replace(letters=[ping]))
            )
            if owner is None and if_exists == "error":
                raise SpotExists(f"spot {id!r} already exists")
            if owner:
                await self._post.wait(reply, patience, f"spot {id!r}")
            return owner is not None
        finally:
            reply.answer()

    @twin
    async def tell(self, id: str, message: object, *, start: Spot | None = None) -> None:
        """Returns once the store has the message. Without `start`, raises `SpotNotFound`."""
        await self._send(id, "message", self._post.pack(message), None, start)

    @twin
    async def ask(
        self,
        id: str,
        message: object,
        *,
        start: Spot | None = None,
        timeout: checks.Duration | None = TIMEOUT,
    ) -> Any:
        """What the spot's `on_message` returns. From another node, an exception other than
        `Refused` arrives as `RemoteError`. Raises `RelocationError` if no live node can decode it.
        """
        return await self._ask(id, "message", self._post.pack(message), start, timeout)

    @twin
    async def stop(self, id: str, *, timeout: checks.Duration | None = TIMEOUT) -> None:
        """End a spot, after the mail that it has. One that no node can run is just deleted."""

        def delete_if_parked(store: Store) -> bool:
            (record,) = store.spots.look([(text.stored_name("id", id), _NO_LETTERS)])
            if record is None:
                return False
            nodes, kind = peers(store), text.unescape(record.type)
            if not record.undecodable and any(kind in n.role.types for n in nodes):
                return False
            return self._delete(store, id, record)

        if not await self._link.call(delete_if_parked):
            await self._ask(id, "stop", None, None, timeout)

    @twin
    async def move(self, id: str, to: str | None = None) -> str:
        """Have the spot's owner do `RelocateSpot`. Returns the node that has it now."""
        owner = await Spots.locate.steps(self, id)
        if owner is None:
            raise SpotNotFound(f"no live node has a spot {id!r}")
        return await Nodes.ask.steps(self._nodes, owner, None, RelocateSpot(id, to))

    @twin
    async def locate(self, id: str) -> str | None:
        """The name of the node that owns the spot. None if there is none, or it is parked."""
        found = await self._link.call(lambda store: _describe(store, [text.stored_name("id", id)]))
        return found[0].node if found else None

    @twin
    async def list(self, *, limit: int = 1000, after: str | None = None) -> list[SpotInfo]:
        """Spots by id. For the next page, pass the last id as `after`."""
        checks.whole("limit", limit, most=10_000)
        last = None if after is None else text.stored_name("after", after)

        def page(store: Store) -> list[SpotInfo]:
            lanes = (store.spots.page(lane, last, limit) for lane in store.spots.lanes)
            return _describe(store, [*heapq.merge(*lanes)][:limit])

        return await self._link.read(page)

    @twin
    async def stats(self) -> dict[str | None, int]:
        """How many spots each node has. Those that are parked count under None."""
        owned, nodes = await self._link.call(lambda store: (loads(store), peers(store)))
        counts: dict[str | None, int] = {node.name: owned.pop(node.boot, 0) for node in nodes}
        return {name: count for name, count in (counts | {None: owned.total()}).items() if count}

    def _delete(self, store: Store, id: str, record: SpotRecord) -> bool:
        """Its mail goes first, in steps. False if a node has taken the spot meanwhile."""
        change = Change(record.id, record.epoch, record.write, Verb.SAVE, cursor=record.cursor)

        def let_go(letters: Sequence[str], verb: Verb) -> bool:
            nonlocal change
            cursor = change.cursor + len(letters)
            change = change._replace(write=change.write + 1, verb=verb, cursor=cursor)
            (late,) = store.spots.change([change._replace(note=record.note)])
            for asked in map(Envelope.load, () if late is None else (*letters, *late)):
                self._turn_away(store, id, asked)
            return late is not None

        while (mail := store.spots.look([(record.id, change.cursor)])[0]) and mail.letters:
            if not all(let_go(step, Verb.SAVE) for step in in_steps(mail.letters, len)):
                return False
        return let_go((), Verb.DELETE)

    def _turn_away(self, store: Store, id: str, asked: Envelope) -> None:
        error = SpotNotFound(f"spot {id!r} was stopped while it was parked")
        if asked.kind == "message":
            message = SendToSpot(id, self._post.message_of(asked))
            self._emit(DeadLetter("system.spots", message, str(error)))
        (outcome := Reply()).fail(error)
        if asked.box and (body := self._post.answer(asked, outcome, by_handler=False)):
            store.nodes.send(asked.box, [body])

    async def _ask(
        self, id: str, kind: str, content: Any, start: Spot | None, timeout: checks.Duration | None
    ) -> Any:
        patience, reply = checks.timeout(timeout), await NewReply()
        try:
            await self._send(id, kind, content, reply, start)
            return await self._post.wait(reply, patience, f"spot {id!r}")
        finally:
            reply.answer()

    async def _send(
        self, id: str, kind: str, content: Any, reply: Reply | None, start: Spot | None
    ) -> None:
        stored_id = text.stored_name("id", id)
        new = None if start is None else self._new(id, start)
        asked = self._post.envelope(kind, content, reply)
        letter = asked._replace(start=new and (new.type, new.state)).dump()

        def post(store: Store) -> Posted:
            posted = store.spots.post(stored_id, letter, if_parked=kind != "message" or not reply)
            if posted is not Posted.PARKED:
                return posted
            if error := _why_hopeless(store, stored_id):
                raise error
            posted = store.spots.post(stored_id, letter)
            # The last node may have given up on it just then, and not have seen this letter.
            if posted is Posted.STORED and (error := _why_hopeless(store, stored_id)):
                raise still_queued(error)
            return posted

        def send(store: Store) -> None:
            while (posted := post(store)) is Posted.NO_SPOT:
                if new is None:
                    raise SpotNotFound(f"there is no spot {id!r}")
                if self._create(store, new._replace(letters=[asked.dump()])) is not None:
                    return
            if posted is Posted.FULL:
                raise MailboxFull(f"spot {id!r} has {MAX_LETTERS} messages in the store")

        await self._link.call(send)

    def _new(self, id: str, spot: Spot) -> NewSpot:
        kind = type(checks.instance("spot", spot, Spot))
        if kind not in self._types:
            check_spot_type(kind)
            self._types[kind] = SpotTypes([kind], (), tag_any=True)
        stored_id = text.stored_name("id", id)
        state = SpotState(id, kind.spot_type, self._types[kind].encode(spot), ())
        return NewSpot(stored_id, text.escape(kind.spot_type), "", UNSTARTED + state.to_json())

    def _create(self, store: Store, new: NewSpot) -> str | None:
        """Returns its owner, which is "" if no node can run it; or None if it exists."""
        kind, (at, nodes, load) = text.unescape(new.type), self._placing
        if time.monotonic() > at + _FRESH or not any(node.takes(kind) for node in nodes):
            _, nodes, load = self._placing = (time.monotonic(), peers(store), loads(store))
        able = [node.boot for node in nodes if node.takes(kind)]
        owner = min(able, key=load.__getitem__, default="")
        if not store.spots.create([new._replace(owner=owner)])[0]:
            return None
        load[owner] += 1
        return owner


def _why_hopeless(store: Store, id: str) -> RelocationError | None:
    (record,) = store.spots.look([(id, _NO_LETTERS)])
    return record and why_hopeless(record, peers(store))


def _describe(store: Store, ids: Iterable[str]) -> list[SpotInfo]:
    ids, lanes = list(ids), dict[int, list[tuple[str, int | None]]]()
    for id in ids:
        lanes.setdefault(store.spots.lane(id), []).append((id, _NO_LETTERS))
    records = {r.id: r for wanted in lanes.values() for r in store.spots.look(wanted) if r}
    names = {node.boot: node.name for node in peers(store)}

    def describe(record: SpotRecord) -> SpotInfo:
        kind, node, problem = text.unescape(record.type), names.get(record.owner), None
        if record.undecodable:
            problem = text.unescape(record.note)
        elif node is None:
            problem = f"it waits for a node that has the type {kind}"
        return SpotInfo(text.unescape(record.id), kind, node, record.epoch, problem)

    return [describe(records[id]) for id in ids if id in records]
