"""Looks for problems. `health()` and `problems()` both take theirs from here."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ....messages import ActorStats, NodeInfo, Problem, StoreError
from ....stores.contract.store import Store
from ..connection.link import StoreLink
from ..nodes.functions import function_problems, live_actors
from .queue_problems import Counts, dead_letters, failing_tasks, late_queues
from .store_problems import outage, quarantine_problems, store_problems

_QUICK = 0.1  # real seconds: a count that takes less is made anew each time
_REST = 20  # times as long as it took, before a slower one is


class _Count(NamedTuple):
    counts: Counts
    good_until: float


class Survey:
    def __init__(self, link: StoreLink, own_actors: Callable[[], Iterable[ActorStats]]) -> None:
        self._link = link
        self._own_actors = own_actors
        self._last = _Count({}, -math.inf)

    async def of_store(self, *, with_notices: bool) -> list[Problem]:
        """A store that is down is a problem, and raises nothing."""

        def look(store: Store) -> list[Problem]:
            found = store_problems(store, self._link.clock.now())
            try:
                self._link.declarations.restore(store)
                if not found or not store.troubled:
                    found += self._of_queues(store, with_notices=with_notices)
            except StoreError as error:
                found = found or [outage(error)]
            return [it for it in found if with_notices or it.severity != "notice"]

        try:
            return await self._link.calls.read(look)
        except StoreError as error:
            return [outage(error)]

    def _of_queues(self, store: Store, *, with_notices: bool) -> Iterator[Problem]:
        clock, counts = self._link.clock, self._counts(store)
        actors = live_actors(store, self._own_actors())
        at_work = (it for it in actors if it.state == "running" and not it.paused)
        served = {queue for it in at_work if isinstance(queue := it.details.get("queue"), str)}
        yield from function_problems(store, clock.time_ns() // 1000, actors)
        yield from late_queues(store, counts, served, clock.now())
        yield from failing_tasks(store, counts)
        if with_notices:
            yield from dead_letters(store, counts)
            yield from quarantine_problems(store)

    def _counts(self, store: Store) -> Counts:
        now = self._link.scheduler.monotonic
        if (began := now()) >= self._last.good_until:
            counts = store.backlog.counts()
            took = now() - began
            self._last = _Count(counts, now() + took * _REST if took > _QUICK else -math.inf)
        return self._last.counts


def most_urgent_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda it: ("urgent", "warning", "notice").index(it.severity))


def node_problems(nodes: Sequence[NodeInfo]) -> Iterator[Problem]:
    if not nodes:
        yield Problem("node", "urgent", "no node is running")
    for node in nodes:
        if not node.health.ok:
            has_failed = node.health.status == "failed"
            yield Problem(
                "node",
                "urgent" if has_failed else "warning",
                f"node {node.name} {'has failed' if has_failed else 'is degraded'}",
                "; ".join(node.health.problems),
                subject=node.name,
                since=node.unwell_since,
            )
