"""What is wrong with a store, its queues or its nodes."""

from datetime import datetime
from typing import Literal

import attrs

from .queues import TaskInfo

ProblemKind = Literal[
    "store", "node", "outbox", "timers", "queue", "failing", "dead", "spots", "quarantine"
]
Severity = Literal["urgent", "warning", "notice"]


@attrs.frozen
class Problem:
    """One thing that needs attention, from `system.problems()`.

    Attributes:
        kind: What it is about. "failing" is a queue's tasks that wait after a failed attempt.
        severity: An "urgent" problem stops work that would otherwise run. A "notice" loses nothing
            by waiting, and `health()` leaves it out.
        title: What is wrong.
        detail: The likely cause, or the commonest error.
        subject: The name of the queue or the node, if it is about one.
        since: When it began, if that is known.
        example: A task that has the commonest error.
    """

    kind: ProblemKind
    severity: Severity
    title: str
    detail: str = ""
    subject: str | None = attrs.field(default=None, kw_only=True)
    since: datetime | None = attrs.field(default=None, kw_only=True)
    example: TaskInfo | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)

    def __str__(self) -> str:
        return f"{self.title}: {self.detail}" if self.detail else self.title
