"""What a spot's author sees: `Spot`, `every` and `self.timers`."""

import inspect
from collections.abc import Callable, Mapping
from datetime import datetime
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

from ...messages import InvalidType, InvalidValue, Refused, checks
from ..client.spots.spot_types import BaseSpot
from ..runtime.mail.remote_calls import marks_of
from ..runtime.time.clock import nanoseconds, unix_ns
from .context import ContextHome, SpotContext
from .schedule import BY_WALL_CLOCK, Rule, periodic

F = TypeVar("F", bound=Callable[..., Any])
Overrun = Literal["skip_late", "catch_up", "delay_next"]
Method = Callable[..., Any] | str

_RULE = "_tickwright_rule"


class HostedSpot(ContextHome, Protocol):
    """What a spot needs of the cell that it runs in."""

    def add_timer(self, name: str, rule: Rule, delay: int = 0) -> object: ...
    def cancel_timer(self, name: str) -> bool: ...


def every(
    period: checks.Duration,
    *,
    overrun: Overrun = "skip_late",
    max_catch_up: int = 1,
    stop_on_error: bool = False,
) -> Callable[[F], F]:
    """Declare a periodic timer, named after the method, which is given a `SpotTick`.

    Args:
        period: Between ticks, counted from the timer's start so that it doesn't drift.
        overrun: For ticks that were missed. "skip_late" delivers only the latest, "catch_up"
            delivers several in a row, and "delay_next" counts each period from the handler's end.
        max_catch_up: How many in a row, with "catch_up".
        stop_on_error: End the timer if the method raises. Otherwise that is only an event.
    """
    rule = periodic(period, overrun, max_catch_up, stop_on_error)

    def declare(method: F) -> F:
        if type(method) is not FunctionType or hasattr(method, _RULE):
            raise InvalidType(f"@every goes once on a plain or async method, not on {method!r}")
        setattr(method, _RULE, rule)
        return method

    return declare


class Spot(BaseSpot):
    """Subclass it with `attrs.define`: the fields are the state that travels.

    Its ticks and messages run one at a time. Each handler may be plain or `async`.

    Raise its `spot_version` when the state's shape changes, and write a step of the class method
    `migrate(fields, version)`. A version is from 1, the default, to 1,000.
    """

    __slots__ = ("_cell",)
    if TYPE_CHECKING:
        _cell: HostedSpot
    _declared: ClassVar[Mapping[str, Rule]] = MappingProxyType({})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "spot_type" not in vars(cls):
            cls.spot_type = cls.__name__
        for mark in marks_of(iter(vars(cls).values())):
            mark.owner = cls.spot_type
        rules = {
            name: getattr(member, _RULE)._replace(handler=name)
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if inspect.isfunction(member) and hasattr(member, _RULE)
        }
        for name in rules.keys() & vars(Spot):
            raise InvalidValue(f"the timer {cls.__name__}.{name} takes a name of Spot's: rename it")
        cls._declared = {name: rule for name, rule in rules.items() if is_handler(cls, name)}

    @property
    def id(self) -> str:
        """The id under which it was started."""
        return cell_of(self).id

    @property
    def timers(self) -> "SpotTimers":
        """Its `SpotTimers`, to add and cancel timers while it runs."""
        return SpotTimers(cell_of(self))

    @property
    def context(self) -> SpotContext:
        """Its `SpotContext`, by which it saves, stops, sends and broadcasts."""
        return SpotContext(cell_of(self))

    def on_start(self) -> Any:
        """Runs once in the spot's life, before anything else."""

    def on_suspend(self) -> Any:
        """Runs before a move or a sleep. `on_resume` follows, there or here."""

    def on_resume(self) -> Any:
        """Runs after each restore, move or sleep, before anything else."""

    def on_message(self, message: Any) -> Any:
        """Handle a `message`. The result answers an `ask`.

        An exception goes to the asker, and the spot runs on.
        """
        raise Refused(f"{type(self).__name__} takes no messages: it has no on_message")

    def on_stop(self) -> Any:
        """Runs at the spot's end. A move is not its end, nor is a durable spot's host's stop."""

    _tickwright_reserved = MappingProxyType({"id": id, "timers": timers, "context": context})


def declared(kind: type[Spot]) -> Mapping[str, Rule]:
    return kind._declared  # pyright: ignore[reportPrivateUsage]


def is_handler(kind: type[Spot], name: str) -> bool:
    """Whether a timer may call this. Stored names are checked too, so they reach nothing else."""
    if name.startswith("__") or name in vars(Spot):
        return False
    return inspect.isfunction(getattr(kind, name, None))


def cell_of(spot: Spot) -> HostedSpot:
    try:
        return spot._cell  # pyright: ignore[reportPrivateUsage]
    except AttributeError:
        raise _NotStarted(
            f"this {type(spot).__name__} has no id, timers or context until it is started"
        ) from None


class _NotStarted(InvalidValue, AttributeError):
    """An `AttributeError` too, so that `hasattr` and debuggers take it in their stride."""


class SpotTimers:
    """A spot's timers, as `self.timers`.

    To add a name again replaces that timer, and starts its indices anew. A method is stored by
    name, so it must be one of the spot's own, or such a name. Any other raises `InvalidValue`.
    """

    __slots__ = ("_cell",)

    def __init__(self, cell: HostedSpot) -> None:
        self._cell = cell

    def add(
        self,
        name: str,
        period: checks.Duration,
        method: Method,
        *,
        overrun: Overrun = "skip_late",
        max_catch_up: int = 1,
        stop_on_error: bool = False,
    ) -> None:
        """Call `method` every `period`, as the timer `name`.

        `overrun`, `max_catch_up` and `stop_on_error` are those of `every`.
        """
        rule = periodic(period, overrun, max_catch_up, stop_on_error)
        self._cell.add_timer(checks.name("name", name), rule._replace(handler=self._own(method)))

    def after(self, name: str, delay: checks.Duration, method: Method) -> None:
        """Call `method` once, after `delay`, as the timer `name`."""
        self._once(name, nanoseconds(checks.seconds("delay", delay, zero=True)), method)

    def at(self, name: str, instant: datetime, method: Method) -> None:
        """Call `method` once, at an aware `instant`, as the timer `name`.

        It follows the wall clock, even if that jumps. A past instant is due at once.
        """
        delay = unix_ns(checks.instant("instant", instant)) - self._cell.host.clock.time_ns()
        checks.seconds("the time until instant", max(delay, 0) / 1e9, zero=True)
        self._once(name, max(delay, 0), method, BY_WALL_CLOCK)

    def cancel(self, name: str) -> bool:
        """End the timer `name`. Returns whether there was one."""
        return self._cell.cancel_timer(name)

    def _once(self, name: str, delay_ns: int, method: Method, overrun: str = "skip_late") -> None:
        rule = Rule(self._own(method), None, overrun)
        self._cell.add_timer(checks.name("name", name), rule, delay_ns)

    def _own(self, method: Method) -> str:
        spot: Spot = self._cell.spot
        kind = type(spot)
        name = method if isinstance(method, str) else getattr(method, "__name__", "")
        if is_handler(kind, name) and method in (name, getattr(spot, name), getattr(kind, name)):
            return name
        raise InvalidValue(
            f"method must be one of this {kind.__name__}'s own methods, because it is stored by "
            f"name, not {method!r}"
        )
