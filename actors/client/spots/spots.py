"""`system.spots`: durable spots, from any process on the store."""

import hashlib
import itertools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from ....messages import (
    DeadLetter,
    Event,
    InvalidValue,
    MailboxFull,
    Question,
    Refused,
    RelocateSpot,
    RelocationError,
    SendToSpot,
    SpotExists,
    SpotNotFound,
    checks,
)
from ....stores.contract import text
from ....stores.contract.feeds import Broadcast
from ....stores.contract.spots import (
    ANY_TENANT,
    MAX_LETTERS,
    Change,
    NewSpot,
    Posted,
    Posting,
    SpotRecord,
    Verb,
    VersionedType,
)
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ...runtime.supervision.ref import TIMEOUT
from ...runtime.waiting.twins import steps_of, twin, typed_as
from ...runtime.waiting.waits import NewReply, Reply
from ..connection.calls import CHECKED_AT_ONCE
from ..connection.link import StoreLink
from ..connection.messenger import Envelope, Kind, Start
from ..connection.watches import Watch
from ..nodes.nodes import Nodes, peers
from .lookups import NO_LETTERS, SpotLookups
from .parked import still_queued, why_no_answer
from .spot_types import BaseSpot
from .starts import Starts

R = TypeVar("R")


class _Sending(NamedTuple):
    start: BaseSpot | None = None
    tenant: str | None = None
    message_id: str | None = None


class _AskOptions(TypedDict, total=False):
    start: BaseSpot | None
    tenant: str | None
    message_id: str | None
    timeout: checks.Duration | None


