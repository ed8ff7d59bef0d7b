"""The conversion, on top of cattrs.

A declared type guides the conversion. Where there is none, what JSON lacks is tagged, as in
`{"$tuple": [1, 2]}`. A tag names only a built-in kind, a class that the host has listed, or one
of the declared union.

An object may get fields that only another version of the host's code has.
"""

import math
import reprlib
import threading
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import EnumType
from types import GenericAlias, MappingProxyType
from typing import Any

import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from ..values import record_classes as records
from . import factories, models
from .sameness import check_same
from .scalars import PLAIN, SCALARS, TOO_BIG, check_size
from .unknown import UnknownFields

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_WITH_FACTORY = "$defaultdict"
_SCALAR_TAGS = {f"${kind.__name__}": read for kind, (_, read) in SCALARS.items()} | {
    "$float": float
}

Named = Mapping[str, type]  # classes, by their tags
_NONE: Named = MappingProxyType({})


class _Call(threading.local):
    """What cattrs' hooks can't be given as an argument."""

    unknown: UnknownFields | None = None


class Codec:
    """Its methods raise whatever the conversion did. `explain` puts that in words."""

    def __init__(self, classes: Iterable[type] = (), *, tag_any: bool = False) -> None:
        """With `tag_any`, a class is listed by being encoded."""
        self._call = _Call()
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
        converter.register_unstructure_hook_func(
            records.is_model, lambda model: models.write_model(model, self._call.unknown)
        )
        converter.register_structure_hook_func(
            records.is_model, lambda data, kind: models.read_model(data, kind, self._call.unknown)
        )
        converter.register_unstructure_hook_func(
            models.is_secret, lambda secret: self.tag(secret.get_secret_value())
        )
        converter.register_structure_hook_func(
            models.is_secret, lambda data, kind: kind(self.untag(data))
        )
        for kind in (str, int, bool):
            converter.register_structure_hook(kind, _exactly)
        converter.register_unstructure_hook(float, lambda value: self.tag(value))
        converter.register_structure_hook(float, lambda data, _: _number(self.untag(data)))
        for kind, (write, read) in SCALARS.items():
            converter.register_unstructure_hook(kind, write)
            converter.register_structure_hook(kind, lambda data, _, read=read: read(data))
        converter.register_unstructure_hook_factory(_is_deque, self._deque_writer)
        converter.register_structure_hook_func(
            _is_deque, lambda data, kind: deque(converter.structure(data[0], _items(kind)), data[1])
        )
        converter.register_unstructure_hook_factory(_has_odd_keys, self._pairs_writer)
        converter.register_structure_hook_func(
            _has_odd_keys, lambda data, kind: dict(converter.structure(data, _pairs(kind)))
        )

        converter.register_unstructure_hook_factory(_is_special_dict, self._special_dict_writer)
        converter.register_structure_hook_func(_is_special_dict, self._read_special_dict)

    def encode(self, value: Any, kind: Any, unknown: UnknownFields | None = None) -> Any:
        """Each object gets back the `unknown` fields that it was decoded with."""
        if _is_itself(value, kind):
            return value
        data = self._with(unknown, self._converter.unstructure, value, kind)
        _check_json(data)
        if (back := self.decode(data, kind)) != value:
            raise ValueError(f"{reprlib.repr(value)} would not come back equal as {_name(kind)}")
        check_same(value, back)
        return data

    def decode(self, data: Any, kind: Any, unknown: UnknownFields | None = None) -> Any:
        """The fields that its classes don't have go into `unknown`."""
        if _is_itself(data, kind):
            return data
        return self._with(unknown, self._converter.structure, data, kind)

    def tag(self, value: Any, declared: Named = _NONE) -> Any:
        kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
        if kind is int:
            check_size(value)
        if kind in PLAIN:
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
        if kind in SCALARS:
            return {f"${kind.__name__}": SCALARS[kind][0](value)}
        name = _tag_of(kind)
        if self._tag_any and name not in declared and records.is_record(kind):
            self._classes[name] = kind
        if declared.get(name, self._classes.get(name)) is kind:
            return {"$class": [name, self.encode(value, kind, self._call.unknown)]}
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
            return self.decode(content[1], kind, self._call.unknown)
        raise ValueError(f"{reprlib.repr(record)} is of no kind known here: list it in messages=")

    @staticmethod
    def explain(error: Exception) -> str:
        def cause(inner: BaseException, _: type | None) -> str:
            return f"{inner} is missing" if isinstance(inner, KeyError) else str(inner)

        return "; ".join(cattrs.transform_error(error, "", cause)).removesuffix(" @ ")

    def _with(self, unknown: UnknownFields | None, convert: Callable[..., Any], *args: Any) -> Any:
        outer, self._call.unknown = self._call.unknown, unknown
        try:
            return convert(*args)
        finally:
            self._call.unknown = outer

    def _open_writer(self, kind: Any) -> Callable[[Any], Any]:
        declared = {_tag_of(each): each for each in _classes_in(kind)}
        return lambda value: self.tag(value, declared)

    def _open_reader(self, kind: Any) -> Callable[[Any, Any], Any]:
        declared = {_tag_of(each): each for each in _classes_in(kind)}
        return lambda data, _: self.untag(data, declared)

    def _class_writer(self, kind: Any) -> Any:
        write_known = make_dict_unstructure_fn(kind, self._converter, **_field_options(kind))

        def write(value: object) -> dict[str, Any]:
            unknown = self._call.unknown
            return write_known(value) | unknown.of(value) if unknown else write_known(value)

        return write

    def _class_reader(self, kind: type[Any]) -> Any:
        known = {*records.stored_fields(kind)}
        read_known = make_dict_structure_fn(
            kind, self._converter, _cattrs_forbid_extra_keys=False, **_field_options(kind)
        )

        def read(data: Any, _: object) -> object:
            names = _exactly_a_dict(data).keys() - known
            value = read_known(data, kind)
            if names and self._call.unknown is not None:
                self._call.unknown.keep(value, {name: data[name] for name in sorted(names)})
            return value

        return read

    def _special_dict_writer(self, kind: Any) -> Callable[[Any], Any]:
        write_pairs, usual_factory = self._pairs_writer(kind), _usual_factory(kind)

        def write(mapping: Any) -> Any:
            data = write_pairs(mapping)
            if all(type(key) is str and not key.startswith("$") for key, _ in data):
                data = dict(data)
            factory = getattr(mapping, "default_factory", usual_factory)
            if factories.are_alike(factory, usual_factory):
                return data
            description = factories.describe(factory)
            return {_WITH_FACTORY: [description, data]} if description else data

        return write

    def _read_special_dict(self, data: Any, kind: Any) -> Any:
        origin, factory = typing.get_origin(kind) or kind, _usual_factory(kind)
        if _WITH_FACTORY in data:
            description, data = data[_WITH_FACTORY]
            factory = factories.rebuild(description)
        pairs: list[Any] = data if type(data) is list else [*_exactly_a_dict(data).items()]  # pyright: ignore[reportUnknownVariableType]
        items = dict(self._converter.structure(pairs, _pairs(kind)))
        return defaultdict(factory, items) if origin is defaultdict else origin(items)

    def _deque_writer(self, kind: Any) -> Callable[[Any], Any]:
        return lambda items: [self._converter.unstructure(list(items), _items(kind)), items.maxlen]

    def _pairs_writer(self, kind: Any) -> Callable[[Any], Any]:
        pairs = _pairs(kind)
        return lambda mapping: self._converter.unstructure(list(mapping.items()), pairs)


def _is_itself(value: Any, kind: Any) -> bool:
    """Whether it is its own JSON form, as most fields are."""
    if type(value) is int:
        return (kind is int or kind is float) and -TOO_BIG < value < TOO_BIG
    if kind is float:
        return type(value) is float and math.isfinite(value)
    return type(value) is kind and kind in PLAIN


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


def _is_special_dict(kind: Any) -> bool:
    return (typing.get_origin(kind) or kind) in (Counter, OrderedDict, defaultdict)


def _usual_factory(kind: Any) -> factories.Factory:
    """What a `defaultdict` of that type has, unless its JSON says otherwise."""
    arguments = typing.get_args(kind)
    return arguments[1] if len(arguments) == 2 and callable(arguments[1]) else None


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
    key, value, *_ = *typing.get_args(mapping), Any, Any
    return GenericAlias(list, GenericAlias(tuple, (key, value)))


def _exactly(data: Any, kind: type) -> Any:
    if kind not in (*PLAIN, float):  # a subclass, such as an IntEnum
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
    elif kind is int:
        check_size(data)
    elif kind not in PLAIN and not (kind is float and math.isfinite(data)):
        raise TypeError(f"a {kind.__name__} has no JSON form")


def _name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
