"""`@remote`."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Never, ParamSpec, Protocol, Self, TypeVar, overload

from ....messages import InvalidType, RemoteCall
from ....messages.questions import note_result_type
from ....stores.contract import text
from ...runtime.mail.remote_calls import MARK, Unfit
from ..calls.line import Misfit
from ..calls.results import ResultType
from ..tasks.signatures import Arguments, Signature

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Returned_co = TypeVar("Returned_co", covariant=True)


class _Owner(Protocol):
    """A spot or an actor. Were it `object`, mypy could not tell it from None."""

    @property
    def context(self) -> object: ...


class RemoteMethod(Protocol[P, Returned_co, R_co]):
    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> RemoteCall[R_co]: ...
    def __call__(self, owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> Returned_co: ...
    @overload
    def __get__(self, owner: None, kind: type, /) -> Self: ...
    @overload
    def __get__(self, owner: _Owner, kind: type | None = None, /) -> Callable[P, Returned_co]: ...


@overload
def remote(  # type: ignore[overload-overlap]
    method: Callable[Concatenate[Never, P], Coroutine[Any, Any, R]], /
) -> RemoteMethod[P, Coroutine[Any, Any, R], R]: ...
@overload
def remote(method: Callable[Concatenate[Never, P], R], /) -> RemoteMethod[P, R, R]: ...
def remote(method: Any, /) -> Any:
    """Let messages call this `method` of a spot or an actor. It may be plain or `async`.

    Its `bind` takes the arguments, and gives a message for `ask`, `tell` or `context.send`. The
    arguments and the result travel by their annotations. `bind` raises `InvalidType` if they don't
    fit, and `InvalidValue` if one would not come back equal.

    Example:
        class Chat(Spot):
            @remote
            def say(self, text: str) -> int: ...

        count = system.spots.ask("chat:7", Chat.say.bind("hi"))
    """
    is_generator = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
    if not inspect.isfunction(method) or is_generator or not inspect.signature(method).parameters:
        raise InvalidType(f"@remote goes on a plain or async method, not on {method!r}")
    mark = _Mark(method)
    vars(method).update({MARK: mark, "bind": mark.bind})
    return method


class _Mark:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.owner = ""
        self._method = method

    @property
    def result_type(self) -> ResultType:
        return self._signature.result

    def bind(self, /, *args: Any, **kwargs: Any) -> RemoteCall[Any]:
        method, payload = self._method, self._signature.encode(args, kwargs)
        arguments = text.dump_named(f"the call of {method.__qualname__}", payload)
        call: RemoteCall[Any] = RemoteCall(self.owner, method.__name__, arguments)
        note_result_type(call, self.result_type)
        return call

    def decode(self, arguments: str) -> Arguments:
        payload = text.load_or_bytes(arguments)
        try:
            return self._signature.decode(payload)
        except Misfit as misfit:
            raise Unfit(f"{self._method.__qualname__}: {misfit}") from None

    @functools.cached_property
    def _signature(self) -> Signature:
        """At first use, when the names in its annotations are all defined."""
        return Signature(self._method, self._method.__qualname__, is_method=True)
