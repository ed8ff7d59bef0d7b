"""Hears the wake-ups that other processes' scripts publish. Polling covers any that it misses."""

import contextlib
import logging
import threading
from typing import Any

from redis.exceptions import NoPermissionError

from ...messages.locks import new_lock
from ..contract.text import from_bytes
from ..contract.wakeups import Missed, OnWake, deliver
from ..listening import start_listening
from .server import Server

log = logging.getLogger("tickwright")

_PING_AFTER = 10.0


class Listener:
    def __init__(self, server: Server, on_wake: OnWake) -> None:
        self._server = server
        self._on_wake = on_wake
        self._connection: Any = None
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._lock = new_lock()

    def listen(self) -> None:
        with self._lock:
            if self._thread is None and not self._closed.is_set():
                self._thread = start_listening(self._run)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        while self._thread and self._thread.is_alive():
            with contextlib.suppress(Exception):  # it races with the thread, which it must wake
                self._connection.disconnect()
            self._thread.join(0.05)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._connection = self._server.client().new_connection()
                self._hear(self._connection)
            except NoPermissionError:
                self._server.warn_of_no_wake_ups()
            except Exception as error:
                log.debug("wake-ups are interrupted: %s", type(error).__name__)
            if self._connection:
                with contextlib.suppress(Exception):
                    self._connection.disconnect()
            self._closed.wait(0.5)

    def _hear(self, connection: Any) -> None:
        connection.send_command("SUBSCRIBE", self._server.layout.channel)
        while not self._closed.is_set():
            kind, *rest = connection.read_response()
            if kind == b"subscribe":
                self._on_wake(Missed())
            elif kind == b"message":
                sender, number, topic = from_bytes(rest[1]).split("\t")
                if sender != self._server.sender:
                    deliver(self._on_wake, topic, int(number))
            if not connection.can_read(_PING_AFTER):
                connection.send_command("PING")
