"""What an actor's author sees: `Actor`, and its `Context`."""

import inspect
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import attrs

from ...messages import Event, TickwrightError, checks
from .clock import nanoseconds
from .coroutines import Done, Running
from .pool import Pool
from .ticker import Alarm
from .waits import Reply

if TYPE_CHECKING:
    from ..system import ActorSystem
    from .cell import Cell
    from .ref import ActorRef

T = TypeVar("T")


class Actor:
    """Handles one message at a time, on its own thread. The `on_` methods may be `async`.

    A restart builds a new instance from the same constructor arguments. With attrs, the `init`
    fields are therefore settings, and the others are state.
    """

    __slots__ = ("_arguments", "context")
    context: "Context"
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        actor = super().__new__(cls)
        object.__setattr__(actor, "_arguments", (args, kwargs))
        return actor

    def on_start(self) -> Any:
        """Runs before the first message, and again after each restart."""

    def on_receive(self, message: Any) -> Any:
        """Handle mail or a `Tick`. The result answers an `ask`."""

    def on_pause(self, paused: bool) -> Any:
        """Runs after `Pause` and `Resume`, for periodic work other than ticks."""

    def on_stop(self) -> Any:
        """Runs at the end of each instance that started, before a restart too."""

    def details(self) -> Mapping[str, Any]:
        """The actor's own figures, for `GetStats`. Any thread may call it, at any time."""
        return {}

    def running(self) -> Iterable[tuple[object, int]]:
        """Work that it runs on other threads, each with when it began in `monotonic_ns`.

        `health()` reports what has run for too long. Any thread may call it, at any time.
        """
        return ()


def successor(actor: Actor) -> Actor:
    kind, (args, kwargs) = type(actor), actor._arguments  # pyright: ignore[reportPrivateUsage]
    if "__attrs_attrs__" not in vars(kind):
        return kind(*args, **kwargs)
    # A converter gets the argument again, rather than what it has made of it.
    given = inspect.signature(kind.__init__).bind_partial(actor, *args, **kwargs).arguments
    settings = {
        field.alias: given[field.alias] if field.converter else getattr(actor, field.name)
        for field in attrs.fields(kind)
        if field.init and (field.alias in given or not field.converter)
    }
    return kind(**settings)


class Context:
    """An actor's view of the runtime. It outlives restarts, and any thread may use it."""

    def __init__(self, cell: "Cell", system: "ActorSystem", ref: "ActorRef") -> None:
        self.system = system
        self.ref = ref
        self.name = cell.name
        self.clock = system.clock
        self.link = system._link  # pyright: ignore[reportPrivateUsage]
        self.in_turn = cell.services.in_turn
        self.wall = cell.services.wall
        self._cell = cell
        self._services = cell.services
        self._kept: dict[str, Any] = {}

    @property
    def paused(self) -> bool:
        return self._cell.ticks.paused

    @property
    def time_left(self) -> float | None:
        """Real seconds until a shutdown's deadline. None unless the actor is ending for good."""
        deadline = self._cell.deadline
        return None if deadline is None else max(deadline - time.monotonic(), 0)

    def kept(
        self, name: str, make: Callable[[], T], *, close: Callable[[T], object] | None = None
    ) -> T:
        """A value that outlives restarts, such as the record of what is in flight.

        `close` gets it once the actor has ended for good, even if that is between two instances.
        """
        if name not in self._kept:
            value = self._kept[name] = make()
            if close:
                self._cell.closers.append(lambda: close(value))
        return self._kept[name]

    def tick_by_default(self, interval: checks.Duration) -> None:
        """In `on_start`: tick at this pace, unless `spawn` or `SetInterval` has set one."""
        ticks = self._cell.ticks
        ticks.interval = ticks.interval or checks.seconds("interval", interval)

    def stop(self) -> None:
        """End after this message. A permanent actor is then restarted."""
        self._cell.leave()

    def reply_later(self) -> Reply | None:
        """Take over answering this `ask`, or in `on_start` the `spawn`. None for a `tell`."""
        return self._cell.take_reply()

    def post(self, message: object) -> None:
        """Send this actor a message that overtakes its mail and needs no room in the mailbox."""
        self._cell.post(message)

    def after(self, delay: checks.Duration, message: object) -> Alarm:
        """`post` the message after a delay."""
        wait = nanoseconds(checks.seconds("delay", delay, zero=True))
        return self.call_at(self.clock.monotonic_ns() + wait, lambda: self.post(message))

    @property
    def call_at(self) -> Callable[[int, Callable[[], object]], Alarm]:
        """`call_at(monotonic_ns, callback)` calls back on the ticker, so it must never block."""
        return self._services.ticker.call_at

    def cancel(self, alarm: Alarm | None) -> None:
        self._services.ticker.cancel(alarm)

    def pool(self, threads: int) -> Pool:
        """A new pool for plain handlers. It ends with the actor, so hold it with `kept`."""
        pool = Pool(self.name, threads, self._services.activity)
        self._cell.pools.append(pool)
        return pool

    def run_async(
        self, name: object, coroutine: Coroutine[Any, Any, Any], done: Done | None = None
    ) -> Running:
        """Run a coroutine on the handlers' loop, then `done(result, error)` there."""
        return self._services.coroutines.start(name, coroutine, done)

    def blocks_handlers(self, reply: Reply) -> bool:
        """Whether the asker is blocking the loop on which coroutine handlers run."""
        return self._services.blocks_handlers(reply)

    def emit(self, event: Event, error: BaseException | None = None) -> None:
        """Send an event to the subscribers, and log it with the traceback of `error`."""
        self._services.events.emit(event, error)

    def dead_letter(self, message: object, reply: Reply | None, error: TickwrightError) -> None:
        """Report mail that will never be handled, and fail its `ask`."""
        self._cell.dead_letter((message, reply), error)

    def problem(self, topic: str, text: str | None) -> None:
        """Show a problem as "degraded" in `health()`, or with None take it away."""
        if text is None:
            self._cell.problems.pop(topic, None)
        else:
            self._cell.problems[topic] = text

    def abandon(self, work: str) -> None:
        """While stopping, name work that is left unfinished."""
        self._cell.abandoned.append(work)
