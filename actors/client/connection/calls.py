"""Opens the store on first use, and keeps its calls off a caller's event loop."""

# pyright: reportPrivateUsage=false

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs

from ....messages.locks import new_reentrant_lock
from ....stores.contract.backlog import NewTask
from ....stores.contract.spots import Posted, Posting
from ....stores.contract.steps import ROW_BYTES, STEP_BYTES
from ....stores.contract.store import Store
from ....stores.contract.timers import NewTimer
from ....stores.contract.wakeups import OnWake, WakeUp
from ....stores.opening import OpenStore
from ....stores.url import StoreUrl
from ...runtime.execution.pool import Pool
from ...runtime.time.clock import Clock, ManualClock
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Wait
from .awaited import AwaitedCall, CancelledWrites
from .shared_calls import SharedCall

T = TypeVar("T")
Item = TypeVar("Item", NewTimer, NewTask)

CHECKED_AT_ONCE = 5000  # timers or entries of a bulk call


@attrs.define
class _SharedWrite:
    """The writes that share a store call, until their loop's turn is over."""

    awaited: AwaitedCall
    room: int = STEP_BYTES


class StoreCalls:
    """A caller that blocks makes its own call. For one that awaits, another thread makes it."""

    def __init__(
        self,
        url: StoreUrl,
        clock: Clock,
        scheduler: Scheduler,
        open_store: OpenStore,
        on_wake: OnWake,
    ) -> None:
        self.url = url
        self.on_first_use: Callable[[], None] = lambda: None
        self._scheduler = scheduler
        self._open_store = open_store
        self._on_wake = on_wake
        self._now = (lambda: clock.time_ns() // 1000) if isinstance(clock, ManualClock) else None
        self._connect()

    def reset(self) -> None:
        """In a forked child: use nothing of the parent's, and close nothing of it either."""
        self._inherited = self._store
        self._cancel_close_on_drop()
        self._connect()

    def _connect(self) -> None:
        self.used = self.closed = False
        self._cancelled_writes = CancelledWrites()
        self._shared_writes: dict[object, _SharedWrite] = {}
        self._shared_calls: dict[object, SharedCall] = {}
        self._store = self._open_store(self.url, self._now, _weakly(self._on_wake))
        self._pool = Pool("store", 8, self._scheduler)
        self._when_dropped: weakref.finalize[Any, Any] | None = None
        self._lock = new_reentrant_lock()

    @property
    def store(self) -> Store:
        """For an actor, whose thread may block."""
        if not self.used:
            self._when_dropped = weakref.finalize(self, _close_dropped, self._store, self._pool)
            self._when_dropped.atexit = False
            self.used = True
            self.on_first_use()
        return self._store

    def quick(self, function: Callable[[Store], T]) -> Wait[T]:
        """A call that is over in a moment."""
        return _Call(self, function, self._submit_quick, self._cancelled_writes)

    def read(self, function: Callable[[Store], T]) -> Wait[T]:
        """A call that changes nothing, and may take long."""
        return _Call(self, function, self._submit_long, None)

    def steps(self, function: Callable[[Store], Iterable[T]]) -> Wait[list[T]]:
        """A generator that writes a little for each value. Cancelling ends it after that step."""
        return _Steps(self, function)

    def merged(
        self, write: Callable[[Store, list[Item]], object], item: Item, size: int
    ) -> Wait[object]:
        """Write one item. Coroutines that do so in one turn of their loop share a store call."""
        return _Merged(self, write, item, size)

    def post(self, posting: Posting) -> Wait[Posted]:
        partition = self.store.spots.partition(posting.id)
        return self.shared(_post_all, posting, len(posting.letter), partition)

    def shared(
        self,
        call: Callable[[Store, list[Any]], Sequence[T]],
        item: object,
        size: int,
        partition: int,
    ) -> Wait[T]:
        """One item's result. Threads or coroutines that come at the same time share the `call`."""
        return _Shared(self, call, item, size, partition)

    def run(self, function: Callable[[Store], T]) -> T:
        if self._cancelled_writes.ends:
            CancelledWrites.wait_for(self._cancelled_writes.snapshot())
        return self._run_now(function)

    def background(self, job: Callable[[], None]) -> None:
        if not self.closed:
            self._pool.submit(job)

    def revive(self) -> None:
        """For a background job that has got no thread."""
        self._pool.revive()

    def close(self) -> list[str]:
        with self._lock:
            self.closed = True
        self._cancel_close_on_drop()
        abandoned = self._pool.close(self._scheduler.monotonic() + self.url.timeout)
        self._store.close()
        return abandoned

    def _cancel_close_on_drop(self) -> None:
        if self._when_dropped:
            self._when_dropped.detach()

    def _run_now(self, function: Callable[[Store], T]) -> T:
        if not self.closed:
            return function(self.store)
        # A request that ends after the system has must still be able to set its timer.
        with contextlib.closing(self._open_store(self.url, self._now, self._on_wake)) as store:
            return function(store)

    def _submit_quick(self, awaited: AwaitedCall) -> None:
        with self._lock:
            if self.closed or not self.store.offload(awaited):
                self._submit_long(awaited)

    def _submit_long(self, awaited: AwaitedCall) -> None:
        with self._lock:
            if self.closed:
                self._scheduler.new_thread("call", awaited).start()
            else:
                self._pool.submit(awaited)


def _weakly(wake: OnWake) -> OnWake:
    """The store's threads must not keep alive a system that its host has dropped."""
    reference = weakref.WeakMethod(wake)

    def wake_if_alive(wakeup: WakeUp) -> None:
        if wake := reference():
            wake(wakeup)

    return wake_if_alive


def _close_dropped(store: Store, pool: Pool) -> None:
    """The collector calls this on any thread, and under any lock. So another thread does it."""

    def close() -> None:
        pool.close(0)
        store.close()

    with contextlib.suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=close, name="tickwright-close", daemon=True).start()


