"""Whether a value that has come back equal also acts as it did."""

import reprlib
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime
from numbers import Number
from typing import Any

from ..values import record_classes as records
from . import factories
from .scalars import PLAIN, zone_of

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)


def check_same(value: Any, back: Any) -> None:
    """Raises `TypeError` or `ValueError`, and says how they differ."""
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind in PLAIN or kind is float:
        return
    if isinstance(value, datetime):
        return _check_zone(value, back)
    other: Any = type(back)  # pyright: ignore[reportUnknownVariableType]
    if kind is not other and not all(issubclass(each, Number) for each in (kind, other)):
        name = "plain " * (other in _CONTAINERS) + other.__name__
        raise TypeError(f"a {kind.__name__} would come back as a {name}: use one, or declare it")
    if kind is deque and value.maxlen != back.maxlen:
        raise ValueError(f"a deque would come back without its maxlen of {value.maxlen}")
    if kind is defaultdict and not factories.are_alike(value.default_factory, back.default_factory):
        raise ValueError(
            f"the defaultdict's factory {value.default_factory!r} can't be stored: use a built-in "
            "type, the declared type of its values, or a lambda that gives a constant"
        )
    is_model = records.is_model(kind) and not records.is_root_model(kind)
    if is_model and value.model_fields_set != back.model_fields_set:
        raise ValueError(f"a {kind.__name__} would come back with other fields set")
    for pair in _parts(kind, value, back):
        check_same(*pair)


def _check_zone(value: datetime, back: datetime) -> None:
    zone = value.tzinfo
    is_fixed = zone is None or zone.utcoffset(None) is not None
    if zone_of(value) != zone_of(back) or not (is_fixed or zone_of(value)):
        raise ValueError(
            f"{value.isoformat()} would come back without its zone {reprlib.repr(zone)}: "
            "use a ZoneInfo, in a field of its own or in a list or a dict's values"
        )


def _parts(kind: Any, value: Any, back: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(kind, dict):
        return (*_members(value, back), *((item, back[key]) for key, item in value.items()))
    if issubclass(kind, list | tuple | deque):
        return zip(value, back, strict=True)
    if issubclass(kind, set | frozenset):
        return _members(value, back)
    if records.is_record(kind):
        names = kind.model_fields if records.is_model(kind) else records.stored_fields(kind)
        return ((getattr(value, name), getattr(back, name)) for name in names)
    return ()


def _members(value: Any, back: Any) -> Iterable[tuple[Any, Any]]:
    if not (unplain := [member for member in value if type(member) not in PLAIN]):
        return ()
    twins = {member: member for member in back}
    return ((member, twins[member]) for member in unplain)
