"""Values to JSON and back, exactly: what would come back different is refused.

A declared type guides the conversion. Where there is none, what JSON lacks is tagged, as in
`{"$tuple": [1, 2]}`. A tag names only a built-in kind, a class that the host has listed, or one
of the declared union.

An object may get fields that only another version of the host's code has.
"""

import base64
import json
import logging
import math
import reprlib
import typing
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import EnumType
from types import GenericAlias, MappingProxyType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from . import record_classes as records

log = logging.getLogger("tickwright")


def _write_instant(instant: datetime) -> str:
    """With its zone, as in RFC 9557: an offset alone goes wrong when the clocks change."""
    zone = instant.tzinfo.key if isinstance(instant.tzinfo, ZoneInfo) else None
    return f"{instant.isoformat()}[{zone}]" if zone else instant.isoformat()


def _read_instant(text: str) -> datetime:
    stamp, _, zone = text.removesuffix("]").partition("[")
    instant = datetime.fromisoformat(stamp)
    if not zone:
        return instant
    local = instant.replace(tzinfo=ZoneInfo(zone))
    return local if local.utcoffset() == instant.utcoffset() else instant.astimezone(local.tzinfo)


_PLAIN = (str, int, bool, type(None))
_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    datetime: (_write_instant, _read_instant),
    date: (date.isoformat, date.fromisoformat),
    timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda n: timedelta(*n)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
}
_SCALAR_TAGS = {f"${kind.__name__}": read for kind, (_, read) in _SCALARS.items()} | {
    "$float": float
}

Named = Mapping[str, type]  # classes, by their tags
_NONE: Named = MappingProxyType({})


