"""`system.nodes`, and a node's side of it."""

import builtins
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar, overload

from ....messages import (
    ActorNotFound,
    CommitRelocation,
    DeadLetter,
    DrainNode,
    Event,
    InvalidValue,
    NodeInfo,
    NodeNotFound,
    Question,
    RestoreSpot,
    SendToSpot,
    StoreError,
    TickwrightError,
    UndrainNode,
    checks,
)
from ....messages.instants import from_us
from ....messages.spots import SpotCommand
from ....stores.contract.store import Store
from ...runtime.supervision.ref import TIMEOUT, ActorRef, Patience, deliver
from ...runtime.waiting.twins import HasTwins, twin, typed_as
from ...runtime.waiting.waits import NewReply, Reply
from ..connection.link import StoreLink
from ..connection.messenger import Envelope, Kind
from ..connection.node_lease import Peer
from .status import NodeStatus

log = logging.getLogger("tickwright")

R = TypeVar("R")


class _Ask(Protocol):
    @overload
    def __call__(
        self, node: str, actor: str | None, message: Question[R], *, timeout: Patience = ...
    ) -> R: ...
    @overload
    def __call__(
        self, node: str, actor: str | None, message: object, *, timeout: Patience = ...
    ) -> Any: ...
    @overload
    def aio(
        self, node: str, actor: str | None, message: Question[R], *, timeout: Patience = ...
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def aio(
        self, node: str, actor: str | None, message: object, *, timeout: Patience = ...
    ) -> Coroutine[Any, Any, Any]: ...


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

    def __init__(
        self, link: StoreLink, lookup: Callable[[str], ActorRef], emit: Callable[[Event], None]
    ) -> None:
        self._emit = emit
        self._link = link
        self._calls = link.calls
        self._messenger = link.messenger
        self._lookup = lookup
        link.messenger.on_control = self._on_control

    def register(self, *messages: Any) -> None:
        """Let `messages` of these classes or unions cross nodes. Do so on both sides."""
        self._messenger.register(messages)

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

    @typed_as[_Ask]()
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

        It may be one of ours, a `@remote` method's call, a plain value, or of a class that both
        sides `register`. It and its answer may have 16 MiB each. If `actor` is None, a spot's
        command, `DrainNode` or `UndrainNode` goes to the node's durable `SpotHost`.

        Raises:
            NodeNotFound: No live node has that name.
            ActorNotFound: The node has no such actor.
            AskTimeout: No answer came within `timeout`.
        """
        packed = self._messenger.pack(message)
        is_for_host = isinstance(message, DrainNode | UndrainNode | RestoreSpot | SpotCommand)
        if actor is not None or not is_for_host:
            checks.name("actor", actor)
        patience, reply = checks.timeout(timeout), await NewReply()

        def send(store: Store) -> None:
            boxes = [peer.box for peer in peers(store) if peer.name == node]
            if not boxes:
                raise NodeNotFound(f"no node named {node!r} is alive on {self._link.url}")
            asked = self._messenger.envelope(Kind.CONTROL, [actor, packed], reply, message)
            store.nodes.send(boxes[0], [asked.dump(is_large=True)])

        try:
            await self._calls.quick(send)
            return await self._messenger.wait(reply, patience, f"node {node!r}")
        finally:
            reply.answer()

    def _on_control(self, asked: Envelope) -> None:
        messenger, outcome, message = self._messenger, Reply(), None

        def send() -> None:
            if outcome.error is None:
                self._check_answer(message, outcome.result())
            try:
                if body := messenger.answer(asked, outcome, by_handler=False, message=message):
                    self._link.store.nodes.send(asked.box, [body])
            except StoreError as error:
                log.warning("the answer to a control message was not sent: %s", error)

        outcome.watch(lambda: self._calls.background(send))
        try:
            match asked.kind, asked.content:
                case Kind.FENCE, str(tenant):
                    self._link.fences.close(tenant, outcome)
                case Kind.UNFENCE, str(tenant):
                    outcome.answer(self._link.fences.open(tenant))
                case Kind.CONTROL, [str() | None, _]:
                    message = messenger.unpack(asked.content[1])
                    deliver(self._actor_named(asked.content[0]), message, outcome)
                case _:
                    raise InvalidValue("this control message is damaged")
        except TickwrightError as error:
            outcome.fail(error)

    def _actor_named(self, name: str | None) -> ActorRef:
        if name is None and not self._link.lease.spot_host:
            raise ActorNotFound("that node has no durable SpotHost")
        return self._lookup(self._link.lease.spot_host if name is None else name)

    def _check_answer(self, message: object, result: Any) -> None:
        """The mail that a `CommitRelocation` hands over must not be lost without a word."""
        if type(message) is CommitRelocation:
            try:
                self._messenger.answer_for(message, result, None, by_handler=False).dump(
                    is_large=True
                )
            except TickwrightError as error:
                for held in result:
                    self._emit(DeadLetter("system.nodes", SendToSpot(message.id, held), str(error)))
