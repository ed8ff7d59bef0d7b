"""`tickwright status`."""

import contextlib
import time
from collections.abc import Iterator
from typing import Annotated, Any

import attrs
import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..actors import ActorSystem
from ..messages import (
    ActorStats,
    NodeInfo,
    OutboxStats,
    Quarantined,
    QueueSettings,
    QueueStats,
    SourceError,
    StoreError,
    TimerStats,
)
from .common import DEFAULT_STORE, Json, Store, console, print_json, safe, span, table
from .outbox import Database, outbox_of

_MOST = 20  # rows of queues and of files
_STYLES = {"ok": "green", "running": "green", "failed": "bold red"}
_PROGRESS = {
    "timers_fired": "fired",
    "tasks": "done",
    "failures": "failed",
    "spots": "spots",
    "rows_expired": "expired",
    "rows_examined": "examined",
    "rows_unreadable": "unreadable",
    "captured": "captured",
    "files_waiting": "waiting",
    "quarantined": "quarantined",
}


@attrs.frozen
class Status:
    nodes: list[NodeInfo]
    timers: TimerStats
    queues: dict[str, QueueStats]
    parked_spots: int
    quarantined: list[Quarantined]
    settings: dict[str, QueueSettings]
    outbox: OutboxStats | None
    outbox_error: str | None


def status(
    context: typer.Context,
    store: Store = DEFAULT_STORE,
    database: Database = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    json: Json = False,
) -> None:
    """Show the nodes, their actors, the timers, queues and spots, and files in quarantine."""
    system = ActorSystem(store, create=False, outbox=outbox_of(context, database))
    with system, contextlib.suppress(KeyboardInterrupt):
        first = _look(system)
        if json:
            print_json(first)
            while watch:
                time.sleep(1)
                print_json(_look(system))
        elif not watch:
            console().print(Group(*_show(first)))
        else:
            with Live(_fitted(first), console=console(), auto_refresh=False) as live:
                while True:
                    time.sleep(1)
                    try:
                        live.update(_fitted(_look(system)), refresh=True)
                    except StoreError as error:
                        live.update(Text(safe(error), "red"), refresh=True)


def _look(system: ActorSystem) -> Status:
    outbox = outbox_error = None
    try:
        outbox = system.outbox and system.outbox.stats()
    except SourceError as error:
        outbox_error = str(error)
    return Status(
        system.nodes.list(),
        system.timers.stats(),
        system.backlog.stats(),
        system.spots.stats().get(None, 0),
        system.quarantine.list(),
        system.backlog.all_settings(),
        outbox,
        outbox_error,
    )


def _show(now: Status, detailed: int | None = None) -> Iterator[RenderableType]:
    timers = now.timers
    late = f", by up to {span(timers.overdue_by)}" if timers.overdue else ""
    style = "red" if timers.overdue_by > 5 else ""
    yield Text.assemble(
        ("Timers  ", "bold cyan"),
        (f"{timers.waiting:,} waiting, {timers.overdue:,} overdue{late}", style),
    )
    if outbox := now.outbox:
        oldest = f", the oldest for {span(outbox.oldest_age)}" if outbox.waiting else ""
        words = f"{outbox.waiting:,} waiting{oldest}, {outbox.refused:,} set aside"
        is_wrong = outbox.oldest_age > 5 or outbox.refused
        yield Text.assemble(("Outbox  ", "bold cyan"), (words, "red" if is_wrong else ""))
    if now.outbox_error:
        yield Text.assemble(("Outbox  ", "bold cyan"), (safe(now.outbox_error), "red"))
    if now.parked_spots:
        yield Text.assemble(("Spots  ", "bold cyan"), (f"{now.parked_spots:,} parked", "yellow"))
    if now.queues:
        deepest = sorted(now.queues.items(), key=lambda item: -item[1].depth - item[1].dead)
        rows = (
            (name, q.depth, q.leased_keys, span(q.oldest_age), span(q.oldest_task_age), q.dead)
            for name, q in deepest[:_MOST]
        )
        columns = ["Queue", ">Depth", ">Leased keys", ">Longest wait", ">Oldest task", ">Dead"]
        yield from ("", table(_some("Queues", len(deepest)), columns, rows))
    paused = [
        name if each.paused else f"{len(each.paused_tenants):,} of the tenants of {name}"
        for name, each in now.settings.items()
        if each.paused or each.paused_tenants
    ]
    if paused:
        yield Text(safe(f"Paused: {', '.join(paused[:_MOST])}"), "yellow")
    if now.quarantined:
        rows = ((held.item, held.error[:200]) for held in now.quarantined[:_MOST])
        yield from ("", table(_some("Quarantine", len(now.quarantined)), ["File", "Error"], rows))
    if not now.nodes:
        yield Text("\nNo node is running.", "yellow")
    nodes = sorted(now.nodes, key=lambda node: node.health.ok)
    for index, node in enumerate(nodes):
        yield from _node(node, whole=detailed is None or index < detailed)


def _fitted(now: Status) -> Group:
    """For a view that can't scroll: the last nodes lose their tables, until all have a line."""
    screen = console()
    for detailed in range(min(len(now.nodes), screen.height // 4), 0, -1):
        shown = Group(*_show(now, detailed))
        if len(screen.render_lines(shown)) <= screen.height:
            return shown
    return Group(*_show(now, 0))


def _node(node: NodeInfo, *, whole: bool) -> Iterator[RenderableType]:
    notes = [_counted(node.spots, "spots")] * bool(node.spot_types) + ["draining"] * node.draining
    title = ("\n" * whole + f"Node {safe(node.name)}  ", "bold cyan")
    yield Text.assemble(title, _state(node.health.status), "".join(f", {n}" for n in notes))
    if whole:
        columns = ["Actor", "State", ">Mail", ">Restarts", "Progress"]
        yield table("", columns, map(_actor, node.actors.values()))
        for actor in node.actors.values():
            if actor.last_error:
                yield Text(
                    safe(f"  last error of {actor.name}: {actor.last_error[:200]}"), "yellow"
                )
    yield from (Text(f"  {safe(problem)}", "red") for problem in node.health.problems)


def _actor(stats: ActorStats) -> tuple[Any, ...]:
    counts = ((stats.details.get(key), word) for key, word in _PROGRESS.items())
    done = [_counted(count, word) for count, word in counts if type(count) is int and count]
    if isinstance(queue := stats.details.get("queue"), str):
        done.insert(0, f"queue {queue}")
    done += ["more to go"] * bool(stats.details.get("unfinished"))
    state = "paused" if stats.paused and stats.state == "running" else stats.state
    mail = f"{stats.mailbox_depth}/{stats.mailbox_size}"
    return stats.name, _state(state), mail, stats.restarts, ", ".join(done)


def _counted(count: int, word: str) -> str:
    return f"{count:,} {word.removesuffix('s') if count == 1 else word}"


def _state(word: str) -> Text:
    return Text(safe(word), _STYLES.get(word, "yellow"))


def _some(title: str, count: int) -> str:
    return title if count <= _MOST else f"{title}: {_MOST} of {count:,}"
