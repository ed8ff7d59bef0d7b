"""A function's arguments and its result as JSON, by their annotations."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from ....messages import InvalidType, InvalidValue
from .context import TaskContext

if TYPE_CHECKING:
    from ..codec import Codec

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Misfit(Exception):
    """A stored call that this version of its function can't take."""


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        """Raises `InvalidType` if an annotation can't be resolved."""
        self._name = name
        try:
            hints = typing.get_type_hints(inspect.unwrap(function), include_extras=True)
        except NameError as error:
            raise InvalidType(
                f"{name} has an annotation that is unknown at run time: {error}. Import it outside "
                "of TYPE_CHECKING, as arguments and results travel by their annotations"
            ) from None
        parameters = list(inspect.signature(function).parameters.values())
        self.takes_context = bool(parameters) and hints.get(parameters[0].name) is TaskContext
        self._signature = inspect.Signature(parameters[self.takes_context :])
        self._hints = {
            each.name: _hint_of(each, hints.get(each.name, Any))
            for each in parameters[self.takes_context :]
        }
        for misplaced in (name for name, hint in self._hints.items() if hint is TaskContext):
            raise InvalidType(f"{name}: the TaskContext {misplaced!r} must be its first parameter")
        self._required = {
            name
            for name, each in self._signature.parameters.items()
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        self._are_keywords = all(
            each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters
        ) and not hasattr(function, "__wrapped__")
        self._returns = Any if (returns := hints.get("return", Any)) is type(None) else returns

    @property
    def has_result(self) -> bool:
        """As far as its annotation tells."""
        return self._returns is not Any

    def encode(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By the parameters' names. A default is left to the node that runs it."""
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidType(f"{self._name}: {error}") from None
        return {
            name: self._encode(f"the argument {name!r}", it, name) for name, it in given.items()
        }

    def decode(self, payload: Any) -> Arguments:
        """Raises `Misfit`."""
        if type(payload) is not dict:
            raise Misfit("its arguments are no mapping")
        stored, values = typing.cast("dict[str, Any]", payload), dict[str, Any]()
        for name, data in stored.items():
            if name not in self._hints:
                raise Misfit(f"it has no parameter {name!r} here")
            try:
                values[name] = self._codec.decode(data, self._hints[name])
            except Exception as error:
                raise Misfit(f"the argument {name!r}: {self._codec.explain(error)}") from None
        if not values.keys() >= self._required:
            raise Misfit(f"it needs the argument {min(self._required - values.keys())!r} here")
        if self._are_keywords:
            return (), values
        bound = inspect.BoundArguments(self._signature, typing.cast("Any", values))
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def encode_result(self, value: Any) -> Any:
        return None if value is None else self._encode("its result", value, None)

    def decode_result(self, data: Any) -> Any:
        try:
            return None if data is None else self._codec.decode(data, self._returns)
        except Exception as error:
            why = self._codec.explain(error)
            raise InvalidValue(
                f"{self._name}: its result doesn't fit its annotation: {why}"
            ) from None

    @functools.cached_property
    def _codec(self) -> "Codec":
        from ..codec import Codec  # which takes a while to import

        return Codec()

    def _encode(self, what: str, value: Any, parameter: str | None) -> Any:
        try:
            return self._codec.encode(value, self._hints[parameter] if parameter else self._returns)
        except Exception as error:
            why = self._codec.explain(error).removesuffix(", or list it in messages=")
            raise InvalidValue(f"{self._name}: {what} can't be stored: {why}") from None


def _hint_of(parameter: Parameter, hint: Any) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple[hint, ...]
    return dict[str, hint] if parameter.kind is parameter.VAR_KEYWORD else hint
