"""A function's result as JSON, by its annotation."""

import functools
import inspect
import typing
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from ....messages import InvalidType, InvalidValue

if TYPE_CHECKING:
    from ..codec import Codec

_SCALARS = (str, int, bool)


@functools.cache
def codec() -> "Codec":
    from ..codec import Codec  # which takes a while to import

    return Codec()


def encoded(what: str, value: Any, hint: Any) -> Any:
    """Raises `InvalidValue`."""
    if type(value) in _SCALARS and (hint is Any or hint is type(value)) and _is_small(value):
        return value
    try:
        return codec().encode(value, hint)
    except Exception as error:
        why = codec().explain(error).removesuffix(", or list it in messages=")
        raise InvalidValue(f"{what} can't be stored: {why}") from None


def decoded(data: Any, hint: Any) -> Any:
    """Raises `InvalidValue`."""
    if type(data) in _SCALARS and (hint is Any or hint is type(data)):
        return data
    try:
        return codec().decode(data, hint)
    except Exception as error:
        raise InvalidValue(codec().explain(error)) from None


def hints_of(function: Callable[..., Any], name: str) -> dict[str, Any]:
    try:
        return typing.get_type_hints(inspect.unwrap(function), include_extras=True)
    except NameError as error:
        raise InvalidType(
            f"{name} has an annotation that is unknown at run time: {error}. Import it outside "
            "of TYPE_CHECKING, as arguments and results travel by their annotations"
        ) from None


class ResultType:
    def __init__(self, hint: Any, prefix: str = "") -> None:
        self.hint = Any if hint is None or hint is type(None) else hint
        self._what = f"{prefix}its result"

    def encode(self, value: Any) -> Any:
        return None if value is None else encoded(self._what, value, self.hint)

    def decode(self, data: Any) -> Any:
        try:
            return None if data is None else decoded(data, self.hint)
        except InvalidValue as error:
            raise InvalidValue(f"{self._what} doesn't fit its annotation: {error}") from None


def result_type_of(function: Any) -> ResultType:
    """Of any callable. Only its result's annotation has to be known at run time."""
    if type(function) is FunctionType and not (function.__annotations__ or function.__dict__):
        return ResultType(Any)
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func  # pyright: ignore[reportUnknownMemberType]
    if inspect.isclass(function):
        return ResultType(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    hint = getattr(function, "__annotations__", {}).get("return", Any)
    if type(hint) is type or hint is Any or hint is None:
        return ResultType(hint)

    def only_the_result() -> None: ...

    only_the_result.__annotations__ = {"return": hint}
    try:
        names = getattr(function, "__globals__", {})
        return ResultType(typing.get_type_hints(only_the_result, names, None, True)["return"])
    except NameError as error:
        raise InvalidType(
            f"its result has an annotation that is unknown at run time: {error}"
        ) from None


def _is_small(value: Any) -> bool:
    """The codec refuses some others."""
    return value.isascii() if type(value) is str else abs(value) < 2**63
