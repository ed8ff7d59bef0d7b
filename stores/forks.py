"""Tells objects of a fork.

Python's fork hooks can't be removed. So there is one set of them, registered at first need, and
this set of weak references is the only state that Tickwright keeps outside a system.
"""

import contextlib
import os
import weakref
from typing import Protocol

from ..messages.locks import new_reentrant_lock


class Forking(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self, *, child: bool) -> None: ...


_watching = weakref.WeakKeyDictionary[Forking, None]()
_told: list[Forking] = []
_lock = new_reentrant_lock()
_registered = False


def watch(watcher: Forking) -> None:
    global _registered
    with _lock:
        _watching[watcher] = None
        if not _registered and hasattr(os, "register_at_fork"):
            _registered = True
            os.register_at_fork(
                before=_before,
                after_in_parent=lambda: _after(child=False),
                after_in_child=lambda: _after(child=True),
            )


def no_other_fork() -> contextlib.AbstractContextManager[object]:
    """For a watcher that forks while it holds a lock of its own: this must be entered first."""
    return _lock


def _before() -> None:
    _lock.acquire()
    _told[:] = _watching
    for watcher in _told:
        watcher.before_fork()


def _after(*, child: bool) -> None:
    global _lock
    if child:
        _lock = new_reentrant_lock()
        _lock.acquire()
    try:
        while _told:
            _told.pop().after_fork(child=child)
    finally:
        _lock.release()
