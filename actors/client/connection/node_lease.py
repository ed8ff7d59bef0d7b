"""A node's lease, renewed on a thread of its own, apart from any handler."""

import json
import logging
from collections import deque
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from ....messages import NodeNameTaken, StoreError, StoreUnavailable, checks
from ....stores.contract import text
from ....stores.contract.nodes import Beat, NodeRecord
from ....stores.contract.spots import VersionedType
from ...runtime.execution.pool import Pool
from ...runtime.execution.serial import SerialJob
from ...runtime.supervision.services import Services
from ...runtime.time.clock import ManualClock, nanoseconds
from ...runtime.time.ticker import Alarm
from ...runtime.waiting.waits import Reply
from .calls import StoreCalls
from .messenger import Messenger

log = logging.getLogger("tickwright")

LEASE = 10.0
_SURE = 0.9  # of a lease is relied on, for clocks that run at different speeds
_DAY_US = 86_400_000_000


class Role(NamedTuple):
    """What a node offers to the others."""

    types: tuple[str, ...] = ()
    draining: bool = False
    versions: Mapping[str, int] = MappingProxyType({})  # the newest that it knows, by type

    def knows(self, kind: VersionedType) -> bool:
        return kind.name in self.types and kind.version <= self.versions.get(kind.name, 1)


class Peer(NamedTuple):
    name: str
    boot: str
    left: int
    box: str
    role: Role

    @classmethod
    def of(cls, record: NodeRecord) -> "Peer":
        data = json.loads(record.role)
        role = Role(tuple(data["types"]), data["draining"], data.get("versions", {}))
        return cls(text.unescape(record.name), record.boot, record.left, data["box"], role)

    def takes(self, kind: VersionedType) -> bool:
        return self.role.knows(kind) and not self.role.draining


class Lease(NamedTuple):
    boot: str = ""
    until: int = 0  # when it surely still holds, on the monotonic clock


class Membership(NamedTuple):
    """On what terms a node is among the others. The default is for one with no durable spots."""

    lease: float | None = None
    role: Role = Role()
    on_renewal: Callable[[], None] = lambda: None  # after each try
    joined: Reply | None = None  # answered when it has its name, or can't have it


class _Status:
    """A node's status calls its actors' own code, which must never hold up the lease."""

    def __init__(self, compute: Callable[[], str], services: Services) -> None:
        self.pool = Pool("status", 1, services.scheduler, shortages=services.shortages)
        self._scheduler = services.scheduler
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
            self._scheduler.answered(self._computed, patience).block()
        return self._last


