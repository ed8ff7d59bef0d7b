"""The classes that can travel: those of attrs, dataclasses and pydantic."""

import dataclasses
import sys
import typing
from collections.abc import Iterator
from types import UnionType
from typing import Any

import attrs

TRANSIENT = "tickwright.transient"  # in a field's metadata


def has_fields(kind: Any) -> bool:
    return attrs.has(kind) or dataclasses.is_dataclass(typing.get_origin(kind) or kind)


def is_model(kind: Any) -> bool:
    """Whoever has a model has imported pydantic, so we never do."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and base in getattr(kind, "__mro__", ())


def is_root_model(kind: Any) -> bool:
    base = getattr(sys.modules.get("pydantic.root_model"), "RootModel", None)
    return base is not None and base in getattr(kind, "__mro__", ())


def is_record(kind: Any) -> bool:
    return has_fields(kind) or is_model(kind)


def stored_fields(kind: Any) -> list[str]:
    """Of a class that `has_fields`."""
    return [field.name for field in _fields(kind) if TRANSIENT not in field.metadata]


def transient_fields(kind: Any) -> list[str]:
    return [field.name for field in _fields(kind) if TRANSIENT in field.metadata]


def is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, UnionType)


def members(kind: Any) -> Iterator[Any]:
    """Those of a union, or else the type itself."""
    if typing.get_origin(kind) is typing.Annotated:
        yield from members(typing.get_args(kind)[0])
    elif type(kind).__name__ == "TypeAliasType":
        yield from members(kind.__value__)
    elif is_union(kind):
        for member in typing.get_args(kind):
            yield from members(member)
    else:
        yield kind


def _fields(kind: Any) -> Any:
    kind = typing.get_origin(kind) or kind
    return attrs.fields(kind) if attrs.has(kind) else dataclasses.fields(kind)
