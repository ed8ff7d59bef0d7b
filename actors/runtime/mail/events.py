"""Delivers events to subscribers, each on its own thread, and writes them to the log."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from ....messages import Event, TickwrightError
from ....messages.locks import new_condition, new_lock
from ..execution.results import work_left_in
from ..execution.shortages import Shortages

log = logging.getLogger("tickwright")

_WHOSE = ("queue", "tenant", "key")
BACKLOG = 10_000
PATIENCE = 1.0  # a subscriber that spends longer on one event is not waited for


def describe(error: BaseException) -> tuple[str, str]:
    """An exception's type and text, even if its `__str__` is broken."""
    try:
        return type(error).__name__, str(error)
    except Exception as second:
        return type(error).__name__, f"(str() of it raised {type(second).__name__})"


def in_words(error: BaseException) -> str:
    return "{}: {}".format(*describe(error))


def cause_of(error: BaseException) -> str:
    """Our own errors say enough without their type."""
    return str(error) if isinstance(error, TickwrightError) else in_words(error)


class Subscriber:
    def __init__(
        self,
        callback: Callable[[Any], object],
        kinds: tuple[type, ...],
        call_async: Callable[[str, Any], None],
    ) -> None:
        self.kinds = kinds
        self.name = f"subscriber {getattr(callback, '__qualname__', type(callback).__name__)}"
        self.thread = self._new_thread()
        self._callback = callback
        self._call_async = call_async
        self._events: deque[Event] = deque(maxlen=BACKLOG)
        self._lock, self._changed = new_condition()
        self._busy_since: float | None = None
        self._dropped = 0
        self._closed = False

    def copy(self) -> "Subscriber":
        return Subscriber(self._callback, self.kinds, self._call_async)

    def put(self, event: Event) -> None:
        with self._lock:
            if self._closed:
                return
            self._dropped += len(self._events) == BACKLOG
            self._events.append(event)
            self._changed.notify_all()

    def start(self) -> None:
        """Its thread, if it has events and none yet. Raises `RuntimeError`."""
        with self._lock:
            if self._events and self.thread.ident is None:
                try:
                    self.thread.start()
                except RuntimeError:
                    self.thread = self._new_thread()
                    raise

    def flush(self, deadline: float) -> bool:
        """Wait until all is delivered, unless the subscriber is stuck or `deadline` comes."""
        with self._lock:
            while self._events or self._busy_since is not None:
                now = time.monotonic()
                left = min((self._busy_since or now) + PATIENCE, deadline) - now
                if left <= 0:
                    return False
                self._changed.wait(left)
            return True

    def close(self) -> bool:
        """Returns whether the callback is still running."""
        with self._lock:
            self._closed = True
            self._events.clear()
            self._changed.notify_all()
            return self._busy_since is not None

    def _new_thread(self) -> threading.Thread:
        return threading.Thread(target=self._run, name="tickwright-events", daemon=True)

    def _run(self) -> None:
        while True:
            with self._lock:
                self._busy_since = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._events or self._closed)
                if self._closed:
                    return
                event, self._busy_since = self._events.popleft(), time.monotonic()
                dropped = 0
                if not self._events:
                    dropped, self._dropped = self._dropped, 0
            if dropped:
                log.warning("%s fell behind and missed %d events", self.name, dropped)
            try:
                Context().run(self._deliver, event)
            except BaseException:
                log.exception("%s failed on %s", self.name, type(event).__name__)

    def _deliver(self, event: Event) -> None:
        if rest := work_left_in(self._callback(event)):
            self._call_async(self.name, rest)


class Events:
    def __init__(self) -> None:
        self.shortages: Shortages | None = None  # once the system has started
        self._subscribers: list[Subscriber] = []
        self._lock = new_lock()

    def add(self, subscriber: Subscriber) -> None:
        with self._lock:
            live = [old for old in self._subscribers if old.kinds or old.thread.is_alive()]
            self._subscribers = [*live, subscriber]

    def remove(self, subscriber: Subscriber) -> None:
        subscriber.kinds = ()  # it stays listed while its thread lives, for `close` to join
        subscriber.close()

    def for_child(self) -> "Events":
        """The same subscriptions, for a forked process."""
        events = Events()
        for subscriber in self._subscribers:
            events.add(subscriber.copy())
        return events

    def emit(self, event: Event, error: BaseException | None = None, **fields: object) -> None:
        self.write_down(event, error, **fields)
        self.announce(event)

    def write_down(self, event: Event, error: BaseException | None = None, **more: object) -> None:
        """The record has these fields, and those of the event that say whose work it is."""
        fields = {name: getattr(event, name) for name in _WHOSE if hasattr(event, name)} | more
        task = [fields["task_id"]] if fields.get("task_id") else []
        line = "%r, task %r" if task else "%r"
        log.log(event.log_level, line, event, *task, exc_info=error, extra=fields)

    def announce(self, event: Event) -> None:
        """Unlike the log, this runs none of the host's code, and so is safe under a lock."""
        for subscriber in self._subscribers:
            if isinstance(event, subscriber.kinds):
                subscriber.put(event)
                if subscriber.thread.ident is None:
                    self._start_threads()

    def owns(self, thread_id: object) -> bool:
        threads = (subscriber.thread for subscriber in self._subscribers)
        return any(thread.ident == thread_id and thread.is_alive() for thread in threads)

    def flush(self, deadline: float) -> None:
        for subscriber in self._subscribers:
            subscriber.flush(deadline)

    def close(self, deadline: float) -> list[str]:
        abandoned: list[str] = []
        self._start_threads()
        for subscriber in self._subscribers:
            subscriber.flush(deadline)
            busy = subscriber.close()
            if subscriber.thread.is_alive():
                subscriber.thread.join(0.1 if busy else None)
            if subscriber.thread.is_alive():
                abandoned.append(f"{subscriber.name} (thread {subscriber.thread.name})")
        return abandoned

    def _start_threads(self) -> None:
        """Without `shortages`, events that get no thread wait for the next event or the stop."""
        for subscriber in self._subscribers:
            try:
                subscriber.start()
            except RuntimeError as error:
                if self.shortages:
                    self.shortages.retry_soon(self._start_threads, subscriber.name, error)
