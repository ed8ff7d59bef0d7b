"""`@task`, and the calls that are bound from what it gives."""

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeGuard,
    TypeVar,
    Unpack,
    overload,
)

import attrs

from ....messages import InvalidType, InvalidValue
from ....stores.contract import text
from ..calls.call import Call
from ..calls.options import DefinitionOptions, Order, TaskOptions
from .context import TaskContext
from .signatures import Signature

P = ParamSpec("P")  # of `bind`
Q = ParamSpec("Q")  # of the function itself
R = TypeVar("R")
Returned = TypeVar("Returned")


class TaskFunction(Generic[Q, Returned, P, R]):
    """What `task` makes of a function. To call it just calls that function.

    Attributes:
        name: Under which its tasks are stored.
        queue: To which they go.
    """

    def __init__(self, function: Callable[Q, Returned], options: TaskOptions) -> None:
        functools.update_wrapper(self, function)
        self.name, self.queue = options.name, options.queue
        self._function = function
        self._options = options
        self._keep = options.keep_us

    def __call__(self, *args: Q.args, **kwargs: Q.kwargs) -> Returned:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<task {self.name}>"

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """A `Call` with these `args` and `kwargs`, which are copied as they are now.

        Raises:
            InvalidType: They don't fit the function's parameters.
            InvalidValue: One would not come back equal by its annotation, or all are over 1 MiB.
        """
        payload = self._signature.encode(args, kwargs)
        if payload:
            payload = text.load(text.dump_named(f"the call of {self.name}", payload))
        return Call(Order(self.name, self.queue, self._keep, payload), self._signature.result)

    @functools.cached_property
    def _signature(self) -> Signature:
        """At first use, when the names in its annotations are all defined."""
        return Signature(self._function, self.name)


AnyTaskFunction = TaskFunction[..., Any, ..., Any]
Awaited = Coroutine[Any, Any, R]
WithContext = Callable[Concatenate[TaskContext, P], R]


class _Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: WithContext[P, Awaited[R]], /
    ) -> TaskFunction[Concatenate[TaskContext, P], Awaited[R], P, R]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: WithContext[P, R], /
    ) -> TaskFunction[Concatenate[TaskContext, P], R, P, R]: ...
    @overload
    def __call__(
        self, function: Callable[P, Awaited[R]], /
    ) -> TaskFunction[P, Awaited[R], P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> TaskFunction[P, R, P, R]: ...


@overload
def task(
    function: WithContext[P, Awaited[R]], /
) -> TaskFunction[Concatenate[TaskContext, P], Awaited[R], P, R]: ...
@overload
def task(function: WithContext[P, R], /) -> TaskFunction[Concatenate[TaskContext, P], R, P, R]: ...
@overload
def task(function: Callable[P, Awaited[R]], /) -> TaskFunction[P, Awaited[R], P, R]: ...
@overload
def task(function: Callable[P, R], /) -> TaskFunction[P, R, P, R]: ...
@overload
def task(**options: Unpack[DefinitionOptions]) -> _Decorator: ...
def task(function: Any = None, /, **options: Unpack[DefinitionOptions]) -> Any:
    """Make a task of a `function`, plain or `async`. Use it bare, or with `options`.

    Keyword Args:
        name: Under which its tasks are stored. By default its module's and its own.
        aliases: Its earlier names, for the tasks that still have those.
        queue: By default "default".
        attempts: How many a task has before it is dead. By default 4.
        backoff: The wait after its first failure, by default 5 s. It doubles, up to an hour.
        retry_on: The exceptions that are retried. By default all. Any other ends the task as dead.
        timeout: An attempt that runs for longer has failed. By default there is none.
        process: Run it in a child process, which is killed at its `timeout` or at a cancel.
        keep: How long it can be looked up once it is done or cancelled. By default an hour.
        cron: Also run it by itself, with no arguments, on this schedule. See `Timers.set`.
        tz: The zone of `cron`.
        every: Or with this period.

    Example:
        @task(queue="emails", attempts=5)
        def send_receipt(order: UUID) -> str: ...

        system.enqueue(send_receipt.bind(order)).result()
    """
    for unknown in options.keys() - attrs.fields_dict(TaskOptions):
        raise InvalidType(f"task has no option {unknown!r}")

    def define(function: Any) -> AnyTaskFunction:
        if not inspect.isfunction(function) or _is_generator(function):
            raise InvalidType(f"task takes a plain or async function, not {function!r}")
        given: dict[str, Any] = {"name": _default_name(function), **options}
        checked = TaskOptions(**given)
        if checked.process:
            check_importable(function)
        return TaskFunction(function, checked)

    return define if function is None else define(function)


def check_importable(function: Callable[..., Any]) -> None:
    if function.__module__ == "__main__" or "<" in function.__qualname__:
        raise InvalidValue(
            f"{function.__qualname__} has process=True, and so a child process must import it: "
            "define it at the top level of a module, and not in __main__"
        )


def is_task(value: object) -> TypeGuard[AnyTaskFunction]:
    """It asks nothing of a lazy object, as `isinstance` would."""
    return issubclass(type(value), TaskFunction)


def _is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _default_name(function: Callable[..., Any]) -> str:
    """A script's functions have the names that they have where it is imported."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        module = (
            main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", module)).stem
        )
    return f"{module}.{function.__qualname__}"
