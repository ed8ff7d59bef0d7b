"""The stable handle on an actor."""

import functools
import inspect
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar, overload

from ....messages import (
    AskTimeout,
    Deadlock,
    Forked,
    GetStats,
    Pause,
    Question,
    RemoteCall,
    Resume,
    SetInterval,
    Shutdown,
    checks,
)
from ..waiting.deadlocks import hand_to, is_down
from ..waiting.twins import HasTwins, Twin, steps_of, twin, typed_as
from ..waiting.waits import NewReply, Reply, run_blocking
from .actor import BaseActor, MethodCall
from .cell import Cell

TIMEOUT = 30.0
GRACE = 0.25  # after a deadline, for an actor that is only saying what it left undone
_CONTROL = frozenset({Pause, Resume, SetInterval, GetStats, Shutdown})


R = TypeVar("R")
Patience = checks.Duration | None


class _Ask(Protocol):
    @overload
    def __call__(self, message: Question[R], *, timeout: Patience = ...) -> R: ...
    @overload
    def __call__(self, message: object, *, timeout: Patience = ...) -> Any: ...
    @overload
    def aio(self, message: Question[R], *, timeout: Patience = ...) -> Coroutine[Any, Any, R]: ...
    @overload
    def aio(self, message: object, *, timeout: Patience = ...) -> Coroutine[Any, Any, Any]: ...


class ActorRef(HasTwins):
    """Reaches an actor from any thread or loop, over all of its restarts. `spawn` returns one."""

    def __init__(self, cell: Cell) -> None:
        self.name = cell.name
        self._cell = cell
        self._registry = cell.registry
        self._scheduler = cell.services.scheduler
        offer, tell = cell.mailbox.offer, self.tell

        @functools.wraps(tell, updated=())
        def quick_tell(message: object, *, timeout: checks.Duration | None = TIMEOUT) -> None:
            # The usual case, with no coroutine made for it.
            if timeout is not TIMEOUT or type(message) in _CONTROL or not offer((message, None)):
                tell(message, timeout=timeout)

        quick_tell.__dict__["aio"] = tell.aio
        vars(self)["tell"] = quick_tell

    def __repr__(self) -> str:
        return f"<ActorRef {self.name!r}, {self._cell.state}>"

    @twin
    async def tell(self, message: object, *, timeout: checks.Duration | None = TIMEOUT) -> None:
        """Send a `message` without waiting for an answer.

        Raises:
            MailboxFull: The mailbox rejects it, or has stayed full for `timeout`.
            ActorStopped: The actor has ended.
        """
        await self._send(message, None, checks.timeout(timeout))

    @typed_as[_Ask]()
    @twin
    async def ask(self, message: object, *, timeout: checks.Duration | None = TIMEOUT) -> Any:
        """Send a `message`, and return the handler's result or raise its exception.

        Raises:
            AskTimeout: No answer came within `timeout`. The message may still be handled.
            MailboxFull: The mailbox rejects or drops it, or has stayed full for `timeout`.
            ActorStopped: The actor has ended, or ends before it is handled.
            Deadlock: The caller itself is in the way of an answer.
        """
        patience = TIMEOUT if timeout is TIMEOUT else checks.timeout(timeout)
        now = self._scheduler.monotonic
        began = now()
        reply = await NewReply()
        try:
            if type(message) not in (GetStats, SetInterval):
                self._check(reply, message)
            await self._send(message, reply, patience)
            left = None if patience is None else began + patience - now()
            if not await self._scheduler.answered(reply, left):
                raise AskTimeout(
                    f"actor {self.name!r} did not answer {type(message).__name__} in {patience} s"
                )
        except BaseException as error:
            reply.fail(error)  # so that others can tell that nobody waits any more
            raise
        return reply.result()

    def proxy(self, *, timeout: checks.Duration | None = TIMEOUT) -> Any:
        """An object that has the actor's own public methods, each with an `aio`.

        To call one is an `ask` with this `timeout`: the method runs in the actor's turn.
        """
        checks.timeout(timeout)
        return _Proxy(self, type(self._cell.instances.current), timeout)

    def _check(self, reply: Reply, message: object) -> None:
        """Refuse a wait that can't end."""
        cell, ending = self._cell, type(message) is Shutdown
        services = cell.services
        if reply.blocks and services.coroutines.is_blocked_by(reply) and _needs_loop(cell, message):
            raise Deadlock(f"this call blocks the loop that {self.name!r} needs: await its .aio")
        if ending and cell.owns(self._scheduler.thread_id()):
            raise Deadlock(f"{self.name!r} can't stop while its handler waits for that: use tell")
        asker = self._registry.calling_cell() or services.in_turn.get(reply.asker)
        hand_to(cell, reply, asker)
        if asker in cell.down_with:
            raise is_down(cell)

    async def _send(self, message: object, reply: Reply | None, timeout: float | None) -> None:
        if self._registry.inherited:
            raise Forked(f"actor {self.name!r} runs in the parent process: spawn one in this too")
        if type(message) in _CONTROL:
            self._control(message, reply)
            return
        box, letter = self._cell.mailbox, (message, reply)
        if box.offer(letter) or (admitted := box.put(letter)) is None:
            return
        try:
            if not admitted.done:
                # Nobody would make room while its own handler, or the loop that it needs, waits.
                cell, coroutines = self._cell, self._cell.services.coroutines
                stuck = self._registry.calling_cell() is cell or (
                    cell.is_async and coroutines.is_blocked_by(await NewReply())
                )
                await self._scheduler.answered(admitted, 0 if stuck else timeout)
        finally:
            withdrawn = box.withdraw(letter, admitted)
        if withdrawn:
            raise box.full()
        await self._scheduler.answered(admitted)
        admitted.result()

    def _control(self, message: object, reply: Reply | None) -> None:
        cell, result = self._cell, None
        if isinstance(message, Shutdown):
            shut_down(cell, message.timeout)
            if reply:
                cell.ended.watch(lambda: reply.answer(cell.ended.result()))
            return
        if isinstance(message, GetStats):
            result = cell.stats()
        elif cell.ended.done:
            cell.dead_letter((message, reply), cell.mailbox.stopped())
            raise cell.mailbox.stopped()
        elif isinstance(message, SetInterval):
            cell.ticks.change(interval=message.interval)
        else:
            cell.pause(isinstance(message, Pause), reply)
            return
        if reply:
            reply.answer(result)


