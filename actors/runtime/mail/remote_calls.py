"""Finds the method that a `RemoteCall` names. It can name only those that are marked."""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Protocol

from ....messages import InvalidValue, RemoteCall
from ....messages.questions import note_result_type

MARK = "_tickwright_remote"


class Unfit(InvalidValue):
    """A call that this version of the code can't make."""


class Mark(Protocol):
    owner: str

    @property
    def result_type(self) -> object: ...

    def decode(self, arguments: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Raises `Unfit`."""
        ...


def bound_to(target: object, call: RemoteCall[Any]) -> Callable[[], Any]:
    """Raises `Unfit`. A method that overrides a marked one counts as marked."""
    kind = type(target)
    if (mark := next(marks_of(vars(base).get(call.name) for base in kind.__mro__), None)) is None:
        raise Unfit(f"{kind.__name__} has no @remote method {call.name!r} here")
    args, kwargs = mark.decode(call.arguments)
    note_result_type(call, mark.result_type)
    return functools.partial(getattr(target, call.name), *args, **kwargs)


def marks_of(members: Iterator[object]) -> Iterator[Mark]:
    functions = (member for member in members if isinstance(member, FunctionType))
    return (vars(function)[MARK] for function in functions if MARK in vars(function))
