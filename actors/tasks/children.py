"""A worker's child processes. Each runs one task at a time, for the thread that waits on it.

A child is a new interpreter, so it has no copy of the host's server, threads or connections.
"""

import asyncio
import contextlib
import contextvars
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from ...messages import Batch, ChildDied, InvalidValue
from ...messages.locks import new_reentrant_lock
from ...stores import forks
from ..actor import Context
from ..client.backlog import batches
from ..client.connection.remote_errors import raised_elsewhere
from ..runtime.time.clock import ManualClock
from ..runtime.waiting.waits import run_blocking
from .batch_line import BatchLine
from .pipes import (
    Answer,
    Logged,
    Progress,
    Question,
    Raised,
    Ready,
    Request,
    Returned,
    Setup,
    Stopping,
    pickled_or_none,
)

_LOOK_EVERY = 0.1  # seconds, for a stop
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    f"from {__package__}.child import main; main()"
)


class Children:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._idle: list[_Child] = []
        self._all: set[_Child] = set()
        self._lock = new_reentrant_lock()  # under gevent, to start a child runs the fork's hooks
        self._is_closed = False
        self._modules: list[str] = []
        self._homes: dict[contextvars.ContextVar[Any], tuple[str, str] | None] = {}
        forks.watch(self)

    def warm_up(self, modules: list[str]) -> None:
        """Start a first child, unless there is one. Each child imports these as it starts."""
        self._modules = modules
        try:
            if not self._all:
                self._idle.append(self._start())
        except OSError as error:  # a task tries again, and fails by it
            logging.getLogger("tickwright").warning("no child process can start yet: %s", error)

    def run(self, batch: Batch, request: Request) -> Any:
        """Returns the task's result as JSON, or raises what it has raised."""
        held, child = batches.held(batch), self._take()
        using, is_whole = [child], False

        def kill() -> None:
            with self._lock:
                for each in using:
                    each.kill()

        held.on_call_off += (kill,)
        try:
            if batches.is_lost(batch):
                kill()
            request = request._replace(variables=self._variables(), levels=_levels())
            # A `ManualClock` stands still while a task runs, and so real time must do.
            timeout = held.options.timeout if isinstance(self.context.clock, ManualClock) else None
            outcome = child.run(
                BatchLine(self.context, batch), batch, request, timeout and timeout / 1e9
            )
            is_whole = True
        finally:
            with self._lock:
                using.clear()
                if is_whole and not (child.is_killed or self._is_closed):
                    self._idle.append(child)
                    child = None
            if child:
                self._end(child)
        if isinstance(outcome, Raised):
            raise _error_of(outcome)
        return outcome.result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, []
            for child in self._all:
                child.kill()
        for child in idle:
            self._end(child)

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, *, child: bool) -> None:
        """A fork that held their lifelines would let them outlive this node."""
        if child:
            for each in self._all:
                each.disown()
            self._idle, self._all = [], set()
        self._lock.release()

    def _take(self) -> "_Child":
        while True:
            with self._lock:
                child = self._idle.pop() if self._idle else None
            if child is None:
                return self._start()
            if child.is_alive:
                return child
            self._end(child)

    def _start(self) -> "_Child":
        layers = self.context.link.middleware.layers
        wanted: list[Any] = [layer for layer in layers if hasattr(layer, "for_children")]
        setup = Setup([pickle.dumps(layer.for_children()) for layer in wanted], self._modules)
        with forks.no_other_fork(), self._lock:
            child = _Child(setup)
            self._all.add(child)
        return child

    def _end(self, child: "_Child") -> None:
        with self._lock:
            self._all.discard(child)
            child.kill()
        child.close()

    def _variables(self) -> list[tuple[str, str, bytes]]:
        """The context variables that middleware has set, where a child can find them."""
        found: list[tuple[str, str, bytes]] = []
        for variable, value in contextvars.copy_context().items():
            if variable not in self._homes:
                self._homes[variable] = _home_of(variable)
            if (home := self._homes[variable]) and (pickled := pickled_or_none(value)):
                found.append((*home, pickled))
        return found


