"""When a cron timer is next due. Its stored form is the zone, a space and the expression."""

import errno
import functools
import itertools
import logging
import re
from collections.abc import Iterator
from datetime import UTC, timedelta, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from ...messages import InvalidValue, StoreUnavailable, checks
from ...messages.instants import from_us, to_us
from ..contract.timers import LAST_US

log = logging.getLogger("tickwright")

_LONGEST_CHANGE = timedelta(hours=3)  # of a zone's clocks
_TO_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-7])-(?:SUN|0)\b", re.IGNORECASE)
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
        from cronsim import CronSimError  # it is slow to import, and few need it
    except OSError as error:
        raise StoreUnavailable(f"cronsim can't be loaded now: {error}") from error

    zone, _, expression = cron.partition(" ")
    now_us = second * 1_000_000
    try:
        fields = _ALIASES.get(expression, expression).split()
        # With six fields cronsim would skip or double a time at a change of daylight saving. So it
        # is asked for the minutes and for the seconds apart.
        offsets = _seconds(fields.pop(0)) if len(fields) == 6 else [0]
        fields[4:] = (_TO_SUNDAY.sub(r"\1-7", days) for days in fields[4:])
        # In an hour that the clocks repeat, an instant that has passed can be offered.
        for minute in _minutes(fields, (second - second % 60 - 1) * 1_000_000, zone_named(zone)):
            for offset in offsets:
                if (due := minute + offset * 1_000_000) > now_us:
                    return due
    except CronSimError as error:
        raise InvalidValue(f"cron {expression!r} is not valid: {error}") from None
    raise InvalidValue(f"cron {expression!r} never comes due")


def _minutes(fields: list[str], start_us: int, zone: tzinfo) -> Iterator[int]:
    """Those that five fields name, in order, from about `start_us` on."""
    from cronsim import CronSim

    expression, start = " ".join(fields), from_us(start_us)
    if zone is UTC or not any(field.startswith("*") for field in fields[:2]):
        yield from map(to_us, CronSim(expression, start.astimezone(zone)))
        return
    # With a wildcard, it is due whenever the zone's clocks show a time that fits. cronsim steps by
    # whole hours, and so passes over such times where the clocks change by half an hour.
    shown = (
        (start + ahead).astimezone(zone).replace(tzinfo=None) - ahead
        for ahead in (timedelta(), _LONGEST_CHANGE)
    )
    repeats: list[int] = []
    for time in CronSim(expression, min(shown)):
        first, second = (to_us(time.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
        if first <= second:  # or else the clocks skip it
            while repeats and repeats[0] < first:
                yield repeats.pop(0)
            yield first
            repeats += [second] * (second > first)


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


def is_zone(name: str) -> bool:
    try:
        zone_named(name)
    except InvalidValue:
        return False
    return True


def zone_named(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise StoreUnavailable(f"the time zone {name!r} can't be read now: {error}") from error
        raise InvalidValue(
            f"tz {name!r} is no time zone on this machine: use a name like 'Europe/Berlin'"
        ) from None
