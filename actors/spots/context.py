"""`self.context`: how a spot reaches beyond itself."""

import inspect
import json
from collections.abc import Coroutine, Mapping
from typing import Any, Protocol, TypeVar, Unpack

from ...messages import Entry, InvalidType, InvalidValue, MailboxFull, checks
from ...stores.contract import text
from ...stores.contract.backlog import NewTask
from ...stores.contract.calls import NewCall, NewSignal
from ..client.calls.addresses import Address
from ..client.calls.call import Call, order_of
from ..client.calls.options import EnqueueOptions, new_call
from ..client.connection.messenger import Envelope, Start
from ..client.spots.spot_types import BaseSpot
from ..client.tasks.enqueuer import ref_of
from ..client.tasks.refs import Origin, TaskRef
from ..client.values.arguments import ID_BYTES, checked_entry
from ..client.workflows.outside import new_signal
from ..system import ActorSystem
from . import side_tasks
from .side_tasks import SideTask, TaskOwner

R = TypeVar("R")


class Sender(Protocol):
    """A durable spot's way out."""

    def send(self, target: str, letter: str) -> None: ...
    def publish(self, entry: NewTask | NewCall | NewSignal) -> None: ...
    def broadcast(self, value: str, *, tentative: bool) -> None: ...


class ContextHome(TaskOwner, Protocol):
    """What it needs of the cell that the spot runs in."""

    epoch: int
    must_save: bool
    ended: bool

    @property
    def turn(self) -> object: ...
    @property
    def durable(self) -> Sender | None: ...
    def stop_next(self) -> None: ...


