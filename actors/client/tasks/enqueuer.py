"""The part of `ActorSystem` that enqueues and finds function tasks."""

import itertools
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack, cast

from ....messages import InvalidType, checks
from ....stores import enqueueing
from ....stores.contract.backlog import NewTask
from ....stores.contract.calls import NewCall
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ....stores.contract.timers import NewTimer
from ...runtime.waiting.twins import HasTwins, twin
from ..calls.call import Call, order_of, result_type_in
from ..calls.options import EnqueueOptions, SharedOptions, new_call
from ..calls.results import ResultType
from ..connection.calls import CHECKED_AT_ONCE
from ..connection.link import StoreLink
from ..values.addresses import Address
from ..values.stored_tasks import terms_of
from .refs import Origin, TaskRef

R = TypeVar("R")


class Enqueue(Protocol):
    def __call__(self, call: Call[R], **options: Unpack[EnqueueOptions]) -> TaskRef[R]: ...
    def aio(
        self, call: Call[R], **options: Unpack[EnqueueOptions]
    ) -> Coroutine[Any, Any, TaskRef[R]]: ...


class EnqueueMany(Protocol):
    def __call__(
        self, calls: Iterable[Call[R]], **options: Unpack[SharedOptions]
    ) -> list[TaskRef[R]]: ...
    def aio(
        self, calls: Iterable[Call[R]], **options: Unpack[SharedOptions]
    ) -> Coroutine[Any, Any, list[TaskRef[R]]]: ...


class Enqueuer(HasTwins):
    _link: StoreLink
    _results: dict[str, ResultType]  # of the functions that it has enqueued or runs
    _origin: Origin

    if TYPE_CHECKING:  # a twin can't be generic by itself
        enqueue: Enqueue
        enqueue_many: EnqueueMany
    else:

        @twin
        async def enqueue(self, call: Call[R], **options: Unpack[EnqueueOptions]) -> TaskRef[R]:
            """Store a `call`, with these `options`, for a `TaskWorker` to run. Returns its ref.

            Keyword Args:
                key: Tasks that share one run in order, one at a time.
                tenant: `key`, `id` and `unique` each hold within a queue and a tenant.
                priority: From -32,768 to 32,767. Higher goes first.
                delay: It is due so long from now, and joins its key then.
                at: Or at this aware instant.
                id: A repeat adds nothing and gives the first task's ref, until seven days after
                    that has ended.
                unique: While a task of this name waits, a repeat gives its ref. Once that has
                    started, one more is taken, and runs after it.
                headers: Strings about the task rather than for it, of up to 8 KiB as JSON.

            Raises:
                StoreUnavailable: It may or may not be stored. With an `id`, it is safe to repeat.
            """
            return await self._enqueue(call, options)

        @twin
        async def enqueue_many(
            self, calls: Iterable[Call[R]], **options: Unpack[SharedOptions]
        ) -> list[TaskRef[R]]:
            """Store these `calls` in order, far faster than one by one. Returns their refs.

            All get the `options`, which are those of `enqueue` but for `id` and `unique`. They are
            stored in steps, so an error may leave some stored.
            """
            return await self._enqueue_many(calls, options)

    def task(self, id: str, *, queue: str | None = None, tenant: str = "") -> TaskRef[Any]:
        """The ref of the function task of that `id`, which need not exist. This does no I/O.

        That is a ref's `id`. With `queue`, and `tenant` if it has one, it is the id that was given
        to `enqueue`.
        """
        return TaskRef(Address.given(id, queue, tenant), self._origin, None)

    async def _enqueue(self, call: Call[R], options: EnqueueOptions) -> TaskRef[R]:
        link = self._link
        (new_id,) = _new_ids(link, 1)
        new = new_call(order_of(call), options, new_id, link.headers())
        if not new.is_named:
            write = new.as_write()
            await link.calls.merged(_writer_of(write), cast("Any", write), _size_of(write))
        elif joined := await link.calls.quick(lambda store: enqueueing.enqueue(store, new)):
            terms = terms_of(joined)
            given_id = new.given_id or (terms and terms.given_id)
            new = new._replace(key=joined.key, id=joined.id, given_id=given_id)
        return self._ref_of(call, new)

    async def _enqueue_many(
        self, calls: Iterable[Call[R]], options: SharedOptions
    ) -> list[TaskRef[R]]:
        for option in options.keys() & {"id", "unique"}:
            raise InvalidType(f"{option} names one task, and so goes only with enqueue")
        link, refs = self._link, list[TaskRef[R]]()
        rest, headers = checks.several("calls", calls), link.headers()

        def store_all(store: Store, some: list[Call[R]]) -> Iterator[object]:
            writes: list[NewTask | NewTimer] = []
            for new_id, call in zip(_new_ids(link, len(some)), some, strict=True):
                new = new_call(order_of(call), options, new_id, headers)
                refs.append(self._ref_of(call, new))
                writes.append(new.as_write())
            for step in in_steps(writes, _size_of):
                yield _writer_of(step[0])(store, step)

        while some := list(itertools.islice(rest, CHECKED_AT_ONCE)):
            await link.calls.steps(lambda store, some=some: store_all(store, some))
        return refs

    def _ref_of(self, call: Call[R], new: NewCall) -> TaskRef[R]:
        if result := result_type_in(call):
            self._results[order_of(call).function] = result
        return ref_of(call, new, self._origin)


def ref_of(call: Call[R], new: NewCall, origin: Origin) -> TaskRef[R]:
    return TaskRef(Address.of(new.queue, new.key, new.id, new.given_id), origin, call)


def _new_ids(link: StoreLink, count: int) -> list[str]:
    """They begin with the time, so that tasks which run together lie together in a store."""
    second, chance = (
        f"{link.clock.time_ns() // 10**9 % 16**6:06x}",
        link.scheduler.new_id(8 * count),
    )
    return [f"{second}{n:04x}{chance[16 * n : 16 * n + 16]}" for n in range(count)]


def _size_of(write: NewTask | NewTimer) -> int:
    return len(write.content) + len(write.key)


def _writer_of(write: NewTask | NewTimer) -> Callable[[Store, list[Any]], object]:
    return _publish if isinstance(write, NewTask) else _set


def _publish(store: Store, tasks: list[NewTask]) -> None:
    store.backlog.publish(tasks)


def _set(store: Store, timers: list[NewTimer]) -> None:
    store.timers.set(timers)
