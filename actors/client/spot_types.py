"""Spot types, and their fields as JSON values."""

import dataclasses
import functools
import reprlib
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import attrs

from ...messages import InvalidType, InvalidValue, RelocationError, checks
from .messenger import by_name

_UNKNOWN = "_tickwright_unknown"  # the slot for fields that only another version of the type has


class BaseSpot:
    """The part of `Spot` that a process needs in order to store one, though it runs none."""

    __slots__ = (_UNKNOWN,)
    spot_type: ClassVar[str]
    _tickwright_reserved: ClassVar[Mapping[str, object]]  # members that no subclass may replace


S = TypeVar("S", bound=BaseSpot)


class SpotTypes(Generic[S]):
    """The only classes that stored names can reach."""

    def __init__(
        self, types: Iterable[type[S]], messages: Iterable[type], *, tag_any: bool = False
    ) -> None:
        self.by_name: dict[str, type[S]] = {}
        self._hints: dict[type, dict[str, Any]] = {}
        for kind in types:
            check_spot_type(kind)
            if self.by_name.setdefault(kind.spot_type, kind) is not kind:
                raise InvalidValue(f"two types have the spot_type {kind.spot_type!r}: set another")
        from .codec import Codec  # cattrs is slow to import, and only spots need it

        self.codec = Codec(by_name(messages).values(), tag_any=tag_any, keep_unknown=True)

    def check_listed(self, spot: S) -> S:
        kind = type(check_spot(spot))
        if self.by_name.get(kind.spot_type) is not kind:
            raise InvalidValue(f"this SpotHost has no type {kind.__name__}: add it to its types")
        return spot

    def encode(self, spot: S) -> dict[str, Any]:
        kind = type(spot)
        hints = self._fields(kind)
        for name in sorted(getattr(spot, "__dict__", {}).keys() - hints.keys()):
            if not isinstance(getattr(kind, name, None), functools.cached_property):
                raise RelocationError(
                    f"{kind.__name__}.{name} can't be captured, as it is no attrs field"
                )
        fields: dict[str, Any] = {}
        for name, hint in hints.items():
            try:
                fields[name] = self.codec.encode(getattr(spot, name), hint)
            except Exception as error:
                raise self._refusal(kind, name, "captured", error) from error
        return fields | getattr(spot, _UNKNOWN, {})

    def decode(self, spot_type: str, fields: Mapping[str, Any], *, keep_unknown: bool) -> S:
        """With `keep_unknown`, `encode` gives back the fields that the type doesn't have."""
        kind = self.by_name.get(spot_type)
        if kind is None:
            known = ", ".join(sorted(self.by_name)) or "none"
            raise RelocationError(f"spot_type {spot_type!r} is unknown here; this host has {known}")
        hints = self._fields(kind)
        values: dict[str, Any] = {}
        unknown: dict[str, Any] = {}
        for name, data in fields.items():
            if name not in hints and keep_unknown:
                unknown[name] = data
                continue
            if name not in hints:
                raise RelocationError(
                    f"{kind.__name__} has no field {name!r} to restore. redefine=True keeps it"
                )
            try:
                values[name] = self.codec.decode(data, hints[name])
            except Exception as error:
                raise self._refusal(kind, name, "restored", error) from error
        given = (field for field in _attributes(kind) if field.init and field.name in values)
        try:
            spot = kind(**{field.alias or field.name: values[field.name] for field in given})
        except Exception as error:
            raise RelocationError(f"{kind.__name__} can't be rebuilt: {error}") from error
        for name, value in values.items():  # as captured, whatever `__init__` made of them
            object.__setattr__(spot, name, value)
        if unknown:
            object.__setattr__(spot, _UNKNOWN, unknown)
        return spot

    def _fields(self, kind: type[S]) -> dict[str, Any]:
        if kind not in self._hints:
            try:
                hints = typing.get_type_hints(kind)
            except Exception as error:
                raise RelocationError(
                    f"the field types of {kind.__name__} can't be resolved: {error}"
                ) from error
            self._hints[kind] = {
                field.name: hints.get(field.name, field.type or Any) for field in _attributes(kind)
            }
        return self._hints[kind]

    def _refusal(self, kind: type, name: str, verb: str, error: Exception) -> RelocationError:
        return RelocationError(
            f"field {name!r} of {kind.__name__} can't be {verb}: {self.codec.explain(error)}"
        )


def _attributes(kind: type) -> "tuple[attrs.Attribute[Any], ...]":
    return attrs.fields(kind) if attrs.has(kind) else ()


def check_spot(spot: object, option: str = "spot") -> BaseSpot:
    if not isinstance(spot, BaseSpot):
        raise InvalidType(f"{option} must be an instance of Spot, not {reprlib.repr(spot)}")
    return spot


def check_spot_type(kind: object) -> None:
    if not isinstance(kind, type) or not issubclass(kind, BaseSpot):
        raise InvalidType(f"each of types must be a subclass of Spot, not {kind!r}")
    checks.name(f"{kind.__name__}.spot_type", kind.spot_type)
    names = {field.name for field in _attributes(kind)}
    for name, member in kind._tickwright_reserved.items():  # pyright: ignore[reportPrivateUsage]
        if name in names or getattr(kind, name) is not member:
            raise InvalidValue(f"{kind.__name__}.{name} takes a name that Spot reserves: rename it")
    if dataclasses.is_dataclass(kind):
        raise InvalidType(f"{kind.__name__} must be made with attrs.define, not with dataclass")
