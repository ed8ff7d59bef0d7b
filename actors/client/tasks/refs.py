"""`TaskRef`."""

# pyright: reportPrivateUsage=false

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from ....messages import (
    AskTimeout,
    InvalidValue,
    StepInfo,
    TaskFailed,
    TaskInfo,
    TaskNotFound,
    checks,
)
from ....stores import enqueueing
from ....stores.contract.backlog import Remedy, TaskName
from ....stores.contract.calls import DELAYED, is_awaited
from ....stores.contract.journals import Owner
from ....stores.contract.store import Store
from ....stores.contract.tasks import State, TaskRecord
from ...runtime.supervision.ref import TIMEOUT
from ...runtime.waiting.twins import HasTwins, twin
from ..backlog.reasons import explained
from ..backlog.tasks import cancel_record, watch_until
from ..calls.call import Call, order_of, result_type_in
from ..calls.results import ResultType
from ..connection.link import StoreLink
from ..values.addresses import Address
from ..values.arguments import ID_BYTES
from ..values.stored_tasks import keep_of, task_info
from ..workflows import outside

R_co = TypeVar("R_co", covariant=True)


class Origin(NamedTuple):
    """What the refs of one system or one outbox have in common."""

    link: Callable[[], StoreLink | None]
    results: Mapping[str, ResultType]  # of the functions that are known there
    is_relayed: bool = False  # so a task may not have reached the store yet


class TaskRef(HasTwins, Generic[R_co]):
    """A function task, from `enqueue` or `system.task`. Two refs of one task are equal.

    Each call may raise `StoreUnavailable`.
    """

    __slots__ = ("_address", "_call", "_origin")

    def __init__(self, address: Address, origin: Origin, call: Call[Any] | None) -> None:
        self._address = address
        self._origin = origin
        self._call = call

    def __repr__(self) -> str:
        return f"TaskRef({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskRef) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    @property
    def id(self) -> str:
        """The string by which `system.task` finds it, in any process."""
        return str(self._address)

    @twin
    async def info(self) -> TaskInfo | None:
        """How far it is. None once it is no longer kept, or while it is in an outbox."""

        def read(store: Store) -> TaskInfo | None:
            if (record := self._address.find(store)) is None:
                return None
            may_have_signals = record.notes.signals or record.content.startswith(DELAYED)
            signals = outside.unread_signals(store, record) if may_have_signals else ()
            return attrs.evolve(explained(store, [record])[0], signals=signals)

        return await self._link().calls.read(read)

    @twin
    async def steps(self) -> list[StepInfo]:
        """A workflow's steps, in the order in which they were first stored.

        Raises:
            TaskNotFound: There is no such task, or it is no longer kept.
        """
        return await self._link().calls.read(lambda it: outside.steps_of(it, self._record(it)))

    @twin
    async def send(self, name: str, value: Any = None, *, id: str | None = None) -> bool:
        """Store a signal of that `name` for the task's `receive`. Its `value` is JSON.

        A repeat with the same `id` adds nothing. Returns False if the task has ended or is unknown.
        """
        link = self._link()
        signal = outside.new_signal(self._address, name, value, id, link.scheduler.new_id(ID_BYTES))
        return await link.calls.quick(lambda store: enqueueing.send(store, signal))

    @twin
    async def retry(self, *, start_over: bool = False) -> bool:
        """Put a dead task back, and return whether it was dead.

        A workflow goes on at the step that has failed. With `start_over`, all its steps run again.

        Raises:
            InvalidValue: It has stored later steps since that failure, and so needs `start_over`.
            TaskNotFound: There is no such task, or it is no longer kept.
        """

        def retry(store: Store) -> bool:
            if (record := self._record(store)).state is not State.DEAD:
                return False
            outside.prepare_retry(store, record, start_over=start_over)
            return store.backlog.remedy(record.queue, [TaskName(*record[1:3])], Remedy.RETRY) > 0

        return await self._link().calls.read(retry)

    @twin
    async def result(self, *, timeout: checks.Duration | None = TIMEOUT) -> R_co:
        """Wait until it has ended, and return what its function has returned.

        A process that has neither enqueued nor run that function gets the result's JSON form.

        Raises:
            TaskFailed: It is dead or cancelled.
            TaskNotFound: There is no such task, or it is no longer kept.
            AskTimeout: It has not ended within `timeout`.
            ActorStopped: The system has stopped meanwhile.
        """
        is_expected = self._origin.is_relayed

        def is_over(record: TaskRecord | None) -> bool:
            nonlocal is_expected
            is_expected &= record is None
            return record.state.has_ended if record else not is_expected

        record = await watch_until(self._link(), self._address.find, is_over, timeout, self.id)
        if not is_over(record):
            state = record.state.value if record else "not in the store"
            raise AskTimeout(f"task {self.id!r} is still {state} after {checks.timeout(timeout)} s")
        if record is None:
            raise TaskNotFound(f"there is no task {self.id!r}, or it is no longer kept")
        if (info := task_info(record)).state != "done":
            why = f": {info.error}" if info.error else ""
            raise TaskFailed(f"task {self.id!r} of {info.kind} is {info.state}{why}", info)
        known = self._origin.results.get(info.kind)
        if self._call and (known is None or order_of(self._call).function == info.kind):
            known = result_type_in(self._call)
        result: Any = known.decode(info.result) if known else info.result
        return result

    @twin
    async def cancel(self) -> bool:
        """Returns whether it was still to end.

        If it runs, its `context.lost` turns true within about a second. An `async` function is
        cancelled then, and a child process is killed.
        """

        def cancel(store: Store) -> bool:
            record = self._address.find(store)
            if record is None or record.state.has_ended:
                return False
            delayed = (record.queue, record.key, DELAYED + record.id)
            if is_awaited(record.content):  # only a task's end tells its spot
                store.timers.flush(*delayed)
            if not store.timers.cancel(*delayed):
                return cancel_record(store, record)
            now = store.relayed.now()
            ending = {"ended_at": now, "kept_until": now + keep_of(record)}
            store.backlog.load([record._replace(state=State.CANCELLED, **ending)])
            store.journals.end(Owner(*record[:3]), ending["kept_until"])
            return True

        return await self._link().calls.quick(cancel)

    def _record(self, store: Store) -> TaskRecord:
        if (record := self._address.find(store)) is None:
            raise TaskNotFound(f"there is no task {self.id!r}, or it is no longer kept")
        return record

    def _link(self) -> StoreLink:
        if (link := self._origin.link()) is None:
            raise InvalidValue(
                "this outbox has no relay in this process, and so knows no store: "
                "use system.task(ref.id)"
            )
        return link
