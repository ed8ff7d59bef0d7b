"""The stable handle on an actor."""

import inspect
import threading
import time
from collections.abc import Coroutine
from typing import Any, Protocol, cast

from ...messages import (
    AskTimeout,
    Deadlock,
    Forked,
    GetStats,
    Pause,
    Resume,
    SetInterval,
    Shutdown,
    checks,
)
from .cell import Cell
from .deadlocks import hand_to, is_down
from .waits import Answered, NewReply, Reply, run_awaiting, run_blocking, twin

TIMEOUT = 30.0
GRACE = 0.25  # after a deadline, for an actor that is only saying what it left undone
_CONTROL = frozenset({Pause, Resume, SetInterval, GetStats, Shutdown})


class Tell(Protocol):
    def __call__(self, message: object, *, timeout: checks.Duration | None = TIMEOUT) -> None: ...

    def aio(
        self, message: object, *, timeout: checks.Duration | None = TIMEOUT
    ) -> Coroutine[Any, Any, None]: ...


class ActorRef:
    """Reaches an actor from any thread or loop, over all of its restarts."""

    def __init__(self, cell: Cell) -> None:
        self.name = cell.name
        self._cell = cell
        offer, send = cell.mailbox.offer, self._send

        def tell(message: object, *, timeout: checks.Duration | None = TIMEOUT) -> None:
            """Send without waiting for an answer.

            Raises `MailboxFull` if the mailbox rejects it or stays full for `timeout`, and
            `ActorStopped` if the actor has ended.
            """
            # The usual case, with no coroutine made for it.
            if timeout is not TIMEOUT or type(message) in _CONTROL or not offer((message, None)):
                run_blocking(send(message, None, checks.timeout(timeout)))

        async def aio(message: object, *, timeout: checks.Duration | None = TIMEOUT) -> None:
            await run_awaiting(send(message, None, checks.timeout(timeout)))

        tell.__dict__["aio"] = aio
        self.tell = cast("Tell", tell)

    def __repr__(self) -> str:
        return f"<ActorRef {self.name!r}, {self._cell.state}>"

    @twin
    async def ask(self, message: object, *, timeout: checks.Duration | None = TIMEOUT) -> Any:
        """Send, and return the handler's result or raise its exception.

        Raises `AskTimeout`, `MailboxFull` or `ActorStopped` if no answer will come in time, and
        `Deadlock` if the caller itself is in the way of one.
        """
        patience = TIMEOUT if timeout is TIMEOUT else checks.timeout(timeout)
        began = time.monotonic()
        reply = await NewReply()
        try:
            if type(message) not in (GetStats, SetInterval):
                self._check(reply, message)
            await self._send(message, reply, patience)
            left = None if patience is None else began + patience - time.monotonic()
            if not await Answered(reply, left):
                raise AskTimeout(
                    f"actor {self.name!r} did not answer {type(message).__name__} in {patience} s"
                )
        except BaseException as error:
            reply.fail(error)  # so that others can tell that nobody waits any more
            raise
        return reply.result()

    def _check(self, reply: Reply, message: object) -> None:
        """Refuse a wait that can't end."""
        cell, ending = self._cell, type(message) is Shutdown
        services = cell.services
        if (
            reply.blocks
            and services.blocks_handlers(reply)
            and (cell.is_async or (ending and inspect.iscoroutinefunction(cell.actor.on_stop)))
        ):
            raise Deadlock(f"this call blocks the loop that {self.name!r} needs: await its .aio")
        if ending and cell.owns(threading.get_ident()):
            raise Deadlock(f"{self.name!r} can't stop while its handler waits for that: use tell")
        asker = services.calling_cell() or services.in_turn.get(reply.asker)
        hand_to(cell, reply, asker)
        if asker in cell.down_with:
            raise is_down(cell)

    async def _send(self, message: object, reply: Reply | None, timeout: float | None) -> None:
        if self._cell.services.inherited:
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
                stuck = self._cell.services.calling_cell() is self._cell or (
                    self._cell.is_async and self._cell.services.blocks_handlers(await NewReply())
                )
                await Answered(admitted, 0 if stuck else timeout)
        finally:
            withdrawn = box.withdraw(letter, admitted)
        if withdrawn:
            raise box.full()
        await Answered(admitted)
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


def shut_down(cell: Cell, timeout: float) -> None:
    """Begin a shutdown, with a watchdog on real time in case a handler never returns."""
    if not cell.ended.done:
        watchdog = threading.Timer(timeout + GRACE, cell.abandon)
        watchdog.name, watchdog.daemon = "tickwright-deadline", True
        watchdog.start()

        def call_off() -> None:
            watchdog.cancel()
            if watchdog is not threading.current_thread():
                watchdog.join()

        cell.shut_down(time.monotonic() + timeout)
        cell.ended.watch(call_off)


def deliver(ref: ActorRef, message: object, reply: Reply) -> None:
    """Ask without waiting, for room or for the answer."""
    run_blocking(ref._send(message, reply, 0))  # pyright: ignore[reportPrivateUsage]