class NodeLease:
    """`renew` has `_beat` run on that thread, which then sets an alarm for the next."""

    def __init__(
        self, services: Services, calls: StoreCalls, messenger: Messenger, status: Callable[[], str]
    ) -> None:
        self.current = Lease()
        self.spot_host = ""  # the name of this node's durable one
        self.lapsed_at: int | None = None
        self.problem: str | None = None
        self.role = Role()
        self._services = services
        self._now = services.clock.monotonic_ns
        self._name = text.escape(services.node)
        self._calls = calls
        self._messenger = messenger
        self._status = _Status(status, services)
        self._pool = services.new_pool("lease", 1)
        self._membership = Membership()
        self._coming: deque[Membership] = deque()
        self._boot = services.scheduler.new_id(8)
        self._replaces: str | None = ""  # None while it has the name
        self._rival_ends: set[int] = set()  # of the lease that keeps it from its name, as seen
        self._store_ahead_by = 0  # its clock, of our monotonic one, at the last renewal
        self._alarm: Alarm | None = None
        self._yielded = False  # to a live rival; it must not snatch the name when that restarts
        self._closed = False
        self.renew = SerialJob("renewing the node's lease", self._pool.submit, self._beat).poke
        # Apart from the renewals, unless a `ManualClock` is to wait for it.
        submit = self._pool.submit if services.activity else calls.background
        self._sweep_soon = SerialJob("sweeping the store", submit, self._sweep).poke

    def store_time(self) -> int:
        """In microseconds. It is behind if this machine has slept since the last renewal."""
        return (self._now() + self._store_ahead_by) // 1000

    def begin(self, membership: Membership) -> None:
        """Go on under a new boot."""
        self._coming.append(membership)
        self.renew()

    def close(self, deadline: float) -> list[str]:
        self._closed = True
        self.renew()
        return self._pool.close(deadline) + self._status.pool.close(deadline)

    def _beat(self) -> None:
        self._services.ticker.cancel(self._alarm)
        if self._closed:
            return self._leave()
        while self._coming:
            self._membership = self._coming.popleft()
            self.role = self._membership.role
            self._yielded &= self._membership.lease is None
            self._new_boot()
        if self._yielded:
            return
        retry_at = self._now() + nanoseconds(1)  # if what follows fails in a way not foreseen
        self._alarm = self._services.ticker.call_at(retry_at, self.renew)
        self._messenger.listen()
        self._calls.store.listen()  # again, in case that has lacked a thread or a descriptor

        status = self._status.within(min((self._membership.lease or LEASE) / 10, 1))
        lease, began = self._length(), self._now()
        role = json.dumps(self.role._asdict() | {"box": self._messenger.box}, default=dict)
        try:
            nodes = self._calls.store.nodes
            beat = nodes.beat(self._name, self._boot, self._replaces, lease // 1000, role, status)
        except StoreError as error:
            self._answer(None if isinstance(error, StoreUnavailable) else error)  # an outage passes
            self.problem = (
                f"its lease can't be renewed: {error}" if self._membership.lease else None
            )
            wait = min(lease // 10, nanoseconds(1))
        else:
            holds = beat.held and not self._may_have_lapsed(beat, lease)
            wait = self._held(began, lease, beat) if holds else self._refused(beat)
        self._services.ticker.cancel(self._alarm)
        self._alarm = self._services.ticker.call_at(self._now() + wait, self.renew)
        self._membership.on_renewal()

    def _length(self) -> int:
        """Under a `ManualClock`, renewals that guard nothing would only make `advance` slow."""
        clock, lease = self._services.clock, self._membership.lease
        if not isinstance(clock, ManualClock):
            return nanoseconds(lease or LEASE)
        rest_of_advance = clock._target - self._now()  # pyright: ignore[reportPrivateUsage]
        return max(nanoseconds(lease or checks.MAX_SECONDS), rest_of_advance)

    def _sweep(self) -> None:
        try:
            if not self._closed and self._calls.store.nodes.sweep():
                self._sweep_soon()
        except StoreError as error:  # a renewal reports an outage
            log.info("sweeping the store is put off: %s", error)

    def _may_have_lapsed(self, beat: Beat, lease: int) -> bool:
        """A store whose clock was set back renews a lease that others have seen run out."""
        if not self._membership.lease or self._replaces is not None:
            return False
        now = self._now()
        went_back = self._store_ahead_by - (beat.now * 1000 - now)
        return now >= self.current.until and went_back > lease * (1 - _SURE)

    def _held(self, began: int, lease: int, beat: Beat) -> int:
        self._store_ahead_by = beat.now * 1000 - self._now()
        self._replaces = self.problem = None
        self._rival_ends.clear()
        self.current = Lease(self._boot, began + int(lease * _SURE))
        self._answer(None)
        self._sweep_soon()
        if not self._services.activity:
            self._messenger.collect()  # in case a wake-up was missed
        return lease // 4

    def _refused(self, beat: Beat) -> int:
        if self._replaces is None:
            log.info("the lease of node %r ran out: it joins again", self._services.node)
            self.lapsed_at = self._now()
            self._new_boot()
            return 0
        left = beat.until - beat.now
        self._rival_ends.add(beat.until)
        # One renewal shows no life: it may have been on its way when its process died.
        renewals = len(self._rival_ends) - 1
        if renewals > 1 or left > _DAY_US:
            self.problem = f"another live process has the node name {self._services.node!r}"
            self._yielded = True
            self._answer(NodeNameTaken(f"{self.problem}: give each its own, or none"))
        return min(left * 1000, nanoseconds(0.25 if self._membership.joined else LEASE))

    def _new_boot(self) -> None:
        self._replaces = self._boot if self._replaces is None else self._replaces
        self._boot = self._services.scheduler.new_id(8)
        self.current = Lease()
        self._rival_ends.clear()

    def _answer(self, error: Exception | None) -> None:
        joined, self._membership = self._membership.joined, self._membership._replace(joined=None)
        if joined:
            joined.answer() if error is None else joined.fail(error)

    def _leave(self) -> None:
        boot = self._boot if self._replaces is None else self._replaces
        self.current, self._replaces = Lease(), ""
        if boot:
            try:
                self._calls.store.nodes.leave(self._name, boot)
            except StoreError as error:
                log.warning("node %r leaves its lease to run out: %s", self._services.node, error)
