"""`self.context`: how a spot reaches beyond itself."""

import inspect
from collections.abc import Coroutine, Mapping
from datetime import datetime, tzinfo
from typing import Any, Protocol, TypeVar, Unpack

from ...messages import Entry, InvalidType, InvalidValue, MailboxFull, checks
from ...messages.checks import Duration
from ...messages.timers import IfExists
from ...stores.contract import text
from ...stores.contract.backlog import NewTask
from ...stores.contract.calls import NewCall, NewSignal, Recipient
from ...stores.contract.timers import NewTimer
from ..client.calls.call import Call, order_of, result_type_in
from ..client.calls.options import EnqueueOptions, new_call
from ..client.connection.messenger import Envelope, Start
from ..client.spots.spot_types import BaseSpot
from ..client.tasks.enqueuer import ref_of
from ..client.tasks.refs import Origin, TaskRef
from ..client.values.addresses import Address
from ..client.values.arguments import ID_BYTES, TimerChecker, checked_entry
from ..client.workflows.outside import new_signal
from ..system import ActorSystem
from . import side_tasks
from .side_tasks import SideTask, TaskOwner

R = TypeVar("R")


class Sender(Protocol):
    """A durable spot's way out."""

    tenant: str

    def send(self, target: str, letter: str) -> None: ...
    def publish(self, entry: NewTask | NewTimer | NewCall | NewSignal) -> None: ...
    def enqueue_awaited(self, call: NewCall, reply: str) -> None: ...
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

    @property
    def tenant(self) -> str:
        """The one that it was started with. What it starts, sends or enqueues inherits that."""
        return self._cell.durable.tenant if self._cell.durable else ""

    def save(self) -> None:
        """Checkpoint as this turn ends. A turn that is asked, or that broadcasts, does so anyway.

        A spot that is not durable has nowhere to.
        """
        self._cell.must_save = True

    def stop(self) -> None:
        """End the spot after this turn."""
        self._cell.stop_next()

    def send(
        self, id: str, message: object, *, start: BaseSpot | None = None, tenant: str | None = None
    ) -> None:
        """Send a `message` to the durable spot of this `id`, as a part of this turn.

        It is stored with the turn's checkpoint, and from there arrives once, in order. If there is
        no such spot, `start` is started under that id. Without `start` the message is parked.
        So it is if both spots have a tenant, and they differ, unless `tenant` names the other's.

        Raises:
            InvalidValue: This spot is not durable, or this is no turn of it.
            MailboxFull: It has 10,000 messages and tasks, or 16 MiB, that are yet to be delivered.
        """
        sender, host = self._sender("send"), self._cell.host
        link, whose = (
            host.context.link,
            self.tenant if tenant is None else checks.name("tenant", tenant),
        )
        new = None if start is None else host.starts.record_of(id, start, whose)
        content, first = link.messenger.pack(message), new and Start(new.type, new.state)
        now = link.clock.time_ns() // 1000
        letter = Envelope.from_spot(content, first, link.middleware.headers(), now, whose)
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
        tenant: str | None = None,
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
            tenant=self.tenant if tenant is None else tenant,
            headers=headers,
        )
        new_id = link.scheduler.new_id(ID_BYTES)
        task_id, checked = checked_entry(entry, new_id, link.middleware.headers())
        sender.publish(checked)
        return task_id

    def set_timer(
        self,
        queue: str | Call[Any],
        key: str,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        max_wait: Duration | None = None,
        name: str = "timer",
        payload: Any = None,
        if_exists: IfExists = "replace",
        priority: int = 0,
        tenant: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Set a durable timer as a part of this turn, as `publish` does a task, and raise as that.

        `queue`, `key`, `delay`, `at`, `every`, `cron`, `tz`, `max_wait`, `name`, `payload`,
        `if_exists`, `priority`, `tenant` and `headers` are those of `Timers.set`. In place of the
        queue it takes a `Call`, as `Timers.schedule` does.
        """
        sender, link = self._sender("set_timer"), self._cell.host.context.link
        if isinstance(queue, str):
            content = text.content_of(payload, headers, link.middleware.headers())
        elif payload is None:
            order = order_of(queue)
            queue, content = order.queue, order.content(headers, link.middleware.headers())
        else:
            raise InvalidValue("payload goes with a queue, as a call has its own arguments")
        whose, when = (
            self.tenant if tenant is None else tenant,
            (delay, at, every, cron, tz, max_wait),
        )
        check = TimerChecker(link.clock.time_ns).check
        timer = check(queue, whose, key, name, when, content, if_exists, priority)
        if timer.relative:  # so that it counts from this turn, however late it is delivered
            timer = timer._replace(relative=False, due=link.clock.time_ns() // 1000 + timer.due)
        sender.publish(timer)

    def enqueue(
        self, call: Call[R], *, reply: str | None = None, **options: Unpack[EnqueueOptions]
    ) -> TaskRef[R]:
        """Store a `call`, with the `options` of `ActorSystem.enqueue`, as a part of this turn.

        It is stored with the turn's checkpoint, and from there enqueued once, in order. With
        `reply`, its outcome comes back once, as a `TaskFinished` of that name for `on_message`.

        Raises:
            InvalidValue: This spot is not durable, or this is no turn of it.
            MailboxFull: It has 10,000 messages and tasks, or 16 MiB, that are yet to be delivered.
        """
        sender, link = self._sender("enqueue"), self._cell.host.context.link
        new_id = link.scheduler.new_id(ID_BYTES)
        order, recipient = order_of(call), None
        if reply is not None:
            if options.get("id") is not None or options.get("unique") is not None:
                raise InvalidValue("reply goes without id and unique, which may join another task")
            order = order._replace(keep=max(order.keep, 1))  # or no outcome would be made of it
            recipient = Recipient(text.escape(self._cell.id))
        given = {"tenant": self.tenant, **options}
        new = new_call(order, given, new_id, link.middleware.headers(), recipient)
        if new.delay:
            new = new._replace(delay=None, at=link.clock.time_ns() // 1000 + new.delay)
        if reply is None:
            sender.publish(new)
        else:
            sender.enqueue_awaited(new, checks.name("reply", reply))
            if result_type := result_type_in(call):
                self.system._results[order.function] = result_type  # pyright: ignore[reportPrivateUsage]
        return ref_of(call, new, Origin(lambda: link, {}, is_relayed=True))

    def signal(
        self,
        task: str,
        name: str,
        value: Any = None,
        *,
        queue: str | None = None,
        tenant: str | None = None,
        id: str | None = None,
    ) -> None:
        """Send a signal to the `task` of that id, as a part of this turn, as `enqueue` is.

        `queue` and `tenant` are as in `ActorSystem.task`, and `name`, `value` and `id` as in
        `TaskRef.send`. A task that has ended by then doesn't get it.
        """
        sender, new_id = self._sender("signal"), self._cell.host.context.scheduler.new_id(ID_BYTES)
        address = Address.given(task, queue, tenant or "", self.tenant if tenant is None else "")
        sender.publish(new_signal(address, name, value, id, new_id))

    def broadcast(self, value: object, *, tentative: bool = False) -> None:
        """Give a `value` to all who `watch` this spot now. It is not kept for later ones.

        It may be whatever a message may. From a durable spot it leaves once the turn has ended and
        its state is stored. A `tentative` one leaves at once, ahead of those that wait, and may
        show a state that a crash takes back. A spot that isn't durable reaches only its own system.
        """
        cell, link = self._cell, self._cell.host.context.link
        packed = link.messenger.pack_broadcast(value)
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
