"""One actor's whole life: its mailbox, its thread, and the instances that come and go on it."""

import contextlib
import contextvars
import inspect
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any, cast

from ...messages import (
    ActorEnded,
    ActorFailed,
    ActorRestarted,
    ActorStats,
    ActorStopped,
    DeadLetter,
    StopReport,
    Tick,
    TickwrightError,
)
from .actor import Actor, Context, successor
from .deadlocks import go_down_with
from .driver import Driver
from .events import describe, in_words
from .mailbox import Letter, Mailbox
from .policy import Budget, should_restart
from .pool import Pool
from .results import work_left_in
from .services import Services
from .ticks import Ticks
from .waits import Reply, Steps

_NOTHING = object()


class Cell:
    """The public methods are for any thread. The private ones run on the actor's own.

    All instances use that one thread, so none can overlap a handler of the one before.
    """

    context: Context

    def __init__(
        self,
        services: Services,
        actor: Actor,
        name: str,
        *,
        interval: float | None,
        size: int,
        overflow: str,
        restart: str,
        budget: Budget,
        stuck_after: float,
        on_exit: Callable[["Cell"], None],
    ) -> None:
        self.services = services
        self.actor = actor
        self.name = name
        self.restart = restart
        self.budget = budget
        self.driver = Driver(name, self._work, self._collapse)
        self.mailbox = Mailbox(
            name, size, overflow, self.driver.wake, self._announce_dead, services.activity
        )
        self.ticks = Ticks(
            services.clock, services.ticker, interval, lambda: self.mailbox.put_urgent(self._tick)
        )
        self.pools: list[Pool] = []
        self.closers: list[Callable[[], object]] = []  # of the kept values
        self.problems: dict[str, str] = {}
        self.abandoned: list[str] = []
        self.deadline: float | None = None  # of the shutdown, in real time
        self.ended = Reply()  # answered with a StopReport
        self.title = repr(name)
        self.awaits: Reply | None = None  # the last that its handler has asked for
        self.down_with: Sequence[Cell] = ()  # while it waits for its group to restart
        self.is_async = inspect.iscoroutinefunction(actor.on_receive)
        services.coroutines.used |= self.is_async or inspect.iscoroutinefunction(actor.on_stop)
        self.last_error: str | None = None
        self.given_up = False  # by the supervisor: it stays listed, for `health`
        self._stuck_after = stuck_after
        self._now = services.clock.monotonic_ns
        self._began = 0
        self._on_exit = on_exit
        self._live = False  # an instance has started and not stopped
        self._started = False
        self._failed = False
        self._over = False
        self._suspensions = 0
        self._posts: deque[object] = deque()  # those that came between two instances
        self._message: object = _NOTHING
        self._reply: Reply | None = None
        self._variables = contextvars.Context()  # as `on_start` left them; each handler gets a copy
        self._handled = self._ticked = self._dead_letters = self._restarts = 0

    @property
    def state(self) -> str:
        if self.ended.done:
            return "failed" if self._failed else "stopped"
        if self.deadline is not None:
            return "stopping"
        return "running" if self._live else "restarting" if self._started else "starting"

    def stats(self) -> ActorStats:
        return ActorStats(
            name=self.name,
            node=self.services.node,
            state=self.state,
            paused=self.ticks.paused,
            interval=self.ticks.interval,
            mailbox_depth=len(self.mailbox.mail),
            mailbox_size=self.mailbox.size,
            handled=self._handled,
            ticks=self._ticked,
            dead_letters=self._dead_letters,
            restarts=self._restarts,
            last_error=self.last_error,
            details=self._details(),
        )

    def stuck(self) -> list[str]:
        """What has been running for too long."""
        message, now = self._message, self._now()
        try:
            work = list(self.actor.running()) if self._live else []
        except Exception as error:
            return [f"running() raised {in_words(error)}"]
        if message is not _NOTHING:
            work.append((f"its handler of {type(message).__name__}", self._began))
        ages = sorted(((now - began) / 1e9, str(name)) for name, began in work)
        return [
            f"{name} has run for {age:.0f} s" for age, name in ages[-3:] if age > self._stuck_after
        ]

    def owns(self, thread_id: int) -> bool:
        thread = self.driver.thread
        mine = thread.ident == thread_id and thread.is_alive()
        return mine or any(pool.owns(thread_id) for pool in self.pools)

    def start(self, reply: Reply) -> None:
        self.driver.thread.start()
        self.mailbox.put_urgent(lambda: self._start_first(reply))

    def post(self, message: object) -> None:
        self.mailbox.put_urgent(lambda: self._posted(message))

    def take_reply(self) -> Reply | None:
        reply, self._reply = self._reply, None
        if reply:
            reply.parties = (reply.parties[0], None)  # any thread may answer it now
        return reply

    def pause(self, paused: bool, reply: Reply | None) -> None:
        self.ticks.change(paused=paused)

        def notify() -> None:
            if self._live:
                self._guarded(lambda: self.actor.on_pause(self.ticks.paused))
            if reply:
                reply.answer()

        if not self.mailbox.put_urgent(notify) and reply:
            reply.fail(self.mailbox.stopped())

    def leave(self) -> None:
        self.mailbox.put_urgent(lambda: self._exit(failed=False) if self._live else None)

    def suspend(self, group: "Sequence[Cell]", then: Callable[[], None]) -> None:
        """Stop the instance and keep the mail, until as many calls of `revive`."""

        def suspend() -> None:
            if self.deadline is None:
                self._suspensions += 1
                self._stop_instance()
                go_down_with(self, group)
            then()

        if not self.mailbox.put_urgent(suspend):
            then()

    def revive(self, then: Callable[[], None]) -> None:
        def revive() -> None:
            self._suspensions -= 1
            if not self._suspensions and self.deadline is None:
                self.down_with = ()
                self._start_again()
            then()

        if not self.mailbox.put_urgent(revive):
            then()

    def shut_down(self, deadline: float, *, drain: bool = True, failed: bool = False) -> None:
        """Close the mailbox now, and end once it is empty. The earliest deadline counts."""
        with self.services.lock:
            self._failed |= failed
            self.mailbox.close()
            self.deadline = min(deadline, self.deadline or deadline)
        self.ticks.close()
        if not drain:
            self.mailbox.discard()
        self.mailbox.put_urgent(lambda: None)

    def abandon(self) -> None:
        """The deadline has come: give up on the mail, and on a handler that is still running."""
        if self.ended.done:
            return
        message, reply = self._message, self._reply
        self._discard()
        doing = "starting or stopping"
        if message is not _NOTHING:
            doing = f"handling {type(message).__name__}"
        self.abandoned.append(f"{self.name}: {doing} (thread {self.driver.thread.name})")
        if reply:
            reply.fail(ActorStopped(f"actor {self.name!r} was abandoned while {doing}"))
        self._report_end()

    def dead_letter(self, letter: Letter, error: TickwrightError) -> None:
        self._announce_dead(letter, error)()

    def _announce_dead(self, letter: Letter, error: TickwrightError) -> Callable[[], None]:
        """For any thread. Returns the rest of the job, which must run under no lock."""
        message, reply = letter
        event = DeadLetter(self.name, message, str(error))
        self._dead_letters += 1
        self.services.events.announce(event)

        def finish() -> None:
            self.services.events.write_down(event)
            if reply:
                reply.fail(error)

        return finish

    def _details(self) -> dict[str, Any]:
        try:
            return dict(self.actor.details()) if self._live else {}
        except Exception as error:
            return {"error": f"details() raised {in_words(error)}"}

    def _collapse(self, error: BaseException) -> None:
        """The thread is lost, as when a logging handler exits."""
        self.last_error, self.given_up = in_words(error), True
        self.mailbox.end()
        with contextlib.suppress(BaseException):  # the same again; `health()` tells of it
            self.shut_down(time.monotonic(), failed=True)
            self.abandon()
        self.ended.answer(self._report())

    def _report(self) -> StopReport:
        return StopReport(tuple(dict.fromkeys(self.abandoned)))

    def _work(self) -> bool:
        box = self.mailbox
        while not self._over:
            # Only those here now, so that a tick which is always due can't starve the mail.
            for _ in range(len(box.urgent)):
                box.urgent.popleft()()
            if self.deadline is not None:
                self._drain()
            elif self._live and box.mail:
                self._take_mail()
            elif box.rest(taking_mail=self._live):
                return True
        box.end()
        while not box.rest(taking_mail=False):
            box.urgent.popleft()()
        return False

    def _take_mail(self) -> None:
        """Handle one letter, and go on while nothing else needs attention."""
        box = self.mailbox
        mail, urgent, blocked = box.mail, box.urgent, box.blocked
        while True:
            try:
                message, reply = mail.popleft()
            except IndexError:  # a sender dropped it, or a stop discarded it
                return
            if blocked:
                box.admit()
            self._handle(message, reply)
            if urgent or not mail or not self._live or box.closed:
                return

    def _handle(self, message: object, reply: Reply | None) -> None:
        if type(message) is Tick:
            self._ticked += 1
            message = message if message.now else Tick(self.services.clock.now())
        self._began = self._now()
        self._message, self._reply = message, reply
        self._handled += 1
        try:
            variables = self._variables.copy()
            result = variables.run(self.actor.on_receive, message)
            if type(result) is CoroutineType:
                result = variables.run(self._run_async, cast("Steps[Any]", result))
            if result is not None and reply is None:  # an asker takes whatever it is
                variables.run(self._finish, result)
        except BaseException as error:
            self._message = _NOTHING
            refusal = reply is not None and isinstance(error, TickwrightError)
            if not refusal:
                self._record(error)
                self._exit(failed=True)
            if reply:
                reply.fail(error)
            return
        self._message = _NOTHING
        if self._reply is not None:
            self._reply.answer(result)

    def _tick(self) -> None:
        if self.ticks.take() and self._live:
            self._handle(Tick(), None)

    def _posted(self, message: object) -> None:
        if self._live:
            self._handle(message, None)
        else:
            self._posts.append(message)

    def _run_async(self, coroutine: Steps[Any]) -> Any:
        return self.services.coroutines.start(self.name, coroutine).wait()

    def _finish(self, result: object) -> None:
        if rest := work_left_in(result):
            self._run_async(rest)

    def _call_hook(self, hook: Callable[[], object]) -> None:
        self._variables.copy().run(lambda: self._finish(hook()))

    def _guarded(self, hook: Callable[[], Any]) -> bool:
        try:
            self._call_hook(hook)
        except BaseException as error:
            self._record(error)
            self._exit(failed=True)
            return False
        return True

    def _start_instance(self) -> None:
        if self._started:
            self.actor = successor(self.actor)
        object.__setattr__(self.actor, "context", self.context)
        self._variables = contextvars.Context()
        self._variables.run(lambda: self._finish(self.actor.on_start()))

    def _start_first(self, reply: Reply) -> None:
        self.services.on_thread.cell = self
        self._reply = reply
        try:
            self._start_instance()
        except BaseException as error:
            self.shut_down(time.monotonic(), drain=False)
            reply.fail(error)
            return
        self._live = self._started = True
        self.ticks.change()
        if self._reply:
            self._reply.answer()

    def _start_again(self) -> None:
        self._reply = None
        if self._guarded(self._start_instance):
            self._live = True
            self._restarts += 1
            self.services.events.emit(ActorRestarted(self.name, self._restarts))
            while self._posts:
                self.post(self._posts.popleft())

    def _stop_instance(self) -> None:
        if self._live:
            self._live = False
            self._reply = None
            self._tidy_up(self.actor.on_stop)

    def _tidy_up(self, hook: Callable[[], object]) -> None:
        try:
            self._call_hook(hook)
        except BaseException as error:
            self._record(error)

    def _record(self, error: BaseException) -> None:
        kind, text = describe(error)
        self.last_error = f"{kind}: {text}"
        self.services.events.emit(ActorFailed(self.name, kind, text), error)

    def _exit(self, *, failed: bool) -> None:
        """The instance has failed, or asked to stop."""
        if not should_restart(self.restart, failed=failed):
            self.shut_down(self.deadline or time.monotonic() + 10, drain=False, failed=failed)
        elif self.deadline is None:
            self._on_exit(self)
        if self._live and (self.deadline is None or self.mailbox.mail):
            self._stop_instance()

    def _drain(self) -> None:
        """One step of a shutdown. Accepted mail is worth a restart without delay."""
        if self.mailbox.mail and self._started and time.monotonic() < (self.deadline or 0):
            if not self._live:
                self._start_again()
            if self._live:
                self._take_mail()
                return
        self._discard()
        self._stop_instance()
        while self.closers:
            self._tidy_up(self.closers.pop())
        self._over = True
        for pool in self.pools:
            self.abandoned += pool.close((self.deadline or 0) + 0.05)
        self._report_end()

    def _discard(self) -> None:
        if count := self.mailbox.discard():
            self.abandoned.append(f"{self.name}: {count} waiting message{'s' * (count > 1)}")

    def _report_end(self) -> None:
        services = self.services
        with services.lock:
            if self in services.ending or self.ended.done:
                return
            live = (cell for cell in services.ending if cell.driver.thread.is_alive())
            services.ending = [*live, self]
            if not self.given_up:
                del services.cells[self.name]
        services.events.emit(ActorEnded(self.name, "failed" if self._failed else "stopped"))
        self.ended.answer(self._report())
