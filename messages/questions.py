"""Messages whose answers have a type."""

from typing import Any, Generic, TypeVar

import attrs

R_co = TypeVar("R_co", covariant=True)


class Question(Generic[R_co]):
    """A message for which `ask` gives an `R`, as far as a type checker can tell.

    Your own messages may derive from it too.
    """

    __slots__ = ()


class _WithResultType:
    __slots__ = ("_result_type",)  # in a process that knows the method


@attrs.frozen
class RemoteCall(Question[R_co], _WithResultType):
    """What `bind` of a `@remote` method gives: its `name`, and its `arguments` as JSON.

    `owner` is the type of the spots that have the method, if it is a spot's.
    """

    owner: str
    name: str
    arguments: str


def result_type_of(call: RemoteCall[Any]) -> Any:
    return getattr(call, "_result_type", None)


def note_result_type(call: RemoteCall[Any], result_type: object) -> None:
    object.__setattr__(call, "_result_type", result_type)
