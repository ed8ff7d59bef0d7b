"""One page's look at the store, and the readings that several pages share."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ..actors import ActorSystem, Outbox
from ..messages import (
    ActorStats,
    DeadGroup,
    InvalidValue,
    NodeInfo,
    OutboxStats,
    Quarantined,
    QueueSettings,
    QueueStats,
    SourceError,
    SpotCount,
    SpotInfo,
    TaskInfo,
    TimerStats,
)
from .readings import Readings
from .visit import Fields

T = TypeVar("T")

PAGE_SIZE = 50
_PATIENCE = 0.12  # seconds that a page waits for all of its readings
_LEAST_PATIENCE = 0.015  # and for each, once those have passed
_EMPTY, _UNSET = QueueStats(0, 0, 0, 0.0), QueueSettings()


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    status: int = 200


class Missing(Exception):
    """What the address names isn't there. The text is for the visitor."""


class ActorOnNode(NamedTuple):
    node: str
    stats: ActorStats


class Queue(NamedTuple):
    name: str
    stats: QueueStats
    settings: QueueSettings
    workers: Sequence[ActorOnNode]


class Part(NamedTuple, Generic[T]):
    """One page of a list that is in memory. `next` is the number of the page after it."""

    rows: Sequence[T]
    total: int
    next: int | None


class Look:
    """A reading gives None while it is under way, and `is_counting` is then true."""

    def __init__(
        self, system: ActorSystem, readings: Readings, query: Fields, *, fresh: bool = False
    ) -> None:
        self.system = system
        self.query = query
        self.is_counting = False
        self.refusal: str | None = None  # of what a search form asks for
        self._readings = readings
        self._fresh = fresh
        self._deadline = time.monotonic() + _PATIENCE
        self.now = system.clock.now()
        # Never from an earlier reading, so that each page finds out if the store is down.
        self.nodes: list[NodeInfo] = system.nodes.list()

    def read(self, key: Hashable, read: Callable[[], T]) -> T | None:
        patience = max(self._deadline - time.monotonic(), _LEAST_PATIENCE)
        outcome = self._readings.get(key, read, patience, fresh=self._fresh)
        self.is_counting |= outcome is None
        return outcome and outcome.result()

    def search(self, key: Hashable, read: Callable[[], T]) -> T | None:
        try:
            return self.read(key, read)
        except InvalidValue as error:
            self.refusal = str(error)
            return None

    def task(self) -> TaskInfo | None:
        """The one that the address names."""
        query, system = self.query, self.system
        if "ref" in query:
            return system.task(query["ref"]).info()
        where = (query["queue"], query["key"], query["id"])
        return system.backlog.get(*where, tenant=query.get("tenant", ""))

    def part(self, rows: Sequence[T], size: int = PAGE_SIZE) -> Part[T]:
        number = max(self.query.whole("page") or 1, 1)
        end = number * size
        return Part(rows[end - size : end], len(rows), number + 1 if end < len(rows) else None)

    def node(self, name: str) -> NodeInfo:
        for node in self.nodes:
            if node.name == name:
                return node
        raise Missing(f"No node named {name} is alive. It has stopped, or lost its lease.")

    def actors_with(self, detail: str) -> list[ActorOnNode]:
        """The actors of all nodes that report this detail."""
        return [
            ActorOnNode(node.name, stats)
            for node in self.nodes
            for stats in node.actors.values()
            if detail in stats.details
        ]

    def queues(self) -> list[Queue] | None:
        """Those with tasks, settings or a worker. Dead letters come first, and then depth."""
        stats = self.read("queues", self.system.backlog.stats)
        settings = self.read("settings", self.system.backlog.all_settings)
        if stats is None or settings is None:
            return None
        workers = self.workers()
        queues = (
            Queue(name, stats.get(name, _EMPTY), settings.get(name, _UNSET), workers.get(name, ()))
            for name in {*stats, *settings, *workers}
        )
        return sorted(queues, key=lambda it: (not it.stats.dead, -it.stats.depth, it.name))

    def queue_stats(self, queue: str) -> QueueStats | None:
        stats = self.read("queues", self.system.backlog.stats)
        return None if stats is None else stats.get(queue, _EMPTY)

    def workers(self) -> dict[str, list[ActorOnNode]]:
        found: dict[str, list[ActorOnNode]] = {}
        for actor in self.actors_with("handler_time"):
            if isinstance(queue := actor.stats.details.get("queue"), str):
                found.setdefault(queue, []).append(actor)
        return found

    def dead_groups(self, queue: str) -> list[DeadGroup] | None:
        return self.read(("dead", queue), lambda: self.system.backlog.dead_by_error(queue))

    def outbox_stats(self) -> OutboxStats | str | None:
        """Or why they can't be read. None also if the system has no outbox."""

        def read(outbox: Outbox) -> OutboxStats | str:
            try:
                return outbox.stats()
            except SourceError as error:
                return str(error)

        outbox = self.system.outbox
        return outbox and self.read("outbox", lambda: read(outbox))

    def timer_stats(self) -> TimerStats | None:
        return self.read("timers", self.system.timers.stats)

    def spot_counts(self) -> list[SpotCount] | None:
        return self.read("spots", self.system.spots.counts)

    def parked_spots(self) -> list[SpotInfo] | None:
        return self.read("parked", lambda: self.system.spots.parked(limit=PAGE_SIZE))

    def quarantined(self) -> list[Quarantined] | None:
        return self.read("quarantine", self.system.quarantine.list)
