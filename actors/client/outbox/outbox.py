"""`Outbox`: timers and tasks as a part of the application's own transaction."""

# pyright: reportPrivateUsage=false

import json
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import attrs

from ....messages import Entry, InvalidType, OutboxStats, RefusedCall, Timer, checks
from ....messages.checks import Duration
from ....messages.instants import from_us
from ....messages.timers import IfExists
from ....stores.contract.steps import in_steps
from ....stores.outbox.drivers import Inserter, inserter_for
from ....stores.outbox.sessions import table_at
from ....stores.outbox.table import NAME, OutboxTable
from ...runtime.execution.middleware import Layer, Middleware
from ...runtime.time.clock import Clock
from ...runtime.waiting.twins import HasTwins, twin
from ...runtime.waiting.waits import Blocking, Wait
from ..calls.call import Call, order_of
from ..calls.options import EnqueueOptions, new_call
from ..connection.link import StoreLink
from ..tasks.enqueuer import Enqueue, ref_of
from ..tasks.refs import Origin, TaskRef
from ..values.addresses import Address
from ..workflows.outside import new_signal
from . import rows as outbox_rows
from .rows import CallTime

T = TypeVar("T")


@attrs.frozen
class LocalRelay:
    """One that runs in this process, and lends the outbox what its system has."""

    clock: Clock
    middleware: Middleware
    on_call: Callable[[], object]
    link: StoreLink


class Outbox(HasTwins):
    """A table in your own database, through which work commits or rolls back with your data.

    An `OutboxRelay` takes what was committed to the store. The calls that don't go `within` your
    transaction raise `SourceError` if the database fails them.

    Args:
        url: Your database, as `postgresql://...` or `sqlite:///app.db`. With `?schema=`, the table
            is in that schema, and otherwise where the `search_path` says.
        clock: A `ManualClock`, for tests. By default that of its relay in this process, if any.
        middleware: For the headers that it adds. By default that of such a relay's system.

    Example:
        with connection.transaction():
            connection.execute("insert into orders values (7)")
            outbox.within(connection).publish("emails", "order:7", {"n": 7})
    """

    def __init__(
        self, url: str, *, clock: Clock | None = None, middleware: Iterable[Layer] | None = None
    ) -> None:
        self._table = self._open(url)
        self._clock = clock and checks.instance("clock", clock, Clock)
        self._middleware = None if middleware is None else Middleware(middleware)
        self._relays: list[LocalRelay] = []

    @property
    def ddl(self) -> str:
        """The one statement that makes the table, for a migration of your own."""
        return self._table.ddl

    @twin
    async def create(self) -> None:
        """Make the table, unless it exists."""
        await self._ask(OutboxTable.create)

    def within(self, connection: Any) -> "OutboxCalls":
        """The calls that join the transaction of this `connection`.

        That is a connection of psycopg, `sqlite3`, aiosqlite, Django or SQLAlchemy, or a session
        of SQLAlchemy. For one that is async, await the calls' `aio`.

        Raises:
            InvalidType: It is none of these.
            InvalidValue: It is to another kind of database than the outbox is in.
        """
        inserter = inserter_for(self._table, connection)
        return OutboxCalls(self, lambda: inserter)

    @twin
    async def stats(self) -> OutboxStats:
        """How many calls wait, for how long, and how many are set aside."""
        waiting, refused, age = await self._ask(OutboxTable.counts)
        return OutboxStats(waiting, refused, age / 1e6)

    @twin
    async def refused(self, *, limit: int = 100) -> list[RefusedCall]:
        """Up to `limit` of the calls that are set aside, oldest first."""
        checks.whole("limit", limit)
        found = await self._ask(lambda table: table.refused(limit))
        return [RefusedCall(id, from_us(made_at), *rest) for id, made_at, *rest in found]

    @twin
    async def retry(self, numbers: Iterable[int] | None = None) -> int:
        """Have the refused calls with these `numbers`, by default all, tried again. Counts them."""
        ids = _checked_numbers(numbers)
        return await self._ask(lambda table: table.remove_refused(ids, retry=True))

    @twin
    async def discard(self, numbers: Iterable[int] | None = None) -> int:
        """Delete the refused calls with these `numbers`, by default all. Counts them."""
        ids = _checked_numbers(numbers)
        return await self._ask(lambda table: table.remove_refused(ids, retry=False))

    def _open(self, url: str) -> OutboxTable:
        return table_at(url)

    def _ask(self, question: Callable[[OutboxTable], T]) -> Wait[T]:
        def ask() -> T:
            try:
                return question(self._table)
            finally:
                if not self._relays:
                    self._table.close()

        return Blocking(ask)

    def _erase(self, tenant: str) -> Wait[int]:
        return self._ask(lambda table: outbox_rows.erase(table, tenant))

    def _store_link(self) -> StoreLink | None:
        return next((relay.link for relay in self._relays), None)

    def _new_id(self) -> str:
        return os.urandom(12).hex()

    def _time(self) -> CallTime:
        clocks = (self._clock, *(relay.clock for relay in self._relays))
        return CallTime.by(next(filter(None, clocks), None) or Clock())

    def _headers(self) -> dict[str, str]:
        if link := self._store_link():
            link.fences.check_caller()
        sources = (self._middleware, *(relay.middleware for relay in self._relays))
        return next((source.headers() for source in sources if source), dict[str, str]())


