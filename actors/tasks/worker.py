"""`TaskWorker`."""

# pyright: reportPrivateUsage=false

from collections import Counter
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import attrs

from ...messages import (
    InvalidType,
    InvalidValue,
    Pause,
    Resume,
    StoreError,
    Tick,
    WorkReport,
    checks,
)
from ..actor import Actor
from ..client.calls.call import order_of
from ..client.connection.outage import Outage
from ..client.nodes.functions import Schedule, declare_schedule
from ..client.tasks.definitions import AnyTaskFunction, is_task
from ..runtime.reminder import Reminder
from ..runtime.supervision.ref import ActorRef
from ..scanner import ShardScanner
from ..worker.places import Places
from .children import Children
from .courier import OutcomeCourier
from .queue_worker import Figures, QueueWorker, Routes
from .running import FunctionRunner, Runnable

DEFAULT_CONCURRENCY = 8
LEASE = 12.0  # so that with the wait for a claim, a dead node's tasks start again within 15 s


class _Declare:
    """The schedules are yet to be stored."""


def tasks_in(given: Iterable[AnyTaskFunction | ModuleType]) -> list[AnyTaskFunction]:
    found: dict[AnyTaskFunction, None] = {}
    for each in given:
        if isinstance(each, ModuleType):
            found |= dict.fromkeys(filter(is_task, vars(each).values()))
        elif is_task(each):
            found[each] = None
        else:
            raise InvalidType(
                f"each of functions must have @task, or be a module, not {each!r:.80}"
            )
    return list(found)


def _listed_functions(given: Iterable[AnyTaskFunction | ModuleType]) -> list[AnyTaskFunction]:
    return tasks_in(checks.several("functions", given))


def _listed_queues(given: Iterable[str] | None) -> list[str] | None:
    names = () if given is None else checks.several("queues", given)
    return None if given is None else [*{checks.name("each queue", it): None for it in names}]


@attrs.define
class TaskWorker(Actor):
    """The actor that runs function tasks. It answers `Tick` with a `WorkReport`.

    It brings a `ShardScanner`, and declares its functions' schedules.

    Args:
        functions: Those that have `@task`, or modules of them.
        queues: To take tasks from. By default those of its functions.
        concurrency: How many tasks run at once, over all its queues.
        lease: Renewed while a task runs. It is how long a dead node's tasks wait.

    Example:
        system.spawn(TaskWorker([send_receipt, billing]))
    """

    _is_built_in = True
    functions: list[AnyTaskFunction] = attrs.field(converter=_listed_functions)
    queues: list[str] | None = attrs.field(default=None, kw_only=True, converter=_listed_queues)
    concurrency: int = attrs.field(default=DEFAULT_CONCURRENCY, kw_only=True)
    lease: checks.Duration = attrs.field(default=LEASE, kw_only=True)
    _runners: dict[str, Runnable] = attrs.field(init=False, repr=False)
    _routes: Routes = attrs.field(init=False, repr=False)
    _workers: list[ActorRef] = attrs.field(init=False, repr=False)
    _undeclared: list[Schedule] = attrs.field(init=False, repr=False)
    _reminder: Reminder = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        checks.whole("concurrency", self.concurrency, most=10_000)
        checks.seconds("lease", self.lease)
        self._runners = {}
        for function in self.functions:
            runner = FunctionRunner(function)
            for name in (function.name, *runner.options.aliases):
                if self._runners.setdefault(name, runner) is not runner:
                    raise InvalidValue(f"two tasks have the name {name!r}: give one another `name`")
            if runner.options.has_schedule:
                function.bind()  # which raises if it needs an argument
        if not self._queues():
            raise InvalidValue("a TaskWorker needs a function that has @task, and was given none")

    def on_start(self) -> None:
        context, queues = self.context, self._queues()
        context.system._results |= {
            name: function._signature.result
            for function in self.functions
            for name in (function.name, *function._options.aliases)
        }
        self._routes = context.kept(
            "routes", self._new_routes, close=lambda it: it.children.close()
        )
        if modules := self._modules_for_children():
            self._routes.children.warm_up(sorted(modules))
        self._undeclared, self._reminder = self._schedules(), Reminder(context, _Declare())
        self._workers = []
        self._declare()
        self._spawn_helpers()
        for queue in queues:
            options: dict[str, Any] = {
                "concurrency": self.concurrency,
                "lease": self.lease,
                "batch": 1,
            }
            worker = QueueWorker(
                queue, print, routes=self._routes, usual_keep=self._usual_keep(queue), **options
            )
            self._workers.append(context.spawn(worker, name=self._name_of_worker(queue)))
        if context.paused:
            self.on_pause(True)

    def on_receive(self, message: Any) -> WorkReport | None:
        if isinstance(message, _Declare):
            self._reminder.taken()
            return self._declare()
        if not isinstance(message, Tick):
            raise InvalidType(f"a TaskWorker takes Tick, not {type(message).__name__}")
        reports = [worker.ask(Tick(), timeout=None) for worker in self._workers]
        return WorkReport(sum(it.batches for it in reports), sum(it.tasks for it in reports))

    def on_pause(self, paused: bool) -> None:
        for worker in self._workers:
            worker.ask(Pause() if paused else Resume())

    def on_stop(self) -> None:
        self._reminder.cancel()

    def details(self) -> Mapping[str, Any]:
        chosen, routes = self.context.system.queues, getattr(self, "_routes", None)
        figures: dict[str, Figures] = routes.figures.copy() if routes else {}
        return {
            "queues": [queue for queue in self._queues() if chosen is None or queue in chosen],
            "functions": self._names(),
            "schedules": [schedule.order.function for schedule in self._schedules()],
            "by_function": {name: attrs.asdict(its) for name, its in figures.items()},
        }

    def _queues(self) -> list[str]:
        own = dict.fromkeys(function.queue for function in self.functions)
        return list(own) if self.queues is None else self.queues

    def _names(self) -> list[str]:
        return list(self._runners)

    def _modules_for_children(self) -> set[str]:
        return {each._function.__module__ for each in self.functions if each._options.process}

    def _schedules(self) -> list[Schedule]:
        scheduled = (each for each in self.functions if each._options.has_schedule)
        return [Schedule(order_of(each.bind()), each._options) for each in scheduled]

    def _new_routes(self) -> Routes:
        places = Places(self.concurrency) if len(self._queues()) > 1 else None
        return Routes(self._runners.get, Children(self.context), places)

    def _usual_keep(self, queue: str) -> int:
        keeps = Counter(function._keep for function in self.functions if function.queue == queue)
        return keeps.most_common(1)[0][0] if keeps else 0

    def _name_of_worker(self, queue: str) -> str:
        return f"{self.context.name}: queue {queue}"

    def _spawn_helpers(self) -> None:
        self.context.spawn(OutcomeCourier(), name=f"{self.context.name}: outcomes")
        self.context.spawn(ShardScanner(), name=f"{self.context.name}: scanner")

    def _declare(self) -> None:
        """A node starts while its store is down, and so this is tried until it works."""
        outage = self.context.kept("outage", lambda: Outage(self.context))
        try:
            while self._undeclared:
                declare_schedule(self.context.link, self._undeclared[0])
                del self._undeclared[0]
        except StoreError as error:
            self._reminder.by(outage.failed(error))
        else:
            outage.worked()
