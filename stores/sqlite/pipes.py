"""Wake-ups between the processes that share a file.

Each listener has a named pipe in a folder beside the database. A wake-up is only a hint: where it
fails, as on a system without named pipes, polling finds the work.
"""

import contextlib
import errno
import logging
import os
import select
import threading

from ...messages.locks import new_lock
from ..contract.text import from_bytes, to_bytes
from ..contract.wakeups import OnWake, WakeUp, deliver, encode
from ..listening import start_listening

log = logging.getLogger("tickwright")


class WakePipes:
    def __init__(self, database_path: str | None, on_wake: OnWake) -> None:
        usable = database_path is not None and hasattr(os, "mkfifo")
        self._folder = f"{os.path.realpath(database_path or '')}-wake" if usable else None
        self._database_path = database_path or ""
        self._on_wake = on_wake
        self._has_warned = False
        self._name = os.urandom(8).hex()
        self._pipe = -1
        self._thread: threading.Thread | None = None
        self._closed = False
        self._lock = new_lock()

    def send(self, wakeup: WakeUp) -> None:
        self._on_wake(wakeup)
        if self._folder is None or not os.access(self._folder, os.F_OK):
            return
        topic, number = encode(wakeup)
        message = to_bytes(f"{number}\t{topic}\n")
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if name != self._name and not name.startswith("."):
                    _send(os.path.join(self._folder, name), message)

    def listen(self) -> None:
        with self._lock:
            if self._folder is None or self._thread or self._closed:
                return
            if self._pipe < 0:
                self._make_pipe(self._folder)
            if self._pipe >= 0:
                self._thread = start_listening(self._hear)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            thread, self._thread = self._thread, None
        if thread:
            os.write(self._pipe, b"\n")
            thread.join()
        pipe, self._pipe = self._pipe, -1
        if pipe >= 0 and self._folder:
            os.close(pipe)
            with contextlib.suppress(OSError):  # the folder stays while others listen
                os.unlink(os.path.join(self._folder, self._name))
                os.rmdir(self._folder)

    def _make_pipe(self, folder: str) -> None:
        """It gets its name once it has a reader, as a pipe without one is taken for dead."""
        hidden, pipe, mode = os.path.join(folder, f".{self._name}"), -1, 0o600
        with contextlib.suppress(OSError):  # those who may use the database may hear its news
            mode = os.stat(self._database_path).st_mode & 0o666
        try:
            os.makedirs(folder, mode | (mode & 0o444) >> 2, exist_ok=True)
            os.mkfifo(hidden, mode)
            pipe = os.open(hidden, os.O_RDWR)
            os.rename(hidden, os.path.join(folder, self._name))
            self._pipe = pipe
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("no wake-ups from other processes, only polling: %s", error)
            with contextlib.suppress(OSError):
                os.unlink(hidden)
                os.close(pipe)

    def _hear(self) -> None:
        rest, readable = b"", select.poll()
        readable.register(self._pipe, select.POLLIN)
        while not self._closed:
            readable.poll()  # gevent patches this, and not `os.read`, which would stop every thread
            *lines, rest = (rest + os.read(self._pipe, 65536)).split(b"\n")
            for line in lines:
                number, _, topic = line.partition(b"\t")
                if number.isdigit():
                    deliver(self._on_wake, from_bytes(topic), int(number))


def _send(path: str, message: bytes) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENXIO:  # its listener has died
            with contextlib.suppress(OSError):
                os.unlink(path)
        return
    with contextlib.suppress(OSError):  # full: it has enough to wake up for
        os.write(pipe, message)
    os.close(pipe)
