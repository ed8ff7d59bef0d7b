"""Store calls that run on a thread while coroutines await them, and what cancelling does to them.

A cancelled call takes effect before the next one, or never. If it hasn't started, it is dropped. If
it has, it joins the `CancelledWrites`, and the calls made from then on wait for it to end.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ....messages import StoreError, StoreUnavailable
from ...runtime.waiting.waits import Answered, Reply


class CancelledWrites:
    """The writes that are still running, though those who awaited them were cancelled."""

    def __init__(self) -> None:
        self.ends: set[Reply] = set()

    def add(self, ended: Reply) -> None:
        self.ends.add(ended)
        ended.watch(lambda: self.ends.discard(ended))

    def snapshot(self) -> tuple[Reply, ...]:
        return tuple(self.ends)

    @staticmethod
    def wait_for(snapshot: tuple[Reply, ...]) -> None:
        """This needs no timeout, as each of them has the store's."""
        for ended in snapshot:
            Answered(ended).block()


class _Waiter(asyncio.Future[Any]):
    """`Task.cancel` calls this `cancel` at once. The task itself hears of it only on a later turn
    of the loop, when the next call may be on its way already.
    """

    on_cancel: Callable[[], None]

    def cancel(self, msg: Any | None = None) -> bool:
        if cancelled := super().cancel(msg):
            self.on_cancel()
        return cancelled


class AwaitedCall:
    """One store call, made for all the coroutines of one loop that have joined it.

    `work` is given the items of those who are still waiting. Without `cancelled_writes` it only
    reads. It runs once the call `after`, which must be sent first, has ended.
    """

    def __init__(
        self,
        work: Callable[[list[Any]], object],
        cancelled_writes: CancelledWrites | None,
        after: "AwaitedCall | None" = None,
    ) -> None:
        self._work = work
        self._cancelled_writes = cancelled_writes
        self._loop = asyncio.get_running_loop()
        self._items: dict[_Waiter, Any] = {}
        self._ahead: tuple[Reply, ...] = (after._ended,) if after else ()
        self._taken = threading.Lock()  # by the thread, or by whoever gives up first
        self._ended = Reply()
        self._has_run = False
        self._alarm: asyncio.TimerHandle | None = None

    def __str__(self) -> str:
        return "a call to the store"

    def join(self, item: object = None) -> "asyncio.Future[Any]":
        waiter = _Waiter(loop=self._loop)
        waiter.on_cancel = lambda: self._leave(waiter)
        self._items[waiter] = item
        return waiter

    def send(
        self, submit: Callable[["AwaitedCall"], object], patience: float, store: object
    ) -> None:
        """It fails unless it starts within `patience`: in an outage, each call ahead is slow."""

        def give_up(reason: str) -> None:
            if self._taken.acquire(blocking=False):
                self._ended.fail(StoreUnavailable(f"{store} {reason}"))
                self._tell_waiters(None)

        self._ahead += self._cancelled_writes.snapshot() if self._cancelled_writes else ()
        self._alarm = self._loop.call_later(patience, give_up, f"stayed busy for {patience} s")
        try:
            submit(self)
        except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
            give_up(f"can't be called: {error}")

    def __call__(self) -> None:
        self.run()
        self.report(None)

    def run(self) -> None:
        if not self._taken.acquire(blocking=False):
            return
        try:
            CancelledWrites.wait_for(self._ahead)
            items = list(self._items.values())
            self._ended.answer(self._work(items) if items else None)
        except BaseException as error:
            self._ended.fail(error)
        self._has_run = True

    def report(self, error: StoreError | None) -> None:
        if self._has_run:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._tell_waiters, error)

    def _leave(self, waiter: _Waiter) -> None:
        del self._items[waiter]  # first: a thread that starts after the next line won't see it
        if self._taken.locked() and self._cancelled_writes:
            self._cancelled_writes.add(self._ended)

    def _tell_waiters(self, failed_sync: StoreError | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        error = self._ended.error or failed_sync
        for waiter in self._items:
            waiter.set_result(self._ended.result()) if error is None else waiter.set_exception(
                error
            )
