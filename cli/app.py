"""The command's entry point, and its list of subcommands."""

import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ..messages import TickwrightError
from . import (
    backlog,
    capture,
    dashboard,
    demo,
    erase,
    function_tasks,
    nodes,
    outbox,
    run,
    status,
    timers,
    transfer,
    ttl,
)
from .common import say
from .health import health
from .repeats import refuse_repeated_options


def make_app(run_node: Callable[..., None], of_outbox: typer.Typer) -> typer.Typer:
    """A Django project brings its own way to run a node, and its own outbox."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(tickwright)
    app.command()(demo.demo)
    app.command("run")(run_node)
    for command in (status.status, health, nodes.send, nodes.drain, ttl.ttl, capture.capture):
        app.command()(command)
    app.command(context_settings={"ignore_unknown_options": True})(capture.search)
    app.command()(dashboard.dashboard)
    app.command()(erase.erase)
    app.command()(transfer.export)
    app.command("import")(transfer.load)
    app.add_typer(function_tasks.app, name="task")
    app.add_typer(timers.app, name="timers")
    app.add_typer(backlog.app, name="backlog")
    app.add_typer(of_outbox, name="outbox")
    app.add_typer(nodes.spots, name="spots")
    app.add_typer(capture.quarantine, name="quarantine")
    refuse_repeated_options(app)
    return app


def tickwright(
    store: Annotated[str | None, typer.Option(help="The store's URL, for any subcommand.")] = None,
) -> None:
    """Supervised actors, durable timers and leased queues inside your own process."""
    if store is not None:
        os.environ["TICKWRIGHT_STORE"] = store


def main() -> None:
    # The commands print what went wrong themselves. `run` sets up real logging.
    logging.getLogger("tickwright").addHandler(logging.NullHandler())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a console may lack some of the users' characters
            stream.reconfigure(errors="replace")
    try:
        make_app(run.run, outbox.make_app())(prog_name="tickwright")
    except (TickwrightError, OSError) as error:
        say(f"Error: {error}", "red", errors=True)
        sys.exit(1)
