"""One actor's mailbox and thread: what runs next, and when it restarts or ends."""

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ....messages import (
    ActorEnded,
    ActorStats,
    ActorStopped,
    DeadLetter,
    StopReport,
    Terminated,
    Tick,
    TickwrightError,
)
from ..execution.pool import Pool
from ..mail.events import in_words
from ..mail.mailbox import Letter, Mailbox
from ..waiting.deadlocks import GroupMember, go_down_with
from ..waiting.waits import Reply
from .actor import BaseActor
from .family import Family
from .instances import Instances
from .policy import Budget, should_restart
from .services import Services
from .ticks import Ticks

STOP_TIMEOUT = 10.0  # for an actor that ends with no `Shutdown` to give it one


class SpawnOptions(NamedTuple):
    """Those of `spawn`, checked."""

    tick: float | None
    mailbox: int
    overflow: str
    restart: str
    budget: Budget
    stuck_after: float


class CellRegistry(Protocol):
    """What an actor knows of the others. `registry.Registry` is the one there is."""

    closed: bool
    inherited: bool

    def retire(self, cell: "Cell") -> bool: ...

    def calling_cell(self) -> "Cell | None": ...


class Complaint(NamedTuple):
    text: str
    is_failure: bool


class Cell:
    """The public methods are for any thread. The private ones run on the actor's own.

    All instances use that one thread, so none can overlap a handler of the one before.
    `ask_restart` tells its supervisor that an instance has ended.
    """

    def __init__(
        self,
        services: Services,
        actor: BaseActor,
        name: str,
        options: SpawnOptions,
        ask_restart: Callable[["Cell"], None],
        registry: CellRegistry,
    ) -> None:
        self.services = services
        self.registry = registry
        self.name = name
        self.options = options
        self.family = Family(lambda message: self.mailbox.put_last(message))
        self.instances = Instances(
            services, actor, name, self.family, lambda: self._exit(failed=True)
        )
        self.driver = services.scheduler.new_driver(name, self._work, self._collapse)
        self.mailbox = Mailbox(
            name,
            options.mailbox,
            options.overflow,
            self.driver.wake,
            self._announce_dead,
            services.activity,
        )
        self.ticks = Ticks(
            services.clock,
            services.ticker,
            options.tick,
            lambda: self.mailbox.put_urgent(self._tick),
        )
        self.pools: list[Pool] = []
        self.closers: list[Callable[[], object]] = []  # of the kept values
        self.problems: dict[str, Complaint] = {}
        self.abandoned: list[str] = []
        self.deadline: float | None = None  # of the shutdown, in real time
        self.ended = Reply()  # answered with a StopReport
        self.title = repr(name)
        self.awaits: Reply | None = None  # the last that its handler has asked for
        self.down_with: Sequence[GroupMember] = ()  # while it waits for its group to restart
        self.is_async = inspect.iscoroutinefunction(actor.on_receive)
        services.coroutines.used |= self.is_async or inspect.iscoroutinefunction(actor.on_stop)
        self.given_up = False  # by the supervisor: it stays listed, for `health`
        self._ask_restart = ask_restart
        self._real_time = services.scheduler.monotonic
        self._failed = False
        self._over = False
        self._suspensions = 0
        self._posts: deque[object] = deque()  # those that came between two instances
        self._dead_letters = 0

    @property
    def state(self) -> str:
        if self.ended.done:
            return "failed" if self._failed else "stopped"
        if self.deadline is not None:
            return "stopping"
        if self.instances.live:
            return "running"
        return "restarting" if self.instances.ever_started else "starting"

    def stats(self) -> ActorStats:
        instances = self.instances
        return ActorStats(
            name=self.name,
            node=self.services.node,
            state=self.state,
            paused=self.ticks.paused,
            interval=self.ticks.interval,
            mailbox_depth=len(self.mailbox.mail),
            mailbox_size=self.mailbox.size,
            handled=instances.handled,
            ticks=instances.ticked,
            dead_letters=self._dead_letters,
            restarts=instances.restarts,
            last_error=instances.last_error,
            details=instances.details(),
        )

    def runs_on(self, thread_id: int) -> bool:
        thread = self.driver.thread
        return thread.ident == thread_id and thread.is_alive()

    def owns(self, thread_id: int) -> bool:
        return self.runs_on(thread_id) or any(pool.owns(thread_id) for pool in self.pools)

    def post(self, message: object) -> None:
        self.mailbox.put_urgent(lambda: self._posted(message))

    def start(self, reply: Reply) -> None:
        """Once its driver has been started."""
        self.mailbox.put_urgent(lambda: self._start_first(reply))

    def pause(self, paused: bool, reply: Reply | None) -> None:
        self.ticks.change(paused=paused)
        instances = self.instances

        def notify() -> None:
            if instances.live:
                instances.call_or_fail(lambda: instances.current.on_pause(self.ticks.paused))
            if reply:
                reply.answer()

        if not self.mailbox.put_urgent(notify) and reply:
            reply.fail(self.mailbox.stopped())

    def leave(self) -> None:
        self.mailbox.put_urgent(lambda: self._exit(failed=False) if self.instances.live else None)

    def fail(self, why: str, unless: Callable[[], bool]) -> None:
        """As if its handler had raised."""

        def fail() -> None:
            if self.instances.live and not unless():
                self.instances.last_error = why
                self._exit(failed=True)

        self.mailbox.put_urgent(fail)

    def suspend(self, group: Sequence[GroupMember], then: Callable[[], None]) -> None:
        """Stop the instance and keep the mail, until as many calls of `revive`."""

        def suspend() -> None:
            if self.deadline is None:
                self._suspensions += 1
                self.instances.stop()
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
        handling, reply = self.instances.handling, self.instances.reply
        self._discard()
        doing = f"handling {handling}" if handling else "starting or stopping"
        self.abandoned.append(f"{self.name}: {doing} (thread {self.driver.thread.name})")
        self.abandoned += (job for pool in list(self.pools) for job in pool.unfinished())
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

    def _collapse(self, error: BaseException) -> None:
        """The thread is lost, as when a logging handler exits."""
        self.instances.last_error, self.given_up = in_words(error), True
        self.mailbox.end()
        with contextlib.suppress(BaseException):  # the same again; `health()` tells of it
            self.shut_down(self._real_time(), failed=True)
            self.abandon()
        self.family.ended(Terminated(self.name, "failed"))
        self.ended.answer(self._report())

    def _report(self) -> StopReport:
        return StopReport(tuple(dict.fromkeys(self.abandoned)))

    def _work(self) -> bool:
        box, instances = self.mailbox, self.instances
        while not self._over:
            # Only those here now, so that a tick which is always due can't starve the mail.
            for _ in range(len(box.urgent)):
                box.urgent.popleft()()
            if self.deadline is not None:
                self._drain()
            elif instances.live and box.mail:
                self._take_mail()
            elif box.rest(taking_mail=instances.live):
                return True
        box.end()
        while not box.rest(taking_mail=False):
            box.urgent.popleft()()
        return False

    def _take_mail(self) -> None:
        """Handle one letter, and go on while nothing else needs attention."""
        box, instances = self.mailbox, self.instances
        mail, urgent, blocked = box.mail, box.urgent, box.blocked
        while True:
            try:
                message, reply = mail.popleft()
            except IndexError:  # a sender dropped it, or a stop discarded it
                return
            if blocked:
                box.admit()
            instances.handle(message, reply)
            if urgent or not mail or not instances.live or box.closed:
                return

    def _tick(self) -> None:
        if self.ticks.take() and self.instances.live:
            self.ticks.is_being_handled = True
            try:
                self.instances.handle(Tick(), None)
            finally:
                self.ticks.is_being_handled = False

    def _posted(self, message: object) -> None:
        if self.instances.live:
            self.instances.handle(message, None)
        else:
            self._posts.append(message)

    def _start_first(self, reply: Reply) -> None:
        try:
            self.instances.start_first(reply)
        except BaseException as error:
            self.shut_down(self._real_time(), drain=False)
            reply.fail(error)
            return
        self.ticks.change()
        if self.instances.reply:
            self.instances.reply.answer()

    def _start_again(self) -> None:
        self.instances.start_again()
        while self.instances.live and self._posts:
            self.post(self._posts.popleft())

    def _exit(self, *, failed: bool) -> None:
        """The instance has failed, or asked to stop."""
        if not should_restart(self.options.restart, failed=failed):
            deadline = self.deadline or self._real_time() + STOP_TIMEOUT
            self.shut_down(deadline, drain=False, failed=failed)
        elif self.deadline is None:
            self._ask_restart(self)
        if self.deadline is None or self.mailbox.mail:
            self.instances.stop()

    def _drain(self) -> None:
        """One step of a shutdown. Accepted mail is worth a restart without delay."""
        instances, deadline = self.instances, self.deadline or 0
        if self.mailbox.mail and instances.ever_started and self._real_time() < deadline:
            if not instances.live:
                self._start_again()
            if instances.live:
                self._take_mail()
                return
        self._discard()
        instances.stop()
        while self.closers:
            instances.call_or_report(self.closers.pop())
        self._over = True
        for pool in self.pools:
            self.abandoned += pool.close((self.deadline or 0) + 0.05)
        self._report_end()

    def _discard(self) -> None:
        if count := self.mailbox.discard():
            self.abandoned.append(f"{self.name}: {count} waiting message{'s' * (count > 1)}")

    def _report_end(self) -> None:
        if self.registry.retire(self):
            outcome = "failed" if self._failed else "stopped"
            self.services.events.emit(ActorEnded(self.name, outcome))
            self.family.ended(Terminated(self.name, outcome))
            self.ended.answer(self._report())
