"""`TaskRef`."""

# pyright: reportPrivateUsage=false

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from ....messages import AskTimeout, InvalidValue, TaskFailed, TaskInfo, TaskNotFound, checks
from ....stores.contract.calls import DELAYED
from ....stores.contract.store import Store
from ....stores.contract.tasks import State, TaskRecord
from ...runtime.supervision.ref import TIMEOUT
from ...runtime.waiting.twins import HasTwins, twin
from ..backlog.tasks import cancel_record, watch_until
from ..connection.link import StoreLink
from ..values.stored_tasks import keep_of, task_info
from .addresses import Address
from .definitions import AnyTaskFunction

R_co = TypeVar("R_co", covariant=True)


class Origin(NamedTuple):
    """What the refs of one system or one outbox have in common."""

    link: Callable[[], StoreLink | None]
    functions: Mapping[str, AnyTaskFunction]  # that are known there, by name
    is_relayed: bool = False  # so a task may not have reached the store yet


class TaskRef(HasTwins, Generic[R_co]):
    """A function task, from `enqueue` or `system.task`. Two refs of one task are equal.

    Each call may raise `StoreUnavailable`.
    """

    __slots__ = ("_address", "_function", "_origin")

    def __init__(self, address: Address, origin: Origin, function: AnyTaskFunction | None) -> None:
        self._address = address
        self._origin = origin
        self._function = function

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
        record = await self._link().calls.read(self._address.find)
        return record and task_info(record)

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
        function = self._origin.functions.get(info.kind, self._function)
        function = (
            self._function if self._function and self._function.name == info.kind else function
        )
        result: Any = function._signature.decode_result(info.result) if function else info.result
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
            if not store.timers.cancel(record.queue, record.key, DELAYED + record.id):
                return cancel_record(store, record)
            now = store.relayed.now()
            ending = {"ended_at": now, "kept_until": now + keep_of(record)}
            store.backlog.load([record._replace(state=State.CANCELLED, **ending)])
            return True

        return await self._link().calls.quick(cancel)

    def _link(self) -> StoreLink:
        if (link := self._origin.link()) is None:
            raise InvalidValue(
                "this outbox has no relay in this process, and so knows no store: "
                "use system.task(ref.id)"
            )
        return link
