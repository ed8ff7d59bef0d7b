"""The program of a child process. `children.py` starts it."""

# pyright: reportPrivateUsage=false

import asyncio
import contextlib
import contextvars
import fcntl
import functools
import importlib
import inspect
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from ...stores.contract import text
from ...stores.contract.journals import Page
from ..client.backlog.batches import MAX_PROGRESS_BYTES
from ..client.calls.line import Brood
from ..client.calls.options import Order
from ..client.connection.remote_errors import describe_raised
from ..client.tasks.context import TaskContext
from ..client.tasks.definitions import AnyTaskFunction, is_task, task
from ..runtime.execution.results import must_await
from ..runtime.waiting.waits import Blocking, Wait
from .calling import awaited, call_with, encoded_result
from .pipes import (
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

Around = Callable[[], contextlib.AbstractContextManager[Any]]


class _Node(logging.Handler):
    """The way to it, for a task's context and for the log. Any thread may use it."""

    has_run_before = True

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe
        self._sending, self._receiving = threading.RLock(), threading.RLock()
        self._is_stopping = False
        self._process = os.getpid()

    def send(self, message: object) -> None:
        with self._sending:
            self._pipe.send(message)

    def next_request(self) -> Request:
        with self._receiving:
            while isinstance(message := self._pipe.recv(), Stopping):
                pass
            self._is_stopping = False
            return message

    def monotonic_ns(self) -> int:
        return time.monotonic_ns()

    def is_stopping(self) -> bool:
        with self._receiving:
            while self._pipe.poll():
                self._is_stopping = isinstance(self._pipe.recv(), Stopping)
        return self._is_stopping

    def is_lost(self) -> bool:
        """It is killed then."""
        return False

    is_called_off = is_lost

    def around_step(self, name: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    async def read_journal(self, after: int) -> Page | None:
        return await self._ask("read_journal", after)

    async def add_to_journal(self, text: str) -> int | None:
        return await self._ask("add_to_journal", text)

    async def start_children(
        self, brood: Brood, first: int, orders: Sequence[Order]
    ) -> bool | None:
        return await self._ask("start_children", brood, first, orders)

    async def finish_starting(self, brood: Brood) -> object:
        return await self._ask("finish_starting", brood)

    async def look_for_children(self, brood: Brood, missing: list[tuple[int, str]]) -> object:
        return await self._ask("look_for_children", brood, missing)

    def _ask(self, method: str, *args: Any) -> Wait[Any]:
        def ask() -> Any:
            with self._receiving:
                self.send(Question(method, args))
                while isinstance(message := self._pipe.recv(), Stopping):
                    self._is_stopping = True
                return message.value

        return Blocking(ask)

    def note_progress(self, value: Any) -> None:
        self.send(Progress(text.load(text.dump_named("progress", value, MAX_PROGRESS_BYTES))))

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() != self._process:  # a task has forked, and the pipe is not the fork's
            return logging.lastResort and logging.lastResort.emit(record)
        try:
            self.format(record)  # which gives it its message, and its traceback as text
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            plain = (str, int, float, bool, type(None))
            self.send(Logged({k: v if type(v) in plain else repr(v) for k, v in fields.items()}))
        except Exception:
            self.handleError(record)

    def take_over_the_log(self) -> None:
        """The node's handlers get each record, and so those that an import has set up must not."""
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):
                logger.handlers, logger.propagate = [], True
        logging.root.addHandler(self)


def main() -> None:
    pipe_end, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]
    _die_with_the_node(lifeline)
    os.set_blocking(pipe_end, True)
    os.set_inheritable(pipe_end, False)
    pipe = Connection(pipe_end)
    with contextlib.suppress(EOFError, ConnectionError):
        _Program(_Node(pipe), pipe.recv()).serve()


def _die_with_the_node(lifeline: int) -> None:
    """That pipe ends when the node does. On Linux the kernel then kills, whoever has the GIL."""

    def wait_and_die() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=wait_and_die, name="tickwright-lifeline", daemon=True).start()


class _Program:
    def __init__(self, node: _Node, setup: Setup) -> None:
        self._node = node
        self._setup = setup
        self._functions: dict[tuple[str, str], AnyTaskFunction] = {}
        self._levels: dict[str, int] = {}

    def serve(self) -> None:
        # A service manager signals all of a service's processes. Its node decides when this ends.
        signal.signal(signal.SIGTERM, lambda _number, _frame: None)
        with contextlib.suppress(Exception):  # the first task meets it again, and fails by it
            _ = self._arounds
            list(map(importlib.import_module, self._setup.warm_up))
        while True:
            request = self._node.next_request()
            try:
                outcome = Returned(contextvars.Context().run(self._run, request))
            except BaseException as error:
                outcome = _raised(error)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            self._node.send(outcome)

    @functools.cached_property
    def _arounds(self) -> list[Around]:
        return [pickle.loads(each)() for each in self._setup.preparations]

    def _run(self, request: Request) -> Any:
        arounds, found = self._arounds, self._find(request)
        self._adopt_surroundings(request)
        function, signature, context = found._function, found._signature, None
        args, kwargs = signature.decode(request.payload)
        self._node.send(Ready())
        with contextlib.ExitStack() as stack:
            for around in arounds:
                stack.enter_context(around())
            if signature.takes_context:
                context = TaskContext(request.facts, self._node, found._options)
                returned = call_with(context, function, (args, kwargs))
            else:
                returned = function(*args, **kwargs)
            if must_await(returned, futures=True):
                returned = asyncio.run(awaited(context, returned))
        return encoded_result(signature.result, returned)

    def _find(self, request: Request) -> AnyTaskFunction:
        """The node has named it from its own function, and not from anything stored."""
        if (name := request[:2]) not in self._functions:
            module = importlib.import_module(request.module)
            found: Any = functools.reduce(getattr, request.qualified_name.split("."), module)
            found = inner if is_task(inner := inspect.unwrap(found, stop=is_task)) else found
            self._functions[name] = found if is_task(found) else task(name=request.task_name)(found)
            self._node.take_over_the_log()
            self._levels = {}
        return self._functions[name]

    def _adopt_surroundings(self, request: Request) -> None:
        if request.levels != self._levels:
            for name in self._levels.keys() | request.levels.keys():
                logging.getLogger(name).setLevel(request.levels.get(name, logging.NOTSET))
            self._levels = request.levels
        for module, name, pickled in request.variables:
            # One whose module the task has not imported is of no use to it.
            if variable := getattr(sys.modules.get(module), name, None):
                variable.set(pickle.loads(pickled))


def _raised(error: BaseException) -> Raised:
    classes = filter(None, map(pickled_or_none, type(error).__mro__))
    lines = "".join(traceback.format_exception(error))
    return Raised(pickled_or_none(error), list(classes), describe_raised(error), lines)
