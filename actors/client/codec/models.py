"""pydantic's models, in pydantic's own JSON form, which is what a `migrate` gets to see.

What that form loses is noted in the nearest model's object, under one more key: which fields are
unset, and by their paths, zones, `maxlen`s and the factories of `defaultdict`s.
"""

import dataclasses
import functools
import inspect
import json
import typing
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from ..values import record_classes as records
from . import factories
from .scalars import PLAIN, in_zone, zone_of
from .unknown import UnknownFields

_NOTES = "$tickwright"
_MASK = "**********"  # which pydantic writes for a secret
_SEQUENCES = (list, tuple, deque)

Path = tuple[str | int, ...]
Notes = dict[Path, dict[str, Any]]


def write_model(model: Any, unknown: UnknownFields | None) -> Any:
    data = model.model_dump(mode="json", by_alias=True, round_trip=True)
    return _completed(model, data, (), {}, unknown)


def read_model(data: Any, kind: Any, unknown: UnknownFields | None) -> Any:
    """From JSON text, as a strict model takes a date or a tuple only from there."""
    text = json.dumps(_known_part(data, kind))
    return _restored(kind.model_validate_json(text, **_by_name(kind)), data, (), {}, unknown)


def is_secret(kind: Any) -> bool:
    return hasattr(kind, "get_secret_value") and kind.__module__.startswith("pydantic")


@functools.lru_cache(maxsize=256)
def _by_name(kind: Any) -> dict[str, bool]:
    """Before pydantic 2.11, a field that is read by another alias than it is written is refused."""
    options = inspect.signature(kind.model_validate_json).parameters
    return {"by_name": True} if "by_name" in options else {}


@functools.lru_cache(maxsize=256)
def _keys(kind: Any) -> dict[str, tuple[str, str]]:
    """For each field, its key as pydantic writes it, and one that pydantic also reads."""
    if not records.is_model(kind):
        return {field.name: (field.name, field.name) for field in dataclasses.fields(kind)}
    keys: dict[str, tuple[str, str]] = {}
    for name, field in kind.model_fields.items():
        written, alias = field.serialization_alias or name, field.validation_alias
        keys[name] = (written, written if written in getattr(alias, "choices", [alias]) else name)
    return keys


def _has_keys(kind: Any, data: Any) -> bool:
    is_record = records.is_model(kind) or dataclasses.is_dataclass(kind)
    return is_record and type(data) is dict


def _items(value: Any, data: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Of a collection: each item's place in `value` and in `data`, and the item."""
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if issubclass(kind, dict) and type(data) is dict and len(value) == len(data):  # pyright: ignore[reportUnknownArgumentType]
        yield from zip(list(value), typing.cast("Any", data), list(value.values()), strict=True)
    elif kind in _SEQUENCES and type(data) is list and len(value) == len(data):  # pyright: ignore[reportUnknownArgumentType]
        yield from ((index, index, item) for index, item in enumerate(list(value)))


def _completed(
    value: Any, data: Any, path: Path, notes: Notes, unknown: UnknownFields | None
) -> Any:
    """`data`, with secrets and unknown fields. `notes` are those of the nearest model."""
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind in PLAIN or kind is float:
        return data
    if records.is_root_model(kind):
        return _completed(value.root, data, path, notes, unknown)
    if _has_keys(kind, data):
        return _completed_record(value, data, path, notes, unknown)
    if is_secret(kind) and data == _MASK:
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value.get_secret_value())
    if issubclass(kind, datetime) and (zone := zone_of(value)):
        notes[path] = {"zone": zone}
    elif kind is deque and value.maxlen is not None:
        notes[path] = {"maxlen": value.maxlen}
    elif kind is defaultdict and (factory := factories.describe(value.default_factory)):
        notes[path] = {"factory": factory}
    for _, place, item in _items(value, data):
        data[place] = _completed(item, data[place], (*path, place), notes, unknown)
    return data


