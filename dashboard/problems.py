"""The first page's list of what is wrong, with where to mend it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..messages import Problem
from .visit import link
from .words import digest

_MOST_OF_A_KIND = 5
_PAGES = {
    "store": "nodes",
    "node": "nodes",
    "outbox": "outbox",
    "timers": "timers",
    "queue": "queues",
    "failing": "queues",
    "dead": "dead",
    "spots": "spots",
    "quarantine": "upkeep",
}


class Row(NamedTuple):
    problem: Problem
    link: str


def rows_of(problems: Sequence[Problem]) -> Iterator[Row]:
    """A few of each kind and severity, and one row for the others."""
    for (severity, kind), same in itertools.groupby(problems, lambda it: (it.severity, it.kind)):
        yield from (Row(it, _link(it)) for it in itertools.islice(same, _MOST_OF_A_KIND))
        if others := len([*same]):
            title = f"and {others:,} more of that kind"
            yield Row(Problem(kind, severity, title), link(_PAGES[kind]))


def _link(problem: Problem) -> str:
    subject, example = problem.subject, problem.example
    match problem.kind:
        case "node":
            return link("nodes", name=subject)
        case "queue":
            return link("queue", queue=subject)
        case "failing" if example:
            return link("tasks", queue=subject, state=example.state)
        case "dead" if example:
            return link("dead", queue=subject, error=digest(example.error or ""))
        case "timers":
            return link("timers", queue=subject)
        case kind:
            return link(_PAGES[kind])