def _checked_numbers(numbers: Iterable[int] | None) -> list[int] | None:
    if numbers is None:
        return None
    return [checks.whole("each number", number) for number in checks.several("numbers", numbers)]


class OutboxCalls(HasTwins):
    """What `Outbox.within` gives. Each call only inserts, and takes effect once that is committed.

    A bad argument raises `InvalidValue` or `InvalidType` at the call, before anything is inserted,
    and your transaction can go on. An error of the database is your driver's own.
    """

    def __init__(self, outbox: Outbox, inserter: Callable[[], Inserter]) -> None:
        self._outbox = outbox
        self._inserter = inserter

    if TYPE_CHECKING:  # a twin can't be generic by itself
        enqueue: Enqueue
    else:

        @twin
        async def enqueue(self, call: Call[T], **options: Unpack[EnqueueOptions]) -> TaskRef[T]:
            """Store a `call`, with the `options` of `ActorSystem.enqueue`. Returns its ref.

            A delay counts from this call, not from the commit. The ref finds the task once a relay
            has taken it to the store, and its `result` waits for that too.
            """
            return await self._enqueue(call, options)

    @twin
    async def signal(
        self,
        task: str,
        name: str,
        value: Any = None,
        *,
        queue: str | None = None,
        tenant: str = "",
        id: str | None = None,
    ) -> None:
        """Send a signal to the `task` of that id. One that has ended by then doesn't get it.

        `queue` and `tenant` are as in `ActorSystem.task`, and `name`, `value` and `id` as in
        `TaskRef.send`.
        """
        address, new_id = Address.given(task, queue, tenant), self._outbox._new_id()
        await self._insert([outbox_rows.dump_signal(new_signal(address, name, value, id, new_id))])

    @twin
    async def publish(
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
        """Append a task to its key, and return its id.

        `queue`, `key`, `payload`, `kind`, `seq`, `id`, `priority`, `tenant` and `headers` are as
        in `Backlog.publish`.
        """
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
        return (await self._publish([entry]))[0]

    @twin
    async def publish_many(self, entries: Iterable[Entry]) -> list[str]:
        """Append these `entries` in order, and return their ids."""
        return await self._publish(checks.several("entries", entries))

    @twin
    async def set(
        self,
        queue: str,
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
        tenant: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Set a timer. Its times count from this call, not from the commit.

        `queue`, `key`, `delay`, `at`, `every`, `cron`, `tz`, `max_wait`, `name`, `payload`,
        `if_exists`, `priority`, `tenant` and `headers` are as in `Timers.set`.
        """
        timer = Timer(
            queue,
            key,
            delay=delay,
            at=at,
            every=every,
            cron=cron,
            tz=tz,
            max_wait=max_wait,
            name=name,
            payload=payload,
            if_exists=if_exists,
            priority=priority,
            tenant=tenant,
            headers=headers,
        )
        await self._set([timer])

    @twin
    async def set_many(self, timers: Iterable[Timer]) -> None:
        """Set these `timers`, in order."""
        await self._set(checks.several("timers", timers))

    @twin
    async def cancel(self, queue: str, key: str, *, name: str = "timer", tenant: str = "") -> None:
        """Remove the timer of that `queue`, `key`, `name` and `tenant`, if it is still waiting."""
        await self._insert([outbox_rows.dump_cancel(queue, key, name, tenant)])

    async def _enqueue(
        self, call: Call[T], options: EnqueueOptions, id: str = "", *, needs_alias: bool = False
    ) -> TaskRef[T]:
        """The `id` is that of the task itself. With an alias, that alone finds it."""
        outbox, order = self._outbox, order_of(call)
        headers = outbox._headers()
        new = new_call(order, options, id or outbox._new_id(), headers)
        new = new._replace(needs_alias=needs_alias)
        await self._insert([outbox_rows.dump_enqueue(order, options, new, outbox._time(), headers)])
        return ref_of(call, new, Origin(outbox._store_link, {}, is_relayed=True))

    async def _publish(self, entries: Iterable[Entry]) -> list[str]:
        ids: list[str] = []
        rows: list[str] = []
        headers = self._outbox._headers()
        for entry in entries:
            new_id = self._outbox._new_id()
            checks.instance("each entry", entry, Entry)
            rows.append(outbox_rows.dump_publish(entry, new_id, headers))
            ids.append(entry.id or new_id)
        await self._insert(rows)
        return ids

    async def _set(self, timers: Iterable[Timer]) -> None:
        time, headers = self._outbox._time(), self._outbox._headers()
        await self._insert([outbox_rows.dump_set(timer, time, headers) for timer in timers])

    async def _insert(self, rows: list[str]) -> None:
        inserter = self._inserter()
        try:
            for step in in_steps(rows, len):
                await _Insertion(inserter, json.dumps(step))
        except Exception as error:
            if NAME in str(error):
                error.add_note(
                    "If the outbox has no table yet, `outbox.create()` makes it, or in Django "
                    "`manage.py migrate`."
                )
            raise
        for relay in self._outbox._relays:
            relay.on_call()


@attrs.define
class _Insertion(Wait[object]):
    inserter: Inserter
    calls: str

    def block(self) -> object:
        if self.inserter.plain is None:
            raise InvalidType("this connection is async: await the call's twin, as in publish.aio")
        return self.inserter.plain(self.calls)

    async def aio(self) -> object:
        """A plain connection may belong to this very thread, so it is called here."""
        return await self.inserter.awaited(self.calls) if self.inserter.awaited else self.block()