class _Ask(Protocol):
    @overload
    def __call__(self, id: str, message: Question[R], **options: Unpack[_AskOptions]) -> R: ...
    @overload
    def __call__(self, id: str, message: object, **options: Unpack[_AskOptions]) -> Any: ...
    @overload
    def aio(
        self, id: str, message: Question[R], **options: Unpack[_AskOptions]
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def aio(
        self, id: str, message: object, **options: Unpack[_AskOptions]
    ) -> Coroutine[Any, Any, Any]: ...


class Spots(SpotLookups):
    """Durable spots, from any process on the store, as `system.spots`.

    Mail goes through the store, wherever the spot is, and so keeps its order over a move. Each call
    may raise `StoreUnavailable`, after which it may or may not have happened.
    """

    def __init__(self, link: StoreLink, nodes: Nodes, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._nodes = nodes
        self._link = link
        self._calls = link.calls
        self._messenger = link.messenger
        self._starts = Starts(link.scheduler, link.clock)

    def register(self, *messages: Any) -> None:
        """Let `messages` of these classes or unions cross nodes, as `SpotHost(messages=...)` does.

        This is for a process that has no host.
        """
        self._messenger.register(messages)

    @twin
    async def start(
        self,
        id: str,
        spot: BaseSpot,
        *,
        tenant: str | None = None,
        if_exists: Literal["error", "keep"] = "error",
        timeout: checks.Duration | None = TIMEOUT,
    ) -> bool:
        """Start a `spot` under this `id` on the least loaded node, and wait for its `on_start`.

        Returns whether it is new. With no node for its type, it is parked until one comes. It
        has that `tenant` for life, and what it starts, sends or enqueues inherits that.

        Raises:
            SpotExists: The id is taken, and `if_exists` is "error".
            Refused: It is taken by another tenant's spot.
            AskTimeout: It is stored, but has not started within `timeout`.
            RelocationError: Its state can't be encoded.
        """
        checks.choice("if_exists", if_exists, ("error", "keep"))
        self._link.fences.check_caller()
        new, patience = self._starts.record_of(id, spot, tenant or ""), checks.timeout(timeout)
        reply = await NewReply()
        ping = self._messenger.envelope(Kind.PING, None, reply).dump()
        try:
            (owner,) = await self._calls.quick(
                lambda store: self._starts.create(store, [new._replace(letters=[ping])])
            )
            if owner is None and if_exists == "error":
                raise SpotExists(f"spot {id!r} already exists")
            if owner is None and tenant is not None:
                found = await self._get(id)
                if found and found.tenant != tenant:
                    raise _of_another_tenant(id, tenant)
            if owner:
                await self._messenger.wait(reply, patience, f"spot {id!r}")
            return owner is not None
        finally:
            reply.answer()

    @twin
    async def start_many(
        self, spots: Mapping[str, BaseSpot] | Iterable[tuple[str, BaseSpot]], *, tenant: str = ""
    ) -> int:
        """Start these `spots` under their ids, far faster than `start`. Returns how many are new.

        All get the `tenant`. An id that is taken is left alone. It returns once all are stored, and
        they take mail from then on. They are checked 5,000 at a time and stored in steps, so an
        error may leave some.

        Raises:
            RelocationError: A state can't be encoded.
        """
        pairs = (
            cast("Mapping[str, BaseSpot]", spots).items() if isinstance(spots, Mapping) else spots
        )
        rest, count = checks.several("spots", pairs), 0
        self._link.fences.check_caller()

        def create(store: Store, some: list[tuple[str, BaseSpot]]) -> Iterator[int]:
            partitions: dict[int, dict[str, NewSpot]] = {}
            for id, spot in some:
                new = self._starts.record_of(id, spot, tenant)
                partitions.setdefault(store.spots.partition(new.id), {}).setdefault(new.id, new)
            for partition in partitions.values():
                for step in in_steps(partition.values(), lambda new: len(new.state)):
                    yield len(step) - self._starts.create(store, step).count(None)

        while some := list(itertools.islice(rest, CHECKED_AT_ONCE)):
            count += sum(await self._calls.steps(lambda store, some=some: create(store, some)))
        return count

    def watch(self, id: str) -> Watch:
        """What the spot of this `id` broadcasts from the moment that the `Watch` is entered.

        Use `with` and `for`, or `async with` and `async for`. The spot need not exist yet.
        """
        return Watch(self._link.watches, text.stored_name("id", id))

    @twin
    async def broadcast(self, id: str, value: object) -> None:
        """Give a `value` to all who `watch` the spot of this `id` now, as its own broadcasts do.

        The spot is not told, and no mail is stored. One caller's values arrive in order.
        """
        self._link.fences.check_caller()
        name, packed = text.stored_name("id", id), self._messenger.pack_broadcast(value)
        partition = self._link.store.spots.partition(name)
        await self._calls.shared(_add_all, Broadcast(name, None, [packed]), len(packed), partition)

    @twin
    async def tell(
        self,
        id: str,
        message: object,
        *,
        start: BaseSpot | None = None,
        tenant: str | None = None,
        message_id: str | None = None,
    ) -> None:
        """Send a `message` to the spot of this `id`, and return once the store has it.

        `start`, `tenant` and `message_id` are as in `ask`.

        Raises:
            SpotNotFound: There is none, and no `start`.
            MailboxFull: It has too much unread mail in the store.
            Refused: It has another tenant.
        """
        await self._send(id, Kind.MESSAGE, message, None, _Sending(start, tenant, message_id))

    @typed_as[_Ask]()
    @twin
    async def ask(
        self,
        id: str,
        message: object,
        *,
        start: BaseSpot | None = None,
        tenant: str | None = None,
        message_id: str | None = None,
        timeout: checks.Duration | None = TIMEOUT,
    ) -> Any:
        """Send a `message` to the spot of this `id`, and return its answer.

        That is the result of a `@remote` method, or else of `on_message`.

        Args:
            start: If there is no such spot, this one is started under that id first.
            tenant: That the spot must have, and that `start` gets. By default it may have any.
            message_id: A repeat within an hour has no second effect, and gets the first answer.

        Raises:
            SpotNotFound: There is none, and no `start`.
            MailboxFull: It has too much unread mail in the store.
            AskTimeout: No answer came within `timeout`. The message may still be handled.
            Refused: Its handler raised that, or it has another tenant.
            RemoteError: Its handler raised something else, on another node.
            RelocationError: No live node can decode the spot, or its state can't be stored.
        """
        sending = _Sending(start, tenant, message_id)
        return await self._ask(id, Kind.MESSAGE, message, sending, timeout)

    @twin
    async def stop(self, id: str, *, timeout: checks.Duration | None = TIMEOUT) -> None:
        """End the spot of this `id`, after the mail that it has.

        One that no node can run is just deleted.

        Raises:
            SpotNotFound: There is none.
            AskTimeout: It has not stopped within `timeout`. It still will.
        """

        def delete_if_parked(store: Store) -> bool:
            (record,) = store.spots.look([(text.stored_name("id", id), NO_LETTERS)])
            if record is None:
                return False
            nodes, kind = peers(store), VersionedType.of(record.type)
            if not record.parking and any(n.role.knows(kind) for n in nodes):
                return False
            return self._delete(store, id, record)

        if not await self._calls.quick(delete_if_parked):
            await self._ask(id, Kind.STOP, None, _Sending(), timeout)

    @twin
    async def move(self, id: str, to: str | None = None) -> str:
        """Move the spot of this `id` to the node named `to`, by default the least loaded.

        Returns the name of the node that has it now.

        Raises:
            SpotNotFound: No live node has it, as when it is asleep.
            RelocationError: The move failed. The spot goes on where it is, or has failed over.
            NodeNotFound: Its node has just left.
            AskTimeout: Its node did not answer.
        """
        owner = await self._locate(id)
        if owner is None:
            raise SpotNotFound(f"no live node has a spot {id!r}: it is absent, asleep or parked")
        return await steps_of(Nodes, "ask")(self._nodes, owner, None, RelocateSpot(id, to))

    def _delete(self, store: Store, id: str, record: SpotRecord) -> bool:
        """Its mail goes first, in steps. False if a node has taken the spot meanwhile."""
        change = Change(record.id, record.epoch, record.write, Verb.SAVE, cursor=record.cursor)

        def let_go(letters: Sequence[str], verb: Verb) -> list[str] | None:
            nonlocal change
            cursor = change.cursor + len(letters)
            change = change._replace(write=change.write + 1, verb=verb, cursor=cursor)
            (late,) = store.spots.change([change._replace(note=record.note)])
            for asked in map(Envelope.load, () if late is None else letters):
                self._turn_away(store, id, asked)
            return late

        while True:
            while (mail := store.spots.look([(record.id, change.cursor)])[0]) and mail.letters:
                if any(let_go(step, Verb.SAVE) is None for step in in_steps(mail.letters, len)):
                    return False
            if not (late := let_go((), Verb.DELETE)):
                return late is not None

    def _turn_away(self, store: Store, id: str, asked: Envelope) -> None:
        error = SpotNotFound(f"spot {id!r} was stopped while it was parked")
        if asked.kind is Kind.MESSAGE:
            message = SendToSpot(id, self._messenger.message_of(asked))
            self._emit(DeadLetter("system.spots", message, str(error)))
        (outcome := Reply()).fail(error)
        if asked.box and (body := self._messenger.answer(asked, outcome, by_handler=False)):
            store.nodes.send(asked.box, [body])

    async def _ask(
        self,
        id: str,
        kind: Kind,
        message: object,
        sending: _Sending,
        timeout: checks.Duration | None,
    ) -> Any:
        patience, reply = checks.timeout(timeout), await NewReply()
        try:
            await self._send(id, kind, message, reply, sending)
            return await self._messenger.wait(reply, patience, f"spot {id!r}")
        finally:
            reply.answer()

    async def _send(
        self, id: str, kind: Kind, message: object, reply: Reply | None, sending: _Sending
    ) -> None:
        stored_id, (start, tenant, message_id) = text.stored_name("id", id), sending
        whose = ANY_TENANT if tenant is None else text.stored_name("tenant", tenant)
        new = None if start is None else self._starts.record_of(id, start, tenant or "")
        asked = self._messenger.envelope(kind, self._messenger.pack(message), reply, message)
        now, digest = self._link.clock.time_ns() // 1000, _digest_of(message_id)
        asked = asked._replace(
            headers=self._link.headers(), sent_at=now, message_id=digest, tenant=tenant or ""
        )
        letter = asked._replace(start=new and Start(new.type, new.state)).dump()
        posting = Posting(stored_id, letter, kind is not Kind.MESSAGE or not reply, whose)

        def insist(store: Store, posted: Posted) -> None:
            while posted is not Posted.STORED:
                if posted is Posted.FULL:
                    raise MailboxFull(f"spot {id!r} has {MAX_LETTERS} messages in the store")
                if posted is Posted.OTHER_TENANT:
                    raise _of_another_tenant(id, tenant)
                if posted is Posted.PARKED:
                    posted = _post_to_parked(store, posting)
                elif new is None:
                    raise SpotNotFound(f"there is no spot {id!r}")
                elif self._starts.create(store, [new._replace(letters=[asked.dump()])]) != [None]:
                    return
                else:
                    (posted,) = store.spots.post([posting])

        if (posted := await self._calls.post(posting)) is not Posted.STORED:
            await self._calls.quick(lambda store: insist(store, posted))


def _digest_of(message_id: str | None) -> str:
    if message_id is None:
        return ""
    if not (stored := text.stored_name("message_id", message_id)):
        raise InvalidValue("message_id must not be empty: leave it out to have none")
    return hashlib.sha256(stored.encode()).hexdigest()[:32]


def _of_another_tenant(id: str, tenant: str | None) -> Refused:
    return Refused(f"spot {id!r} has another tenant than {tenant!r}")


def _add_all(store: Store, broadcasts: list[Broadcast]) -> list[None]:
    by_id = dict[str, list[str]]()
    for id, _, values in broadcasts:
        by_id.setdefault(id, []).extend(values)
    store.feeds.add([Broadcast(id, None, values) for id, values in by_id.items()])
    return [None] * len(broadcasts)


def _post_to_parked(store: Store, posting: Posting) -> Posted:
    if error := _why_no_answer(store, posting.id):
        raise error
    (posted,) = store.spots.post([posting._replace(if_parked=True)])
    # The last node may have given up on it just then, and not have seen this letter.
    if posted is Posted.STORED and (error := _why_no_answer(store, posting.id)):
        raise still_queued(error)
    return posted


def _why_no_answer(store: Store, id: str) -> RelocationError | None:
    (record,) = store.spots.look([(id, NO_LETTERS)])
    return record and why_no_answer(record, peers(store))