class _Child:
    def __init__(self, setup: Setup) -> None:
        if os.name != "posix":
            raise InvalidValue("process=True needs Linux or another Unix")
        self.is_killed = False
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as its_ends:
            ours, its = socket.socketpair()
            self._pipe = on_failure.enter_context(Connection(ours.detach()))
            its_ends.enter_context(its)
            lifeline, self._lifeline = os.pipe()
            its_ends.callback(os.close, lifeline)
            on_failure.callback(os.close, self._lifeline)
            ends = (its.fileno(), lifeline)
            os.set_blocking(self._pipe.fileno(), True)  # whatever the host's default timeout is
            words = [
                sys.executable,
                "-P",
                "-c",
                _BOOT,
                *map(str, ends),
                json.dumps([*map(str, sys.path)]),
            ]
            # In a session of its own, a Ctrl-C doesn't reach it, and a kill reaches all it starts.
            self._process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, pass_fds=ends, start_new_session=True
            )
            on_failure.pop_all()
        self._setup: Setup | None = setup
        with contextlib.suppress(OSError):  # it has died, as its first task will say
            self._pipe.send(setup)

    @property
    def is_alive(self) -> bool:
        return not self._has_exited()

    def run(
        self, line: BatchLine, batch: Batch, request: Request, timeout: float | None
    ) -> Returned | Raised:
        try:
            with batches.held(batch).timeout_put_off():
                self._pipe.send(request)
                message = self._next(line, batch, None)
            return self._next(line, batch, timeout) if isinstance(message, Ready) else message
        except TimeoutError:
            raise
        except (EOFError, OSError):
            if self.is_killed:
                raise asyncio.CancelledError from None
            self.kill()
            raise ChildDied(_death_in_words(self._process.wait())) from None

    def kill(self) -> None:
        """It is not waited for before this, so its process id can't be another's yet."""
        if not self.is_killed and self._process.returncode is None:
            self.is_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._process.wait()
        self._pipe.close()
        os.close(self._lifeline)

    def disown(self) -> None:
        self._process.returncode = 0
        self._pipe.close()
        os.close(self._lifeline)

    def _has_exited(self) -> bool:
        try:
            return bool(
                os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            )
        except ChildProcessError:  # the host has waited for it, as some servers do for all
            return True

    def _next(self, line: BatchLine, batch: Batch, timeout: float | None) -> Any:
        """The next message that is no progress, no question and no line of the log."""
        has_told, began = False, time.monotonic()
        while True:
            if timeout and time.monotonic() - began > timeout:
                raise TimeoutError(f"the handler took more than {timeout} s")
            if batch.stopping and not has_told:
                self._pipe.send(Stopping())
                has_told = True
            if not self._pipe.poll(_LOOK_EVERY):
                if self._has_exited():  # while a process that it has started holds the pipe
                    raise EOFError
                continue
            match self._pipe.recv():
                case Progress(value):
                    batch.progress(batch[0], value)
                case Question(method, args):
                    self._pipe.send(Answer(run_blocking(getattr(line, method)(*args))))
                case Logged() as logged:
                    logged.hand_on()
                case message:
                    return message


def _death_in_words(code: int) -> str:
    if code >= 0:
        return f"its child process exited with the code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    cause = {"SIGKILL": ", perhaps as it ran out of memory", "SIGSEGV": ", a segmentation fault"}
    return f"its child process was killed by {name}{cause.get(name, '')}"


def _error_of(raised: Raised) -> BaseException:
    """One that can't be rebuilt is still an instance of its classes, as far as `retry_on` asks."""
    error: Any = None
    with contextlib.suppress(Exception):
        error = pickle.loads(raised.pickled or b"")
    if not isinstance(error, BaseException):
        error = raised_elsewhere(*raised.description)
        with contextlib.suppress(Exception):
            error.stands_for = tuple(map(pickle.loads, raised.classes))
    with contextlib.suppress(Exception):  # it may be frozen
        error.add_note(f"In the child process:\n{raised.traceback}")
    return error


def _levels() -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    own = {name: it.level for name, it in loggers if isinstance(it, logging.Logger) and it.level}
    return own | {"": logging.root.level}


def _home_of(variable: contextvars.ContextVar[Any]) -> tuple[str, str] | None:
    """The module of the host's that has it, and its name there."""
    ours = __name__.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if name != "__main__" and name.partition(".")[0] != ours:
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if value is variable:
                    return name, attribute
    return None
