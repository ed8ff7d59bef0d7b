"""A node's lease, renewed on a thread of its own, apart from any handler."""

import json
import logging
import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...messages import NodeNameTaken, StoreError, StoreUnavailable, checks
from ...stores import text
from ...stores.cluster import Beat, NodeRecord
from ..runtime.clock import nanoseconds
from ..runtime.pool import Pool
from ..runtime.services import Services
from ..runtime.strand import Strand
from ..runtime.ticker import Alarm
from ..runtime.waits import Answered, Reply
from .link import StoreLink

log = logging.getLogger("tickwright")

LEASE = 10.0
_SURE = 0.9  # of a lease is relied on, for clocks that run at different speeds
_DAY_US = 86_400_000_000


class Role(NamedTuple):
    """What a node offers to the others."""

    types: tuple[str, ...] = ()
    draining: bool = False


class Peer(NamedTuple):
    name: str
    boot: str
    left: int
    box: str
    role: Role

    @classmethod
    def of(cls, record: NodeRecord) -> "Peer":
        data = json.loads(record.role)
        role = Role(tuple(data["types"]), data["draining"])
        return cls(text.unescape(record.name), record.boot, record.left, data["box"], role)

    def takes(self, spot_type: str) -> bool:
        return spot_type in self.role.types and not self.role.draining


class _Term(NamedTuple):
    lease: float | None
    role: Role
    on_beat: Callable[[], None]
    joined: Reply | None


class _Status:
    """A node's status calls its actors' own code, which must never hold up the lease."""

    def __init__(self, compute: Callable[[], str]) -> None:
        self.pool = Pool("status", 1, None)
        self._compute = compute
        self._last = json.dumps(["degraded", ["an actor's details() hasn't returned yet"], {}])
        self._computed: Reply | None = None

    def __str__(self) -> str:
        return "an actor's details() or running()"

    def __call__(self) -> None:
        try:
            self._last = self._compute()
        finally:
            assert self._computed is not None
            self._computed.answer()

    def within(self, patience: float) -> str:
        """The newest that can be had in that time."""
        if self._computed is None or self._computed.done:
            self._computed = Reply()
            self.pool.submit(self)
            Answered(self._computed, patience).block()
        return self._last


class Presence:
    def __init__(self, services: Services, link: StoreLink, status: Callable[[], str]) -> None:
        self.lease = ("", 0)  # the boot, and until when it surely holds, on the monotonic clock
        self.lapsed_at: int | None = None
        self.problem: str | None = None
        self.role = Role()
        self._services = services
        self._now = services.clock.monotonic_ns
        self._name = text.escape(services.node)
        self._link = link
        self._post = link.post
        self._status = _Status(status)
        self._pool = Pool("lease", 1, services.activity)
        self._term = _Term(None, Role(), lambda: None, None)
        self._terms: deque[_Term] = deque()
        self._boot = os.urandom(8).hex()
        self._replaces: str | None = ""  # None while it has the name
        self._rival_until: int | None = None
        self._alarm: Alarm | None = None
        self._yielded = False  # to a live rival; it must not snatch the name when that restarts
        self._closed = False
        self.beat = Strand("renewing the node's lease", self._pool.submit, self._beat).poke

    def begin(
        self, lease: float | None, role: Role, on_beat: Callable[[], None], joined: Reply | None
    ) -> None:
        """Go on under a new boot. `joined` is answered when it has the name, or can't have it."""
        self._terms.append(_Term(lease, role, on_beat, joined))
        self.beat()

    def close(self, deadline: float) -> list[str]:
        self._closed = True
        self.beat()
        return self._pool.close(deadline) + self._status.pool.close(deadline)

    def _beat(self) -> None:
        self._services.ticker.cancel(self._alarm)
        if self._closed:
            return self._leave()
        while self._terms:
            self._term = self._terms.popleft()
            self.role = self._term.role
            self._yielded &= self._term.lease is None
            self._new_boot()
        if self._yielded:
            return
        self._post.listen()
        # Under a ManualClock, a lease that guards nothing would only make `advance` slow.
        idle = checks.MAX_SECONDS if self._services.activity else LEASE
        status = self._status.within(min((self._term.lease or LEASE) / 10, 1))
        lease, began = nanoseconds(self._term.lease or idle), self._now()
        role = json.dumps(self.role._asdict() | {"box": self._post.box})
        try:
            nodes = self._link.store.nodes
            beat = nodes.beat(self._name, self._boot, self._replaces, lease // 1000, role, status)
        except StoreError as error:
            self._answer(None if isinstance(error, StoreUnavailable) else error)  # an outage passes
            self.problem = f"its lease can't be renewed: {error}" if self._term.lease else None
            wait = min(lease // 10, nanoseconds(1))
        else:
            wait = self._held(began, lease) if beat.held else self._refused(beat)
        self._alarm = self._services.ticker.call_at(self._now() + wait, self.beat)
        self._term.on_beat()

    def _held(self, began: int, lease: int) -> int:
        self._replaces = self._rival_until = self.problem = None
        self.lease = (self._boot, began + int(lease * _SURE))
        self._answer(None)
        if not self._services.activity:
            self._post.collect()  # in case a wake-up was missed
        return lease // 4

    def _refused(self, beat: Beat) -> int:
        if self._replaces is None:
            log.info("the lease of node %r ran out: it joins again", self._services.node)
            self.lapsed_at = self._now()
            self._new_boot()
            return 0
        left = beat.until - beat.now
        if self._rival_until not in (None, beat.until) or left > _DAY_US:
            self.problem = f"another live process has the node name {self._services.node!r}"
            self._yielded = True
            self._answer(NodeNameTaken(f"{self.problem}: give each its own, or none"))
        self._rival_until = beat.until
        return min(left * 1000, nanoseconds(0.25 if self._term.joined else LEASE))

    def _new_boot(self) -> None:
        self._replaces = self._boot if self._replaces is None else self._replaces
        self._boot, self.lease, self._rival_until = os.urandom(8).hex(), ("", 0), None

    def _answer(self, error: Exception | None) -> None:
        joined, self._term = self._term.joined, self._term._replace(joined=None)
        if joined:
            joined.answer() if error is None else joined.fail(error)

    def _leave(self) -> None:
        boot, self.lease = self._boot if self._replaces is None else self._replaces, ("", 0)
        self._replaces = ""
        if boot:
            try:
                self._link.store.nodes.leave(self._name, boot)
            except StoreError as error:
                log.warning("node %r leaves its lease to run out: %s", self._services.node, error)