class SpotContext:
    """A spot's view of where it runs, as `self.context`."""

    __slots__ = ("_cell",)

    def __init__(self, cell: ContextHome) -> None:
        self._cell = cell

    @property
    def resources(self) -> Any:
        """The host's own object, as given to `SpotHost`. It never travels."""
        return self._cell.host.resources

    @property
    def system(self) -> ActorSystem:
        """The `ActorSystem` of the node that it is on now."""
        return self._cell.host.context.system

    @property
    def epoch(self) -> int:
        """Rises with each change of a durable spot's owner. Other spots have 0."""
        return self._cell.epoch

    def save(self) -> None:
        """Checkpoint as this turn ends. A turn that is asked, or that broadcasts, does so anyway.

        A spot that is not durable has nowhere to.
        """
        self._cell.must_save = True

    def stop(self) -> None:
        """End the spot after this turn."""
        self._cell.stop_next()

    def send(self, id: str, message: object, *, start: BaseSpot | None = None) -> None:
        """Send a `message` to the durable spot of this `id`, as a part of this turn.

        It is stored with the turn's checkpoint, and from there arrives once, in order. If there is
        no such spot, `start` is started under that id. Without `start` the message is parked.

        Raises:
            InvalidValue: This spot is not durable, or this is no turn of it.
            MailboxFull: It has 10,000 messages and tasks, or 16 MiB, that are yet to be delivered.
        """
        sender, host = self._sender("send"), self._cell.host
        link, new = host.context.link, None if start is None else host.starts.record_of(id, start)
        content, first = link.messenger.pack(message), new and Start(new.type, new.state)
        now = link.clock.time_ns() // 1000
        letter = Envelope.from_spot(content, first, link.middleware.headers(), now)
        sender.send(text.stored_name("id", id), letter.dump())

    def publish(
        self,
        queue: str,
        key: str,
        payload: Any = None,
        *,
        kind: str = "",
        seq: int | None = None,
        id: str | None = None,
        priority: int = 0,
        tenant: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Append a task to a `key` of a `queue` as a part of this turn, and return its id.

        It is stored with the turn's checkpoint, and from there published once, in order. `payload`,
        `kind`, `seq`, `id`, `priority`, `tenant` and `headers` are those of `backlog.publish`.

        Raises:
            InvalidValue: This spot is not durable, or this is no turn of it.
            MailboxFull: It has 10,000 messages and tasks, or 16 MiB, that are yet to be delivered.
        """
        sender, link = self._sender("publish"), self._cell.host.context.link
        entry = Entry(
            queue,
            key,
            payload,
            kind=kind,
            seq=seq,
            id=id,
            priority=priority,
            tenant=tenant,
            headers=headers,
        )
        new_id = link.scheduler.new_id(ID_BYTES)
        task_id, checked = checked_entry(entry, new_id, link.middleware.headers())
        sender.publish(checked)
        return task_id

    def enqueue(self, call: Call[R], **options: Unpack[EnqueueOptions]) -> TaskRef[R]:
        """Store a `call`, with the `options` of `ActorSystem.enqueue`, as a part of this turn.

        It is stored with the turn's checkpoint, and from there enqueued once, in order.

        Raises:
            InvalidValue: This spot is not durable, or this is no turn of it.
            MailboxFull: It has 10,000 messages and tasks, or 16 MiB, that are yet to be delivered.
        """
        sender, link = self._sender("enqueue"), self._cell.host.context.link
        new_id = link.scheduler.new_id(ID_BYTES)
        new = new_call(order_of(call), options, new_id, link.middleware.headers())
        if new.delay:
            new = new._replace(delay=None, at=link.clock.time_ns() // 1000 + new.delay)
        sender.publish(new)
        return ref_of(call, new, Origin(lambda: link, {}, is_relayed=True))

    def signal(
        self,
        task: str,
        name: str,
        value: Any = None,
        *,
        queue: str | None = None,
        tenant: str = "",
        id: str | None = None,
    ) -> None:
        """Send a signal to the `task` of that id, as a part of this turn, as `enqueue` is.

        `queue` and `tenant` are as in `ActorSystem.task`, and `name`, `value` and `id` as in
        `TaskRef.send`. A task that has ended by then doesn't get it.
        """
        sender, new_id = self._sender("signal"), self._cell.host.context.scheduler.new_id(ID_BYTES)
        sender.publish(new_signal(Address.given(task, queue, tenant), name, value, id, new_id))

    def broadcast(self, value: object, *, tentative: bool = False) -> None:
        """Give a `value` to all who `watch` this spot now. It is not kept for later ones.

        It may be whatever a message may. From a durable spot it leaves once the turn has ended and
        its state is stored. A `tentative` one leaves at once, ahead of those that wait, and may
        show a state that a crash takes back. A spot that isn't durable reaches only its own system.
        """
        cell, link = self._cell, self._cell.host.context.link
        packed = json.dumps(link.messenger.pack(value), separators=(",", ":"))
        if len(packed) > text.MAX_PAYLOAD_BYTES:
            raise InvalidValue("the value is over 1 MiB as JSON")
        if cell.durable:
            cell.durable.broadcast(packed, tentative=checks.instance("tentative", tentative, bool))
        else:
            link.watches.give_directly(text.escape(cell.id), packed)

    def start_task(self, coroutine: Coroutine[Any, Any, Any], *, name: str | None = None) -> None:
        """Run a `coroutine` beside the turns. `on_message` gets its outcome as `TaskFinished`.

        `name` is by default the coroutine's. It is cancelled before a move or a stop. It may
        broadcast, and must leave the spot's fields alone.

        Raises:
            InvalidValue: This is no turn of the spot.
            MailboxFull: The spot has as many tasks as it may have waiting messages.
        """
        given: object = coroutine
        if not inspect.iscoroutine(given):
            raise InvalidType(f"start_task takes a coroutine, such as fetch(), not {given!r}")
        cell = self._cell
        try:
            self._check_turn("start_task")
            title = checks.name("name", given.__name__ if name is None else name)
            if len(cell.tasks) >= cell.host.mailbox:
                raise MailboxFull(f"spot {cell.id!r} has {len(cell.tasks)} tasks already")
        except Exception:
            coroutine.close()
            raise
        side_tasks.start(cell, coroutine, title)

    def _sender(self, call: str) -> Sender:
        if (sender := self._cell.durable) is None:
            raise InvalidValue(
                f"context.{call} is stored in a checkpoint, so it needs SpotHost(durable=True)"
            )
        self._check_turn(call)
        return sender

    def _check_turn(self, call: str) -> None:
        caller = self._cell.host.context.coroutines.calling_handler()
        if self._cell.turn is None or isinstance(caller, SideTask):
            raise InvalidValue(
                f"context.{call} belongs in one of the spot's handlers: "
                "have a task return its result, and act on TaskFinished"
            )
