"""The instances of one actor, one after another, and the calls of their handlers."""

import contextvars
from collections.abc import Callable
from types import CoroutineType
from typing import Any, cast

from ....messages import ActorFailed, ActorRestarted, RemoteCall, Tick, TickwrightError, Work
from ..execution.results import PLAIN, work_left_in
from ..mail.events import describe, in_words
from ..mail.remote_calls import bound_to
from ..waiting.waits import Reply, Steps
from .actor import BaseActor, MethodCall, successor
from .family import Family
from .services import Services

_NOTHING = object()


_OFTEN, _LATELY = 3, 300 * 10**9  # so many restarts in so long show in `health()`
_BURST = 10 * 10**9


class Instances:
    """All of the actor's own code is called from here. `on_failure` hears when it has raised.

    `handling`, `details` and `long_running` are for any thread, and the rest for the actor's own.
    """

    context: Any  # which each instance is given

    def __init__(
        self,
        services: Services,
        actor: BaseActor,
        name: str,
        family: Family,
        on_failure: Callable[[], None],
    ) -> None:
        self.current = actor
        self.live = False  # an instance has started and not stopped
        self.ever_started = False
        self.reply: Reply | None = None  # that the running handler owes
        self.last_error: str | None = None
        self.handled = self.ticked = self.restarts = 0
        self._restarted_at: tuple[int, ...] = ()  # the last few times
        self._services = services
        self._middleware = None if actor._is_built_in else services.middleware  # pyright: ignore[reportPrivateUsage]
        self._name = name
        self._family = family
        self._on_failure = on_failure
        self._now = services.clock.monotonic_ns
        self._message: object = _NOTHING
        self._began = 0
        self._variables = contextvars.Context()  # as `on_start` left them; each handler gets a copy

    @property
    def handling(self) -> str | None:
        """The type of the message whose handler is running."""
        message = self._message
        if isinstance(message, MethodCall | RemoteCall):
            return message.name
        return None if message is _NOTHING else type(message).__name__

    def details(self) -> dict[str, Any]:
        try:
            return dict(self.current.details()) if self.live else {}
        except Exception as error:
            return {"error": f"details() raised {in_words(error)}"}

    def long_running(self, seconds: float) -> list[str]:
        """What has been running for longer than that, in words."""
        handling, now = self.handling, self._now()
        try:
            work = list(self.current.running()) if self.live else []
        except Exception as error:
            return [f"running() raised {in_words(error)}"]
        if handling:
            work.append((f"its handler of {handling}", self._began))
        ages = sorted(((now - began) / 1e9, str(name)) for name, began in work)
        return [f"{name} has run for {age:.0f} s" for age, name in ages[-3:] if age > seconds]

    def take_reply(self) -> Reply | None:
        reply, self.reply = self.reply, None
        if reply:
            reply.owed_by = None  # any thread may answer it now
        return reply

    def start_first(self, reply: Reply) -> None:
        """Raises what `on_start` does. That may take the reply over."""
        self.reply = reply
        self._start()
        self.live = self.ever_started = True

    @property
    def keeps_restarting(self) -> bool:
        """A short burst of restarts doesn't count, as its cause has passed."""
        since = self._services.clock.monotonic_ns() - _LATELY
        times = [at for at in self._restarted_at if at > since]
        return bool(self.last_error) and len(times) >= _OFTEN and times[-1] - times[0] >= _BURST

    def start_again(self) -> None:
        self.reply = None
        if self.call_or_fail(self._start):
            self.live = True
            self.restarts += 1
            now = self._services.clock.monotonic_ns()
            self._restarted_at = (*self._restarted_at, now)[-10:]
            self._services.events.emit(ActorRestarted(self._name, self.restarts))

    def stop(self) -> None:
        if self.live:
            self.live = False
            self.reply = None
            self._family.end_children()
            self.call_or_report(lambda: self._call(self.current.on_stop))
        self._family.end_children()  # also those of an `on_start` that has failed

    def handle(self, message: object, reply: Reply | None) -> None:
        if type(message) is Tick:
            self.ticked += 1
            message = message if message.now else Tick(self._services.clock.now())
        self._began = self._now()
        self._message, self.reply = message, reply
        self.handled += 1
        try:
            variables = self._variables.copy()
            if type(message) is MethodCall:
                result = variables.run(self._call, message.bound_to(self.current))
            elif type(message) is RemoteCall:
                call = cast("RemoteCall[Any]", message)
                result = variables.run(self._call, bound_to(self.current, call))
            elif self._middleware:
                result = variables.run(self._call, self.current.on_receive, message)
            else:
                result = variables.run(self.current.on_receive, message)
            if result is not None:
                if type(result) is CoroutineType:
                    result = variables.run(self._run_async, cast("Steps[Any]", result))
                if reply is None and type(result) not in PLAIN:  # an asker takes whatever it is
                    variables.run(self._finish, result)
        except BaseException as error:
            self._message = _NOTHING
            is_refusal = reply is not None and isinstance(error, TickwrightError)
            if not is_refusal:
                self._report(error)
                self._on_failure()
            if reply:
                reply.fail(error)
            return
        self._message = _NOTHING
        if self.reply is not None:
            self.reply.answer(result)

    def call_or_fail(self, hook: Callable[[], object]) -> bool:
        """Returns whether the hook succeeded. If not, the instance has failed."""
        succeeded = self.call_or_report(hook)
        if not succeeded:
            self._on_failure()
        return succeeded

    def call_or_report(self, hook: Callable[[], object]) -> bool:
        """Returns whether the hook succeeded. If not, that is only an event."""
        try:
            self._variables.copy().run(lambda: self._finish(hook()))
        except BaseException as error:
            self._report(error)
            return False
        return True

    def _start(self) -> None:
        if self.ever_started:
            self.current = successor(self.current)
        object.__setattr__(self.current, "context", self.context)
        self._variables = contextvars.Context()
        self._variables.run(lambda: self._finish(self._call(self.current.on_start)))

    def _call(self, handler: Callable[..., Any], *args: Any) -> Any:
        is_the_hosts = getattr(handler, "__module__", None) != BaseActor.__module__
        if self._middleware and is_the_hosts:
            return self._middleware.call(
                Work("actor", self._name), handler, *args, wait=self._run_async
            )
        return handler(*args)

    def _run_async(self, coroutine: Steps[Any]) -> Any:
        return self._services.coroutines.start(self._name, coroutine).wait()

    def _finish(self, result: object) -> None:
        if rest := work_left_in(result):
            self._run_async(rest)

    def _report(self, error: BaseException) -> None:
        kind, text = describe(error)
        self.last_error = f"{kind}: {text}"
        self._services.events.emit(ActorFailed(self._name, kind, text), error)
