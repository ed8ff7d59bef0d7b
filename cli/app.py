"""The command's entry point, and its list of subcommands."""

import logging
import sys

import typer

from ..messages import TickwrightError
from .capture import capture, search
from .common import say
from .demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(capture)
app.command(context_settings={"ignore_unknown_options": True})(search)


@app.callback()
def tickwright() -> None:
    """Supervised actors, durable timers and leased queues inside your own process."""


def main() -> None:
    # The commands print what went wrong themselves. `run` sets up real logging.
    logging.getLogger("tickwright").addHandler(logging.NullHandler())
    try:
        app(prog_name="tickwright")
    except (TickwrightError, OSError) as error:
        say(f"Error: {error}", "red", errors=True)
        sys.exit(1)
