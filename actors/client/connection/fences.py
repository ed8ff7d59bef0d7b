"""This node's part in an erasure: it calls off a tenant's work, and for a while starts no more."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ....messages import ClaimLost
from ....messages.locks import new_lock
from ...runtime.time.clock import Clock
from ...runtime.waiting.waits import Reply

_CLOSED_FOR = 60 * 10**9  # in case the process that erases has died


class Fence(NamedTuple):
    """For whatever holds tenants' work. It answers `done` with counts of what it has removed."""

    tenant: str  # as it is stored
    done: Reply


class Handler(NamedTuple):
    """One that was running as its tenant was erased."""

    is_running: Callable[[], bool]
    is_caller: Callable[[], bool]


class Fences:
    """For any thread."""

    def __init__(self, clock: Clock) -> None:
        self._now = clock.monotonic_ns
        self.reset()

    def reset(self) -> None:
        self.closed: dict[str, int] = {}  # tenants, and until when
        self.handlers: list[Handler] = []
        self._holders: dict[str, Callable[[Fence], object]] = {}
        self._waiting: dict[Reply, str] = {}
        self._lock = new_lock()

    def join(self, actor: str, take: Callable[[Fence], object]) -> None:
        self._holders[actor] = take

    def leave(self, actor: str) -> None:
        with self._lock:
            self._holders.pop(actor, None)
            unanswered = [reply for reply, name in self._waiting.items() if name == actor]
        for reply in unanswered:
            reply.answer()

    def close(self, tenant: str, done: Reply) -> None:
        """`done` is answered with the counts, once all holders have taken their `Fence`."""
        with self._lock:
            now = self._now()
            still = {name: until for name, until in self.closed.items() if until > now}
            self.closed = still | {tenant: now + _CLOSED_FOR}
            parts = {Reply(): name for name in self._holders}
            holders, self._waiting = dict(self._holders), self._waiting | parts

        def hear(part: Reply | None) -> None:
            with self._lock:
                self._waiting = {it: name for it, name in self._waiting.items() if it is not part}
            if part and part.error:
                done.fail(part.error)
            elif all(each.done and not each.error for each in parts):
                counts = (Counter[str](each.result()) for each in parts)
                done.answer(dict(sum(counts, Counter[str]())))

        for part, name in parts.items():
            part.watch(functools.partial(hear, part))
            holders[name](Fence(tenant, part))
        hear(None)

    def open(self, tenant: str) -> None:
        with self._lock:
            self.closed = {name: until for name, until in self.closed.items() if name != tenant}

    def is_closed(self, tenant: str) -> bool:
        return tenant in (closed := self.closed) and self._now() < closed[tenant]

    def silence(self, handler: Handler) -> None:
        with self._lock:
            self.handlers = [*(each for each in self.handlers if each.is_running()), handler]

    def check_caller(self) -> None:
        with self._lock:
            handlers = self.handlers = [each for each in self.handlers if each.is_running()]
        if any(each.is_caller() for each in handlers):
            raise ClaimLost("this handler's tenant has been erased, and so it may store nothing")