class _Proxy:
    def __init__(self, ref: ActorRef, kind: type, timeout: checks.Duration | None) -> None:
        self._ref = ref
        self._kind = kind
        self._timeout = timeout

    def __repr__(self) -> str:
        return f"<proxy of {self._ref!r}>"

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._kind) if self._offers(name)]

    def __getattr__(self, name: str) -> Twin[..., Any]:
        if name.startswith("_"):
            raise AttributeError(f"a proxy reaches only public methods, and not {name!r}")
        if not self._offers(name):
            raise AttributeError(f"{self._kind.__name__} has no method {name!r} of its own")

        async def call(ref: ActorRef, /, *args: Any, **kwargs: Any) -> Any:
            message = MethodCall(name, args, kwargs)
            return await steps_of(ActorRef, "ask")(ref, message, timeout=self._timeout)

        method = self.__dict__[name] = twin(call).__get__(self._ref)
        return method

    def _offers(self, name: str) -> bool:
        is_ours = name.startswith("_") or hasattr(BaseActor, name)
        return not is_ours and inspect.isroutine(getattr(self._kind, name, None))


def _needs_loop(cell: Cell, message: object) -> bool:
    actor = cell.instances.current
    if isinstance(message, MethodCall | RemoteCall):
        return inspect.iscoroutinefunction(getattr(type(actor), message.name, None))
    return cell.is_async or (
        type(message) is Shutdown and inspect.iscoroutinefunction(actor.on_stop)
    )


def cell_of(ref: ActorRef) -> Cell:
    return checks.instance("ref", ref, ActorRef)._cell  # pyright: ignore[reportPrivateUsage]


def shut_down(cell: Cell, timeout: float) -> None:
    """Begin a shutdown, with a watchdog on real time in case a handler never returns."""
    if cell.ended.done:
        return
    scheduler, called_off = cell.services.scheduler, Reply()

    def watch() -> None:
        if not scheduler.answered(called_off, timeout + GRACE).block():
            cell.abandon()

    def call_off() -> None:
        called_off.answer()
        if watchdog.ident != scheduler.thread_id():
            watchdog.join()

    watchdog = scheduler.new_thread("deadline", watch)
    try:
        watchdog.start()
    except RuntimeError as error:
        again = functools.partial(shut_down, cell, timeout)
        cell.services.shortages.retry_soon(again, f"the deadline of {cell.name}'s shutdown", error)
    else:
        cell.ended.watch(call_off)
    cell.shut_down(scheduler.monotonic() + timeout)


def deliver(ref: ActorRef, message: object, reply: Reply) -> None:
    """Ask without waiting, for room or for the answer."""
    run_blocking(ref._send(message, reply, 0))  # pyright: ignore[reportPrivateUsage]
