import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import Future
from pathlib import Path

import attrs
import pytest

from tickwright.actors import Actor
from tickwright.messages import Tick

ROOT = Path(__file__).parents[2]
WITH_SUPPORT = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}  # for a process that uses it

all_stores = pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster", "postgres"])
each_kind_of_store = pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
_thorough = [pytest.param(kind, marks=pytest.mark.thorough) for kind in ("redis", "postgres")]
slow_on_each_store = pytest.mark.parametrize("kind", ["sqlite", *_thorough])
slow_on_all_stores = pytest.mark.parametrize(
    "kind", ["sqlite", *_thorough, pytest.param("cluster", marks=pytest.mark.thorough)]
)


class Gate:
    """A callable that holds its caller until `open`. As a context, it opens at the end."""

    def __init__(self):
        self._reached = threading.Semaphore(0)
        self._opened = threading.Event()

    def __call__(self, *_):
        self._reached.release()
        assert self._opened.wait(60)

    def wait(self):
        assert self._reached.acquire(timeout=20), "nobody came to the gate"

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


@attrs.define
class Probe(Actor):
    """Calls a callable message, raises an exception, and logs all else."""

    log: list = attrs.Factory(list)
    label: str = ""
    count: int = attrs.field(default=0, init=False)

    def on_start(self):
        if self.label:
            self.log.append(f"start {self.label}")

    def on_receive(self, message):
        if isinstance(message, BaseException):
            raise message
        if callable(message):
            return message(self)
        self.log.append(message)
        self.count += 1
        return self.count

    def on_stop(self):
        if self.label:
            self.log.append(f"stop {self.label}")

    @property
    def ticks(self):
        return [message for message in self.log if isinstance(message, Tick)]


def in_thread(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def get(url, method="GET", data=None):
    """The body, or None while the server isn't there."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(urllib.request.Request(url, data, method=method), timeout=30) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return str(error.code)
    except OSError:
        return None


def until(condition, timeout=20):
    """For what gives no signal, such as another process or a thread that is about to block."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


def is_gone(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def advance_until_done(clock, future, *, step):
    """For a call in another thread that waits for the clock. Returns the time when it was done."""
    until(lambda: clock.advance(step) or future.done())
    return clock.now()


class Process(subprocess.Popen):
    """Runs a Python file, and is killed at the end of its `with`."""

    def __init__(self, script, *args, **options):
        command = [sys.executable, script, *map(str, args)]
        super().__init__(command, **{"stdout": subprocess.PIPE, "text": True} | options)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


def run_python(code, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def command(*args, **options):
    """Runs `tickwright`."""
    words = [sys.executable, "-m", "tickwright.cli", *map(str, args)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=100, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
