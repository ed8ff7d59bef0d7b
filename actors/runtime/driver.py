"""The pykka actor under each of ours."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import pykka


class Driver(pykka.ThreadingActor):
    """Calls `work` each time it is woken, until `work` returns False.

    pykka's inbox carries only the wake-ups, so that the mailbox can be bounded and outlive a
    restart. The driver stays out of pykka's registry: a host's `ActorRegistry.stop_all()` and
    `broadcast()` are meant for the host's own actors.
    """

    def __init__(
        self, name: str, work: Callable[[], bool], on_escape: Callable[[BaseException], None]
    ) -> None:
        super().__init__()
        self._on_escape = on_escape
        self._work = work
        self.thread = threading.Thread(
            target=self._actor_loop, name=f"tickwright-{name}", daemon=True
        )

    @staticmethod
    def _create_actor_inbox() -> Any:
        return SimpleQueue[Any]()

    def wake(self) -> None:
        self.actor_ref.tell(None)

    def on_receive(self, message: Any) -> None:
        try:
            if self._work():
                return
        except BaseException as error:  # pykka would stop every actor in the process
            self._on_escape(error)
        self.actor_stopped.set()
