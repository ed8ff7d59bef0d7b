"""Wake-ups between processes, by NOTIFY and LISTEN. Polling covers any that are missed."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator, Mapping

import psycopg

from ...messages.locks import new_lock
from ..contract.wakeups import Missed, OnWake, WakeUp, deliver, encode
from ..listening import start_listening
from ..url import StoreUrl
from .connection import Connection, Refusal
from .transaction import lock_number

log = logging.getLogger("tickwright")

_POLL_BEHIND_A_POOLER = 0.25
_RECONNECT_AFTER = 0.5
_PING_AFTER = 10.0


class Channel:
    def __init__(self, url: StoreUrl) -> None:
        self.name = f"tickwright_{lock_number(url, 'channel'):x}"
        self._sender = os.urandom(4).hex()  # so that we can pass over our own wake-ups

    def statements(self, connection: Connection, wakeups: Mapping[WakeUp, str]) -> Iterator[str]:
        """Each wake-up comes with the condition on which to send it."""
        for wakeup, condition in wakeups.items():
            topic, number = encode(wakeup)
            values = {"channel": self.name, "message": f"{self._sender}\t{number}\t{topic}"}
            call = connection.bind("SELECT pg_notify(%(channel)s, %(message)s)", values)
            yield f"{call} WHERE {condition}"

    def deliver(self, message: str, on_wake: OnWake) -> None:
        match message.split("\t"):
            case [sender, number, topic] if sender != self._sender and number.isdecimal():
                deliver(on_wake, topic, int(number))
            case _:
                pass


class Listener:
    def __init__(self, url: StoreUrl, channel: Channel, on_wake: OnWake) -> None:
        self._url = url
        self._channel = channel
        self._on_wake = on_wake
        self._closed = threading.Event()
        self._alarm: tuple[socket.socket, socket.socket] | None = None  # ends the thread's wait
        self._thread: threading.Thread | None = None
        self._lock = new_lock()

    def listen(self) -> None:
        with self._lock:
            if self._thread is None and not self._closed.is_set():
                self._thread = start_listening(self._run)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._alarm:
                self._alarm[1].send(b"!")
        if self._thread:
            self._thread.join()
        with self._lock:
            alarm, self._alarm = self._alarm, None
        for end in alarm or ():
            end.close()

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                with contextlib.closing(Connection(self._url)) as connection:
                    is_pooled = connection.is_pooled()
                    if not is_pooled:
                        self._hear(connection)
            except (Refusal, psycopg.Error, OSError) as error:
                log.debug("wake-ups are interrupted: %s", type(error).__name__)
                self._closed.wait(_RECONNECT_AFTER)
                continue
            if is_pooled:  # LISTEN would stay on a connection that others get next
                log.info("%s is behind a pooler, so it is polled for wake-ups", self._url)
                while not self._closed.wait(_POLL_BEHIND_A_POOLER):
                    self._on_wake(Missed())

    def _hear(self, connection: Connection) -> None:
        with self._lock:
            alarm = self._alarm = self._alarm or socket.socketpair()
        connection.send([f"LISTEN {self._channel.name}"])
        self._on_wake(Missed())
        while not self._closed.is_set():
            for message in connection.notifications(_PING_AFTER, alarm[0].fileno()):
                self._channel.deliver(message, self._on_wake)
