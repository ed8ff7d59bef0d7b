"""The supervision tree."""

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from ...messages import ActorStopped, Deadlock, Escalated, Forked, InvalidValue, checks
from .actor import Actor, Context
from .cell import Cell
from .clock import nanoseconds
from .deadlocks import go_down_with
from .mailbox import OVERFLOWS
from .policy import RESTARTS, STRATEGIES, Budget, affected
from .ref import ActorRef, shut_down
from .services import Services
from .waits import Answered, NewReply, twin

if TYPE_CHECKING:
    from ..system import ActorSystem

_STOP_TIMEOUT = 10.0


class Supervisor:
    """A group of actors and groups that restart by one strategy. `ActorSystem` is the top one.

    A child that spends its budget fails the group, which restarts whole on its own budget.
    At the top there is nobody to pass that to: the child is ended, and `health()` says so.
    """

    def __init__(
        self, name: str, strategy: str, budget: Budget | None, parent: "Supervisor | None"
    ) -> None:
        self._name = name
        self._strategy = checks.choice("strategy", strategy, STRATEGIES)
        self._budget = budget
        self._parent = parent
        self._children: list[Cell | Supervisor] = []
        self._failed = False

    def _running(self) -> "tuple[ActorSystem, Services]":
        assert self._parent is not None
        if self._failed:
            raise ActorStopped(f"supervisor {self._name!r} has spent its restart budget")
        if self not in self._parent._children:
            raise Forked(f"supervisor {self._name!r} belongs to the parent process")
        return self._parent._running()

    @twin
    async def spawn(
        self,
        actor: Actor,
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
        """Start an actor, and return once its `on_start` has. If that raises, so does this."""
        checks.instance("actor", actor, Actor)
        if hasattr(actor, "context"):
            raise InvalidValue(f"this {type(actor).__name__} was already spawned: make another")
        make = functools.partial(
            Cell,
            interval=None if tick is None else checks.seconds("tick", tick),
            size=checks.whole("mailbox", mailbox),
            overflow=checks.choice("overflow", overflow, OVERFLOWS),
            restart=checks.choice("restart", restart, RESTARTS),
            budget=Budget(max_restarts, within, backoff, max_backoff),
            stuck_after=checks.seconds("stuck_after", stuck_after),
            on_exit=self._restart,
        )
        system, services = self._running()
        started = await NewReply()
        if services.blocks_handlers(started) and inspect.iscoroutinefunction(actor.on_start):
            raise Deadlock("spawn would block the loop that on_start needs: await spawn.aio")
        with services.lock:
            if services.closed:
                raise ActorStopped("the system is stopping")
            cell = make(services, actor, _free_name(services, actor, name))
            ref = ActorRef(cell)
            cell.context = Context(cell, system, ref)
            cell.start(started)
            services.cells.pop(cell.name, None)
            services.cells[cell.name] = cell
            self._children = [*filter(_is_alive, self._children), cell]
        await Answered(started)
        if started.error:
            shut_down(cell, _STOP_TIMEOUT)
            await Answered(cell.ended)
            started.result()
        system._announce()  # pyright: ignore[reportPrivateUsage]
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
        """Add a nested group. The budget is for restarts of the group as a whole."""
        budget = Budget(max_restarts, within, backoff, max_backoff)
        group = Supervisor(checks.name("name", name), strategy, budget, self)
        with self._running()[1].lock:
            self._children.append(group)
        return group

    def _restart(self, child: "Cell | Supervisor") -> None:
        services = _cells([child])[0].services
        with services.lock:
            if child not in self._children:
                return
            now = services.clock.monotonic_ns()
            budget = child.budget if isinstance(child, Cell) else child._budget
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
                if cell.restart == "temporary":
                    cell.shut_down(time.monotonic() + _STOP_TIMEOUT, drain=False)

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
            cell.last_error = cell.last_error or f"{name!r} spent its restart budget"
            cell.shut_down(time.monotonic() + _STOP_TIMEOUT, drain=False, failed=True)

    def _forgive(self) -> None:
        """A group that restarts gives its children new budgets."""
        for child in self._children:
            if isinstance(child, Cell):
                child.budget.reset()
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


def _free_name(services: Services, actor: Actor, name: str | None) -> str:
    def taken(name: str) -> bool:
        return name in services.cells and not services.cells[name].ended.done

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
