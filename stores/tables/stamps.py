"""Times as tables hold them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from fractions import Fraction

from ...messages.instants import from_us, to_us
from ..contract.timers import LAST_US

# Seconds that are read as milliseconds land in 1970, so nothing that early is believed.
FIRST_US = 157_766_400_000_000  # 1975
_MICROSECONDS = {"s": 10**6, "ms": 1000, "us": 1, "ns": Fraction(1, 1000), "julian": 86_400 * 10**6}
_JULIAN_1970 = Fraction(4881175, 2)
UNITS = ("iso", *_MICROSECONDS)

# These are PostgreSQL patterns too. docs/ttl.md lists the spellings.
_MONTH, _DAY = "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
_DATE = f"[0-9]{{4}}(?:-{_MONTH}-|/{_MONTH}/){_DAY}"
_TIME = "[Tt ](?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:[.,][0-9]{1,9})?)?"
_OFFSET = "[+-](?:0[0-9]|1[0-5])(?::?[0-5][0-9])?"
_REGION = r"\[[A-Za-z0-9_/+-]+\]"
# A name after an offset only repeats it. An offset after UTC has either sign, by who wrote it.
_NAMED_OFFSET = f"{_OFFSET}(?: [A-Za-z]{{2,6}}| [+-][0-9]{{2,4}}|{_REGION})?"
_ZONE = f"(?:(?:[Zz]|UTC|GMT)(?:{_REGION})?|{_NAMED_OFFSET})"
_MONOTONIC = " m=[+-][0-9]+[.][0-9]+"  # as Go adds
SPELLING = f"{_DATE}(?:{_TIME}(?: ?{_ZONE}(?:{_MONOTONIC})?)?)?"
# The parts of a text that has that spelling.
LOCAL_PART = "^.{10}(?:.[0-9:.,]+)?"
OFFSET_PART = "^.{11}[0-9:.,]+ ?([+-][0-9:]+)"
_IS_SPELLED, _LOCAL, _OFFSET_OF = (re.compile(p) for p in (SPELLING, LOCAL_PART, OFFSET_PART))
_AS_ISO = str.maketrans("/,", "-.")


def in_unit(unix_us: int, unit: str) -> int | float:
    value = Fraction(unix_us) / _MICROSECONDS[unit] + _JULIAN_1970 * (unit == "julian")
    return int(value) if value.denominator == 1 else float(value)


def from_unit(value: Fraction, unit: str) -> int:
    return int((value - _JULIAN_1970 * (unit == "julian")) * _MICROSECONDS[unit])


def machine_lag(near_us: int) -> int:
    """By how many seconds this machine's clocks are behind UTC, at most, around that time."""
    instants = (from_us(max(near_us, FIRST_US)) + timedelta(hours=hours) for hours in (-3, 0, 3))
    offsets = (instant.astimezone().utcoffset() or timedelta() for instant in instants)
    return max(-round(min(offsets).total_seconds()), 0)


def parse_iso(value: object, zone: tzinfo | None) -> int | None:
    """A time that names no zone is in `zone`, or else the later of UTC's and the machine's."""
    text = value.strip(" ") if isinstance(value, str) else ""
    if not _IS_SPELLED.fullmatch(text) or not (local := _LOCAL.match(text)):
        return None
    offset = found[1] if (found := _OFFSET_OF.match(text)) else "Z" if local[0] != text else ""
    try:
        instant = datetime.fromisoformat(local[0].translate(_AS_ISO) + offset)
    except ValueError:
        return None
    if not 1974 <= instant.year <= 2200:
        return None
    if ":" not in text:  # a bare date counts from its end
        instant += timedelta(days=1)
    zones = [instant.tzinfo or zone] if instant.tzinfo or zone else [UTC, None]
    # Where the clocks change, the later reading keeps the row longer.
    readings = (instant.replace(tzinfo=each, fold=fold) for each in zones for fold in (0, 1))
    unix_us = max(to_us(reading.astimezone(UTC)) for reading in readings)
    return unix_us if FIRST_US <= unix_us <= LAST_US else None
