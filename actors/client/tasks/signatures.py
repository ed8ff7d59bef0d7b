"""A function's arguments and its result as JSON, by their annotations."""

import inspect
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from ....messages import InvalidType, InvalidValue
from ..calls.line import Misfit
from ..calls.results import ResultType, decoded, encoded, hints_of
from .context import TaskContext

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, *, is_method: bool = False) -> None:
        """Raises `InvalidType` if an annotation can't be resolved."""
        self._name = name
        hints = hints_of(function, name)
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
        first = parameters[0].name if parameters and not is_method else ""
        self.takes_context = hints.get(first) is TaskContext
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
        self.result = ResultType(hints.get("return"), f"{name}: ")

    def encode(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By the parameters' names. A default is left to the node that runs it."""
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidType(f"{self._name}: {error}") from None
        return {
            name: encoded(f"{self._name}: the argument {name!r}", value, self._hints[name])
            for name, value in given.items()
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
                values[name] = decoded(data, self._hints[name])
            except InvalidValue as error:
                raise Misfit(f"the argument {name!r}: {error}") from None
        if not values.keys() >= self._required:
            raise Misfit(f"it needs the argument {min(self._required - values.keys())!r} here")
        if self._are_keywords:
            return (), values
        bound = inspect.BoundArguments(self._signature, typing.cast("Any", values))
        bound.apply_defaults()
        return bound.args, bound.kwargs


def _hint_of(parameter: Parameter, hint: Any) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple[hint, ...]
    return dict[str, hint] if parameter.kind is parameter.VAR_KEYWORD else hint
