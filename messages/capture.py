"""What the `CaptureSweeper` reports, and conversations as it reads and archives them."""

import logging
from pathlib import Path

import attrs

from .events import Event


@attrs.frozen
class SweepReport:
    """One sweep. `quarantined` counts those that it put there, and `waiting` those still ready.

    `skipped` says why there was no sweep, and `errors` what went wrong in it.
    """

    captured: int = 0
    failed: int = 0
    quarantined: int = 0
    waiting: int = 0
    skipped: str | None = None
    errors: tuple[str, ...] = ()


@attrs.frozen
class CaptureFailed(Event):
    """The capture of an item raised. It is tried again unless it is now `quarantined`."""

    log_level = logging.WARNING
    item: str
    error: str
    quarantined: bool


@attrs.frozen
class SourceFailed(Event):
    """A source, or a part of it, can't be listed."""

    log_level = logging.WARNING
    source: str
    error: str


@attrs.frozen
class CaptureOff(Event):
    """Emitted once, by a sweeper that is switched off or has nothing to look at."""

    actor: str
    reason: str


@attrs.frozen
class Quarantined:
    """An item that is passed over until it changes or is retried."""

    item: str
    machine: str
    attempts: int
    error: str


@attrs.frozen
class Turn:
    """`role` is "user" or "assistant". `tools` are the calls that followed, in brief."""

    role: str
    text: str
    tools: tuple[str, ...] = ()


@attrs.frozen
class Transcript:
    """Times are as the tool wrote them. `commands` are those that the person ran with `!`."""

    source: str
    id: str
    directory: str | None
    started: str | None
    ended: str | None
    damaged_lines: int
    turns: tuple[Turn, ...] = ()
    commands: tuple[str, ...] = attrs.field(default=(), kw_only=True, hash=False)


@attrs.frozen
class Conversation:
    """A transcript's archive, at `path`. `transcript` is the tool's own file."""

    number: int
    path: Path
    transcript: Path
    source: str
    id: str
    turn_count: int


@attrs.frozen
class SearchHit:
    """`matches` are the start and end of each matching part of `snippet`."""

    number: int
    path: Path
    source: str
    started: str | None
    snippet: str
    matches: tuple[tuple[int, int], ...]
