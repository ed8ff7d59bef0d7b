"""Where a worker's handlers run: on its threads, or on the event loop."""

import inspect
import threading
from collections.abc import Callable
from contextvars import Context as Variables
from typing import Any, Protocol

from ...messages import Batch, Work
from ...stores.contract.tuples import new_tuple
from ..actor import Context
from ..client.backlog import batches
from ..runtime.execution.coroutines import Done, Running
from ..runtime.execution.results import work_left_in
from ..runtime.time.histogram import Histogram
from ..runtime.waiting.waits import Steps
from .leased_batch import LeasedBatch
from .misfits import refusal
from .quick_runs import QuickRun, QuickRuns, Started
from .running_keys import QueueKey, RunningKeys

Handler = Callable[[Batch], Any]


class Dispatcher(Protocol):
    """What an executor tells, and where it gets more to do. Any thread may call it."""

    quick_runs: QuickRuns
    lateness: Histogram
    handler_time: Histogram

    def began(self, leased: LeasedBatch) -> None: ...

    def ended(self, leased: LeasedBatch, error: BaseException | None) -> LeasedBatch | None:
        """Returns the next to run in its place. With None, that place is free."""
        ...

    def after_quick_run(self) -> QuickRun | LeasedBatch | None:
        """Likewise."""
        ...

    def poke(self) -> None: ...


class Executor(Protocol):
    def start(self, leased: LeasedBatch) -> None:
        """Run its handler, and then those that `Dispatcher.ended` gives, and do not wait."""

    def add_place(self) -> None:
        """A handler that hangs has given up its own."""


def executor_for(
    context: Context, handler: Handler, concurrency: int, dispatcher: Dispatcher
) -> Executor:
    if inspect.iscoroutinefunction(handler):
        return OnTheLoop(context, handler, dispatcher)
    return OnThreads(context, handler, dispatcher, concurrency)


class OnTheLoop:
    def __init__(
        self, context: Context, handler: Handler, dispatcher: Dispatcher, of: Executor | None = None
    ) -> None:
        """As a part `of` another executor, it has that one start what follows."""
        self._start_next = (of or self).start
        self._context = context
        self._handler = handler
        self._dispatcher = dispatcher

    def start(self, leased: LeasedBatch) -> None:
        def done(_: object, error: BaseException | None) -> None:
            if following := self._dispatcher.ended(leased, error):
                self._start_next(following)

        # A task inherits its maker's variables.
        Variables().run(_run_async, self._context, leased, self._run(leased), done)

    def add_place(self) -> None:
        """The loop has room for any number."""

    async def _run(self, leased: LeasedBatch) -> None:
        if not leased.batch.tasks:  # it can't be decoded
            return
        if refused := refusal(self._context, leased.batch):
            raise refused
        self._dispatcher.began(leased)
        if middleware := self._context.middleware:
            await middleware.awaiting(_work_of(leased), lambda: self._call(leased))
        else:
            await self._call(leased)

    async def _call(self, leased: LeasedBatch) -> None:
        if rest := work_left_in(await self._handler(leased.batch), futures=True):
            await rest