@attrs.define
class _Call(Wait[T]):
    calls: StoreCalls
    function: Callable[[Store], T]
    submit: Callable[[AwaitedCall], None]
    cancelled_writes: CancelledWrites | None  # which it joins if it is cancelled

    def block(self) -> T:
        return self.calls.run(self.function)

    async def aio(self) -> T:
        calls = self.calls
        run = calls._run_now if self.cancelled_writes else calls.run
        awaited = AwaitedCall(lambda _: run(self.function), self.cancelled_writes)
        outcome = awaited.join()
        awaited.send(self.submit, calls.url.timeout, calls.url)
        return await outcome


@attrs.define
class _Steps(Wait[list[T]]):
    calls: StoreCalls
    function: Callable[[Store], Iterable[T]]

    def block(self) -> list[T]:
        return self.calls.run(lambda store: list(self.function(store)))

    async def aio(self) -> list[T]:
        calls = self.calls
        if calls.closed:
            return await _Call(
                calls,
                lambda store: list(self.function(store)),
                calls._submit_long,
                calls._cancelled_writes,
            ).aio()
        values: list[T] = []
        steps: Iterator[T] = iter(self.function(calls.store))

        def step(_: Store) -> bool:
            for value in steps:
                values.append(value)
                return True
            return False

        while await _Call(calls, step, calls._submit_long, calls._cancelled_writes).aio():
            pass
        return values


def _post_all(store: Store, postings: list[Posting]) -> Sequence[Posted]:
    return store.spots.post(postings)


class _ByItem(NamedTuple):
    """Equal for one call, so that coroutines share it."""

    call: Callable[[Store, list[Any]], Sequence[Any]]

    def __call__(self, store: Store, items: list[Any]) -> dict[int, Any]:
        return dict(zip(map(id, items), self.call(store, items), strict=True))


@attrs.define
class _Shared(Wait[T]):
    calls: StoreCalls
    call: Callable[[Store, list[Any]], Sequence[T]]
    item: object
    size: int
    partition: int

    def block(self) -> T:
        return self.calls.run(self._alone if self.calls.closed else self._with_others)

    async def aio(self) -> T:
        merged = _Merged(self.calls, _ByItem(self.call), self.item, self.size)
        results: Any = await merged.share(self.partition)
        return results[id(self.item)]

    def _alone(self, store: Store) -> T:
        return self.call(store, [self.item])[0]

    def _with_others(self, store: Store) -> T:
        calls, name = self.calls, (self.call, self.partition)
        if (shared := calls._shared_calls.get(name)) is None:
            call = functools.partial(self.call, store)
            new = SharedCall(call, calls._scheduler, calls._pool.submit, calls.url.timeout)
            shared = calls._shared_calls.setdefault(name, new)
        return shared.make(self.item, self.size)


@attrs.define
class _Merged(Wait[object]):
    calls: StoreCalls
    write: Callable[[Store, list[Any]], object]
    item: Any
    size: int

    def block(self) -> object:
        return self.calls.run(lambda store: self.write(store, [self.item]))

    async def aio(self) -> object:
        return await self.share(self.calls.store.partition(self.item.queue, self.item.key))

    async def share(self, partition: int) -> object:
        calls, item, weight = self.calls, self.item, self.size + ROW_BYTES
        name = (asyncio.get_running_loop(), self.write, partition)
        shared = calls._shared_writes.get(name)
        if shared is None or shared.room < weight:
            shared = calls._shared_writes[name] = self._share(name, shared and shared.awaited)
        shared.room -= weight
        return await shared.awaited.join(item)

    def _share(self, name: object, after: AwaitedCall | None) -> _SharedWrite:
        calls, write = self.calls, self.write
        awaited = AwaitedCall(
            lambda items: calls._run_now(lambda store: write(store, items)),
            calls._cancelled_writes,
            after,
        )

        def send() -> None:
            calls._shared_writes.pop(name, None)
            awaited.send(calls._submit_quick, calls.url.timeout, calls.url)

        asyncio.get_running_loop().call_soon(send)
        return _SharedWrite(awaited)
