"""When a cron timer is next due. Its stored form is the zone, a space and the expression."""

import functools
import logging
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo

from ..messages import InvalidValue, checks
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
    zone_named(checks.name("tz", zone))
    return f"{zone} {' '.join(checks.name('cron', expression).split())}"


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
    from cronsim import CronSim, CronSimError

    zone, _, expression = cron.partition(" ")
    now_us = second * 1_000_000
    try:
        start = from_us(now_us).astimezone(zone_named(zone))
        # In an hour that the clocks repeat, cronsim can offer an instant that has passed.
        for instant in CronSim(_ALIASES.get(expression, expression), start):
            if to_us(instant) > now_us:
                return to_us(instant)
    except CronSimError as error:
        raise InvalidValue(f"cron {expression!r} is not valid: {error}") from None
    raise InvalidValue(f"cron {expression!r} never comes due")


def zone_named(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidValue(
            f"tz {name!r} is no time zone on this machine: use a name like 'Europe/Berlin'"
        ) from None
