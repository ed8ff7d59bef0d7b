"""Figures and values as people read them. These are the templates' filters."""

import hashlib
import json
from datetime import datetime

from ..messages import QueueSettings

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_MOST_SHOWN = 100_000  # characters of one value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(count: int | None) -> str:
    """None is a count that is under way."""
    return "…" if count is None else f"{count:,}"


def about(seconds: float) -> str:
    """A rounded span, such as "3 min"."""
    name, size = next((unit for unit in _UNITS if seconds >= 2 * unit[1]), _UNITS[-1])
    return f"{seconds / size:,.0f} {name}"


def exactly(seconds: float) -> str:
    """A span that somebody has set, such as "90 s" or "2 h"."""
    name, size = next((unit for unit in _UNITS if seconds % unit[1] == 0), _UNITS[-1])
    return f"{typed(seconds / size)} {name}"


def typed(number: float | None) -> str:
    """As it would be typed into a form."""
    return "" if number is None else f"{number:.6f}".rstrip("0").rstrip(".")


def from_now(instant: datetime, now: datetime) -> str:
    ahead = (instant - now).total_seconds()
    if abs(ahead) < 1:
        return "now"
    return f"in {about(ahead)}" if ahead > 0 else f"{about(-ahead)} ago"


def clip(text: str, most: int = 160) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def brief(value: object) -> str:
    """A payload on one short line."""
    return "" if value is None else clip(_as_text(value, indent=None), 120)


def in_full(value: object) -> str:
    text = _as_text(value, indent=2)
    if len(text) > _MOST_SHOWN:
        return f"{text[:_MOST_SHOWN]}\n… and {len(text) - _MOST_SHOWN:,} more characters"
    return text


def _as_text(value: object, indent: int | None) -> str:
    if isinstance(value, bytes):  # it could not be decoded
        return repr(value)
    return json.dumps(value, ensure_ascii=False, indent=indent)


def limits(settings: QueueSettings) -> list[str]:
    def pace(rate: tuple[int, float]) -> str:
        return f"{rate[0]:,}/{exactly(rate[1]).removeprefix('1 ')}"

    phrases = (
        settings.rate and pace(settings.rate),
        settings.tenant_rate and f"{pace(settings.tenant_rate)} per tenant",
        settings.running and f"{settings.running:,} at once",
        settings.tenant_running and f"{settings.tenant_running:,} at once per tenant",
        (own := len(settings.tenant_limits)) and f"tenants with their own limits: {own:,}",
        settings.fair and "fair",
        settings.on_dead == "hold" and "a dead letter holds its key",
    )
    return [phrase for phrase in phrases if phrase]


def digest(text: str) -> str:
    """Stands for an error in an address, for which the error itself may be too long."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