class Codec:
    """Its methods raise whatever the conversion did. `explain` puts that in words."""

    def __init__(
        self, classes: Iterable[type] = (), *, tag_any: bool = False, keep_unknown: bool = False
    ) -> None:
        """With `tag_any`, a class is listed by being encoded.

        With `keep_unknown`, an object is encoded with the unknown fields that it was decoded with.
        """
        self._keep_unknown = keep_unknown
        self._unknown: dict[int, tuple[dict[str, Any], object]] = {}  # by id, while it lives
        self._tag_any = tag_any
        self._classes = {_tag_of(kind): kind for kind in classes}
        converter = self._converter = cattrs.Converter(
            forbid_extra_keys=True,
            unstruct_collection_overrides=dict.fromkeys((set, frozenset, tuple), list),
        )
        converter.register_unstructure_hook_factory(_is_open, self._open_writer)
        converter.register_structure_hook_factory(_is_open, self._open_reader)
        converter.register_unstructure_hook_factory(records.has_fields, self._class_writer)
        converter.register_structure_hook_factory(records.has_fields, self._class_reader)
        converter.register_unstructure_hook_func(records.is_model, self._write_model)
        converter.register_structure_hook_func(records.is_model, self._read_model)
        for kind in (str, int, bool):
            converter.register_structure_hook(kind, _exactly)
        converter.register_unstructure_hook(float, lambda value: self.tag(value))
        converter.register_structure_hook(float, lambda data, _: _number(self.untag(data)))
        for kind, (write, read) in _SCALARS.items():
            converter.register_unstructure_hook(kind, write)
            converter.register_structure_hook(kind, lambda data, _, read=read: read(data))
        converter.register_unstructure_hook_factory(_is_deque, self._deque_writer)
        converter.register_structure_hook_func(
            _is_deque, lambda data, kind: deque(self.decode(data[0], _items(kind)), data[1])
        )
        converter.register_unstructure_hook_factory(_has_odd_keys, self._pairs_writer)
        converter.register_structure_hook_func(
            _has_odd_keys, lambda data, kind: dict(self.decode(data, _pairs(kind)))
        )

    def encode(self, value: Any, kind: Any) -> Any:
        if _is_itself(value, kind):
            return value
        data = self._converter.unstructure(value, kind)
        _check_json(data)
        if (back := self.decode(data, kind)) != value:
            raise ValueError(f"{reprlib.repr(value)} would not come back equal as {_name(kind)}")
        _check_mappings(value, back)
        return data

    def decode(self, data: Any, kind: Any) -> Any:
        return data if _is_itself(data, kind) else self._converter.structure(data, kind)

    def tag(self, value: Any, declared: Named = _NONE) -> Any:
        kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if kind is list:
            return [self.tag(item, declared) for item in value]
        if kind is dict:
            if all(type(key) is str and not key.startswith("$") for key in value):
                return {key: self.tag(item, declared) for key, item in value.items()}
            return {"$dict": [self.tag([key, item], declared) for key, item in value.items()]}
        if kind in (tuple, set, frozenset):
            return {f"${kind.__name__}": self.tag(list(value), declared)}
        if kind in _SCALARS:
            return {f"${kind.__name__}": _SCALARS[kind][0](value)}
        name = _tag_of(kind)
        if self._tag_any and name not in declared and records.is_record(kind):
            self._classes[name] = kind
        if declared.get(name, self._classes.get(name)) is kind:
            return {"$class": [name, self.encode(value, kind)]}
        hint = ": declare it as the type, or list it in messages=" * records.is_record(kind)
        raise TypeError(f"a {kind.__name__} has no JSON form{hint}")

    def untag(self, data: Any, declared: Named = _NONE) -> Any:
        if type(data) is list:
            return [self.untag(item, declared) for item in typing.cast("list[Any]", data)]
        if type(data) is not dict:
            return data
        record = typing.cast("dict[str, Any]", data)
        tag = next(iter(record), "")
        if not tag.startswith("$"):
            return {key: self.untag(item, declared) for key, item in record.items()}
        content = record[tag]
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.untag(content, declared))
        if tag in _SCALAR_TAGS:
            return _SCALAR_TAGS[tag](content)
        if tag == "$dict":
            return dict(self.untag(content, declared))
        if tag == "$class" and (kind := declared.get(content[0], self._classes.get(content[0]))):
            return self.decode(content[1], kind)
        raise ValueError(f"{reprlib.repr(record)} is of no kind known here: list it in messages=")

    @staticmethod
    def explain(error: Exception) -> str:
        def cause(inner: BaseException, _: type | None) -> str:
            return f"{inner} is missing" if isinstance(inner, KeyError) else str(inner)

        return "; ".join(cattrs.transform_error(error, "", cause)).removesuffix(" @ ")

    def _open_writer(self, kind: Any) -> Callable[[Any], Any]:
        declared = {_tag_of(each): each for each in _classes_in(kind)}
        return lambda value: self.tag(value, declared)

    def _open_reader(self, kind: Any) -> Callable[[Any, Any], Any]:
        declared = {_tag_of(each): each for each in _classes_in(kind)}
        return lambda data, _: self.untag(data, declared)

    def _class_writer(self, kind: Any) -> Any:
        write_known = make_dict_unstructure_fn(kind, self._converter, **_field_options(kind))
        return lambda value: self._with_unknown(value, write_known(value))  # pyright: ignore

    def _class_reader(self, kind: type[Any]) -> Any:
        known = {*records.stored_fields(kind)}
        read_known = make_dict_structure_fn(
            kind, self._converter, _cattrs_forbid_extra_keys=False, **_field_options(kind)
        )

        def read(data: Any, _: object) -> object:
            names = _exactly_a_dict(data).keys() - known
            value = read_known(data, kind)
            if names and self._keep_unknown:
                self._keep(value, {name: data[name] for name in names})
            return value

        return read

    def _write_model(self, model: Any) -> Any:
        data = model.model_dump(mode="json", by_alias=True, round_trip=True)
        return self._with_unknown(model, data)

    def _read_model(self, data: Any, kind: Any) -> Any:
        """From JSON text, as a strict model takes a date or a tuple only from there."""
        if "root" in kind.model_fields or kind.model_config.get("extra") == "allow":
            return kind.model_validate_json(json.dumps(data))
        known = {it.serialization_alias or name for name, it in kind.model_fields.items()}
        unknown = {name: it for name, it in _exactly_a_dict(data).items() if name not in known}
        model = kind.model_validate_json(json.dumps({name: data[name] for name in known & {*data}}))
        if unknown and self._keep_unknown:
            self._keep(model, unknown)
        return model

    def _with_unknown(self, value: object, known: Any) -> Any:
        kept = self._unknown.get(id(value))
        return known | kept[0] if kept else known

    def _keep(self, value: object, unknown: dict[str, Any]) -> None:
        key = id(value)
        try:
            self._unknown[key] = (
                unknown,
                weakref.ref(value, lambda _: self._unknown.pop(key, None)),
            )
        except TypeError:
            log.warning(
                "%s has no slot for a weak reference, and so loses the unknown fields %s",
                *(type(value).__name__, ", ".join(sorted(unknown))),
            )

    def _deque_writer(self, kind: Any) -> Callable[[Any], Any]:
        return lambda items: [self._converter.unstructure(list(items), _items(kind)), items.maxlen]

    def _pairs_writer(self, kind: Any) -> Callable[[Any], Any]:
        pairs = _pairs(kind)
        return lambda mapping: self._converter.unstructure(list(mapping.items()), pairs)


