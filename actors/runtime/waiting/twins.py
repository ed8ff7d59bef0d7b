"""A call that can wait is written once, as a coroutine over `Wait`s, and driven in either manner.

`ref.ask(m)` runs the coroutine on the caller's thread and blocks at each `Wait`.
`await ref.ask.aio(m)` runs the same coroutine and awaits each `Wait` on the caller's loop.
"""

import functools
import inspect
from collections.abc import Callable, Coroutine
from types import FunctionType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from .waits import Blocking, Steps, run_awaiting, run_blocking

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Twin(Protocol[P, T_co]):
    """A blocking call, with its awaitable twin as `aio`."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...

    def aio(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T_co]: ...


class twin(Generic[S, P, T]):
    """Decorates a method written over `Wait`s. On an instance it is a `Twin`.

    A bound method can't have an `aio` that is bound too, so this is a descriptor. To `help`,
    `inspect` and `unittest.mock` it looks like the plain method that its callers know.
    """

    def __init__(self, steps: Callable[Concatenate[S, P], Steps[T]]) -> None:
        any_steps: Any = steps

        @functools.wraps(steps)
        def call(*args: Any, **kwargs: Any) -> Any:
            return run_blocking(any_steps(*args, **kwargs))

        @functools.wraps(steps)
        async def aio(*args: Any, **kwargs: Any) -> Any:
            return await run_awaiting(any_steps(*args, **kwargs))

        text = inspect.cleandoc(steps.__doc__ or "")
        call.__doc__ = aio.__doc__ = f"{text}\n\nIn a coroutine, await `{steps.__name__}.aio`."
        call.__dict__["aio"] = aio
        self.steps = steps
        self.function: Any = call
        self.__doc__, self.__module__ = call.__doc__, steps.__module__

    @overload
    def __get__(self, owner: None, kind: type[S]) -> Twin[Concatenate[S, P], T]: ...
    @overload
    def __get__(self, owner: S, kind: type[S] | None = None) -> Twin[P, T]: ...
    def __get__(self, owner: S | None, kind: type[S] | None = None) -> Any:
        return self.function if owner is None else _BoundTwin(self.function, owner)

    @property
    def __class__(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __dir__(self) -> list[str]:
        return dir(self.function)

    def __call__(self, owner: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(owner, *args, **kwargs)


class _async_property(property):
    """From Python 3.13, `create_autospec` tells what to await by unwrapping, not by reading it."""

    __wrapped__ = staticmethod(run_awaiting)


class _BoundTwin:
    __slots__ = ("__func__", "__self__", "__weakref__")

    def __init__(self, function: Any, owner: object) -> None:
        self.__func__ = function
        self.__self__ = owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_blocking(self.__func__.__wrapped__(self.__self__, *args, **kwargs))

    @_async_property
    def aio(self) -> Any:
        return MethodType(self.__func__.aio, self.__self__)

    # In all else it is like a bound method.

    @property
    def __class__(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return MethodType

    @property
    def __doc__(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.__func__.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__func__)

    def __eq__(self, other: object) -> bool:
        return type(other) is _BoundTwin and self.aio == other.aio

    def __hash__(self) -> int:
        return hash(self.aio)

    def __repr__(self) -> str:
        return repr(MethodType(self.__func__, self.__self__))


class typed_as(Generic[T]):
    """Gives a twin a type that is written by hand, as it can't be generic or overloaded."""

    def __call__(self, method: Any) -> T:
        return method


def steps_of(kind: type, name: str) -> Callable[..., Steps[Any]]:
    """That twin as it is written, for another twin to await."""
    return vars(kind)[name].steps


class HasTwins:
    """Where a subclass overrides a twin with a plain method, `aio` runs that on a thread."""

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        twins = [
            name for base in cls.__mro__ for name, it in vars(base).items() if type(it) is twin
        ]
        for name in twins:
            member = inspect.getattr_static(cls, name)  # which may be a mixin's
            if type(member) is FunctionType and not inspect.iscoroutinefunction(member):
                setattr(cls, name, _twin_of_plain(member))


def _twin_of_plain(method: Callable[..., Any]) -> twin[Any, ..., Any]:
    async def steps(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await Blocking(lambda: method(owner, *args, **kwargs))

    return twin(functools.wraps(method)(steps))
