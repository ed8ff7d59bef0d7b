"""Function tasks that a child process can import."""

import contextvars
import ctypes
import logging
import os
import signal
import threading
import time
from decimal import Decimal
from pathlib import Path

from tickwright.actors import TaskContext, task
from tickwright.messages import RetryAfter

NODE = Path(__file__).with_name("function_node.py")
request = contextvars.ContextVar("request", default=None)


class Picky(KeyError):
    """It can't be unpickled."""

    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


@task
def add(a: int, b: int = 1) -> int:
    return a + b


@task(process=True)
def where(amount: Decimal) -> tuple[int, int, Decimal]:
    return os.getpid(), threading.active_count(), amount * 2


@task(process=True)
async def surroundings(context: TaskContext) -> list:
    context.progress({"at": 1})
    logging.getLogger("shop").warning("from %s", "a child")
    return [context.id, context.tenant, dict(context.headers), request.get()]


@task(process=True, attempts=1, timeout=1)
def spin(note: str) -> None:
    Path(note).write_text(f"{os.getpid()}\n")
    while True:
        pass


@task(process=True, attempts=1)
def keep_the_gil(note: str, seconds: int) -> None:
    Path(note).write_text(f"{os.getpid()}\n")
    ctypes.PyDLL(None).sleep(seconds)


@task(process=True, attempts=1)
def die(how: str) -> None:
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(3)
    os.kill(os.getpid(), signal.SIGKILL)


@task(process=True, attempts=2, retry_on=LookupError)
def fail(how: str) -> None:
    raise Picky(1, 2) if how == "picky" else ValueError(how)


@task(process=True)
def until_stopped(context: TaskContext, note: str) -> str:
    if context.last_progress:
        return context.last_progress
    Path(note).write_text(f"{os.getpid()}\n")
    while not context.stopping:
        time.sleep(0.01)
    context.progress("half")
    raise RetryAfter(0)


@task
def hang_once(context: TaskContext, note: str) -> int:
    if context.attempt == 1:
        Path(note).write_text(f"{os.getpid()}\n")
        threading.Event().wait()
    return context.attempt


@task(process=True)
def workflow_in_a_child(context: TaskContext) -> list:
    pid = context.step("pid", os.getpid)
    context.sleep("rest", 60)
    return [pid, context.receive("go"), context.gather("sums", [add.bind(1), add.bind(2)])]
