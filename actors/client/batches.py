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


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Held:
    """What is known here of a batch's lease.

    It keeps no part of the `Claim`: the garbage collector's time goes by the objects that wait.
    """

    options: ClaimOptions
    key: str  # as stored
    lane: int
    positions: tuple[int, ...]  # of its tasks
    size: int  # what settling it may have to read or write
    damage: str | None  # why some of its entries went to the dead letters at the claim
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


def open_batch(store: Store, options: ClaimOptions, claim: Claim) -> tuple[Batch, Held]:
    """Entries that can't be decoded go to the dead letters, so the batch may be empty."""
    tasks: list[Task] = []
    whole: list[int] = []
    reason, size = None, ROW_BYTES * (len(claim.entries) - 1)
    for position, set_at, due_at, body in claim.entries:
        size += len(body)
        try:
            tasks.append(task_of(position, claim.lane, set_at, due_at, body))
            whole.append(position)
        except ValueError as error:
            reason = f"it can't be decoded: {error}"
    if reason:
        damaged = [entry.position for entry in claim.entries if entry.position not in whole]
        bury = Settlement(claim.key, claim.fence, Action.BURY, damaged, 0, _stored(reason))
        store.backlog.settle(options.queue, [bury])
    tenant, key = text.split_key(claim.key)
    queue = text.unescape(options.queue)
    batch = Batch(queue, tenant, key, claim.fence, claim.attempt, tuple(tasks))
    held = batch._claim = Held(options, claim.key, claim.lane, tuple(whole), size, reason)
    return batch, held


def held(batch: Batch) -> Held:
    if checks.instance("batch", batch, Batch)._claim is None:
        raise InvalidType("batch must come from a claim")
    return batch._claim


def is_lost(batch: Batch) -> bool:
    """`batch.lost`, without counting as the handler's look at it."""
    return batch._lost


def loss_was_seen(batch: Batch) -> bool:
    return batch._loss_seen


def must_run_alone(options: ClaimOptions, claim: Claim) -> bool:
    return backlog_model.must_run_alone(claim.crashed, claim.attempt, options.attempts)


def settlement(batch: Batch, action: Action, delay: int = 0) -> Settlement:
    held: Held = batch._claim
    done = held.positions if action is Action.ACK_ALL else ()
    return Settlement(held.key, batch.fence, action, done, delay)


def positions(batch: Batch, tasks: Iterable[Task]) -> list[int]:
    known = dict(zip(map(id, batch), held(batch).positions, strict=True))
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
    done, attempts = finished(batch), held(batch).options.attempts
    action = backlog_model.action_after_failure(len(batch), len(done), batch.attempt, attempts)
    if action is Action.BURY:
        return settlement(batch, action)._replace(done=held(batch).positions, error=_stored(error))
    return settlement(batch, action, round(delay * 1e6))._replace(done=done)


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
