"""The command's entry point, and its list of subcommands."""

import sys

import typer
from rich.console import Console

from ..messages import TickwrightError
from .demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def tickwright() -> None:
    """Supervised actors, durable timers and leased queues inside your own process."""


def main() -> None:
    try:
        app(prog_name="tickwright")
    except TickwrightError as error:
        Console(stderr=True, markup=False, highlight=False).print(f"Error: {error}", style="red")
        sys.exit(1)
