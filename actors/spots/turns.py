"""One spot's turns: its ticks, messages and life-cycle methods, one at a time."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from types import CoroutineType
from typing import Any, Protocol, cast

from ...messages import (
    Deadlock,
    MailboxFull,
    Refused,
    RemoteCall,
    SendToSpot,
    SpotHandlerFailed,
    SpotNotFound,
    TickwrightError,
    Work,
)
from ...messages.locks import new_lock
from ...stores.contract import text
from ...stores.contract.feeds import END
from ..actor import Context
from ..client.spots.spot_types import SpotTypes
from ..runtime.execution.results import work_left_in
from ..runtime.mail.events import describe
from ..runtime.mail.remote_calls import bound_to
from ..runtime.waiting.deadlocks import hand_to
from ..runtime.waiting.waits import Reply, Steps
from . import side_tasks
from .context import Sender
from .services import HostServices
from .spot import Spot
from .steps import BY_SPOT, LIFE_CYCLE, Arrival, Mail, MovePause, Step, StepKind
from .timer import SpotTimer
from .timetable import Timetable

Turn = SpotTimer | Mail | Step


class Durability(Sender, Protocol):
    """What a durable spot's cell asks before and after each turn."""

    def admits(self) -> bool: ...
    def stall(self) -> None: ...
    def after_turn(
        self, reply: Reply | None, result: object, error: BaseException | None
    ) -> None: ...


class HostedSpots(HostServices):
    def __init__(
        self, context: Context, types: SpotTypes[Spot], resources: Any, threads: int, mailbox: int
    ) -> None:
        super().__init__(context, types, resources, threads, mailbox)
        self.spots: dict[str, SpotCell] = {}


def _name_of(turn: Turn) -> str:
    if isinstance(turn, SpotTimer):
        return turn.name
    return (turn.kind if isinstance(turn, Step) else StepKind.ON_MESSAGE).value


def _is_ours(handler: object) -> bool:
    return getattr(getattr(handler, "func", handler), "__module__", None) == Spot.__module__


def _is_asked(turn: Turn | None) -> bool:
    """Whether an asker takes the turn's result, whatever that is."""
    if isinstance(turn, Step):
        return turn.reply is not None and turn.kind is StepKind.ON_MESSAGE
    return isinstance(turn, Mail) and turn.reply is not None


