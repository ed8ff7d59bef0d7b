"""A workflow's steps and signals."""

from datetime import datetime
from typing import Any, Literal

import attrs


@attrs.frozen(kw_only=True)
class StepInfo:
    """A step that has been stored. One that is running for the first time has not been yet.

    Attributes:
        kind: The call of the context that has made it.
        state: "retrying" means that it waits after a failed attempt, or has its next one now.
        result: As JSON.
        error: Of its last failure, unless it is done.
        due_at: When its sleep, its timeout or its backoff ends.
        children: How many a gather has.
        child_ids: For `system.task`, those of up to 20 children. The ones that have failed come
            first, and then the ones that have not ended.
    """

    name: str
    kind: Literal["step", "sleep", "receive", "gather"]
    state: Literal["waiting", "retrying", "done", "failed"]
    result: Any = attrs.field(hash=False)
    error: str | None
    traceback: str | None
    attempts: int
    started_at: datetime
    ended_at: datetime | None
    due_at: datetime | None
    children: int
    children_ended: int
    child_ids: tuple[str, ...] = ()


@attrs.frozen
class Signal:
    """What `TaskRef.send` has stored."""

    name: str
    value: Any = attrs.field(hash=False)
    id: str
    sent_at: datetime
