"""The single values that JSON lacks."""

import base64
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

PLAIN = (str, int, bool, type(None))
TOO_BIG = 10**4300  # Python neither writes nor reads an int with more digits
_SECOND_TIME = "fold"  # in place of a zone: a naive time, in an hour that the clocks repeat


def check_size(number: int) -> None:
    if not -TOO_BIG < number < TOO_BIG:
        raise ValueError("an int may have up to 4,300 digits")


def zone_of(instant: datetime) -> str | None:
    """What its ISO form lacks. An offset alone goes wrong when the clocks change."""
    if instant.tzinfo is None:
        return _SECOND_TIME if instant.fold else None
    return instant.tzinfo.key if isinstance(instant.tzinfo, ZoneInfo) else None


def in_zone(instant: datetime, zone: str) -> datetime:
    if zone == _SECOND_TIME:
        return instant.replace(fold=1)
    local = instant.replace(tzinfo=ZoneInfo(zone))
    return local if local.utcoffset() == instant.utcoffset() else instant.astimezone(local.tzinfo)


def _write_instant(instant: datetime) -> str:
    """With its zone, as in RFC 9557."""
    zone = zone_of(instant)
    return f"{instant.isoformat()}[{zone}]" if zone else instant.isoformat()


def _read_instant(text: str) -> datetime:
    stamp, _, zone = text.removesuffix("]").partition("[")
    instant = datetime.fromisoformat(stamp)
    return in_zone(instant, zone) if zone else instant


# How each is written, and how it is read.
SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    datetime: (_write_instant, _read_instant),
    date: (date.isoformat, date.fromisoformat),
    timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda n: timedelta(*n)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
}
