"""A call that can wait is written once, as a coroutine over `Wait`s, and driven in either manner.

`ref.ask(m)` runs the coroutine on the caller's thread and blocks at each `Wait`.
`await ref.ask.aio(m)` runs the same coroutine and awaits each `Wait` on the caller's loop.
"""

import functools
import inspect
from collections.abc import Callable, Coroutine
from types import FunctionType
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
        self.steps = steps
        signature = inspect.signature(steps)
        _, *parameters = signature.parameters.values()
        self._bound_signature = signature.replace(parameters=parameters)
        self._unbound = self._pair(signature)
        self.__doc__, self.__module__ = steps.__doc__, steps.__module__

    @overload
    def __get__(self, owner: None, kind: type[S]) -> Twin[Concatenate[S, P], T]: ...
    @overload
    def __get__(self, owner: S, kind: type[S] | None = None) -> Twin[P, T]: ...
    def __get__(self, owner: S | None, kind: type[S] | None = None) -> Any:
        return self._unbound if owner is None else self._pair(self._bound_signature, owner)

    @property
    def __class__(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unbound, name)

    def __dir__(self) -> list[str]:
        return dir(self._unbound)

    def __call__(self, owner: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._unbound(owner, *args, **kwargs)

    def _pair(self, signature: inspect.Signature, *owner: S) -> Any:
        steps: Any = self.steps

        def call(*args: Any, **kwargs: Any) -> Any:
            return run_blocking(steps(*owner, *args, **kwargs))

        async def aio(*args: Any, **kwargs: Any) -> Any:
            return await run_awaiting(steps(*owner, *args, **kwargs))

        for function in (call, aio):
            function.__name__, function.__qualname__ = steps.__name__, steps.__qualname__
            function.__doc__, function.__module__ = steps.__doc__, steps.__module__
            function.__dict__["__signature__"] = signature
        call.__dict__["aio"] = aio
        return call


def steps_of(kind: type, name: str) -> Callable[..., Steps[Any]]:
    """That twin as it is written, for another twin to await."""
    return vars(kind)[name].steps


class HasTwins:
    """Where a subclass overrides a twin with a plain method, `aio` runs that on a thread."""

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in list(vars(cls).items()):
            is_plain = type(member) is FunctionType and not inspect.iscoroutinefunction(member)
            if is_plain and hasattr(getattr(super(cls, cls), name, None), "aio"):
                setattr(cls, name, _twin_of_plain(member))


def _twin_of_plain(method: Callable[..., Any]) -> twin[Any, ..., Any]:
    async def steps(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await Blocking(lambda: method(owner, *args, **kwargs))

    return twin(functools.wraps(method)(steps))
