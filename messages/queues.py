"""A queue's settings and history, and its tasks one by one."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, overload

import attrs

from .backlog import Task
from .timers import WaitingTimer
from .workflows import Signal

TaskState = Literal["waiting", "running", "retrying", "done", "dead", "cancelled"]
WaitsFor = Literal[
    "pause", "key", "backoff", "time", "signal", "children", "rate", "running_limit", "worker"
]
OnDead = Literal["go_on", "hold"]


@attrs.frozen(kw_only=True)
class TenantLimits:
    """What `backlog.configure` has set for one tenant. With None, the queue's limit holds."""

    rate: tuple[int, float] | None = None
    running: int | None = None


@attrs.frozen(kw_only=True)
class QueueSettings:
    """What `backlog.configure` and `backlog.pause` have set. A rate is tasks, and per seconds."""

    rate: tuple[int, float] | None = None
    tenant_rate: tuple[int, float] | None = None
    running: int | None = None
    tenant_running: int | None = None
    fair: bool = False
    keep_done: float = 0.0
    paused: bool = False
    paused_tenants: tuple[str, ...] = ()
    on_dead: OnDead = "go_on"
    tenant_limits: Mapping[str, TenantLimits] = attrs.field(
        factory=dict[str, TenantLimits], hash=False
    )


@attrs.frozen
class TaskAttempt:
    """An attempt, from its claim until its outcome was stored. A success has no `error`.

    Only the last two keep their `traceback`.
    """

    node: str
    started_at: datetime
    ended_at: datetime
    error: str | None = None
    traceback: str | None = None


@attrs.frozen(kw_only=True)
class TaskInfo(Task):
    """A task, and how far it is. One that can't be decoded has its bytes as `payload`.

    Attributes:
        state: "running" means that a worker has claimed it, and "retrying" that it waits after an
            attempt.
        attempts: With the one that is running.
        error: Of its last failure, while it waits for a retry or is dead.
        traceback: Of that failure.
        result: As given to `batch.done`.
        history: Its last ten attempts that have ended, oldest first.
        signals: Those that a workflow has not received. Only `TaskRef.info` gives them.
        waits_for: Why it isn't running, or None if it is or has ended. Of several reasons it is the
            first of these: a "pause"; an earlier task or a dead letter of its "key"; a "backoff";
            the "time" of its delay or its sleep; a "signal"; its "children"; a "rate"; a
            "running_limit"; and a "worker" to take it.
        next_at: When that wait ends, if that is known. For a signal, it is the timeout.
        ref_id: For a function task, the id by which `system.task` finds it.
    """

    queue: str
    tenant: str
    key: str
    state: TaskState
    priority: int
    attempts: int
    error: str | None
    traceback: str | None
    result: Any = attrs.field(hash=False)
    history: tuple[TaskAttempt, ...] = ()
    signals: tuple[Signal, ...] = ()
    waits_for: WaitsFor | None = attrs.field(default=None, eq=False)
    next_at: datetime | None = attrs.field(default=None, eq=False)
    ref_id: str | None = None


@attrs.frozen
class TaskPage(Sequence[TaskInfo]):
    """Some tasks. Pass `next` as `after=` for more, even if these are few or none.

    It is None on the last page.
    """

    tasks: tuple[TaskInfo, ...]
    next: str | None

    def __len__(self) -> int:
        return len(self.tasks)

    @overload
    def __getitem__(self, index: int) -> TaskInfo: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[TaskInfo]: ...
    def __getitem__(self, index: int | slice) -> TaskInfo | Sequence[TaskInfo]:
        return self.tasks[index]


@attrs.frozen
class Found:
    """A page of `backlog.find`. Pass `next` as `after=` for more. It is None on the last page."""

    tasks: tuple[TaskInfo, ...]
    timers: tuple[WaitingTimer, ...]
    next: str | None


@attrs.frozen
class QueueMinute:
    """What happened in the minute that began `at`.

    `published` counts fired timers too. `failed` counts attempts, and the others count tasks.
    """

    at: datetime
    published: int
    done: int
    failed: int
    dead: int
