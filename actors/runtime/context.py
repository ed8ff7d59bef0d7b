"""An actor's view of the runtime."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ...messages import Event, TickwrightError, checks
from .execution.coroutines import Done, Running
from .execution.pool import Pool
from .supervision.actor import BaseActor
from .supervision.cell import Cell, Complaint
from .supervision.children import Children
from .supervision.ref import ActorRef, cell_of
from .supervision.supervisor import Host, Supervisor
from .time.clock import ManualClock, nanoseconds
from .time.ticker import Alarm
from .waiting.twins import steps_of, twin
from .waiting.waits import Reply

T = TypeVar("T")


class BaseContext:
    """The part of `Context` that knows of no system and no store."""

    def __init__(self, cell: Cell, ref: ActorRef, host: Host) -> None:
        self.ref = ref
        self.name = cell.name
        self.services = cell.services
        self.clock = cell.services.clock
        self.in_turn = cell.services.in_turn
        self.wall = cell.services.wall
        self.scheduler = cell.services.scheduler
        self.middleware = cell.services.middleware
        self.activity = cell.services.activity
        self.coroutines = cell.services.coroutines
        self.at_exit = cell.services.at_exit
        self._cell = cell
        self._host = host
        self._kept: dict[str, Any] = {}

    @property
    def paused(self) -> bool:
        """Whether the actor has had `Pause`, and no `Resume` since."""
        return self._cell.ticks.paused

    @property
    def tick_interval(self) -> float | None:
        """The seconds between the actor's ticks, if it has any."""
        return self._cell.ticks.interval

    @property
    def is_periodic_tick(self) -> bool:
        """Whether the message at hand is a `Tick` of the actor's interval, which nobody sent."""
        return self._cell.ticks.is_being_handled

    @property
    def time_left(self) -> float | None:
        """Real seconds until a shutdown's deadline. None unless the actor is ending for good."""
        deadline, now = self._cell.deadline, self.services.scheduler.monotonic
        return None if deadline is None else max(deadline - now(), 0)

    @property
    def is_stopping(self) -> bool:
        """Whether the system has begun to stop, or the actor is ending for good."""
        return self._cell.registry.closed or self._cell.deadline is not None

    def skip_idle_ticks(self) -> None:
        """Under a `ManualClock`, skip the ticks before the last one of the running `advance`.

        This is for an actor that ticks only in case it has missed a wake-up, as none is then.
        """
        if isinstance(self.clock, ManualClock):
            self._cell.ticks.skip_to(self.clock._target)  # pyright: ignore[reportPrivateUsage]

    def kept(
        self, name: str, make: Callable[[], T], *, close: Callable[[T], object] | None = None
    ) -> T:
        """A value that outlives restarts, such as the record of what is under way.

        The first call with this `name` calls `make`, and all return what that gave.
        `close` gets it once the actor has ended for good, even if that is between two instances.
        """
        if name not in self._kept:
            value = self._kept[name] = make()
            if close:
                self._cell.closers.append(lambda: close(value))
        return self._kept[name]

    def shared(self, kind: type[T]) -> T:
        """This system's one object of that `kind`, for actors that must work together."""
        return self.services.shared(kind)

    def tick_by_default(self, interval: checks.Duration) -> None:
        """In `on_start`: tick every `interval`, unless `spawn` or `SetInterval` has set one."""
        ticks = self._cell.ticks
        ticks.interval = ticks.interval or checks.seconds("interval", interval)

    @twin
    async def spawn(self, actor: BaseActor, **options: Any) -> ActorRef:
        """Start an `actor` as this one's child, with the options of `ActorSystem.spawn`.

        It ends before this actor restarts or ends, so `on_start` can spawn it again under the same
        name. If it spends its restart budget, this actor fails.
        """
        with self.services.lock:
            children = self.kept("tickwright.children", lambda: Children(self._cell, self._host))
        return await steps_of(Supervisor, "spawn")(children, actor, **options)

    def watch(self, ref: ActorRef) -> None:
        """Get `Terminated` once the actor of that `ref` has ended for good, or now if it has.

        It comes once, behind the mail that is waiting then, and needs no room in the mailbox.
        """
        self._cell.family.watch(cell_of(ref).family)

    def stop(self) -> None:
        """End after this message. A permanent actor is then restarted."""
        self._cell.leave()

    def reply_later(self) -> Reply | None:
        """Take over answering this `ask`, or in `on_start` the `spawn`.

        The handler's result then goes nowhere. The asker waits until any thread calls
        `answer(value)` or `fail(error)` on what this returns. For a `tell` it returns None.
        """
        return self._cell.instances.take_reply()

    def post(self, message: object) -> None:
        """Send this actor a `message` that overtakes its mail and needs no room in the mailbox."""
        self._cell.post(message)

    def after(self, delay: checks.Duration, message: object) -> Alarm:
        """`post` the `message` after `delay`. Returns an alarm, for `cancel`."""
        wait = nanoseconds(checks.seconds("delay", delay, zero=True))
        return self.call_at(self.clock.monotonic_ns() + wait, lambda: self.post(message))

    @property
    def call_at(self) -> Callable[[int, Callable[[], object]], Alarm]:
        """`call_at(monotonic_ns, callback)` calls back on the ticker, so it must never block."""
        return self.services.ticker.call_at

    def cancel(self, alarm: Alarm | None) -> None:
        """Call off an `alarm` of `after` or `call_at`. One that is firing may still arrive."""
        self.services.ticker.cancel(alarm)

    def pool(self, threads: int) -> Pool:
        """A new pool of up to so many `threads`. It ends with the actor, so hold it with `kept`."""
        pool = self.services.new_pool(self.name, threads)
        self._cell.pools.append(pool)
        return pool

    def run_async(
        self, name: object, coroutine: Coroutine[Any, Any, Any], done: Done | None = None
    ) -> Running:
        """Run a `coroutine` on the handlers' loop, and then `done(result, error)` there.

        A stop that must cancel it reports its `name`. The result has `cancel()` and `wait()`.
        """
        return self.services.coroutines.start(name, coroutine, done)

    def blocks_handlers(self, reply: Reply) -> bool:
        """Whether the asker of this `reply` blocks the loop on which coroutine handlers run."""
        return self.services.coroutines.is_blocked_by(reply)

    def emit(self, event: Event, error: BaseException | None = None, **fields: object) -> None:
        """Send an `event` to the subscribers, and log it with `fields` and `error`'s traceback."""
        self.services.events.emit(event, error, **fields)

    def dead_letter(self, message: object, reply: Reply | None, error: TickwrightError) -> None:
        """Report a `message` that will never be handled, and fail its `reply` with `error`."""
        self._cell.dead_letter((message, reply), error)

    def problem(self, topic: str, text: str | None, *, failed: bool = False) -> None:
        """Show `text` in `health()`, until this `topic` gets another, or None.

        The status is then "degraded", or with `failed`, "failed".
        """
        if text is None:
            self._cell.problems.pop(topic, None)
        else:
            self._cell.problems[topic] = Complaint(text, failed)

    def abandon(self, work: str) -> None:
        """While stopping, name `work` that is left unfinished, for the `StopReport`."""
        self._cell.abandoned.append(work)
