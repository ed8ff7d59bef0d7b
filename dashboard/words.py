"""Figures and values as people read them. These are the templates' filters."""

import hashlib
import json
from datetime import datetime

from ..messages import QueueSettings

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_WAITS = {
    "pause": "a pause to end",
    "key": "an earlier task or a dead letter of its key",
    "backoff": "its next attempt",
    "time": "its time",
    "signal": "a signal",
    "children": "its children",
    "rate": "the queue's rate",
    "running_limit": "a place under the running limit",
    "worker": "a worker",
}
SETTINGS = {
    "rate": "Rate",
    "tenant_rate": "Rate per tenant",
    "running": "Running",
    "tenant_running": "Running per tenant",
    "keep_done": "Keep finished tasks",
}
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


def lasted(start: datetime, end: datetime) -> str:
    seconds = max((end - start).total_seconds(), 0)
    return about(seconds) if seconds >= 2 else f"{seconds * 1000:,.0f} ms"


def awaiting(waits_for: str) -> str:
    return _WAITS[waits_for]


def quoted(name: str) -> str:
    return f"“{clip(name, 80)}”"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def settings_as_typed(settings: QueueSettings) -> dict[str, str]:
    """The fields of a queue's form."""
    fields = {"fair": "on"} if settings.fair else {}
    for name in SETTINGS:
        match getattr(settings, name):
            case (tasks, seconds):
                fields |= {name: typed(tasks), f"{name}_seconds": typed(seconds)}
            case value:
                fields[name] = typed(value or None)
    return fields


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
    return "" if value is None else clip(on_one_line(value), 120)


def on_one_line(value: object) -> str:
    return _as_text(value, indent=None)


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
