"""`tickwright backlog`, and its subcommands for dead letters."""

from typing import Annotated

import typer

from ..actors import ActorSystem
from ..messages import InvalidValue
from . import queues, tasks
from .common import DEFAULT_STORE, Json, Store, Tenant, console, print_json, report, table
from .known_queues import with_queue

Ids = Annotated[
    list[str] | None,
    typer.Argument(help="As `backlog dead` shows them; or keys, such as Django's result ids."),
]
All = Annotated[bool, typer.Option("--all", help="All of the queue's dead letters.")]

app = typer.Typer(help="Queues, their tasks and their dead letters.", no_args_is_help=True)
for command in (queues.configure, queues.settings, queues.pause, queues.resume, queues.history):
    app.command()(command)
app.command("list")(tasks.list_tasks)
for command in (tasks.publish, tasks.get, tasks.wait, tasks.cancel):
    app.command()(command)


@app.command()
def dead(
    queue: str,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    limit: int = 50,
    json: Json = False,
) -> None:
    """List a queue's dead letters, oldest first."""
    with with_queue(store, queue) as system:
        found = system.backlog.dead(queue, tenant=tenant, limit=limit)
    rows = (
        (t.id, f"{t.tenant}/{t.key}" if t.tenant else t.key, t.kind, t.died_at, t.error[:200])
        for t in found
    )
    shown = table("", ["Id", "Key", "Kind", "Died", "Error"], rows)
    shown.columns[0].no_wrap = True
    print_json(found) if json else console().print(shown)


@app.command()
def retry(
    queue: str,
    ids: Ids = None,
    everything: All = False,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Put dead letters back, ahead of their keys' waiting tasks."""
    _check_choice(ids, everything)
    with with_queue(store, queue) as system:
        ids = ids and _ids_of(system, queue, ids)
        count = _some(system.backlog.retry(queue, ids or None), ids)
    report(json, {"retried": count}, f"{count:,} retried.")


@app.command()
def discard(
    queue: str,
    ids: Ids = None,
    everything: All = False,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Delete dead letters."""
    _check_choice(ids, everything)
    with with_queue(store, queue) as system:
        ids = ids and _ids_of(system, queue, ids)
        count = _some(system.backlog.discard(queue, ids or None), ids)
    report(json, {"discarded": count}, f"{count:,} discarded.")


def _check_choice(ids: list[str] | None, everything: bool) -> None:
    if bool(ids) == everything:
        raise InvalidValue("give the ids of dead letters, or --all")


def _ids_of(system: ActorSystem, queue: str, given: list[str]) -> list[str]:
    """A word that is no id stands for its key's dead letter, if that has just one."""
    found = {word: system.backlog.dead(queue, word, tenant="", limit=2) for word in given if word}
    of_key = {word: tasks[0].id for word, tasks in found.items() if len(tasks) == 1}
    ids = {task.id for task in system.backlog.dead(queue)} if of_key else set[str]()
    return [word if word in ids else of_key.get(word, word) for word in given]


def _some(count: int, ids: list[str] | None) -> int:
    if count < len(set(ids or ())):
        raise InvalidValue(f"only {count} of those ids were among the queue's dead letters")
    return count
