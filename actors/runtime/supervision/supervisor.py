"""The supervision tree."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from ....messages import (
    ActorStopped,
    Deadlock,
    Escalated,
    Forked,
    InvalidType,
    InvalidValue,
    Supervised,
    checks,
)
from ..mail.mailbox import OVERFLOWS
from ..time.clock import nanoseconds
from ..waiting.deadlocks import go_down_with
from ..waiting.twins import HasTwins, twin
from ..waiting.waits import NewReply
from .actor import BaseActor
from .cell import STOP_TIMEOUT, Cell, SpawnOptions
from .policy import RESTARTS, STRATEGIES, Budget, affected
from .ref import ActorRef, shut_down
from .registry import Registry
from .services import Services


class Host(Protocol):
    """All that the runtime knows of the system that it runs in."""

    def registry(self) -> Registry:
        """Starts the system if need be. Raises `ActorStopped` once it has been stopped."""
        ...

    def new_context(self, cell: Cell, ref: ActorRef) -> object: ...

    def actor_started(self) -> None: ...


class Supervisor(HasTwins):
    """A group of actors and groups that restart by one strategy. `ActorSystem` is the top one.

    A child that spends its budget fails the group, which restarts whole on its own budget.
    At the top there is nobody to pass that to: the child is ended, and `health()` says so.
    """

    _host: Host  # the top one sets its own

    def __init__(
        self, name: str, strategy: str, budget: Budget | None, parent: "Supervisor | None"
    ) -> None:
        if parent:
            self._host = parent._host
        self._name = name
        self._strategy = checks.choice("strategy", strategy, STRATEGIES)
        self._budget = budget
        self._parent = parent
        self._children: list[Cell | Supervisor] = []
        self._failed = False

    def _running(self) -> Registry:
        if self._parent is None:
            return self._host.registry()
        if self._failed:
            raise ActorStopped(f"supervisor {self._name!r} has spent its restart budget")
        if self not in self._parent._children:
            raise Forked(f"supervisor {self._name!r} belongs to the parent process")
        return self._parent._running()

    @twin
    async def spawn(
        self,
        actor: BaseActor,
        *,
        name: str | None = None,
        tick: checks.Duration | None = None,
        mailbox: int = 64,
        overflow: Literal["block", "reject", "drop_oldest", "drop_newest"] = "block",
        restart: Literal["permanent", "transient", "temporary"] = "permanent",
        max_restarts: int = 5,
        within: checks.Duration = 60.0,
        backoff: checks.Duration = 0.1,
        max_backoff: checks.Duration = 30.0,
        stuck_after: checks.Duration = 300.0,
    ) -> ActorRef:
        """Start an actor, and return a reference to it once its `on_start` has run.

        Args:
            actor: An `Actor` that has not been spawned before.
            name: Unique in the system. By default its class's name, with a number if need be.
            tick: How often it gets a `Tick`. By default never, or as the actor itself chooses.
            mailbox: How many messages may wait.
            overflow: What happens to one more: its sender waits, or is refused, or the oldest or
                the newest becomes a dead letter.
            restart: Whether it restarts always, only after a failure, or never.
            max_restarts: How many restarts it may have in any span of `within`. One more fails
                its supervisor.
            backoff: The wait before its second restart. It doubles, up to `max_backoff`.
            stuck_after: `health()` reports a handler that has run for longer.

        Raises:
            InvalidValue: An option is out of range, or the name is taken.
            ActorStopped: The system or this group has stopped.
            Exception: Whatever `on_start` raises. The actor is then gone.
        """
        if not isinstance(actor, BaseActor):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidType(f"actor must be an instance of Actor, not {reprlib.repr(actor)}")
        if hasattr(actor, "context"):
            raise InvalidValue(f"this {type(actor).__name__} was already spawned: make another")
        options = SpawnOptions(
            tick=None if tick is None else checks.seconds("tick", tick),
            mailbox=checks.whole("mailbox", mailbox),
            overflow=checks.choice("overflow", overflow, OVERFLOWS),
            restart=checks.choice("restart", restart, RESTARTS),
            budget=Budget(max_restarts, within, backoff, max_backoff),
            stuck_after=checks.seconds("stuck_after", stuck_after),
        )
        registry = self._running()
        services, started = registry.services, await NewReply()
        needs_loop = inspect.iscoroutinefunction(actor.on_start)
        if needs_loop and services.coroutines.is_blocked_by(started):
            raise Deadlock("spawn would block the loop that on_start needs: await spawn.aio")
        with services.lock:
            if registry.closed:
                raise ActorStopped("the system is stopping")
            name = _free_name(registry, actor, name)
            cell = Cell(services, actor, name, options, self._restart, registry)
            ref = ActorRef(cell)
            cell.instances.context = self._host.new_context(cell, ref)
            cell.driver.start()
            registry.add(cell)
            self._adopt(cell)
            cell.start(started)
        await services.scheduler.answered(started)
        if started.error:
            shut_down(cell, STOP_TIMEOUT)
            await services.scheduler.answered(cell.ended)
            started.result()
        self._host.actor_started()
        return ref

    def supervisor(
        self,
        name: str,
        *,
        strategy: Literal["one_for_one", "one_for_all", "rest_for_one"] = "one_for_one",
        max_restarts: int = 3,
        within: checks.Duration = 300.0,
        backoff: checks.Duration = 1.0,
        max_backoff: checks.Duration = 30.0,
    ) -> "Supervisor":
        """Add a nested group, and return it. It has `spawn` and `supervisor` too.

        Args:
            name: For events and errors.
            strategy: Who restarts with a child that fails: nobody, all, or those spawned after it.
            max_restarts: How often the group may restart as a whole in any span of `within`.
            backoff: The wait before its second restart. It doubles, up to `max_backoff`.

        Raises:
            ActorStopped: The system or this group has stopped.
        """
        budget = Budget(max_restarts, within, backoff, max_backoff)
        group = Supervisor(checks.name("name", name), strategy, budget, self)
        with self._running().services.lock:
            self._children.append(group)
        return group

    def _tree(self) -> tuple[Supervised, ...]:
        return tuple(
            Supervised(child.name, None, child.family.children())
            if isinstance(child, Cell)
            else Supervised(child._name, child._strategy, child._tree())
            for child in filter(_is_alive, self._children)
        )

    def _adopt(self, cell: Cell) -> None:
        self._children = [*filter(_is_alive, self._children), cell]

    def _restart(self, child: "Cell | Supervisor") -> None:
        services = _cells([child])[0].services
        with services.lock:
            if child not in self._children:
                return
            now = services.clock.monotonic_ns()
            budget = child.options.budget if isinstance(child, Cell) else child._budget
            delay = budget.spend(now / 1e9) if budget else None
            if delay is None:
                self._escalate(child, services)
                return
            group = affected(self._strategy, self._children, child)
            for member in group:
                if isinstance(member, Supervisor):
                    member._forgive()
            cells = _cells(group)
            for cell in cells:
                if cell.options.restart == "temporary":
                    cell.shut_down(services.scheduler.monotonic() + STOP_TIMEOUT, drain=False)

        def revive() -> None:
            _in_turn([cell.revive for cell in cells], lambda: None)

        def back_off() -> None:
            if delay:
                services.ticker.call_at(now + nanoseconds(delay), revive)
            else:
                revive()

        if isinstance(child, Cell):
            go_down_with(child, cells)
        _in_turn([functools.partial(cell.suspend, cells) for cell in reversed(cells)], back_off)

    def _escalate(self, child: "Cell | Supervisor", services: Services) -> None:
        name = child.name if isinstance(child, Cell) else child._name
        services.events.emit(Escalated(name, self._name if self._parent else None))
        if self._parent:
            self._parent._restart(self)
            return
        self._children.remove(child)
        if isinstance(child, Supervisor):
            child._failed = True
        for cell in reversed(_cells([child])):
            cell.given_up = not cell.ended.done
            instances = cell.instances
            instances.last_error = instances.last_error or f"{name!r} spent its restart budget"
            cell.shut_down(services.scheduler.monotonic() + STOP_TIMEOUT, drain=False, failed=True)

    def _forgive(self) -> None:
        """A group that restarts gives its children new budgets."""
        for child in self._children:
            if isinstance(child, Cell):
                child.options.budget.reset()
            elif child._budget:
                child._budget.reset()
                child._forgive()


def _is_alive(child: Cell | Supervisor) -> bool:
    return isinstance(child, Supervisor) or not child.ended.done


def _cells(children: Sequence[Cell | Supervisor]) -> list[Cell]:
    found: list[Cell] = []
    for child in children:
        found += [child] if isinstance(child, Cell) else _cells(child._children)  # pyright: ignore[reportPrivateUsage]
    return found


def _in_turn(
    steps: Sequence[Callable[[Callable[[], None]], None]], then: Callable[[], None], index: int = 0
) -> None:
    """Take each step once the one before has called back."""
    if index == len(steps):
        then()
    else:
        steps[index](lambda: _in_turn(steps, then, index + 1))


def _free_name(registry: Registry, actor: BaseActor, name: str | None) -> str:
    def taken(name: str) -> bool:
        return name in registry.cells and not registry.cells[name].ended.done

    if name is not None:
        if taken(checks.name("name", name)):
            raise InvalidValue(f"an actor named {name!r} is already running")
        return name
    name = base = type(actor).__name__
    number = 1
    while taken(name):
        number += 1
        name = f"{base}-{number}"
    return name
