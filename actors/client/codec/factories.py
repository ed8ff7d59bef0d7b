"""A `defaultdict`'s factory as JSON. Stored data names no code, so only these can travel:

- one of a few built-in kinds, by its name;
- a function that can only ever give one value, such as `lambda: 100`, by that value.
"""

import builtins
import collections
import functools
import json
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from types import CodeType, FunctionType
from typing import Any

from .scalars import PLAIN

Factory = Callable[[], Any] | None

_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kinds in (
        (bool, bytes, float, int, str, Decimal),
        (dict, frozenset, list, set, tuple, Counter, OrderedDict, defaultdict, deque),
    )
    for kind in kinds
}
_NONE = "none"


def describe(factory: Factory) -> Any:
    """None if it can't travel."""
    factory = typing.get_origin(factory) or factory
    if factory is None:
        return _NONE
    if _is_kind(factory):
        return factory.__name__
    return _describe_value(factory()) if _is_constant(factory) else None


def rebuild(description: Any) -> Factory:
    match description:
        case {"json": str(text)}:
            return _Constant(functools.partial(json.loads, text))
        case {"decimal": str(text)}:
            return _Constant(functools.partial(Decimal, text))
        case {"maxlen": int(maxlen)}:
            return _Constant(lambda: deque[Any](maxlen=maxlen))
        case {"defaultdict": inner}:
            factory = rebuild(inner)
            return _Constant(lambda: defaultdict[Any, Any](factory))
        case _:
            return None if description == _NONE else _KINDS[description]


def are_alike(one: Factory, other: Factory) -> bool:
    if (typing.get_origin(one) or one) == (typing.get_origin(other) or other):
        return True
    return (description := describe(one)) is not None and description == describe(other)


class _Constant:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __call__(self) -> Any:
        return self._make()


def _is_kind(value: Any) -> bool:
    return any(value is kind for kind in _KINDS.values())


def _is_constant(factory: Any) -> bool:
    """Whether it can reach nothing but literals and those kinds, and so is safe to call."""
    if type(factory) is functools.partial:
        partial = typing.cast("functools.partial[Any]", factory)
        parts = (partial.func, *partial.args, *partial.keywords.values())
        return all(_is_kind(part) or type(part) in (*PLAIN, float) for part in parts)
    if type(factory) is FunctionType:
        return not (factory.__defaults__ or factory.__kwdefaults__) and _reaches_nothing(
            factory.__code__, factory.__globals__
        )
    return type(factory) is _Constant


def _reaches_nothing(code: CodeType, names: dict[str, Any]) -> bool:
    def is_harmless(name: str) -> bool:
        found = names.get(name, getattr(builtins, name, _KINDS.get(name)))
        return found is collections or _is_kind(found)

    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return (
        not (code.co_argcount or code.co_freevars)
        and all(map(is_harmless, code.co_names))
        and all(_reaches_nothing(each, names) for each in inner)
    )


def _describe_value(value: Any) -> Any:
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind is defaultdict:
        inner = describe(value.default_factory)
        return None if value or inner is None else {"defaultdict": inner}
    if kind is deque and value.maxlen is not None:
        return None if value else {"maxlen": value.maxlen}
    if kind is Decimal:
        return {"decimal": str(value)}
    if _is_kind(kind) and not value:
        return kind.__name__
    return {"json": json.dumps(value)} if _is_json(value) else None


def _is_json(value: Any) -> bool:
    kind: Any = type(value)  # pyright: ignore[reportUnknownVariableType]
    if kind is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if kind is list else kind in (*PLAIN, float)
