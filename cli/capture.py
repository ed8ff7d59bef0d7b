"""`tickwright capture` and `tickwright search`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from ..actors import ActorSystem, CaptureSweeper
from ..messages import InvalidValue, Pause, SourceError, SweepReport, Tick
from ..stores import Transcripts, search_archive
from .common import Json, console, duration, print_json, progress, safe, say

Archive = Annotated[Path, typer.Option(help="The folder of the archives and their index.")]


def capture(
    archive: Archive,
    settle: Annotated[str, typer.Option(help="How long a file must have been unchanged.")] = "5m",
    root: Annotated[
        list[str] | None,
        typer.Option(help="TOOL=FOLDER, for codex, grok or claude-code, in place of their own."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            envvar="TICKWRIGHT_STORE", help="For the records. By default, in the archive."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Archive every Codex, Grok and Claude Code transcript that is ready now."""
    if not all("=" in given for given in root or ()):
        raise InvalidValue("--root must read like codex=/path/to/folder")
    roots = root and {tool: folder for tool, _, folder in (given.partition("=") for given in root)}
    source = Transcripts(archive, roots=roots or None, settle=duration("--settle", settle))
    archive = archive.expanduser()
    archive.mkdir(0o700, parents=True, exist_ok=True)
    if store is None:
        if "?" in str(archive):
            raise InvalidValue("a store's path can't hold a question mark: give --store")
        (archive / "sweeps.db").touch(0o600)
    totals, errors = Counter(captured=0, failed=0, quarantined=0), dict[str, None]()
    with ActorSystem(store or f"sqlite:///{archive / 'sweeps.db'}") as system, progress() as bar:
        sweeper = system.spawn(CaptureSweeper(source, quiet=lambda: True), tick=86400)
        sweeper.ask(Pause())
        task, stuck = bar.add_task("Capturing", total=None), 0
        while stuck < 3:  # a failure of the destination spends no attempt, and would go on for ever
            report: SweepReport = sweeper.ask(Tick(), timeout=None)
            if report.skipped:
                raise SourceError(f"nothing was captured: {report.skipped}")
            totals.update(captured=report.captured, quarantined=report.quarantined)
            errors |= dict.fromkeys(report.errors)
            done = totals["captured"] + totals["quarantined"]
            bar.update(task, completed=done, total=done + report.waiting)
            stuck = 0 if report.captured or report.quarantined else stuck + 1
            if not report.waiting:
                break
        totals["failed"] = totals["quarantined"] + (stuck == 3)
        held = len(system.quarantine.list())
    for error in errors:
        say(error, "red", errors=True)
    if json:
        print_json({**totals, "in_quarantine": held, "errors": list(errors)})
    else:
        say(f"{totals['captured']} captured in {archive}, {held} in quarantine")
    if errors or totals["failed"]:
        sys.exit(1)


def search(
    words: Annotated[list[str], typer.Argument(help="All must be in one turn.")],
    archive: Archive,
    limit: int = 10,
    json: Json = False,
) -> None:
    """Search the archived conversations, best match first."""
    hits = search_archive(archive.expanduser(), " ".join(words), limit=limit)
    if json:
        return print_json(hits)
    for hit in hits:
        say(f"{hit.path}  {hit.source}  {(hit.started or '')[:10]}", "cyan")
        snippet = Text(f"    {safe(hit.snippet)}")
        for start, end in hit.matches:
            snippet.stylize("bold yellow", start + 4, end + 4)
        console().print(snippet, soft_wrap=True)
    if not hits:
        say("No conversation matches.")
