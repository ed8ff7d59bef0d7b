"""One running timer of a spot."""

import copy
from typing import Protocol

from ...messages import SpotTick
from ..runtime.time.ticker import Alarm
from ..runtime.time.wall import JUMP
from .schedule import MS, Rule, nominal_due_ms, slot_to_deliver
from .services import HostServices


class TimerOwner(Protocol):
    timers_wait: bool

    @property
    def host(self) -> HostServices: ...
    def timer_due(self, timer: "SpotTimer") -> None: ...


class SpotTimer:
    """`origin` is its start on the monotonic clock, and `started_ms` the same on the wall clock."""

    __slots__ = (
        "alarm",
        "cell",
        "declared",
        "deliveries",
        "due",
        "follows_wall",
        "last_slot",
        "name",
        "origin",
        "rule",
        "started_ms",
        "stopped",
    )

    def __init__(
        self, cell: TimerOwner, name: str, rule: Rule, origin: int, started_ms: int, due: int
    ) -> None:
        self.cell = cell
        self.name = name
        self.rule = rule
        self.follows_wall = rule.follows_wall
        self.origin = origin
        self.started_ms = started_ms
        self.due = due
        self.deliveries = 0
        self.last_slot = 0
        self.declared = False
        self.stopped = False
        self.alarm: Alarm | None = None

    def __call__(self) -> None:
        if not (self.follows_wall and self.follow_wall(self.cell.host.context.wall.offset())):
            self.cell.timer_due(self)

    def arm(self) -> None:
        if self.cell.timers_wait:
            return
        self.alarm = self.cell.host.call_at(self.due, self)
        if self.follows_wall:
            self.cell.host.context.wall.add(self)

    def disarm(self) -> None:
        context = self.cell.host.context
        context.cancel(self.alarm)
        self.alarm = None
        if self.follows_wall:
            context.wall.discard(self)

    def follow_wall(self, offset: int) -> bool:
        """Returns whether the wall clock has jumped, and so it has a new alarm."""
        shift = self.started_ms * MS - offset - self.origin
        if abs(shift) < JUMP or self.stopped:
            return False
        self.origin, self.due = self.origin + shift, self.due + shift
        self.cell.host.context.cancel(self.alarm)
        self.alarm = self.cell.host.call_at(self.due, self)
        return True

    def next_slot_at(self, now: int) -> int:
        """When the slot was due, or will be, that a turn starting `now` would deliver."""
        period_ms = self.rule.period_ms
        if period_ms is None or self.rule.overrun == "delay_next":
            return self.due
        slot = slot_to_deliver(self.rule, self.last_slot, now - self.origin)
        return self.origin + slot * period_ms * MS

    def deliver(self, now: int) -> SpotTick:
        elapsed, last, period_ms = now - self.origin, self.last_slot, self.rule.period_ms
        slot = self.last_slot = slot_to_deliver(self.rule, last, elapsed)
        self.deliveries += 1
        self.cell.host.lateness.add(now - self.due)
        return SpotTick(
            self.name,
            self.deliveries,
            slot,
            slot - last - 1,
            (period_ms or 0) / 1000,
            slot * period_ms / 1000 if period_ms else (self.due - self.origin) / 1e9,
            elapsed / 1e9,
            self.started_ms,
        )

    def a_period_from_now(self) -> "SpotTimer":
        """A copy, as this one may already be queued for a turn."""
        timer = copy.copy(self)
        timer.plan_next(self.rule.period_ms or 0)
        return timer

    def plan_next(self, period_ms: int) -> None:
        if self.rule.overrun == "delay_next":
            self.due = self.cell.host.clock.monotonic_ns() + period_ms * MS
        else:
            self.due = self.origin + nominal_due_ms(period_ms, self.last_slot) * MS