class OnThreads:
    def __init__(
        self, context: Context, handler: Handler, dispatcher: Dispatcher, concurrency: int
    ) -> None:
        self._context = context
        self._handler = handler
        self._dispatcher = dispatcher
        self._pool = context.pool(concurrency)
        self._running_keys = context.shared(RunningKeys)

    def start(self, leased: LeasedBatch | QuickRun) -> None:
        self._pool.submit(_Job(self, leased))

    def add_place(self) -> None:
        self._pool.grow()

    def run(self, leased: LeasedBatch) -> LeasedBatch | None:
        """Returns the next to run on this thread."""
        error: BaseException | None = refusal(self._context, leased.batch)
        if leased.batch.tasks and not error:  # without tasks, it can't be decoded
            self._dispatcher.began(leased)
            try:
                if middleware := self._context.middleware:
                    middleware.run(_work_of(leased), lambda: self._call(leased))
                else:
                    self._call(leased)
            except BaseException as raised:
                error = raised
        self._running_keys.wait_until_unlocked()
        return self._dispatcher.ended(leased, error)

    def run_quickly(self, run: QuickRun, thread: str) -> QuickRun | LeasedBatch | None:
        """Likewise. This loop is most of what a drain costs."""
        dispatcher, handler, clock = self._dispatcher, self._handler, self._context.clock
        quick_runs, terms, last_attempts = (
            dispatcher.quick_runs,
            run.terms,
            self._running_keys.last_attempts,
        )
        waiting, running, options = run.waiting, run.running, terms.options
        now, add_lateness, add_time = (
            clock.monotonic_ns,
            dispatcher.lateness.add,
            dispatcher.handler_time.add,
        )
        began, to_unix = now(), clock.time_ns() - now()
        while began < terms.start_by and not last_attempts:
            try:
                key, claim = each = waiting.popleft()
            except IndexError:
                break
            try:
                batch = batches.decode_single(options, claim)
            except BaseException:  # it must not go missing from its run
                waiting.appendleft(each)
                raise
            running[key] = new_tuple(Started, (claim, batch, began, thread))
            if not batch.tasks:  # it can't be decoded
                return dispatcher.ended(self._take_out(run, key), None)
            if not batch._claim.options.is_quick:  # pyright: ignore[reportPrivateUsage]
                return self._take_out(run, key)
            if claim.attempt == 1:
                add_lateness(max(began + to_unix - batch.tasks[0].due_at_unix_us * 1000, 0))
            try:
                result = Variables().run(handler, batch)
                if result is not None and (rest := work_left_in(result, futures=True)):
                    _run_async(self._context, self._take_out(run, key), rest, None).wait()
            except BaseException as error:
                return dispatcher.ended(self._take_out(run, key), error)
            if not (batches.is_untouched(batch) and running.pop(key, None)):
                return dispatcher.ended(self._take_out(run, key), None)
            run.done.append(each)
            add_time((ended := now()) - began)
            began = ended
            if not quick_runs.has_news:
                quick_runs.has_news = True
                dispatcher.poke()
        return dispatcher.after_quick_run()

    def _take_out(self, run: QuickRun, key: QueueKey) -> LeasedBatch:
        with self._running_keys.lock:
            leased = self._dispatcher.quick_runs.take_out(run, key)
        assert leased is not None
        self._dispatcher.poke()
        return leased

    def _call(self, leased: LeasedBatch) -> None:
        # As from a lambda or a decorator around an async def.
        result = self._handler(leased.batch)
        if result is not None and (rest := work_left_in(result, futures=True)):
            _run_async(self._context, leased, rest, None).wait()


class OnBoth(OnThreads):
    """For a handler that returns an awaitable for the batches whose options say `is_async`."""

    def __init__(
        self, context: Context, handler: Handler, dispatcher: Dispatcher, concurrency: int
    ) -> None:
        super().__init__(context, handler, dispatcher, concurrency)
        self._on_the_loop = OnTheLoop(context, handler, dispatcher, self)

    def start(self, leased: LeasedBatch | QuickRun) -> None:
        if isinstance(leased, LeasedBatch) and leased.held.options.is_async:
            self._on_the_loop.start(leased)
        else:
            super().start(leased)

    def run(self, leased: LeasedBatch) -> LeasedBatch | None:
        if leased.held.options.is_async:
            return self._on_the_loop.start(leased)
        return super().run(leased)


class _Job:
    """Keeps a thread of the pool for as long as batches wait."""

    def __init__(self, executor: OnThreads, first: LeasedBatch | QuickRun) -> None:
        self._executor = executor
        self._work: LeasedBatch | QuickRun | None = first
        self._thread = ""

    def __str__(self) -> str:
        """A stop has ended all runs by the time that it asks."""
        if not isinstance(work := self._work, QuickRun):
            return str(work)
        its = (leased for leased in list(work.left.values()) if leased.thread == self._thread)
        return str(next(its, "a handler"))

    def __call__(self) -> None:
        self._thread = threading.current_thread().name
        while work := self._work:
            if isinstance(work, QuickRun):
                self._work = self._executor.run_quickly(work, self._thread)
            else:
                work.thread = self._thread
                self._work = Variables().run(self._executor.run, work)


def _run_async(
    context: Context, leased: LeasedBatch, coroutine: Steps[Any], done: Done | None
) -> Running:
    running = leased.coroutine = context.run_async(leased, coroutine, done)
    if leased.called_off:
        running.cancel()
    return running


def _work_of(leased: LeasedBatch) -> Work:
    return Work("batch", leased.batch.queue, leased.batch)
