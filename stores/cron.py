"""When a cron timer is next due. Its stored form is the zone, a space and the expression."""

import errno
import functools
import itertools
import logging
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from ..messages import InvalidValue, StoreUnavailable, checks
from ..messages.instants import from_us, to_us
from .contract import LAST_US

log = logging.getLogger("tickwright")

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def stored_cron(expression: object, tz: object) -> str:
    zone = "UTC" if tz is None or tz is UTC else tz.key if isinstance(tz, ZoneInfo) else tz
    if isinstance(zone, tzinfo):
        raise InvalidValue(f"tz must be a ZoneInfo or a name like 'Europe/Berlin', not {zone!r}")
    fields = " ".join(checks.name("cron", expression).split())
    if fields.startswith("@"):
        fields = checks.choice("a cron with @", fields.lower(), _ALIASES)
    return f"{zone_name(checks.name('tz', zone))} {fields}"


def next_after(cron: str, now_us: int) -> int:
    return _next_after(cron, now_us // 1_000_000)


def next_or_parked(cron: str, now_us: int) -> int:
    """For a stored timer. One that can't be read is kept, at the end of time."""
    try:
        return next_after(cron, now_us)
    except InvalidValue as error:
        log.error("a cron timer is parked in the year 2200 until it is set again: %s", error)
        return LAST_US


@functools.lru_cache(maxsize=256)
def _next_after(cron: str, second: int) -> int:
    try:
        from cronsim import CronSim, CronSimError  # it is slow to import, and few need it
    except OSError as error:
        raise StoreUnavailable(f"cronsim can't be loaded now: {error}") from error

    zone, _, expression = cron.partition(" ")
    now_us = second * 1_000_000
    try:
        fields = _ALIASES.get(expression, expression).split()
        # With six fields cronsim would skip or double a time at a change of daylight saving. So it
        # is asked for the minutes and for the seconds apart.
        offsets = _seconds(fields.pop(0)) if len(fields) == 6 else [0]
        start = from_us((second - second % 60 - 1) * 1_000_000).astimezone(zone_named(zone))
        # In an hour that the clocks repeat, cronsim can offer an instant that has passed.
        for minute in CronSim(" ".join(fields), start):
            for offset in offsets:
                if (due := to_us(minute) + offset * 1_000_000) > now_us:
                    return due
    except CronSimError as error:
        raise InvalidValue(f"cron {expression!r} is not valid: {error}") from None
    raise InvalidValue(f"cron {expression!r} never comes due")


@functools.lru_cache(maxsize=256)
def _seconds(field: str) -> list[int]:
    """Those of each minute that the field names."""
    from cronsim import CronSim

    instants = CronSim(f"{field} * * * * *", from_us(59_000_000))
    return sorted({instant.second for instant in itertools.islice(instants, 60)})


def zone_name(typed: str) -> str:
    """As the zone database spells it, which every node can then find."""
    try:
        zone_named(typed)
    except InvalidValue:
        known = {name.lower(): name for name in available_timezones()} | {"z": "UTC"}
        if name := known.get(typed.strip().lower()):
            return name
        raise
    return typed


def zone_named(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise StoreUnavailable(f"the time zone {name!r} can't be read now: {error}") from error
        raise InvalidValue(
            f"tz {name!r} is no time zone on this machine: use a name like 'Europe/Berlin'"
        ) from None
