"""Which functions the live nodes run, and the tasks and schedules that have no such node."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ....messages import ActorStats, Problem
from ....stores.contract import text
from ....stores.contract.calls import OWN_KEY
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.contract.tasks import Listing, State
from ....stores.contract.timers import StoredTimer
from ....stores.rules.cron import next_or_parked
from ..calls.options import Order, TaskOptions
from ..connection.declarations import Declaration, declared_timers
from ..connection.link import StoreLink
from ..values.arguments import TimerChecker
from ..values.stored_tasks import terms_of
from .status import NodeStatus

SCHEDULE_GROUP = "tickwright.task:"  # and a function's name
ANY_FUNCTION = "*"  # of a worker that finds its functions as it goes

_SECOND = 1_000_000
_PATIENCE = 5 * _SECOND  # with a task, before it counts as having no node
_LIST_EVERY = 10 * _SECOND
_MOST_QUEUES, _MOST_TASKS = 100, 20  # that a health check looks at


class Schedule(NamedTuple):
    order: Order
    options: TaskOptions


class Offered(NamedTuple):
    functions: set[tuple[str, str]]  # queues and names
    schedules: set[str]

    @classmethod
    def by(cls, actors: Iterable[ActorStats]) -> "Offered":
        offered = cls(set(), set())
        for stats in actors:
            names = stats.details.get("functions", ())
            offered.functions.update(itertools.product(stats.details.get("queues", ()), names))
            offered.schedules.update(stats.details.get("schedules", ()))
        return offered

    def runs(self, queue: str, function: str) -> bool:
        return bool(self.functions & {(queue, function), (queue, ANY_FUNCTION)})


def live_actors(store: Store, own: Iterable[ActorStats]) -> list[ActorStats]:
    """Of all nodes. This node's `own` figures may be newer than those in the store."""
    stored = (NodeStatus.load(node.status).actors for node in store.nodes.alive(status=True))
    return [*own, *itertools.chain.from_iterable(actors.values() for actors in stored)]


class Schedules:
    """For a scanner. It keeps the schedules that no live node declares from adding tasks."""

    def __init__(self) -> None:
        self._timers: dict[str, StoredTimer] = {}
        self._listed_at = -math.inf

    def skip_undeclared(
        self, store: Store, now: int, own: Callable[[], Iterable[ActorStats]]
    ) -> None:
        """Call it before timers are fired. It moves on those that are due, or nearly so."""
        if not 0 <= now - self._listed_at < _LIST_EVERY:
            self._timers, self._listed_at = dict(_scheduled(store)), now
        soon = now + _SECOND // 2
        if not (due := [name for name, timer in self._timers.items() if timer.due <= soon]):
            return
        declared = Offered.by(live_actors(store, own())).schedules
        for name in due:
            if timer := store.timers.get(*self._timers.pop(name)[1:4]):
                self._timers[name] = timer
                if name not in declared and timer.due <= soon:
                    store.timers.move(timer, _next_due(timer, soon))


def declare_schedule(link: StoreLink, schedule: Schedule) -> None:
    """It blocks. The schedule is a group of its own, so that no other function's is touched."""
    checker, (order, options) = TimerChecker(link.clock.time_ns), schedule
    when = (None, None, options.every, options.cron, options.tz, None)
    which = (order.queue, "", f"{OWN_KEY}schedule:{order.function}", "timer")
    content = order.content(None, {}, is_keyless=True)
    declaration = Declaration(lambda: [checker.check(*which, when, content, "update", 0)], {})
    group = text.stored_name("name", SCHEDULE_GROUP + order.function)
    list(link.declarations.declare(group, declaration)(link.store))


def function_problems(store: Store, now: int, actors: Iterable[ActorStats]) -> Iterator[Problem]:
    offered = Offered.by(actors)
    for queue, name in dict.fromkeys(_waiting_functions(store, now)):
        if not offered.runs(queue, name):
            title = f"tasks of {name} wait in queue {queue!r}"
            why = "no live node runs that function there"
            yield Problem("queue", "urgent", title, why, subject=queue)
    for name, timer in dict(_scheduled(store)).items():
        if name not in offered.schedules:
            queue, key = text.unescape(timer.queue), text.split_key(timer.key)[1]
            title = f"no live node declares the schedule of {name}, so it adds no task"
            remedy = f"to end it, cancel the timer of key {key!r} in queue {queue!r}"
            yield Problem("timers", "warning", title, remedy, subject=queue)


def _scheduled(store: Store) -> Iterator[tuple[str, StoredTimer]]:
    for group, timer in declared_timers(store, SCHEDULE_GROUP):
        yield text.unescape(group).removeprefix(SCHEDULE_GROUP), timer


def _next_due(timer: StoredTimer, after: int) -> int:
    if timer.every:
        return timer.due + ((after - timer.due) // timer.every + 1) * timer.every
    return next_or_parked(timer.cron or "", after)


def _waiting_functions(store: Store, now: int) -> Iterator[tuple[str, str]]:
    """As far as a few tasks of each queue show. A worker tells of any others that it meets."""
    for queue in store.backlog.queues()[:_MOST_QUEUES]:
        for record in store.tasks.page(queue, Listing.QUEUED, Scope(), None, _MOST_TASKS).records:
            has_waited = record.state is not State.RUNNING and now - record.due_at > _PATIENCE
            if has_waited and (terms := terms_of(record)):
                yield text.unescape(queue), terms.function
