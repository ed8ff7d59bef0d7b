"""Times as tables hold them, and what is likely wrong with one that can't be read."""

import re
import reprlib
from datetime import datetime, tzinfo
from fractions import Fraction

from ...messages.instants import to_us
from ..contract import LAST_US

# Seconds that are read as milliseconds land in 1970, so nothing that early is believed.
FIRST_US = 157_766_400_000_000  # 1975
_MICROSECONDS = {"s": 10**6, "ms": 1000, "us": 1, "ns": Fraction(1, 1000), "julian": 86_400 * 10**6}
UNITS = ("iso", *_MICROSECONDS)

# Also a PostgreSQL pattern.
ISO_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
ISO_TIME = "[T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{1,9})?)?"
ISO_ZONE = " ?(Z|[+-](0[0-9]|1[0-5])(:?[0-5][0-9])?)"
_ISO = re.compile(f"{ISO_DATE}({ISO_TIME}({ISO_ZONE})?)?")


def in_unit(unix_us: int, unit: str) -> int | float:
    value = Fraction(unix_us) / _MICROSECONDS[unit] + Fraction(4881175, 2) * (unit == "julian")
    return int(value) if value.denominator == 1 else float(value)


def parse_iso(value: object, zone: tzinfo) -> int | None:
    if not isinstance(value, str) or not _ISO.fullmatch(value):
        return None
    try:
        instant = datetime.fromisoformat(value[:11] + value[11:].replace(" ", ""))
    except ValueError:
        return None
    if instant.tzinfo:
        unix_us = to_us(instant)
    else:  # where the clocks change, the later reading keeps the row longer
        unix_us = max(to_us(instant.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    return unix_us if FIRST_US <= unix_us <= LAST_US else None


def likely_cause(column: str, value: object, unit: str | None, zone: tzinfo) -> str:
    hint = "it is no time from 1975 to 2200"
    if isinstance(value, str):
        if parse_iso(value, zone):
            hint = 'try unit="iso"'
        elif re.fullmatch(r"[0-9.]+", value):
            hint = "it is a number stored as text"
    elif isinstance(value, int | float):
        for other in _MICROSECONDS:
            if in_unit(FIRST_US, other) <= value <= in_unit(LAST_US, other):
                hint = f'try unit="{other}"'
    return f"column {column!r} holds {reprlib.repr(value)}, which unit={unit!r} can't read: {hint}"
