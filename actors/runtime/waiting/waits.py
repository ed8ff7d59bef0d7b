"""What a call can wait for. Each `Wait` can block its thread, or be awaited: see `twins`."""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from ....messages import HandlerExited

T = TypeVar("T")
Steps = Coroutine[Any, Any, T]


class Wait(ABC, Generic[T]):
    __slots__ = ()

    @abstractmethod
    def block(self) -> T: ...

    @abstractmethod
    async def aio(self) -> T: ...

    def __await__(self) -> Generator["Wait[T]", T, T]:
        return (yield self)


def run_blocking(steps: Steps[T]) -> T:
    try:
        wait = steps.send(None)
        while True:
            try:
                value = wait.block()
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(value)
    except StopIteration as end:
        return end.value


async def run_awaiting(steps: Steps[T]) -> T:
    try:
        wait = steps.send(None)
        while True:
            try:
                value = await wait.aio()
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(value)
    except StopIteration as end:
        return end.value


class Reply:
    """The answer to one `ask`. Any thread may give it, and the first to do so wins."""

    __slots__ = ("_outcomes", "_watchers", "asker", "blocks", "owed_by", "owed_to")

    def __init__(
        self, asker: object = None, blocks: asyncio.AbstractEventLoop | None = None
    ) -> None:
        self.asker = asker  # the thread id or task that waits
        self.blocks = blocks  # the event loop that stands still meanwhile
        self.owed_to: Any = None  # the actor or spot that waits, for `deadlocks`
        self.owed_by: Any = None  # and the one that must answer
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._watchers: list[Callable[[], object]] = []

    def answer(self, value: object = None) -> None:
        """Have the asker's call return `value`."""
        self._outcomes.append((value, None))
        self._notify()

    def fail(self, error: BaseException) -> None:
        """Have the asker's call raise `error`."""
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            cause, error = error, HandlerExited(f"the handler raised {error!r}")
            error.__cause__ = cause
        self._outcomes.append((None, error))
        self._notify()

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def error(self) -> BaseException | None:
        _, error = self._outcomes[0]
        return error

    def result(self) -> Any:
        value, error = self._outcomes[0]
        if error is not None:
            raise error
        return value

    def watch(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on the thread that answers, or now if that has happened."""
        self._watchers.append(callback)
        if self._outcomes:
            self._notify()

    def _notify(self) -> None:
        while self._watchers:
            try:
                callback = self._watchers.pop()
            except IndexError:  # the other of `watch` and `answer` took it
                return
            callback()


class NewReply(Wait[Reply]):
    """A `Reply` that knows who will wait for it, so that a deadlock can be seen."""

    __slots__ = ()

    def block(self) -> Reply:
        return Reply(threading.get_ident(), running_loop())

    async def aio(self) -> Reply:
        return Reply(asyncio.current_task())


class Answered(Wait[bool]):
    """Whether `reply` is answered within `timeout` seconds of real time."""

    __slots__ = ("_reply", "_timeout")

    def __init__(self, reply: Reply, timeout: float | None = None) -> None:
        self._reply = reply
        self._timeout = timeout

    def block(self) -> bool:
        gate = threading.Lock()
        gate.acquire()
        self._reply.watch(gate.release)
        return gate.acquire(timeout=-1 if self._timeout is None else max(self._timeout, 0))

    async def aio(self) -> bool:
        if self._reply.done:
            return True
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(woken.set)

        self._reply.watch(wake)
        alarm = None if self._timeout is None else loop.call_later(self._timeout, woken.set)
        try:
            await woken.wait()
        finally:
            if alarm:
                alarm.cancel()
        return self._reply.done


class Blocking(Wait[T]):
    """A rare, long call. An awaiting caller runs it on a thread that ends with it."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function

    def block(self) -> T:
        return self._function()

    async def aio(self) -> T:
        reply = Reply()

        def run() -> None:
            try:
                reply.answer(self._function())
            except BaseException as error:
                reply.fail(error)

        thread = threading.Thread(target=run, name="tickwright-call", daemon=True)
        thread.start()
        await Answered(reply).aio()
        thread.join()
        return reply.result()


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()  # pyright: ignore[reportPrivateUsage]
