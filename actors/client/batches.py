"""From a store's claim to a `Batch`, and from a batch's outcome to a settlement."""

# pyright: reportPrivateUsage=false

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from ...messages import Batch, DeadTask, InvalidType, InvalidValue, Task, checks
from ...messages.instants import from_us
from ...stores import backlog_model, text
from ...stores.contract import Action, Claim, DeadEntry, Settlement, Store
from ...stores.steps import ROW_BYTES
from .outage import backoff

# Nanoseconds. A worker hands back a batch that has waited this long since its claim, for other
# nodes. A purge relies on that too.
START_WITHIN = 10**9

MAX_BACKOFF = 3600.0
MAX_ERROR = 2000  # characters


class ClaimOptions(NamedTuple):
    """With which a queue's batches are claimed. `queue` is in its stored form."""

    queue: str
    lease: int
    attempts: int
    backoff: float

    def batch_limit(self, wanted: int) -> int:
        return backlog_model.batch_limit(wanted, self.attempts)


@attrs.define
class Held:
    """What is known here of a batch's lease."""

    options: ClaimOptions
    claim: Claim
    size: int  # what settling it may have to read or write
    acknowledged: frozenset[int] = frozenset()  # positions, by a call to `backlog.ack`
    ended_by_hand: bool = False  # the lease, by `backlog.ack` or `backlog.fail`


def body_of(id: str, kind: str, seq: int | None, payload: str) -> str:
    return f"{id}\t{kind}\t{'' if seq is None else seq}\t{payload}"


def task_of(position: int, lane: int, set_at: int, due_at: int, body: str) -> Task:
    id, kind, seq, payload = body.split("\t", 3)
    if body[0] == "\n":
        raise ValueError("its record is damaged")
    return Task(
        text.unescape(id) if id else f"{position:x}-{lane}",
        text.unescape(kind),
        text.load(payload),
        int(seq) if seq else None,
        set_at,
        due_at,
    )


def open_batch(store: Store, options: ClaimOptions, claim: Claim) -> tuple[Batch, str | None]:
    """Entries that can't be decoded go to the dead letters, so the batch may be empty.

    Also returns the reason for that, if there were any.
    """
    tasks: list[Task] = []
    damaged: list[int] = []
    reason, size = None, ROW_BYTES * (len(claim.entries) - 1)
    for position, set_at, due_at, body in claim.entries:
        size += len(body)
        try:
            tasks.append(task_of(position, claim.lane, set_at, due_at, body))
        except ValueError as error:
            damaged.append(position)
            reason = f"it can't be decoded: {error}"
    if reason:
        bury = Settlement(claim.key, claim.fence, Action.BURY, damaged, 0, _stored(reason))
        store.backlog.settle(options.queue, [bury])
        claim = claim._replace(
            entries=[entry for entry in claim.entries if entry.position not in damaged]
        )
    tenant, key = text.split_key(claim.key)
    queue = text.unescape(options.queue)
    batch = Batch(queue, tenant, key, claim.fence, claim.attempt, tuple(tasks))
    batch._claim = Held(options, claim, size)
    return batch, reason


def held(batch: Batch) -> Held:
    if checks.instance("batch", batch, Batch)._claim is None:
        raise InvalidType("batch must come from a claim")
    return batch._claim


def is_lost(batch: Batch) -> bool:
    """`batch.lost`, without counting as the handler's look at it."""
    return batch._lost


def loss_was_seen(batch: Batch) -> bool:
    return batch._loss_seen


def size_of(batch: Batch) -> int:
    return batch._claim.size


def lane_of(batch: Batch) -> int:
    return batch._claim.claim.lane


def must_run_alone(options: ClaimOptions, claim: Claim) -> bool:
    return backlog_model.must_run_alone(claim.crashed, claim.attempt, options.attempts)


def settlement(batch: Batch, action: Action, delay: int = 0) -> Settlement:
    claim: Claim = batch._claim.claim
    done = [entry.position for entry in claim.entries] if action is Action.ACK_ALL else ()
    return Settlement(claim.key, claim.fence, action, done, delay)


def positions(batch: Batch, tasks: Iterable[Task]) -> list[int]:
    entries = batch._claim.claim.entries
    known = {id(task): entry.position for task, entry in zip(batch, entries, strict=True)}
    try:
        return [known.get(id(task)) or known[id(batch[batch.index(task)])] for task in tasks]
    except ValueError:
        raise InvalidValue("tasks must be of this batch") from None


def finished(batch: Batch) -> list[int]:
    """The positions of the tasks that the handler has marked as done."""
    return positions(batch, batch._finished)


def handing_back(batch: Batch, action: Action = Action.RELEASE, delay: int = 0) -> Settlement:
    """Only what the handler has marked is done, and no attempt is spent."""
    return settlement(batch, action, delay)._replace(done=finished(batch))


def retry_delay(batch: Batch, chance: float) -> float:
    first = held(batch).options.backoff
    return backoff(first, max(first, MAX_BACKOFF), batch.attempt - 1, chance)


def failure(batch: Batch, error: str, delay: float) -> Settlement:
    options, claim, done = held(batch).options, held(batch).claim, finished(batch)
    action = backlog_model.action_after_failure(
        len(batch), len(done), claim.attempt, options.attempts
    )
    if action is Action.BURY:
        everything = positions(batch, batch)
        return Settlement(claim.key, claim.fence, action, everything, 0, _stored(error))
    return Settlement(claim.key, claim.fence, action, done, round(delay * 1e6))


def dead_task(queue: str, entry: DeadEntry) -> DeadTask:
    try:
        task = task_of(0, 0, 0, 0, entry.body)
        content = (task.id, task.kind, task.payload, task.seq)
    except ValueError:
        content = ("damaged-{}-{}".format(*entry.ref), "", text.to_bytes(entry.body), None)
    return DeadTask(
        *content,
        entry.set_at,
        entry.due_at,
        queue,
        *text.split_key(entry.key),
        entry.attempts,
        text.unescape(entry.error),
        from_us(entry.died_at),
    )


def _stored(error: str) -> str:
    return text.escape(error[:MAX_ERROR])
