"""`tickwright outbox`: what waits in an application's outbox, and what is set aside there."""

from collections.abc import Callable
from typing import Annotated

import typer

from ..actors import Outbox
from ..messages import InvalidValue
from .common import Json, console, print_json, report, say, span, table

Database = Annotated[
    str | None,
    typer.Option(envvar="TICKWRIGHT_OUTBOX", help="The URL of the application's database."),
]
Numbers = Annotated[list[int] | None, typer.Argument(help="As `outbox status` shows them.")]
All = Annotated[bool, typer.Option("--all", help="All that are set aside.")]


def outbox_of(context: typer.Context, database: str | None) -> Outbox | None:
    """A Django project has given the command its own."""
    return context.obj if database is None else Outbox(database)


def make_app(by_default: Callable[[], Outbox] | None = None) -> typer.Typer:
    app = typer.Typer(help="The calls in an application's outbox.", no_args_is_help=True)

    def outbox_at(database: str | None) -> Outbox:
        if database is not None:
            return Outbox(database)
        if by_default is None:
            raise InvalidValue("give --database, the URL of the application's database")
        return by_default()

    @app.command()
    def status(database: Database = None, limit: int = 50, json: Json = False) -> None:
        """Count the calls that wait, and list those that are set aside."""
        outbox = outbox_at(database)
        stats, refused = outbox.stats(), outbox.refused(limit=limit)
        if json:
            return print_json({"stats": stats, "refused": refused})
        oldest = f", the oldest for {span(stats.oldest_age)}" if stats.waiting else ""
        say(f"{stats.waiting:,} waiting{oldest}. {stats.refused:,} set aside.")
        if refused:
            rows = ((str(it.number), it.made_at, it.reason, it.call[:200]) for it in refused)
            console().print(table("", [">Number", "Made", "Reason", "Call"], rows))

    @app.command()
    def retry(
        numbers: Numbers = None,
        everything: All = False,
        database: Database = None,
        json: Json = False,
    ) -> None:
        """Have calls that are set aside tried again."""
        count = outbox_at(database).retry(_chosen(numbers, everything))
        report(json, {"retried": count}, f"{count:,} retried.")

    @app.command()
    def discard(
        numbers: Numbers = None,
        everything: All = False,
        database: Database = None,
        json: Json = False,
    ) -> None:
        """Delete calls that are set aside."""
        count = outbox_at(database).discard(_chosen(numbers, everything))
        report(json, {"discarded": count}, f"{count:,} discarded.")

    return app


def _chosen(numbers: list[int] | None, everything: bool) -> list[int] | None:
    if bool(numbers) == everything:
        raise InvalidValue("give the numbers of calls, or --all")
    return numbers or None
