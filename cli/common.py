"""What the subcommands share: options, durations, and output for people and for scripts."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any

import attrs
import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from ..actors import ActorSystem
from ..messages import InvalidValue

DEFAULT_STORE = "sqlite:///tickwright.db"
Store = Annotated[str, typer.Option(envvar="TICKWRIGHT_STORE", help="The store's URL.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Headers = Annotated[list[str] | None, typer.Option(help="NAME=VALUE; may be repeated.")]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)\s*(ms|[smhdw])\s*"
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def existing(store: str) -> ActorSystem:
    """For the commands that must never make a store, as a mistyped URL would."""
    return ActorSystem(store, create=False)


def duration(option: str, text: str) -> float:
    """Seconds, from the likes of 30s, 5m, 1h30m and 30d. Only 0 may go without a unit."""
    text = text.strip()
    if text != "0" and not re.fullmatch(f"(?:{_PART})+", text):
        raise InvalidValue(f"{option} must read like 30s, 5m, 12h or 30d, not {text[:40]!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))


def json_of(option: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{option} is not JSON: {error}") from None


def headers_of(given: list[str] | None) -> dict[str, str]:
    for header in (header for header in given or () if "=" not in header):
        raise InvalidValue(f"--header must read like request=r1, not {header[:40]!r}")
    headers: dict[str, str] = {}
    for name, _, value in (header.partition("=") for header in given or ()):
        if headers.setdefault(name, value) != value:
            raise InvalidValue(f"--header gives {name[:40]!r} two values")
    return headers


def span(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds >= 2 * _UNITS[unit]), "s")
    return f"{seconds / _UNITS[unit]:.{int(seconds < 10)}f}{unit}"


def safe(value: object) -> str:
    """Users' text, with nothing in it that a terminal would obey."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


_PIPED_WIDTH = 10_000  # so that a row stays one line, for grep


def console(*, errors: bool = False) -> Console:
    made = Console(stderr=errors, markup=False, highlight=False, emoji=False)
    if not made.is_terminal and "COLUMNS" not in os.environ:
        made.width = _PIPED_WIDTH
    return made


def say(text: str, style: str = "", *, errors: bool = False) -> None:
    console(errors=errors).print(safe(text), style=style, soft_wrap=True)


def progress() -> Progress:
    errors = console(errors=True)
    errors.quiet = not errors.is_terminal  # rich 13 ends even a disabled bar with an empty line
    return Progress(console=errors, transient=True, disable=not errors.is_terminal)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name begins with ">" is right-aligned."""
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    shown.title, shown.title_justify, shown.title_style = title or None, "left", "bold cyan"
    for name in columns:
        shown.add_column(
            name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        shown.add_row(*map(_cell, row))
    return shown


def _cell(value: object) -> Text:
    if isinstance(value, datetime):
        value = f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    if isinstance(value, Text):
        return value
    return Text(f"{value:,}" if type(value) is int else "" if value is None else safe(value))


def plain(value: Any) -> Any:
    """For `json.dumps`, what it doesn't know."""
    if hasattr(value, "__attrs_attrs__"):
        return attrs.asdict(value, recurse=False)
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_json(value: object) -> None:
    print(json.dumps(value, default=plain), flush=True)


def report(json_wanted: bool, value: object, text: str) -> None:
    print_json(value) if json_wanted else say(text)
