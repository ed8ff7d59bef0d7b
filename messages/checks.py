"""Argument checks. Each error gives the option, what is expected and what came."""

import inspect
import reprlib
import sys
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from typing import TypeAlias, TypeVar

from .errors import InvalidType, InvalidValue

Duration: TypeAlias = float | timedelta
T = TypeVar("T")

MAX_NAME_BYTES = 1024
MAX_SECONDS = 100 * 365.25 * 86400


def seconds(option: str, value: object, *, zero: bool = False) -> float:
    """A duration in seconds: positive, or with `zero` not negative."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, (int, float)):
        raise InvalidType(f"{option} must be seconds or a timedelta, not {reprlib.repr(value)}")
    if not (0 < value <= MAX_SECONDS or (zero and value == 0)):
        least = "at least 0" if zero else "above 0"
        raise InvalidValue(f"{option} must be {least} seconds and within 100 years, not {value!r}")
    return float(value)


def timeout(value: object) -> float | None:
    """A caller's timeout, where None waits for ever."""
    return None if value is None else seconds("timeout", value, zero=True)


def whole(option: str, value: object, least: int = 1, most: int = 2**53) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidType(f"{option} must be a whole number, not {reprlib.repr(value)}")
    if not least <= value <= most:
        raise InvalidValue(f"{option} must be from {least} to {most}, not {value}")
    return value


def choice(option: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        allowed = ", ".join(map(repr, choices))
        raise InvalidValue(f"{option} must be one of {allowed}, not {reprlib.repr(value)}")
    return value


def name(option: str, value: object) -> str:
    """Any text of up to 1 kB."""
    if not isinstance(value, str):
        raise InvalidType(f"{option} must be a string, not {reprlib.repr(value)}")
    if len(value) > MAX_NAME_BYTES // 4:
        size = len(value.encode(errors="surrogatepass"))
        if size > MAX_NAME_BYTES:
            raise InvalidValue(f"{option} must be at most {MAX_NAME_BYTES} bytes, not {size}")
    return value


def instant(option: str, value: object) -> datetime:
    if not isinstance(value, datetime):
        raise InvalidType(f"{option} must be a datetime, not {reprlib.repr(value)}")
    if value.utcoffset() is None:
        raise InvalidValue(f"{option} must have a time zone, and {value} is naive: pass tzinfo=")
    return value


def instance(option: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidType(
            f"{option} must be an instance of {kind.__name__}, not {reprlib.repr(value)}"
        )
    return value


def several(option: str, values: Iterable[T]) -> Iterator[T]:
    if not isinstance(values, Iterable) or isinstance(values, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise InvalidType(
            f"{option} must be a list or another iterable, not {reprlib.repr(values)}"
        )
    return iter(values)


def function(option: str, value: object) -> None:
    if not callable(value):
        raise InvalidType(f"{option} must be a function, not {reprlib.repr(value)}")
    if inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value):
        raise InvalidType(f"{option} must not yield: to call a generator runs none of its body")


def threads_are_greenlets() -> bool:
    """Then all share one thread of the system's, and only one event loop can run at a time."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_module_patched("threading")