def _is_itself(value: Any, kind: Any) -> bool:
    """Whether it is its own JSON form, as most fields are."""
    if kind is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is kind and kind in _PLAIN


def _tag_of(kind: type) -> str:
    """A host's class may have the name of one of ours."""
    ours = kind.__module__.startswith("tickwright.")
    return f"tickwright.{kind.__name__}" if ours else kind.__name__


def _field_options(kind: Any) -> dict[str, Any]:
    """Unlike cattrs, we take the fields outside `__init__`: they are state like any other."""
    left_out = dict.fromkeys(records.transient_fields(kind), override(omit=True))
    return {"_cattrs_include_init_false": True, **left_out}


def _classes_in(kind: Any) -> Iterator[type]:
    for member in records.members(kind):
        if isinstance(member, EnumType) or records.is_record(member):
            yield typing.get_origin(member) or member
        else:
            for argument in typing.get_args(member):
                yield from _classes_in(argument)


def _is_deque(kind: Any) -> bool:
    return (typing.get_origin(kind) or kind) is deque


def _items(kind: Any) -> Any:
    return GenericAlias(list, typing.get_args(kind) or (Any,))


def _check_mappings(value: Any, back: Any) -> None:
    """A `defaultdict` equals the `dict` that it would come back as, and acts otherwise."""
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind in _PLAIN:
        return
    pairs: Iterable[tuple[Any, Any]] = ()
    if issubclass(kind, dict):
        if kind is not type(back):
            raise TypeError(
                f"a {kind.__name__} would come back as a plain dict: use one, or declare it"
            )
        pairs = ((item, back[key]) for key, item in value.items())
    elif kind in (list, tuple, deque):
        pairs = zip(value, back, strict=True)
    elif records.has_fields(kind):
        pairs = ((getattr(value, it), getattr(back, it)) for it in records.stored_fields(kind))
    for pair in pairs:
        _check_mappings(*pair)


def _is_open(kind: Any) -> bool:
    """A type that says too little to guide. So does a union, but for `X | None`."""
    if records.is_union(kind):
        return len(set(typing.get_args(kind)) - {type(None)}) > 1
    return kind in (Any, object, list, dict, tuple, set, frozenset)


def _has_odd_keys(kind: Any) -> bool:
    """A mapping whose keys a JSON object can't hold."""
    arguments = typing.get_args(kind)
    origin = typing.get_origin(kind)
    return origin in (dict, Mapping) and len(arguments) == 2 and arguments[0] is not str


def _pairs(mapping: Any) -> Any:
    return GenericAlias(list, GenericAlias(tuple, typing.get_args(mapping)))


def _exactly(data: Any, kind: type) -> Any:
    if kind not in (*_PLAIN, float):  # a subclass, such as an IntEnum
        return kind(data)
    if type(data) is not kind:
        raise TypeError(f"{reprlib.repr(data)} is no {kind.__name__}")
    return data


def _exactly_a_dict(data: Any) -> dict[str, Any]:
    if type(data) is not dict:
        raise TypeError(f"{reprlib.repr(data)} is no object with fields")
    return typing.cast("dict[str, Any]", data)


def _number(data: Any) -> Any:
    return data if type(data) is int else _exactly(data, float)


def _check_json(data: Any, depth: int = 0) -> None:
    """cattrs passes on what it doesn't know."""
    kind: Any = type(data)  # pyright: ignore[reportUnknownVariableType]
    if depth > 100:
        raise ValueError("it is nested more than 100 deep")
    if kind is list or (kind is dict and all(type(key) is str for key in data)):
        for item in data.values() if kind is dict else data:
            _check_json(item, depth + 1)
    elif kind not in _PLAIN and not (kind is float and math.isfinite(data)):
        raise TypeError(f"a {kind.__name__} has no JSON form")


def _name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
