"""A quicker way to make a named tuple, for those that a drain or a bulk call makes by the task."""

from typing import Any, Protocol, TypeVar, cast

T = TypeVar("T")


class _NewTuple(Protocol):
    def __call__(self, kind: type[T], fields: tuple[Any, ...], /) -> T: ...


# It needs all fields, as it knows no defaults.
new_tuple: _NewTuple = cast("Any", tuple).__new__
