"""Opens the store on first use, and keeps its calls off a caller's event loop."""

# pyright: reportPrivateUsage=false

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from ...stores.contract import NewEntry, NewTimer, OnWake, Store
from ...stores.opening import make_store
from ...stores.steps import ROW_BYTES, STEP_BYTES
from ...stores.url import StoreUrl
from ..runtime.clock import Clock, ManualClock
from ..runtime.pool import Pool
from ..runtime.waits import Wait
from .errands import Errand, Orphans
from .floor import Floor
from .post import Post

if TYPE_CHECKING:
    from .presence import Presence

T = TypeVar("T")
Item = TypeVar("Item", NewTimer, NewEntry)

CHECKED_AT_ONCE = 5000  # timers or entries of a bulk call


@attrs.define
class _Gathering:
    """The writes that share a store call, until their loop's turn is over."""

    errand: Errand
    room: int = STEP_BYTES


class StoreLink:
    presence: "Presence"  # once the system has started

    def __init__(self, url: StoreUrl, clock: Clock) -> None:
        self.url = url
        self.clock = clock
        self.on_first_use: Callable[[], None] = lambda: None
        manual = isinstance(clock, ManualClock)
        # Systems that share a ManualClock hear each other directly, so that `advance` sees it.
        self._listeners: list[OnWake] = clock._listeners if manual else []
        self._now = (lambda: clock.time_ns() // 1000) if manual else None
        self.post = Post(self)
        self._connect()

    def renew(self) -> None:
        """In a forked child: use nothing of the parent's, and close nothing of it either."""
        self._inherited = self._store
        self._keep_open()
        self._listeners.clear()
        self.post.renew()
        self._connect()

    def _connect(self) -> None:
        self.used = self.closed = False
        self.floor = Floor()
        self.spot_host = ""  # the name of the durable one
        self.at_exit: set[Callable[[], None]] = set()  # for work that has outlasted a stop
        self._orphans = Orphans()
        self._gatherings: dict[object, _Gathering] = {}
        self._mine: list[OnWake] = []
        self._store = make_store(self.url, self._now, _weakly(self._wake))
        self._pool = Pool("store", 8, None)
        self._when_dropped: weakref.finalize[Any, Any] | None = None
        self._lock = threading.RLock()

    @property
    def store(self) -> Store:
        """For an actor, whose thread may block."""
        if not self.used:
            self._when_dropped = weakref.finalize(self, _close_dropped, self._store, self._pool)
            self._when_dropped.atexit = False
            self.used = True
            self.on_first_use()
        return self._store

    def call(self, function: Callable[[Store], T]) -> Wait[T]:
        """A call that is over in a moment."""
        return _Call(self, function, self._submit_quick, self._orphans)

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

    def run(self, function: Callable[[Store], T]) -> T:
        if self._orphans.ends:
            Orphans.wait_for(self._orphans.snapshot())
        return self._run_now(function)

    def background(self, job: Callable[[], None]) -> None:
        if not self.closed:
            self._pool.submit(job)

    def listen(self, listener: OnWake) -> Callable[[], None]:
        """Hear wake-ups, on any thread, until the returned function is called."""

        def stop() -> None:
            with contextlib.suppress(ValueError):  # `close` has done it
                self._mine.remove(listener)
                self._listeners.remove(listener)

        self._mine.append(listener)
        self._listeners.append(listener)
        self.store.listen()
        return stop

    def close(self) -> list[str]:
        with self._lock:
            self.closed = True
        self._keep_open()
        while self._mine:
            self._listeners.remove(self._mine.pop())
        abandoned = self._pool.close(time.monotonic() + self.url.timeout)
        self._store.close()
        self.post.close()
        return abandoned

    def _keep_open(self) -> None:
        if self._when_dropped:
            self._when_dropped.detach()

    def _run_now(self, function: Callable[[Store], T]) -> T:
        if not self.closed:
            return function(self.store)
        # A request that ends after the system has must still be able to set its timer.
        with contextlib.closing(make_store(self.url, self._now, self._wake)) as store:
            return function(store)

    def _submit_quick(self, errand: Errand) -> None:
        with self._lock:
            if self.closed or not self.store.offload(errand):
                self._submit_long(errand)

    def _submit_long(self, errand: Errand) -> None:
        with self._lock:
            if self.closed:
                threading.Thread(target=errand, name="tickwright-call", daemon=True).start()
            else:
                self._pool.submit(errand)

    def _wake(self, topic: str, delay: int) -> None:
        for listener in self._listeners[:]:
            listener(topic, delay)


def _weakly(wake: OnWake) -> OnWake:
    """The store's threads must not keep alive a system that its host has dropped."""
    reference = weakref.WeakMethod(wake)

    def wake_if_alive(topic: str, delay: int) -> None:
        if wake := reference():
            wake(topic, delay)

    return wake_if_alive


def _close_dropped(store: Store, pool: Pool) -> None:
    """The collector calls this on any thread, and under any lock. So another thread does it."""

    def close() -> None:
        pool.close(time.monotonic())
        store.close()

    with contextlib.suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=close, name="tickwright-close", daemon=True).start()


@attrs.define
class _Call(Wait[T]):
    link: StoreLink
    function: Callable[[Store], T]
    submit: Callable[[Errand], None]
    orphans: Orphans | None  # which it joins if it is cancelled

    def block(self) -> T:
        return self.link.run(self.function)

    async def aio(self) -> T:
        link = self.link
        run = link._run_now if self.orphans else link.run
        errand = Errand(lambda _: run(self.function), self.orphans)
        outcome = errand.join()
        errand.send(self.submit, link.url.timeout, link.url)
        return await outcome


@attrs.define
class _Steps(Wait[list[T]]):
    link: StoreLink
    function: Callable[[Store], Iterable[T]]

    def block(self) -> list[T]:
        return self.link.run(lambda store: list(self.function(store)))

    async def aio(self) -> list[T]:
        link = self.link
        if link.closed:
            return await _Call(
                link, lambda store: list(self.function(store)), link._submit_long, link._orphans
            ).aio()
        values: list[T] = []
        steps: Iterator[T] = iter(self.function(link.store))

        def step(_: Store) -> bool:
            for value in steps:
                values.append(value)
                return True
            return False

        while await _Call(link, step, link._submit_long, link._orphans).aio():
            pass
        return values


@attrs.define
class _Merged(Wait[object]):
    link: StoreLink
    write: Callable[[Store, list[Any]], object]
    item: Any
    size: int

    def block(self) -> object:
        return self.link.run(lambda store: self.write(store, [self.item]))

    async def aio(self) -> object:
        link, item, weight = self.link, self.item, self.size + ROW_BYTES
        name = (asyncio.get_running_loop(), self.write, link.store.lane(item.queue, item.key))
        gathering = link._gatherings.get(name)
        if gathering is None or gathering.room < weight:
            gathering = link._gatherings[name] = self._gather(name, gathering and gathering.errand)
        gathering.room -= weight
        return await gathering.errand.join(item)

    def _gather(self, name: object, after: Errand | None) -> _Gathering:
        link, write = self.link, self.write
        errand = Errand(
            lambda items: link._run_now(lambda store: write(store, items)), link._orphans, after
        )

        def send() -> None:
            link._gatherings.pop(name, None)
            errand.send(link._submit_quick, link.url.timeout, link.url)

        asyncio.get_running_loop().call_soon(send)
        return _Gathering(errand)
