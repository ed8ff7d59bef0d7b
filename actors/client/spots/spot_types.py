"""Spot types, and their fields as JSON values."""

import copy
import dataclasses
import functools
import inspect
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import attrs

from ....messages import InvalidType, InvalidValue, RelocationError, SpotState, checks
from ....stores.contract.spots import VersionedType
from ...runtime.mail.events import in_words
from ..connection.messenger import by_name
from ..values.record_classes import TRANSIENT
from .log import (
    Items,
    ItemType,
    as_plain,
    from_plain,
    item_hint,
    items_of,
    log_from,
    with_its_items,
)

if TYPE_CHECKING:
    from ..codec import UnknownFields

_UNKNOWN = "_tickwright_unknown"  # the slot for an `_Unknown`


class _Unknown(NamedTuple):
    """The fields that only another version of the code has."""

    own: Mapping[str, Any] = MappingProxyType({})
    of_objects: "UnknownFields | None" = None


_NONE_UNKNOWN = _Unknown()


class BaseSpot:
    """The part of `Spot` that a process needs in order to store one, though it runs none."""

    __slots__ = (_UNKNOWN,)
    spot_type: ClassVar[str]
    spot_version: ClassVar[int] = 1
    _tickwright_reserved: ClassVar[Mapping[str, object]]  # members that no subclass may replace

    @classmethod
    def migrate(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        """From the `fields` of that `version`, as JSON, to those of the next."""
        return fields


S = TypeVar("S", bound=BaseSpot)

_MAX_VERSION = 1000


def transient(default: Any = None, *, factory: Callable[[], Any] | None = None) -> Any:
    """A spot's field that is never stored, such as a cache or a connection.

    After a move, a sleep or a crash it has its `default` again, or a new value from `factory`.
    """
    return attrs.field(
        default=default if factory is None else attrs.Factory(factory),
        kw_only=True,
        eq=False,
        repr=False,
        metadata={TRANSIENT: True},
    )


def version_of(kind: type[BaseSpot]) -> int:
    if type(version := kind.spot_version) is int and 1 <= version <= _MAX_VERSION:
        return version
    raise InvalidValue(
        f"{kind.__name__}.spot_version must be a whole number from 1 to {_MAX_VERSION:,}, "
        "with no annotation, as in `spot_version = 2`"
    )


class SpotTypes(Generic[S]):
    """The only classes that stored names can reach."""

    def __init__(
        self, types: Iterable[type[S]], messages: Iterable[type], *, tag_any: bool = False
    ) -> None:
        self.by_name: dict[str, type[S]] = {}
        self._hints: dict[type, dict[str, Any]] = {}  # a `Log`'s is an `ItemType`
        for kind in types:
            check_spot_type(kind)
            if self.by_name.setdefault(kind.spot_type, kind) is not kind:
                raise InvalidValue(f"two types have the spot_type {kind.spot_type!r}: set another")
        self.versions = {name: version_of(kind) for name, kind in self.by_name.items()}
        from ..codec import Codec, UnknownFields  # cattrs is slow to import, and only spots need it

        self.codec = Codec(by_name(messages).values(), tag_any=tag_any)
        self._new_unknown = UnknownFields

    def check_listed(self, spot: S) -> S:
        kind = type(check_spot(spot))
        if self.by_name.get(kind.spot_type) is not kind:
            raise InvalidValue(f"this SpotHost has no type {kind.__name__}: add it to its types")
        return spot

    def type_of(self, spot: S) -> VersionedType:
        return VersionedType(spot.spot_type, self.versions[spot.spot_type])

    def logs_of(self, spot: S) -> list[Items]:
        hints = self._fields(type(spot)).items()
        return [items_of(getattr(spot, name), it) for name, it in hints if type(it) is ItemType]

    def encode(
        self, spot: S, describe_log: Callable[[Items], object] = with_its_items
    ) -> dict[str, Any]:
        kind = type(spot)
        hints = self._fields(kind)
        for name in sorted(getattr(spot, "__dict__", {}).keys() - hints.keys()):
            is_cached = isinstance(getattr(kind, name, None), functools.cached_property)
            if not is_cached and all(field.name != name for field in _attributes(kind)):
                raise RelocationError(
                    f"{kind.__name__}.{name} can't be captured, as it is no attrs field"
                )
        fields: dict[str, Any] = {}
        unknown: _Unknown = getattr(spot, _UNKNOWN, _NONE_UNKNOWN)
        for name, hint in hints.items():
            try:
                if type(hint) is ItemType:
                    fields[name] = describe_log(items_of(getattr(spot, name), hint))
                else:
                    data = self.codec.encode(getattr(spot, name), hint, unknown.of_objects)
                    fields[name] = as_plain(data)
            except Exception as error:
                raise self._refusal(kind, name, "captured", error) from error
        fields.update(unknown.own)
        return fields

    def decode(self, state: SpotState, *, keep_unknown: bool) -> S:
        """With `keep_unknown`, `encode` gives back the fields that the type doesn't have."""
        spot_type = state.spot_type
        kind = self.by_name.get(spot_type)
        if kind is None:
            known = ", ".join(sorted(self.by_name)) or "none"
            raise RelocationError(f"spot_type {spot_type!r} is unknown here; this host has {known}")
        hints = self._fields(kind)
        values: dict[str, Any] = {}
        unknown, of_objects = dict[str, Any](), self._new_unknown()
        for name, data in self._migrated(kind, state).items():
            if name not in hints and keep_unknown:
                unknown[name] = data
                continue
            if name not in hints:
                raise RelocationError(
                    f"{kind.__name__} has no field {name!r} to restore. redefine=True keeps it"
                )
            try:
                if type(hint := hints[name]) is ItemType:
                    values[name] = log_from(data, hint)
                else:
                    values[name] = self.codec.decode(from_plain(data), hint, of_objects)
            except Exception as error:
                raise self._refusal(kind, name, "restored", error) from error
        given = (field for field in _attributes(kind) if field.init and field.name in values)
        try:
            spot = kind(**{field.alias or field.name: values[field.name] for field in given})
        except Exception as error:
            raise RelocationError(f"{kind.__name__} can't be rebuilt: {error}") from error
        for name, value in values.items():  # as captured, whatever `__init__` made of them
            object.__setattr__(spot, name, value)
        if unknown or of_objects:
            object.__setattr__(spot, _UNKNOWN, _Unknown(unknown, of_objects))
        return spot

    def _migrated(self, kind: type[S], state: SpotState) -> Mapping[str, Any]:
        newest = self.versions[kind.spot_type]
        if state.spot_version > newest:
            raise RelocationError(
                f"its spot_version is {state.spot_version}, and {kind.__name__} has {newest} here"
            )
        if state.spot_version == newest:
            return state.fields
        fields = copy.deepcopy(dict(state.fields))
        for version in range(state.spot_version, newest):
            step = f"{kind.__name__}.migrate from version {version}"
            try:
                result = typing.cast("object", kind.migrate(fields, version))
            except BaseException as error:
                raise RelocationError(f"{step} raised {in_words(error)}") from error
            if not isinstance(result, dict):
                raise RelocationError(f"{step} must return the fields, not {reprlib.repr(result)}")
            fields = typing.cast("dict[str, Any]", result)
        return fields

    def _fields(self, kind: type[S]) -> dict[str, Any]:
        if kind not in self._hints:
            try:
                hints = _hints_of(kind)
            except Exception as error:
                raise RelocationError(
                    f"the field types of {kind.__name__} can't be resolved: {error}"
                ) from error
            self._hints[kind] = {
                field.name: self._for_codec(kind, hints.get(field.name, field.type or Any))
                for field in _attributes(kind)
                if TRANSIENT not in field.metadata
            }
        return self._hints[kind]

    def _for_codec(self, kind: type, hint: Any) -> Any:
        try:
            of_items = item_hint(hint)
        except InvalidType as error:
            raise RelocationError(f"{kind.__name__} can't be stored: {error}") from None
        return hint if of_items is None else ItemType(self.codec, of_items)

    def _refusal(self, kind: type, name: str, verb: str, error: Exception) -> RelocationError:
        return RelocationError(
            f"field {name!r} of {kind.__name__} can't be {verb}: {self.codec.explain(error)}"
        )


def _hints_of(kind: type) -> dict[str, Any]:
    """Without those of transient fields, whose types are often imported for type checkers alone."""
    left_out = {field.name for field in _attributes(kind) if TRANSIENT in field.metadata}
    if not left_out:
        return typing.get_type_hints(kind)
    hints: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        own = {
            name: it for name, it in inspect.get_annotations(base).items() if name not in left_out
        }
        inner = {name: it for name, it in vars(base).items() if isinstance(it, type)}
        stand_in = type("_", (), inner | {"__annotations__": own, "__module__": base.__module__})
        hints |= typing.get_type_hints(stand_in)
    return hints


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
    reserved = kind._tickwright_reserved.items()  # pyright: ignore[reportPrivateUsage]
    taken = [name for name, member in reserved if getattr(kind, name) is not member]
    for name in (*taken, *names & {"migrate", "on_suspend", *dict(reserved)}):
        raise InvalidValue(f"{kind.__name__}.{name} takes a name that Spot reserves: rename it")
    if dataclasses.is_dataclass(kind):
        raise InvalidType(f"{kind.__name__} must be made with attrs.define, not with dataclass")
