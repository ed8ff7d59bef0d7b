"""Where coroutine handlers run: on the host's loop, or else on one of our own."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from ....messages import ActorStopped, InvalidValue, checks
from ....messages.locks import new_lock
from ..time.clock import Activity
from ..waiting.waits import Answered, Reply, Steps, running_loop
from .shortages import Shortages

Done = Callable[[Any, BaseException | None], object]


class Running:
    """A coroutine that was handed to the loop."""

    __slots__ = ("cancelled", "counts", "ended", "error", "loop", "name", "result", "task")

    def __init__(self, name: object) -> None:
        self.name = name
        self.loop: asyncio.AbstractEventLoop | None = None
        self.task: asyncio.Task[None] | None = None
        self.cancelled = False
        self.counts = True  # as work that a `ManualClock` waits for
        self.ended = Reply()
        self.result: Any = None
        self.error: BaseException | None = None

    def cancel(self) -> None:
        if self.loop is None:  # it waits for one
            self.cancelled = not self.ended.done
        if self.loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and its tasks with it
                self.loop.call_soon_threadsafe(self._cancel)

    def wait(self) -> Any:
        """Block until it has ended, and return its result or raise its exception."""
        Answered(self.ended).block()
        if self.error is not None:
            raise self.error
        return self.result

    def _cancel(self) -> None:
        self.cancelled = not self.ended.done
        if self.task:
            self.task.cancel()


class Coroutines:
    def __init__(self, activity: Activity | None, shortages: Shortages) -> None:
        self._shortages = shortages
        self.loop: asyncio.AbstractEventLoop | None = None
        self.used = False
        self._activity = activity
        self._running: set[Running] = set()
        self._tasks: dict[object, object] = {}  # with their names; a loop holds them only weakly
        self._thread: threading.Thread | None = None
        self._finish = Reply()
        self._lock = new_lock()

    def adopt(self, host: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            if self.loop not in (None, host):
                raise InvalidValue(
                    "coroutine handlers already run on another loop: enter `async with` first"
                )
            self.loop = host

    def start(self, name: object, coroutine: Steps[Any], done: Done | None = None) -> Running:
        """Run `coroutine`, and then `done(result, error)` on the loop."""
        running = Running(name)
        self._running.add(running)
        if self._activity:
            self._activity.begin()
        self._launch(running, coroutine, done)
        return running

    def _launch(self, running: Running, coroutine: Steps[Any], done: Done | None) -> None:
        try:
            running.loop = self._open()
            if running.loop is not running_loop() or checks.threads_are_greenlets():
                running.loop.call_soon_threadsafe(self._create_task, running, coroutine, done)
            elif running.loop.get_task_factory():  # an eager one would run it on this stack
                running.loop.call_soon(self._create_task, running, coroutine, done)
            else:
                self._create_task(running, coroutine, done)
        except OSError as error:
            again = functools.partial(self._launch, running, coroutine, done)
            self._shortages.retry_soon(again, "the loop for coroutine handlers", error)
        except RuntimeError as error:
            coroutine.close()
            running.error = ActorStopped(f"{running.name} can't run: {error}")
            self._end(running, done)

    def let_clock_go_on(self, running: Running, after: float) -> None:
        """For a coroutine that may never end: a `ManualClock` waits only so long for it."""
        if self._activity and (loop := running.loop):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(loop.call_later, after, self._stop_counting, running)

    def is_blocked_by(self, caller: Reply) -> bool:
        """Under gevent, a loop that runs on one of its threads seems to run on all."""
        on_its_thread = self._thread is None or self._thread.ident == caller.asker
        return caller.blocks is not None and caller.blocks is self.loop and on_its_thread

    def calling_handler(self) -> object:
        """If the calling code is a coroutine handler, its name."""
        if self._tasks and running_loop() is self.loop:
            return self._tasks.get(asyncio.current_task())
        return None

    def settle(self, deadline: float) -> list[str]:
        """Wait for the handlers until `deadline`. Cancels the rest, and returns their names."""
        for running in list(self._running):
            Answered(running.ended, deadline - time.monotonic()).block()
        late = list(self._running)
        for running in late:
            running.cancel()
        return [f"{running.name} (cancelled)" for running in late]

    def close(self) -> list[str]:
        with self._lock:
            self._finish.answer()
        self._shortages.retry()  # which ends those that still wait for a loop
        if self._thread:
            self._thread.join(0.5)
            if self._thread.is_alive():
                return [f"a coroutine (thread {self._thread.name})"]
        return []

    def _open(self) -> asyncio.AbstractEventLoop:
        """Raises `OSError` for want of a descriptor or a thread, and `RuntimeError` for good."""
        with self._lock:
            if self._finish.done:
                raise RuntimeError("the system has stopped")
            if self.loop is None:
                if running_loop() and checks.threads_are_greenlets():
                    raise RuntimeError(
                        "under gevent only one event loop can run: use plain handlers"
                    )
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                thread = threading.Thread(
                    target=self._serve, args=(runner,), name="tickwright-loop", daemon=True
                )
                loop = runner.get_loop()
                try:
                    thread.start()
                except RuntimeError as error:
                    loop.close()
                    raise OSError(error) from error
                self.loop, self._thread = loop, thread
            self.used = True
            return self.loop

    def _serve(self, runner: asyncio.Runner) -> None:
        with runner:
            runner.run(Answered(self._finish).aio())

    def _create_task(self, running: Running, coroutine: Steps[Any], done: Done | None) -> None:
        task = asyncio.create_task(self._guard(running, coroutine, done))
        self._tasks[task] = running.name
        task.add_done_callback(self._tasks.pop)

    async def _guard(self, running: Running, coroutine: Steps[Any], done: Done | None) -> None:
        running.task = asyncio.current_task()
        try:
            if running.cancelled:
                coroutine.close()
                raise asyncio.CancelledError
            running.result = await coroutine
        except BaseException as error:  # SystemExit in a task would end the host's loop
            running.error = error
        self._end(running, done)

    def _end(self, running: Running, done: Done | None) -> None:
        try:
            if done:
                done(running.result, running.error)
        finally:
            self._running.discard(running)
            running.ended.answer()
            self._stop_counting(running)

    def _stop_counting(self, running: Running) -> None:
        if self._activity and running.counts:
            running.counts = False
            self._activity.end()
