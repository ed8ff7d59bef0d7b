"""`tickwright dashboard`."""

import contextlib
import importlib.util
from typing import Annotated

import typer

from ..actors import ActorSystem
from ..messages import TickwrightError
from .common import DEFAULT_STORE, Store
from .demo.live import live_cluster
from .outbox import Database, outbox_of


def dashboard(
    context: typer.Context,
    store: Store = DEFAULT_STORE,
    database: Database = None,
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no action.")] = False,
    demo: Annotated[
        bool, typer.Option("--demo", help="Show a live cluster of its own, and not the store.")
    ] = False,
    browser: Annotated[bool, typer.Option("--open", help="Open it in your browser.")] = False,
) -> None:
    """Serve the dashboard on loopback, and print its address, which holds a token."""
    if not all(map(importlib.util.find_spec, ("jinja2", "starlette", "uvicorn"))):
        raise TickwrightError("the dashboard needs its extra: pip install 'tickwright[dashboard]'")
    from .loopback import listen, serve

    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(port))
        if demo:
            store, outbox = stack.enter_context(live_cluster())
        else:
            outbox = outbox_of(context, database)
        system = stack.enter_context(ActorSystem(store, create=False, outbox=outbox))
        system.nodes.list()  # a mistyped store is best told of now
        serve(system, listener, read_only=read_only, browser=browser)
