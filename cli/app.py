"""The command's entry point, and its list of subcommands."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from ..messages import TickwrightError
from . import backlog, capture, demo, nodes, outbox, run, status, timers, transfer, ttl
from .common import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (demo.demo, run.run, status.status, nodes.send, nodes.drain, ttl.ttl):
    app.command()(command)
app.command()(capture.capture)
app.command(context_settings={"ignore_unknown_options": True})(capture.search)
app.command()(transfer.export)
app.command("import")(transfer.load)
app.add_typer(timers.app, name="timers")
app.add_typer(backlog.app, name="backlog")
app.add_typer(outbox.app, name="outbox")
app.add_typer(nodes.spots, name="spots")
app.add_typer(capture.quarantine, name="quarantine")


@app.callback()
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
        app(prog_name="tickwright")
    except (TickwrightError, OSError) as error:
        say(f"Error: {error}", "red", errors=True)
        sys.exit(1)
