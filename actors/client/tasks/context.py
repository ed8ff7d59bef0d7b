"""What a running function task may know and do."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from ....messages import TaskFailed
from ....messages.checks import Duration
from ....messages.locks import new_lock
from ...runtime.waiting.twins import HasTwins, twin
from ..calls.call import Call
from ..calls.line import TaskFacts, TaskLine
from ..calls.options import TaskOptions
from ..workflows.journal import Way
from . import gathering, steps
from .run import BRANCH, Run

P = ParamSpec("P")
R = TypeVar("R")
Later = Coroutine[Any, Any, R]


class _Step(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def __call__(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def aio(  # type: ignore[overload-overlap]
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[R]: ...
    @overload
    def aio(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[R]: ...


class _Gather(Protocol):
    @overload
    def __call__(
        self, name: str, calls: Iterable[Call[R]], *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    def __call__(
        self, name: str, calls: Iterable[Call[R]], *, return_exceptions: bool
    ) -> list[R | TaskFailed]: ...
    @overload
    def aio(
        self, name: str, calls: Iterable[Call[R]], *, return_exceptions: Literal[False] = False
    ) -> Later[list[R]]: ...
    @overload
    def aio(
        self, name: str, calls: Iterable[Call[R]], *, return_exceptions: bool
    ) -> Later[list[R | TaskFailed]]: ...


class TaskContext(HasTwins):
    """The type of a task's first parameter, which the worker fills in and `bind` leaves out.

    A task that calls `step`, `sleep`, `receive` or `gather` is a workflow. After a crash, a deploy
    or a wait its function runs again from the top, and each of those calls that has ended gives its
    stored outcome at once. They are found by their names, and a repeated name by its count.

    Attributes:
        id: The `id` of its `TaskRef`. It is the same over all attempts.
        attempt: Counted from 1, and anew after each wait.
        key: As it was enqueued, or None.
        tenant: As it was enqueued.
        headers: As it was enqueued, with those of the middleware.
        last_progress: What this or an earlier attempt last gave to `progress`, or None.
    """

    def __init__(self, facts: TaskFacts, line: TaskLine, options: TaskOptions) -> None:
        self.id, self.attempt, self.key, self.tenant, self.headers, self.last_progress = facts
        self._line = line
        self._options = options
        self._root: asyncio.Task[Any] | None = None  # of an async function
        self._run: Run | None = None
        self._lock = new_lock()

    @property
    def stopping(self) -> bool:
        """Whether the node is shutting down. Then note the progress, and raise `RetryAfter(0)`."""
        return self._line.is_stopping()

    @property
    def lost(self) -> bool:
        """Whether it was cancelled, its time is up, or its lease is gone. Return then.

        A task that has seen this true doesn't count as done.
        """
        return self._line.is_lost()

    def progress(self, value: Any) -> None:
        """Note how far it is, as any JSON `value` of up to 64 KiB. It is stored within a second."""
        self._line.note_progress(value)
        self.last_progress = value

    if TYPE_CHECKING:  # a twin can't be generic by itself
        step: _Step
        gather: _Gather
    else:

        @twin
        async def step(self, name: str, function: Callable[..., R], /, *args, **kwargs) -> R:
            """Call `function` with `args` and `kwargs`, and store its result under that `name`.

            The result travels by the function's annotation, and may have 1 MiB. A step that raises
            is retried with the task's `attempts`, `backoff` and `retry_on`.

            Raises:
                StepFailed: Its attempts are spent, it has raised `GiveUp`, or its result can't be
                    stored. Each later run gets that again.
            """
            rules = steps.Rules(self.id, self._options)
            return await self._make(Way.STEP, name, steps.run_step, rules, function, args, kwargs)

        @twin
        async def gather(
            self, name: str, calls: Iterable[Call[R]], *, return_exceptions: bool = False
        ) -> list[R]:
            """Start each of the `calls` once, as a task, and give their results in order.

            They have this task's tenant and headers. The gather is found by its `name`.

            Raises:
                TaskFailed: All have ended, and one is dead or cancelled. With `return_exceptions`,
                    that error stands in the place of its result.
            """
            gather = functools.partial(gathering.gather, return_exceptions=return_exceptions)
            return await self._make(Way.GATHER, name, gather, self.id, calls)

    @twin
    async def sleep(self, name: str, duration: Duration | datetime, /) -> None:
        """Wait, under that `name`, for a `duration` or until an aware instant."""
        await self._make(Way.SLEEP, name, steps.sleep, duration)

    @twin
    async def receive(self, name: str, /, *, timeout: Duration | None = None) -> Any:
        """Wait for the next signal of that `name`, and give its value. See `TaskRef.send`.

        Raises:
            TimeoutError: None was sent within `timeout`. Each later run gets that again.
        """
        return await self._make(Way.RECEIVE, name, steps.receive, timeout)

    async def _make(self, way: Way, name: str, call: Callable[..., Later[R]], *args: Any) -> R:
        run, branch = self._run or self._new_run(), await BRANCH
        slot = run.begin(way, name, branch)
        try:
            return await call(run, slot, *args)
        finally:
            run.rest(branch)

    def _new_run(self) -> Run:
        with self._lock:
            self._run = self._run or Run(self._line, self._root)
            return self._run
