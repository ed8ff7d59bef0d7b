"""Opens the store on first use, and keeps its calls off a caller's event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ...messages import StoreUnavailable
from ...stores.contract import NewEntry, NewTimer, OnWake, Store
from ...stores.opening import make_store
from ...stores.url import StoreUrl
from ..runtime.clock import Clock, ManualClock
from ..runtime.pool import Pool
from ..runtime.waits import Answered, Blocking, Reply, Wait
from .floor import Floor
from .post import Post

if TYPE_CHECKING:
    from .presence import Presence

T = TypeVar("T")
Item = TypeVar("Item", NewTimer, NewEntry)

STEP = 5000  # timers or entries in one store call


class StoreLink:
    presence: "Presence"  # once the system has started

    def __init__(self, url: StoreUrl, clock: Clock) -> None:
        self.url = url
        self.clock = clock
        self.on_first_use: Callable[[], None] = lambda: None
        manual = isinstance(clock, ManualClock)
        # Systems that share a ManualClock hear each other directly, so that `advance` sees it.
        self._listeners: list[OnWake] = clock._listeners if manual else []  # pyright: ignore[reportPrivateUsage]
        self._now = (lambda: clock.time_ns() // 1000) if manual else None
        self.post = Post(self)
        self._connect()

    def renew(self) -> None:
        """In a forked child: use nothing of the parent's, and close nothing of it either."""
        self._inherited = self._store
        self._listeners.clear()
        self.post.renew()
        self._connect()

    def _connect(self) -> None:
        self.used = self.closed = False
        self.floor = Floor()
        self.spot_host = ""  # the name of the durable one
        self.forming: dict[object, tuple[list[Any], asyncio.Task[None]]] = {}  # see `_Merged`
        self._mine: list[OnWake] = []
        self._store = make_store(self.url, self._now, self._wake)
        self._pool = Pool("store", 8, None)
        self._lock = threading.RLock()

    @property
    def store(self) -> Store:
        """For an actor, whose thread may block."""
        if not self.used:
            self.used = True
            self.on_first_use()
        return self._store

    def call(self, function: Callable[[Store], T]) -> Wait[T]:
        return _Call(self, function)

    def merged(self, write: Callable[[Store, list[Item]], object], item: Item) -> Wait[None]:
        """Write one item. Coroutines that do so in one turn of their loop share a store call."""
        return _Merged(self, write, item)

    def run(self, function: Callable[[Store], T]) -> T:
        if not self.closed:
            return function(self.store)
        # A request that ends after the system has must still be able to set its timer.
        with contextlib.closing(make_store(self.url, self._now, self._wake)) as store:
            return function(store)

    def offload(self, job: Callable[[], None]) -> bool:
        """Run `job` on a thread of the store's. False once those have ended."""
        with self._lock:
            if not self.closed and not self.store.offload(job):
                self._pool.submit(job)
            return not self.closed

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
        while self._mine:
            self._listeners.remove(self._mine.pop())
        abandoned = self._pool.close(time.monotonic() + self.url.timeout)
        self._store.close()
        self.post.close()
        return abandoned

    def _wake(self, topic: str, delay: int) -> None:
        for listener in self._listeners[:]:
            listener(topic, delay)


class _Call(Wait[T]):
    __slots__ = ("_function", "_link")

    def __init__(self, link: StoreLink, function: Callable[[Store], T]) -> None:
        self._link = link
        self._function = function

    def block(self) -> T:
        return self._link.run(self._function)

    async def aio(self) -> T:
        reply, link = Reply(), self._link
        started = threading.Lock()

        def job() -> None:
            if started.acquire(blocking=False):
                try:
                    reply.answer(self.block())
                except Exception as error:
                    reply.fail(error)

        if not link.offload(job):
            return await Blocking(self.block).aio()
        # In an outage the calls ahead of this one each take their time; it doesn't wait for them.
        if not await Answered(reply, link.url.timeout).aio():
            if started.acquire(blocking=False):
                raise StoreUnavailable(f"{link.url} stayed busy for {link.url.timeout} s")
            await Answered(reply).aio()
        return reply.result()


class _Merged(Wait[None]):
    __slots__ = ("_item", "_link", "_write")

    def __init__(
        self, link: StoreLink, write: Callable[[Store, list[Any]], object], item: Any
    ) -> None:
        self._link = link
        self._write = write
        self._item = item

    def block(self) -> None:
        self._link.run(lambda store: self._write(store, [self._item]))

    async def aio(self) -> None:
        link, loop, item = self._link, asyncio.get_running_loop(), self._item
        name = (loop, self._write, link.store.lane(item.queue, item.key))
        group = link.forming.get(name)
        if group is None or len(group[0]) == STEP:
            items: list[Any] = []
            group = link.forming[name] = items, loop.create_task(self._send(name, items))
            group[1].add_done_callback(lambda _: link.forming.pop(name, None))  # if cancelled
        group[0].append(item)
        await asyncio.shield(group[1])  # one caller's cancellation is nothing to the others

    async def _send(self, name: object, items: list[Any]) -> None:
        await asyncio.sleep(0)  # the loop may start its tasks eagerly
        self._link.forming.pop(name, None)
        await self._link.call(lambda store: self._write(store, items)).aio()
