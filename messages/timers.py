"""Durable timers: to set, as they wait, and the scanner's report."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, overload

import attrs

from .checks import Duration

IfExists = Literal["replace", "keep", "earlier", "update"]


@attrs.frozen(slots=False)  # which makes it twice as quick to build
class Timer:
    """The arguments of `system.timers.set`, for `set_many`, which checks them."""

    queue: str
    key: str
    delay: Duration | None = attrs.field(default=None, kw_only=True)
    at: datetime | None = attrs.field(default=None, kw_only=True)
    every: Duration | None = attrs.field(default=None, kw_only=True)
    cron: str | None = attrs.field(default=None, kw_only=True)
    tz: Any = attrs.field(default=None, kw_only=True)
    max_wait: Duration | None = attrs.field(default=None, kw_only=True)
    name: str = attrs.field(default="timer", kw_only=True)
    payload: Any = attrs.field(default=None, kw_only=True)
    if_exists: IfExists = attrs.field(default="replace", kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)
    tenant: str = attrs.field(default="", kw_only=True)
    headers: Mapping[str, str] | None = attrs.field(default=None, kw_only=True, hash=False)


@attrs.frozen
class WaitingTimer:
    """A timer in the store. A payload that can't be decoded is given as its bytes.

    One that adds a function task names its `function`. If it is a delayed call, `system.task` finds
    it by its `ref_id`.
    """

    queue: str
    tenant: str
    key: str
    name: str
    due_at: datetime
    set_at: datetime
    payload: Any
    priority: int
    every: float | None
    cron: str | None
    tz: str | None
    headers: dict[str, str] = attrs.field(factory=dict[str, str], kw_only=True, hash=False)
    function: str | None = attrs.field(default=None, kw_only=True)
    ref_id: str | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class TimerPage(Sequence[WaitingTimer]):
    """Timers, soonest first. Pass `next` as `after=` for more; it is None on the last page."""

    timers: tuple[WaitingTimer, ...]
    next: str | None

    def __len__(self) -> int:
        return len(self.timers)

    @overload
    def __getitem__(self, index: int) -> WaitingTimer: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[WaitingTimer]: ...
    def __getitem__(self, index: int | slice) -> WaitingTimer | Sequence[WaitingTimer]:
        return self.timers[index]


@attrs.frozen
class TimerStats:
    """`overdue_by` is how many seconds ago the oldest of the `overdue` timers came due."""

    waiting: int
    overdue: int
    overdue_by: float


@attrs.frozen
class ScanReport:
    """One pass of a `ShardScanner`. With `more`, it has gone on by itself."""

    fired: int
    errors: int
    more: bool
