"""The pykka actor under each of ours."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import pykka

from ....messages import ActorStopped


class Thread(Protocol):
    name: str

    @property
    def ident(self) -> int | None: ...
    def start(self) -> None: ...
    def is_alive(self) -> bool: ...
    def join(self, timeout: float | None = None) -> None: ...


class Driver(Protocol):
    """An actor's thread. It calls `work` each time it is woken, until `work` returns False.

    If `work` raises, it calls `on_escape` and ends.
    """

    @property
    def thread(self) -> Thread:
        """Once it has been started."""
        ...

    def start(self) -> None: ...
    def wake(self) -> None: ...


class PykkaDriver:
    """pykka starts the thread, wakes it and stops it.

    Its inbox carries only the wake-ups, so that our mailbox can be bounded and outlive a restart.
    """

    thread: Thread

    def __init__(
        self, name: str, work: Callable[[], bool], on_escape: Callable[[BaseException], None]
    ) -> None:
        self.name = name
        self.work = work
        self.on_escape = on_escape
        self.began = threading.Event()
        self.ref: pykka.ActorRef[Any] | None = None

    def start(self) -> None:
        try:
            _PykkaActor.start(self)
        finally:
            # A host's `ActorRegistry.stop_all()` and `broadcast()` are meant for its own actors.
            if self.ref:
                pykka.ActorRegistry.unregister(self.ref)
        self.began.wait()

    def wake(self) -> None:
        assert self.ref is not None
        self.ref.tell(None)


class _PykkaActor(pykka.ThreadingActor):
    use_daemon_thread = True

    def __init__(self, driver: PykkaDriver) -> None:
        super().__init__()
        # Several times quicker than the stock one, and safe from `KeyboardInterrupt`.
        inbox: Any = SimpleQueue[Any]()
        self.actor_inbox = self.actor_ref.actor_inbox = inbox
        self._driver = driver
        self._working = True
        driver.ref = self.actor_ref

    def on_start(self) -> None:
        thread = self._driver.thread = threading.current_thread()
        thread.name = self._driver.name
        self._driver.began.set()

    def on_receive(self, message: Any) -> None:
        if not self._working:
            return
        try:
            self._working = self._driver.work()
        except BaseException as error:  # pykka would stop every actor in the process
            self._working = False
            self._driver.on_escape(error)
        if not self._working:
            self.stop()

    def on_stop(self) -> None:
        if self._working:  # `stop_all()` came in the moment that it was registered
            self._driver.on_escape(ActorStopped("pykka's ActorRegistry has stopped its thread"))
