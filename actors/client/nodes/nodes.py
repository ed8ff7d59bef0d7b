"""`system.nodes`, and a node's side of it."""

import builtins
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from ....messages import (
    ActorNotFound,
    DrainNode,
    GetStats,
    InvalidType,
    NodeInfo,
    NodeNotFound,
    Pause,
    RelocateSpot,
    Resume,
    SetInterval,
    Shutdown,
    StoreError,
    Tick,
    TickwrightError,
    checks,
)
from ....messages.instants import from_us
from ....stores.contract.store import Store
from ...runtime.supervision.ref import TIMEOUT, ActorRef, deliver
from ...runtime.waiting.twins import HasTwins, twin
from ...runtime.waiting.waits import NewReply, Reply
from ..connection.link import StoreLink
from ..connection.messenger import Envelope, Kind
from ..connection.node_lease import Peer
from .status import NodeStatus

log = logging.getLogger("tickwright")

_CONTROL = (Tick, Pause, Resume, SetInterval, GetStats, Shutdown, DrainNode, RelocateSpot)


def peers(store: Store) -> list[Peer]:
    return [Peer.of(record) for record in store.nodes.alive()]


def loads(store: Store) -> Counter[str]:
    """How many spots each boot owns."""
    counts = Counter[str]()
    for partition in store.spots.partitions:
        for holding in store.spots.holdings(partition):
            counts[holding.owner] += holding.spots
    return counts


class Nodes(HasTwins):
    """The systems on this store that have spawned an actor and opened the store."""

    def __init__(self, link: StoreLink, lookup: Callable[[str], ActorRef]) -> None:
        self._link = link
        self._calls = link.calls
        self._messenger = link.messenger
        self._lookup = lookup
        link.messenger.on_control = self._on_control

    @twin
    async def list(self) -> builtins.list[NodeInfo]:
        """The live nodes by name, each with its health and actors as of its last renewal."""
        records, counts = await self._calls.quick(lambda s: (s.nodes.alive(status=True), loads(s)))
        nodes: list[NodeInfo] = []
        for record in sorted(records):
            peer, status = Peer.of(record), NodeStatus.load(record.status)
            info = NodeInfo(
                peer.name,
                status.health,
                status.actors,
                peer.role.types,
                counts[peer.boot],
                peer.role.draining,
                tree=status.tree,
                unwell_since=None if status.unwell_since is None else from_us(status.unwell_since),
            )
            nodes.append(info)
        return nodes

    @twin
    async def ask(
        self,
        node: str,
        actor: str | None,
        message: object,
        *,
        timeout: checks.Duration | None = TIMEOUT,
    ) -> Any:
        """Send a `message` to an `actor` of any `node`, and return its answer.

        It may be a control message, `Tick`, `DrainNode` or `RelocateSpot`. The last two go to the
        node's durable `SpotHost` if `actor` is None.

        Raises:
            NodeNotFound: No live node has that name.
            ActorNotFound: The node has no such actor.
            AskTimeout: No answer came within `timeout`.
        """
        if type(message) not in _CONTROL:
            names = ", ".join(kind.__name__ for kind in _CONTROL)
            raise InvalidType(f"message must be one of {names}, not {type(message).__name__}")
        if actor is not None or not isinstance(message, DrainNode | RelocateSpot):
            checks.name("actor", actor)
        patience, reply = checks.timeout(timeout), await NewReply()

        def send(store: Store) -> None:
            boxes = [peer.box for peer in peers(store) if peer.name == node]
            if not boxes:
                raise NodeNotFound(f"no node named {node!r} is alive on {self._link.url}")
            asked = self._messenger.envelope(
                Kind.CONTROL, [actor, self._messenger.pack(message)], reply
            )
            store.nodes.send(boxes[0], [asked.dump()])

        try:
            await self._calls.quick(send)
            return await self._messenger.wait(reply, patience, f"node {node!r}")
        finally:
            reply.answer()

    def _on_control(self, asked: Envelope) -> None:
        def send() -> None:
            try:
                if body := self._messenger.answer(asked, outcome, by_handler=False):
                    self._link.store.nodes.send(asked.box, [body])
            except StoreError as error:
                log.warning("the answer to a control message was not sent: %s", error)

        outcome = Reply()
        outcome.watch(lambda: self._calls.background(send))
        try:
            actor, message = asked.content[0], self._messenger.unpack(asked.content[1])
            if type(message) not in _CONTROL:
                raise InvalidType(f"{type(message).__name__} is no control message")
            if actor is None and not self._link.lease.spot_host:
                raise ActorNotFound("that node has no durable SpotHost")
            deliver(
                self._lookup(self._link.lease.spot_host if actor is None else actor),
                message,
                outcome,
            )
        except TickwrightError as error:
            outcome.fail(error)
