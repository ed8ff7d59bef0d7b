"""Instants as whole microseconds since 1970, which is how they are stored."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def from_us(unix_us: int) -> datetime:
    return _EPOCH + unix_us * _MICROSECOND


def to_us(instant: datetime) -> int:
    return (instant - _EPOCH) // _MICROSECOND