class SpotCell(Timetable[HostedSpots]):
    """The pool calls it to take the next turn. Any thread may add one."""

    __slots__ = (
        "_blocker",
        "_letters",
        "_lock",
        "_on_loop",
        "_queue",
        "_steps",
        "awaits",
        "began",
        "capture",
        "closing",
        "durable",
        "epoch",
        "finished",
        "holder",
        "holding",
        "must_save",
        "stops_next",
        "suspended",
        "suspending",
        "tasks",
        "turn",
    )

    def __init__(self, host: HostedSpots, id: str, spot: Spot) -> None:
        super().__init__(host, id, spot)
        self.durable: Durability | None = None
        self.turn: Turn | None = None
        self.holding = True  # only steps run; ticks and mail wait
        self.holder: Arrival | MovePause | None = Arrival.PENDING  # None for a capture by hand
        self.capture: Step | None = None  # by hand, from the command until an abort is asked for
        self.closing = self.stops_next = False
        self.suspending = False  # from before its capture until it goes on
        self.suspended = False  # its `on_suspend` has run meanwhile
        self.tasks: tuple[side_tasks.SideTask, ...] = ()
        self.epoch = self.began = self.finished = 0
        self.must_save = False
        self._steps: list[Step | SpotTimer] = []  # these go ahead of the queue
        self._queue: list[Turn] = []  # a list, as an empty deque is ten times its size
        self._letters = 0
        self._on_loop = False
        self._blocker: Reply | None = None  # an asker that blocks the handlers' loop
        self.awaits: Reply | None = None
        self._lock = new_lock()
        object.__setattr__(spot, "_cell", self)

    def __str__(self) -> str:
        turn = self.turn
        return f"{self.title}: {_name_of(turn) if turn else 'waiting'}"

    @property
    def title(self) -> str:
        return f"spot {self.id!r}"

    @property
    def has_waiting_turns(self) -> bool:
        return bool(self._queue)

    @property
    def is_in_handler(self) -> bool:
        turn = self.turn
        return turn.kind in BY_SPOT if isinstance(turn, Step) else turn is not None

    @property
    def is_in_plain_handler_here(self) -> bool:
        """On the calling thread."""
        return self.host.in_turn.get(self.host.thread_id()) is self and self.is_in_handler

    # Adding turns

    def timer_due(self, timer: SpotTimer) -> None:
        with self._lock:
            if self.turn is None and not self.holding and not self._steps:
                self.turn = timer
                self.host.submit(self)
            else:
                self._queue.append(timer)
                self._dispatch()

    def send(self, message: Any, reply: Reply | None) -> None:
        """Raises if the spot can't take the message."""
        with self._lock:
            if self.closing or self.ended:
                raise self.gone()
            if self._letters >= self.host.mailbox:
                raise MailboxFull(f"spot {self.id!r} has {self._letters} messages waiting")
            self._check_asker(reply)
            self._letters += 1
            self._queue.append(Mail(message, reply))
            self._dispatch()

    def step(self, *steps: Step, hold: bool = False) -> None:
        """Run `steps` as soon as the running turn is over."""
        with self._lock:
            if self.ended:
                raise self.gone()
            self._check_asker(steps[-1].reply)
            self.holding |= hold
            self._steps += steps
            self._dispatch()

    def take_next(self, *steps: Step | SpotTimer) -> None:
        """From within a turn."""
        with self._lock:
            self._steps[:0] = () if self.ended else steps

    def try_step(self, step: Step, *, after_own_mail: bool = False) -> bool:
        """For the host's own steps. False if the spot has ended."""
        with self._lock:
            if not self.ended:
                behind = after_own_mail and self._letters and not self.holding
                self._queue.append(step) if behind else self._steps.append(step)
                self._dispatch()
            return not self.ended

    def enqueue(self, step: Step) -> None:
        """For mail that the store keeps, and that is therefore simply dropped at the end."""
        with self._lock:
            if not self.ended:
                self._queue.append(step)
                self._dispatch()

    def put_back(self, step: Step) -> None:
        """From within its turn. All mail and ticks then wait behind it."""
        with self._lock:
            self.holding = True
            self._queue[:0] = () if self.ended else (step,)

    def check_asker(self, reply: Reply) -> None:
        with self._lock:
            self._check_asker(reply)

    def begin(self, first: Step) -> None:
        with self._lock:
            self._check_asker(first.reply)
            self.holding, self.holder = False, None
            if first.reply or first.then or self.timers_wait or self._may_have_changed(first):
                self._steps.insert(0, first)
            self._dispatch()

    def stop_after_mail(self, reply: Reply | None) -> None:
        with self._lock:
            if self.ended:
                raise self.gone()
            self._check_asker(reply)
            self.closing = True
            self._queue.append(self._last_step(reply))
            self._dispatch()

    def stop_next(self, reply: Reply | None = None) -> None:
        with self._lock:
            self.closing = self.stops_next = True
            self._steps.insert(0, self._last_step(reply))
            self._dispatch()

    def _last_step(self, reply: Reply | None) -> Step:
        def then(error: BaseException | None) -> BaseException | None:
            self.discard(self.gone(), stopped=True)
            if not self.durable:
                self.host.context.link.watches.give_directly(text.escape(self.id), END)
            return error

        return Step(StepKind.ON_STOP, self.spot.on_stop, reply, then)

    def dispose(self, *, stopped: bool = False) -> list[Mail]:
        """End the spot without a word to it, and return its waiting mail."""
        with self._lock:
            self.ended = True
            waiting, self._steps, self._queue = [*self._steps, *self._queue], [], []
        for name in list(self.timers):
            self.cancel_timer(name)
        if self.tasks:
            side_tasks.cancel(self, wait=False)
        if self.host.spots.get(self.id) is self:
            self.host.spots.pop(self.id, None)
        for step in waiting:
            if isinstance(step, Step) and step.reply:
                granted = stopped and step.kind is StepKind.ON_STOP
                step.reply.answer() if granted else step.reply.fail(self.gone())
        return [mail for mail in waiting if isinstance(mail, Mail)]

    def discard(self, error: TickwrightError, *, stopped: bool = False) -> int:
        """Dispose of the spot, with its waiting mail as dead letters. Returns their count."""
        waiting = self.dispose(stopped=stopped)
        for message, reply in waiting:
            self.dead_letter(message, reply, error)
        return len(waiting)

    def dead_letter(self, message: Any, reply: Reply | None, error: TickwrightError) -> None:
        self.host.context.dead_letter(SendToSpot(self.id, message), reply, error)

    def gone(self) -> SpotNotFound:
        return SpotNotFound(f"spot {self.id!r} has stopped or left")

    def _check_asker(self, reply: Reply | None) -> None:
        if reply is None:
            return
        if reply.blocks and self.host.context.blocks_handlers(reply):
            if self._on_loop:
                raise self._loop_blocked()
            self._blocker = reply
        hand_to(self, reply, reply.owed_to or self.host.in_turn.get(reply.asker))

    def _loop_blocked(self) -> Deadlock:
        return Deadlock(f"this call blocks the loop that spot {self.id!r} needs: await its .aio")

    # Taking turns

    def _dispatch(self) -> None:
        if self.turn is not None:
            return
        if self._steps:
            self.turn = self._steps.pop(0)
        elif self._queue and not self.holding:
            self.turn = self._queue.pop(0)
            self._letters -= type(self.turn) is Mail
        else:
            return
        self.host.submit(self)

    def __call__(self) -> None:
        host, turn, thread = self.host, self.turn, self.host.thread_id()
        if self.ended:
            return self._finish_unrun()
        if self.durable and not self.durable.admits():
            return self.durable.stall()
        self.began = host.clock.monotonic_ns()
        host.in_turn[thread] = self
        result: Any = None
        error = None
        try:
            if type(turn) is SpotTimer:
                if turn.stopped or host.paused:
                    del host.in_turn[thread]
                    return self._pass_over(turn)
                method = getattr(self.spot, turn.rule.handler)
                if method.__code__.co_flags & inspect.CO_COROUTINE:
                    result = self._tick_on_loop(turn, method)
                elif host.middleware:
                    result = self.call(method, turn.deliver(self.began))
                else:
                    result = method(turn.deliver(self.began))
            elif type(turn) is Mail and type(turn.message) is RemoteCall:
                result = self.call(bound_to(self.spot, cast("Any", turn).message))
            elif type(turn) is Mail:
                result = self.call(self.spot.on_message, turn.message)
            elif type(turn) is Step:
                if turn.kind is StepKind.ON_STOP:
                    side_tasks.cancel(self, wait=True)
                result = self.call(turn.run) if turn.kind in LIFE_CYCLE else turn.run()
            if result is not None and not _is_asked(turn) and not inspect.iscoroutine(result):
                result = work_left_in(result) or result
        except BaseException as raised:
            error = raised
        del host.in_turn[thread]
        if type(result) is CoroutineType:
            self._go_on_loop(cast("Steps[Any]", result))
        else:
            self._finish(result, error)

    def call(
        self, handler: Callable[..., Any], *args: Any, headers: Mapping[str, str] | None = None
    ) -> Any:
        """One of the spot's own methods, inside the middleware."""
        if self.host.middleware and not _is_ours(handler):
            return self.host.middleware.call(
                Work("spot", self.id, headers=headers or {}), handler, *args
            )
        return handler(*args)

    def _may_have_changed(self, step: Step) -> bool:
        """Most spots have no `on_resume`, and so need no checkpoint for just arriving."""
        if step.kind is StepKind.ON_RESUME and type(self.spot).on_resume is Spot.on_resume:
            return self.must_save or self.ended
        return step.kind in BY_SPOT

    def _finish_unrun(self) -> None:
        """The spot was disposed of while this turn waited for a thread."""
        turn = self.turn
        if isinstance(turn, Mail):
            self.dead_letter(*turn, self.gone())
        elif isinstance(turn, Step) and turn.reply:
            turn.reply.fail(self.gone())

    def _pass_over(self, timer: SpotTimer) -> None:
        if not (timer.stopped or self.timers_wait):
            self.host.when_resumed(lambda: None if timer.stopped else timer.arm())
        with self._lock:
            self.turn = None
            self._dispatch()

    async def _tick_on_loop(self, timer: SpotTimer, method: Callable[..., Any]) -> Any:
        return await self.call(method, timer.deliver(self.host.clock.monotonic_ns()))

    def _go_on_loop(self, coroutine: Steps[Any]) -> None:
        async def turn() -> Any:
            task = asyncio.current_task()
            self.host.in_turn[task] = self
            try:
                result = await coroutine
                rest = None if _is_asked(self.turn) else work_left_in(result)
                return await rest if rest else result
            finally:
                del self.host.in_turn[task]

        def done(result: Any, error: BaseException | None) -> None:
            coroutine.close()  # in case it never started
            self._on_loop = False
            self._finish(result, error)

        with self._lock:
            self._on_loop = True
            blocker, self._blocker = self._blocker, None
        if blocker:
            blocker.fail(self._loop_blocked())
        self.host.context.run_async(self, turn(), done)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        turn, reply = self.turn, None
        if type(turn) is SpotTimer:
            self._finish_tick(turn, error)
        elif isinstance(turn, Mail | Step):
            reply = turn.reply
            if error is not None and not (reply and isinstance(error, TickwrightError)):
                self._report(_name_of(turn), error)
            if isinstance(turn, Step) and turn.then:
                error = turn.then(error)
        by_spot = type(turn) is not Step or self._may_have_changed(turn)
        if by_spot:
            self.finished = self.host.clock.monotonic_ns()
            self.host.handler_time.add(self.finished - self.began)
        if self.durable and by_spot:
            self.durable.after_turn(reply, result, error)
            reply = None
        with self._lock:
            self.turn = self.awaits = None
            if self._queue or self._steps:
                self._dispatch()
        if reply:
            reply.answer(result) if error is None else reply.fail(error)

    def _report(self, handler: str, error: BaseException) -> None:
        self.host.failures += 1
        trace = None if isinstance(error, Refused) else error
        self.host.context.emit(SpotHandlerFailed(self.id, handler, *describe(error)), trace)
