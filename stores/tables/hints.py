"""What is likely wrong with a time that can't be read.

Many encodings of time look like a Unix time of long ago, and to follow a wrong hint would remove
live rows. So a unit is suggested only if its date is near the present, and always with that date.
"""

import contextlib
import math
import re
import reprlib
from collections.abc import Iterator
from datetime import UTC, datetime
from fractions import Fraction

from ...messages.instants import from_us, to_us
from ..contract.timers import LAST_US
from .stamps import FIRST_US, UNITS, from_unit, parse_iso

_NEAR_US = 15 * 365 * 86_400 * 10**6
_UNIT_WORDS = {
    "s": "Unix seconds",
    "ms": "Unix milliseconds",
    "us": "Unix microseconds",
    "ns": "Unix nanoseconds",
    "julian": "a Julian day",
}
# Encodings that no unit reads: the year that each counts from, and the microseconds in one.
_OTHERS = {
    ".NET ticks": (1, Fraction(1, 10)),
    "a Windows file time": (1601, Fraction(1, 10)),
    "microseconds since 1601": (1601, 1),
    "seconds since 2001": (2001, 10**6),
    "milliseconds since 2001": (2001, 1000),
    "nanoseconds since 2001": (2001, Fraction(1, 1000)),
}
_DIGITS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def likely_cause(column: str, value: object, unit: str | None, now_us: int) -> str:
    hint = "it is no time from 1975 to 2200"
    if isinstance(value, str):
        hint = _of_text(value, unit) or hint
    elif isinstance(value, int | float) and math.isfinite(value):
        hint = _of_number(Fraction(value), now_us) or hint
    reader = f'unit="{unit}"' if unit else "Tickwright"
    return f"column {column!r} holds {reprlib.repr(value)}, which {reader} can't read: {hint}"


def _of_text(text: str, unit: str | None) -> str | None:
    if unix_us := parse_iso(text, UTC):
        if unit == "iso":
            return "its column's type is no text"
        return f'if it means {_shown(unix_us)}, try unit="iso"'
    if re.fullmatch(r" *[0-9.]+ *", text):
        return "it is a number stored as text"
    if parse_iso(re.sub(" [A-Z]{2,5}$", "", text), UTC):
        return "a zone's abbreviation without an offset can mean several zones"
    return None


def _of_number(number: Fraction, now_us: int) -> str | None:
    def distance(unix_us: int) -> int:
        return abs(unix_us - now_us)

    ours = {unit: from_unit(number, unit) for unit in UNITS if unit != "iso"}
    unit = min(ours, key=lambda unit: distance(ours[unit]))
    readable = FIRST_US <= ours[unit] <= LAST_US
    rivals = [
        (distance(unix_us), f"as {name} it is {_shown(unix_us)}")
        for name, unix_us in _other_readings(number)
        if FIRST_US <= unix_us <= LAST_US and distance(unix_us) <= distance(ours[unit])
    ]
    rival = f"{min(rivals)[1]}, which no unit reads" if rivals else None
    if not readable:
        return rival
    if not rival and distance(ours[unit]) <= _NEAR_US:
        return f'if it means {_shown(ours[unit])}, try unit="{unit}"'
    doubt = f", but {rival}" if rival else ""
    return (
        f"as {_UNIT_WORDS[unit]} it would be {_shown(ours[unit])}{doubt}. "
        "A unit that gives too early a date removes live rows"
    )


def _other_readings(number: Fraction) -> Iterator[tuple[str, int]]:
    for name, (year, microseconds) in _OTHERS.items():
        yield name, to_us(datetime(year, 1, 1, tzinfo=UTC)) + int(number * microseconds)
    if layout := _DIGITS.get(len(digits := str(number))):
        with contextlib.suppress(ValueError):  # they make no date
            yield "the digits of a date", to_us(datetime.strptime(f"{digits}Z", f"{layout}%z"))


def _shown(unix_us: int) -> str:
    return f"{from_us(unix_us):%Y-%m-%d %H:%M} UTC"
