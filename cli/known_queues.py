"""Catches a queue's name that is mistyped, or is Django's rather than ours."""

import contextlib
import difflib
from collections.abc import Collection, Generator
from datetime import UTC, datetime, timedelta

from ..actors import ActorSystem
from ..messages import InvalidValue
from .common import existing, say


@contextlib.contextmanager
def with_queue(store: str, queue: str) -> Generator[ActorSystem]:
    """Like `existing`, and the queue must be known."""
    with existing(store) as system:
        if doubt := _doubt_about(system, queue):
            raise InvalidValue(doubt)
        yield system


def warn_if_unknown(system: ActorSystem, queue: str) -> None:
    """For a command that may well be the first to use it, as it is in a store with no queues."""
    if doubt := _doubt_about(system, queue, unless_first=True):
        say(f"Note: {doubt}", "yellow", errors=True)


def offer(queue: str, known: Collection[str]) -> str:
    """The end of a sentence."""
    longer = sorted(name for name in known if name.endswith(f".{queue}"))
    near = dict.fromkeys([*longer, *difflib.get_close_matches(queue, known)])
    return f". Did you mean {' or '.join(map(repr, list(near)[:3]))}?" if near else ""


def _doubt_about(system: ActorSystem, queue: str, *, unless_first: bool = False) -> str | None:
    actors = (actor for node in system.nodes.list() for actor in node.actors.values())
    taken = (actor.details.get("queue") for actor in actors)
    known = {name for name in taken if isinstance(name, str)} | set(system.backlog.all_settings())
    if queue in known or system.backlog.list(queue, limit=1) or system.timers.list(queue, limit=1):
        return None
    known |= set(system.backlog.stats())
    if unless_first and not known:
        return None
    if queue in known or system.backlog.history(queue, since=datetime.now(UTC) - timedelta(days=7)):
        return None
    return f"no task, timer, setting or worker has the queue {queue!r}{offer(queue, known)}"
