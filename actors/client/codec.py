"""Values to JSON and back, exactly: what would come back different is refused.

A declared type guides the conversion. Where there is none, what JSON lacks is tagged, as in
`{"$tuple": [1, 2]}`. A tag names only a built-in kind or a class that the host has listed.

An attrs class may get fields that only another version of the host's code has.
"""

import base64
import logging
import math
import reprlib
import typing
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from types import GenericAlias, UnionType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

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


class Codec:
    """Its methods raise whatever the conversion did. `explain` puts that in words."""

    def __init__(
        self, classes: Iterable[type] = (), *, tag_any: bool = False, keep_unknown: bool = False
    ) -> None:
        """With `tag_any`, an attrs class is listed by being encoded.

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
        converter.register_unstructure_hook_func(_is_open, self.tag)
        converter.register_structure_hook_func(_is_open, lambda data, _: self.untag(data))
        converter.register_unstructure_hook_factory(attrs.has, self._class_writer)
        converter.register_structure_hook_factory(attrs.has, self._class_reader)
        for kind in (str, int, bool):
            converter.register_structure_hook(kind, _exactly)
        converter.register_unstructure_hook(float, self.tag)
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

    def tag(self, value: Any) -> Any:
        kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if kind is list:
            return [self.tag(item) for item in value]
        if kind is dict:
            if all(type(key) is str and not key.startswith("$") for key in value):
                return {key: self.tag(item) for key, item in value.items()}
            return {"$dict": [[self.tag(key), self.tag(item)] for key, item in value.items()]}
        if kind in (tuple, set, frozenset):
            return {f"${kind.__name__}": [self.tag(item) for item in value]}
        if kind in _SCALARS:
            return {f"${kind.__name__}": _SCALARS[kind][0](value)}
        if self._tag_any and attrs.has(kind):
            self._classes[_tag_of(kind)] = kind
        if self._classes.get(_tag_of(kind)) is kind:
            return {"$class": [_tag_of(kind), self.encode(value, kind)]}
        hint = ": declare it as the type, or list it in messages=" if attrs.has(kind) else ""
        raise TypeError(f"a {kind.__name__} has no JSON form{hint}")

    def untag(self, data: Any) -> Any:
        if type(data) is list:
            return [self.untag(item) for item in typing.cast("list[Any]", data)]
        if type(data) is not dict:
            return data
        record = typing.cast("dict[str, Any]", data)
        tag = next(iter(record), "")
        if not tag.startswith("$"):
            return {key: self.untag(item) for key, item in record.items()}
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.untag(record[tag]))
        if tag in _SCALAR_TAGS:
            return _SCALAR_TAGS[tag](record[tag])
        if tag == "$dict":
            return dict(self.untag(record[tag]))
        if tag == "$class" and record[tag][0] in self._classes:
            return self.decode(record[tag][1], self._classes[record[tag][0]])
        raise ValueError(f"{reprlib.repr(record)} is of no kind known here: list it in messages=")

    @staticmethod
    def explain(error: Exception) -> str:
        def cause(inner: BaseException, _: type | None) -> str:
            return f"{inner} is missing" if isinstance(inner, KeyError) else str(inner)

        return "; ".join(cattrs.transform_error(error, "", cause)).removesuffix(" @ ")

    def _class_writer(self, kind: Any) -> Any:
        """Unlike cattrs' own, with the fields outside `__init__`: they are state like any other."""
        write_known = make_dict_unstructure_fn(
            kind, self._converter, _cattrs_include_init_false=True
        )

        def write(value: object) -> dict[str, Any]:
            kept = self._unknown.get(id(value))
            return write_known(value) | kept[0] if kept else write_known(value)

        return write

    def _class_reader(self, kind: type[Any]) -> Any:
        known = {field.name for field in attrs.fields(typing.get_origin(kind) or kind)}
        read_known = make_dict_structure_fn(
            kind, self._converter, _cattrs_include_init_false=True, _cattrs_forbid_extra_keys=False
        )

        def read(data: Any, _: object) -> object:
            names = _exactly_a_dict(data).keys() - known
            value = read_known(data, kind)
            if names and self._keep_unknown:
                self._keep(value, {name: data[name] for name in names})
            return value

        return read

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
    elif attrs.has(kind):
        pairs = ((getattr(value, f.name), getattr(back, f.name)) for f in attrs.fields(kind))
    for pair in pairs:
        _check_mappings(*pair)


def _is_open(kind: Any) -> bool:
    """A type that says too little to guide. So does a union, but for `X | None`."""
    if typing.get_origin(kind) in (typing.Union, UnionType):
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
