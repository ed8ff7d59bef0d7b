"""`tickwright send`, `drain` and `spots`."""

import sys
from typing import Annotated

import typer

from ..messages import (
    DrainNode,
    GetStats,
    InvalidValue,
    Pause,
    Resume,
    SetInterval,
    Shutdown,
    Tick,
    UndrainNode,
)
from .common import (
    DEFAULT_STORE,
    Json,
    Store,
    Tenant,
    console,
    duration,
    existing,
    plain,
    print_json,
    report,
    table,
)

Timeout = Annotated[str, typer.Option(help="How long to wait for the answer.")]
_MESSAGES = {
    "pause": Pause,
    "resume": Resume,
    "tick": Tick,
    "stats": GetStats,
    "shutdown": Shutdown,
}

_NAMES = ", ".join([*_MESSAGES, "interval"])

spots = typer.Typer(help="Durable spots.", no_args_is_help=True)


def send(
    node: str,
    actor: str,
    message: Annotated[str, typer.Argument(help=_NAMES)],
    interval: Annotated[str | None, typer.Argument(help="After interval, like 5s.")] = None,
    store: Store = DEFAULT_STORE,
    timeout: Timeout = "30s",
    json: Json = False,
) -> None:
    """Send a control message to an actor of a running node, and print its answer."""
    if message not in (*_MESSAGES, "interval"):
        raise InvalidValue(f"the message must be one of {_NAMES}, not {message!r}")
    if (message == "interval") != (interval is not None):
        raise InvalidValue("interval takes a duration, like 5s, and no other message takes any")
    sent = _MESSAGES[message]() if interval is None else SetInterval(duration("interval", interval))
    with existing(store) as system:
        answer = system.nodes.ask(node, actor, sent, timeout=duration("--timeout", timeout))
    if json or not hasattr(answer, "__attrs_attrs__"):
        report(json, answer, "Done." if answer is None else repr(answer))
    else:
        fields = plain(answer)
        fields |= fields.pop("details", {})
        console().print(table("", ["Field", "Value"], fields.items()))
    if getattr(answer, "abandoned", None) or getattr(answer, "errors", None):
        sys.exit(1)


def drain(
    node: str,
    store: Store = DEFAULT_STORE,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take spots again.")] = False,
    timeout: Timeout = "2m",
    json: Json = False,
) -> None:
    """Move a node's durable spots to the others. It takes no spots from then on."""
    with existing(store) as system:
        if undo:
            system.nodes.ask(node, None, UndrainNode(), timeout=duration("--timeout", timeout))
            return report(json, {"node": node, "draining": False}, f"{node} takes spots again.")
        drained = system.nodes.ask(node, None, DrainNode(), timeout=duration("--timeout", timeout))
    stay = f"; {drained.remaining:,} stay, as no other node takes them" if drained.remaining else ""
    report(json, drained, f"{drained.moved:,} spots moved{stay}.")
    if drained.remaining:
        sys.exit(1)


@spots.command("list")
def list_spots(
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    type: Annotated[str | None, typer.Option(help="Only those of this type.")] = None,
    limit: int = 100,
    after: Annotated[str | None, typer.Option(help="The last id of the page before.")] = None,
    json: Json = False,
) -> None:
    """List spots with their nodes, and why any is parked."""
    with existing(store) as system:
        found = system.spots.list(tenant=tenant, type=type, limit=limit, after=after)
    rows = (
        (
            s.id,
            s.spot_type,
            s.tenant,
            s.epoch,
            s.node or ("asleep" if s.asleep else f"parked: {s.problem}"),
        )
        for s in found
    )
    if json:
        return print_json(found)
    console().print(table("", ["Spot", "Type", "Tenant", ">Epoch", "Node"], rows))


@spots.command()
def move(
    id: str,
    node: Annotated[str | None, typer.Argument(help="By default, the least loaded.")] = None,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Move a spot to another node."""
    with existing(store) as system:
        owner = system.spots.move(id, node)
    report(json, {"id": id, "node": owner}, f"{id} is now on {owner}.")
