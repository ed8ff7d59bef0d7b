"""Locks that `KeyboardInterrupt` can't leave held.

Python 3.14 calls `__enter__` as it does any function, and runs signal handlers after a call to C.
So there an interrupt can come once a `with` has its lock, and before it would release it.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol


class Lock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> object: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


class _Guarded:
    """No handler runs on the return from Python code, but one may as such code begins. So
    `__enter__` is written in Python, and `__exit__` is the lock's own.
    """

    __slots__ = ("__exit__", "acquire", "release")

    def __init__(self, lock: Lock) -> None:
        self.acquire, self.release = lock.acquire, lock.release
        self.__exit__: Callable[..., None] = lock.__exit__

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, (True,)))  # takes it and notes that, in one call
        except BaseException:
            if taken:
                self.release()
            raise


def new_lock() -> Lock:
    return _safe(threading.Lock())


def new_reentrant_lock() -> Lock:
    return _safe(threading.RLock())


def new_condition() -> tuple[Lock, threading.Condition]:
    """Enter the lock. A condition's own `__enter__` and `__exit__` can be interrupted anywhere."""
    lock = threading.RLock()
    return _safe(lock), threading.Condition(lock)


def _safe(lock: Lock) -> Any:
    return _Guarded(lock) if sys.version_info >= (3, 14) else lock
