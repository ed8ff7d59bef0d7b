"""A task that this worker can't run waits for one that can, as during a deploy."""

from ...messages import Batch, GiveUp, RetryAfter
from ..actor import Context
from ..client.backlog import batches

_LEAST_WAIT, _LONGEST_WAIT = 1.0, 20.0  # seconds


class LeftToAnother(RetryAfter):
    pass


def refusal(context: Context, batch: Batch) -> Exception | None:
    """The outcome of a batch that its handler must not get."""
    if (why := batches.held(batch).options.misfit) is None:
        return None
    if len(batch) > 1:  # which has them tried singly, with no attempt spent
        return GiveUp(f"one of its tasks is not for this worker: {why}")
    return leave_to_another(context, batch, why)


def leave_to_another(context: Context, batch: Batch, why: str) -> LeftToAnother:
    """Says so in `health()`. The older its one task is, the longer that is put off."""
    task = batch[0]
    age = context.clock.time_ns() / 1e9 - task.due_at_unix_us / 1e6
    whose = {"queue": batch.queue, "tenant": batch.tenant, "key": batch.key, "task_id": task.id}
    what = f"task {task.kind[:200]!r}" if task.kind else "a task"
    text = f"{what} of queue {batch.queue!r} waits for a node that can run it: {why}"
    context.give_notice(text, seconds=0, attempt=batch.attempt, **whose)
    return LeftToAnother(min(max(age / 10, _LEAST_WAIT), _LONGEST_WAIT))
