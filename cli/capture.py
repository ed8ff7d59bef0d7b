"""`tickwright capture` and `tickwright search`."""

import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from ..actors import ActorSystem, CaptureSweeper
from ..messages import Conversation, InvalidValue, Pause, SourceError, SweepReport, Tick
from ..stores import Transcripts, search_archive
from .common import (
    DEFAULT_STORE,
    Json,
    Store,
    console,
    duration,
    existing,
    print_json,
    progress,
    report,
    safe,
    say,
    table,
)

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
    roots = {tool: folder for tool, _, folder in (given.partition("=") for given in root or ())}
    if len(roots) < len(root or ()):
        raise InvalidValue("--root takes one folder for each tool")
    written: list[Conversation] = []
    source = Transcripts(
        archive, roots=roots or None, settle=duration("--settle", settle), on_capture=written.append
    )
    archive = archive.expanduser()
    archive.mkdir(0o700, parents=True, exist_ok=True)
    hint = ""
    if store is None:
        if "?" in str(archive):
            raise InvalidValue("a store's path can't hold a question mark: give --store")
        (archive / "sweeps.db").touch(0o600)
        store, hint = (own := f"sqlite:///{archive / 'sweeps.db'}"), f" --store {shlex.quote(own)}"
    totals, errors = Counter(captured=0, failed=0, quarantined=0), dict[str, None]()
    with ActorSystem(store) as system, progress() as bar:
        sweeper = system.spawn(CaptureSweeper(source, quiet=lambda: True), tick=86400)
        sweeper.ask(Pause())
        task, stuck = bar.add_task("Capturing", total=None), 0
        while stuck < 3:  # a failure of the destination spends no attempt, and would go on for ever
            swept: SweepReport = sweeper.ask(Tick(), timeout=None)
            if swept.skipped:
                raise SourceError(f"nothing was captured: {swept.skipped}")
            totals.update(captured=swept.captured, quarantined=swept.quarantined)
            errors |= dict.fromkeys(swept.errors)
            done = totals["captured"] + totals["quarantined"]
            bar.update(task, completed=done, total=done + swept.waiting)
            stuck = 0 if swept.captured or swept.quarantined else stuck + 1
            if not swept.waiting:
                break
        totals["failed"] = totals["quarantined"] + (stuck == 3)
        held = len(system.quarantine.list())
    # The sweeps count files. One without a prompt gets no archive, and two may share one.
    read, totals["captured"] = totals["captured"], len({each.number for each in written})
    totals["passed_over"] = read - len(written)
    for error in errors:
        say(error, "red", errors=True)
    if json:
        print_json({**totals, "in_quarantine": held, "errors": list(errors)})
    else:
        say(f"{totals['captured']} captured in {archive}, {held} in quarantine")
        if count := totals["passed_over"]:
            say(f"Passed over, as old copies or for want of a prompt: {count}")
        if held:
            say(f"To see why: tickwright quarantine list{hint}")
        elif not read and not errors:
            say(f"No new transcript in the tools' folders has been unchanged for {settle}.")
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


quarantine = typer.Typer(help="Files that capture has given up on.", no_args_is_help=True)


@quarantine.command("list")
def list_quarantined(store: Store = DEFAULT_STORE, json: Json = False) -> None:
    """List them, each with its error."""
    with existing(store) as system:
        held = system.quarantine.list()
    rows = ((found.item, found.machine, found.error) for found in held)
    print_json(held) if json else console().print(table("", ["File", "Machine", "Error"], rows))


@quarantine.command()
def retry(file: str, store: Store = DEFAULT_STORE, json: Json = False) -> None:
    """Give a file new attempts, at the next sweep."""
    with existing(store) as system:
        count = system.quarantine.retry(file)
    if not count:
        raise InvalidValue(f"{file} is not in quarantine")
    report(json, {"retried": count}, "It will be tried again at the next sweep.")