def _completed_record(
    value: Any, data: dict[str, Any], path: Path, notes: Notes, unknown: UnknownFields | None
) -> dict[str, Any]:
    keys, is_model = _keys(value.__class__), records.is_model(value.__class__)
    if is_model:
        path, notes = (), {}
    fields = {
        stored: _completed(getattr(value, name), data.pop(written), (*path, name), notes, unknown)
        for name, (written, stored) in keys.items()
        if written in data
    }
    fields = (unknown.of(value) if unknown else {}) | fields | data
    if is_model and (unset := sorted(keys.keys() - value.model_fields_set)):
        notes[()] = {"unset": unset}
    if is_model and notes:
        fields[_NOTES] = [[list(where), note] for where, note in notes.items()]
    return fields


def _known_part(data: Any, kind: Any) -> Any:
    """Without notes, and without the unknown fields of the models that `kind` says are there."""
    if type(data) not in (dict, list):
        return data
    members = [each for each in records.members(kind) if each is not type(None)]
    kind = members[0] if len(members) == 1 else Any
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if records.is_root_model(kind):
        return _known_part(data, kind.model_fields["root"].annotation)
    if type(data) is list:
        is_uniform = len(arguments) == 1 or arguments[1:] == (...,)
        items = typing.cast("list[Any]", data)
        return [_known_part(item, arguments[0] if is_uniform else Any) for item in items]
    fields = {key: item for key, item in data.items() if key != _NOTES}
    if records.is_model(kind):
        kinds = {key: kind.model_fields[name].annotation for name, (_, key) in _keys(kind).items()}
        wanted = fields if kind.model_config.get("extra") == "allow" else kinds
        return {
            key: _known_part(fields[key], kinds.get(key, Any)) for key in wanted if key in fields
        }
    is_mapping = isinstance(origin, type) and issubclass(origin, Mapping) and len(arguments) == 2
    return {key: _known_part(it, arguments[1] if is_mapping else Any) for key, it in fields.items()}


def _restored(
    value: Any, data: Any, path: Path, notes: Notes, unknown: UnknownFields | None
) -> Any:
    """`value`, with what the notes say. One that no longer fits, after a `migrate`, is left out."""
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind in PLAIN or kind is float:
        return value
    if records.is_root_model(kind):
        vars(value)["root"] = _restored(value.root, data, path, notes, unknown)
        return value
    if _has_keys(kind, data):
        return _restored_record(value, data, path, notes, unknown)
    changed = {
        place: restored
        for place, key, item in _items(value, data)
        if (restored := _restored(item, data[key], (*path, key), notes, unknown)) is not item
    }
    if changed and kind is tuple:
        return tuple(changed.get(index, item) for index, item in enumerate(value))
    for place, item in changed.items():
        value[place] = item
    match notes.get(path):
        case {"zone": zone} if isinstance(value, datetime):
            return in_zone(value, zone)
        case {"maxlen": maxlen} if kind in (deque, list):
            return deque(value, maxlen)
        case {"factory": factory} if issubclass(kind, dict):
            return defaultdict(factories.rebuild(factory), value)
        case _:
            return value


def _restored_record(
    value: Any, data: dict[str, Any], path: Path, notes: Notes, unknown: UnknownFields | None
) -> Any:
    keys, known = _keys(value.__class__), {_NOTES}
    if records.is_model(value.__class__):
        path, notes = (), {tuple(where): note for where, note in data.get(_NOTES, ())}
        value.model_fields_set.difference_update(notes.get((), {}).get("unset", ()))
        known.update(value.model_extra or ())
    for name, (_, key) in keys.items():
        if key in data:
            known.add(key)
            item = getattr(value, name)
            if (restored := _restored(item, data[key], (*path, name), notes, unknown)) is not item:
                object.__setattr__(value, name, restored)
    if unknown is not None:
        unknown.keep(value, {key: item for key, item in data.items() if key not in known})
    return value
