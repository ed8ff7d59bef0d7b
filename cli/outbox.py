"""`tickwright outbox`: what waits in an application's outbox, and what is set aside there."""

from typing import Annotated

import typer

from ..actors import Outbox
from ..messages import InvalidValue
from .common import Json, console, print_json, report, say, span, table

Database = Annotated[
    str, typer.Option(envvar="TICKWRIGHT_OUTBOX", help="The URL of the application's database.")
]
Numbers = Annotated[list[int] | None, typer.Argument(help="As `outbox status` shows them.")]
All = Annotated[bool, typer.Option("--all", help="All that are set aside.")]

app = typer.Typer(help="The calls in an application's outbox.", no_args_is_help=True)


@app.command()
def status(database: Database, limit: int = 50, json: Json = False) -> None:
    """Count the calls that wait, and list those that are set aside."""
    outbox = Outbox(database)
    stats, refused = outbox.stats(), outbox.refused(limit=limit)
    if json:
        return print_json({"stats": stats, "refused": refused})
    oldest = f", the oldest for {span(stats.oldest_age)}" if stats.waiting else ""
    say(f"{stats.waiting:,} waiting{oldest}. {stats.refused:,} set aside.")
    if refused:
        rows = ((str(call.number), call.made_at, call.reason, call.call[:200]) for call in refused)
        console().print(table("", [">Number", "Made", "Reason", "Call"], rows))


@app.command()
def retry(
    database: Database, numbers: Numbers = None, everything: All = False, json: Json = False
) -> None:
    """Have calls that are set aside tried again."""
    count = Outbox(database).retry(_chosen(numbers, everything))
    report(json, {"retried": count}, f"{count:,} retried.")


@app.command()
def discard(
    database: Database, numbers: Numbers = None, everything: All = False, json: Json = False
) -> None:
    """Delete calls that are set aside."""
    count = Outbox(database).discard(_chosen(numbers, everything))
    report(json, {"discarded": count}, f"{count:,} discarded.")


def _chosen(numbers: list[int] | None, everything: bool) -> list[int] | None:
    if bool(numbers) == everything:
        raise InvalidValue("give the numbers of calls, or --all")
    return numbers or None
