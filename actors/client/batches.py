"""From a store's claim to a `Batch`, and from a batch's outcome to a settlement."""

# pyright: reportPrivateUsage=false

import contextlib
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, cast

import attrs

from ...messages import (
    Batch,
    DeadTask,
    GiveUp,
    InvalidType,
    InvalidValue,
    RetryAfter,
    StoreError,
    Task,
    checks,
)
from ...messages.instants import from_us
from ...stores.contract import text
from ...stores.contract.scope import Scope
from ...stores.contract.steps import ROW_BYTES
from ...stores.contract.store import Action, Claim, DeadEntry, Settlement, Store
from ...stores.rules import backlog as backlog_model
from ..runtime.events import in_words
from .outage import backoff

# Nanoseconds. A worker hands back a batch that has waited this long since its claim, for other
# nodes. A purge relies on that too.
START_WITHIN = 10**9

MAX_BACKOFF = 3600.0
MAX_ERROR, MAX_TRACEBACK = 2000, 8000  # characters
MAX_PROGRESS_BYTES = 1 << 16


class ClaimOptions(NamedTuple):
    """With which a queue's batches are claimed. `queue` is in its stored form."""

    queue: str
    given_queue: str
    lease: int
    attempts: int
    backoff: float
    is_stopping: Callable[[], bool] = bool  # the claimer
    on_mark: Callable[[], object] = bool  # a handler has marked a task

    def batch_limit(self, wanted: int) -> int:
        return backlog_model.batch_limit(wanted, self.attempts)


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Held:
    """What is known here of a batch's lease."""

    options: ClaimOptions
    key: str  # as stored
    lane: int
    positions: tuple[int, ...]  # of its tasks
    size: int  # what settling it may have to read or write
    damage: str | None  # why some of its entries can't be decoded, and so are no tasks of it
    acknowledged: frozenset[int] = frozenset()  # positions, by a call to `backlog.ack`
    ended_by_hand: bool = False  # the lease, by `backlog.ack` or `backlog.fail`
    # What its handler has marked, as JSON by position.
    progress: dict[int, str] | None = None
    results: dict[int, str] | None = None
    marks: int = 0  # how many there have been
    timed_out: bool = False
    # For a handler of ours that runs the users' tasks
    on_call_off: tuple[Callable[[], object], ...] = ()  # from any thread; none may block
    is_waiting: bool = False  # through no fault of its own, so that its timeout is put off
    waited: int = 0  # such nanoseconds so far
    epilogue: str = ""  # the last line of its traceback, if it becomes a dead letter

    @contextlib.contextmanager
    def timeout_put_off(self) -> Generator[None]:
        began, self.is_waiting = time.monotonic_ns(), True
        try:
            yield
        finally:
            self.waited += time.monotonic_ns() - began
            self.is_waiting = False

    def note_progress(self, index: int, value: Any) -> None:
        stored = text.dump_named("progress", value, MAX_PROGRESS_BYTES)
        self.progress = (self.progress or {}) | {self.positions[index]: stored}
        self.note_change()

    def note_result(self, index: int, value: Any) -> None:
        if value is not None:
            stored = text.dump_named("result", value)
            self.results = {} if self.results is None else self.results
            self.results[self.positions[index]] = stored
            self.size += len(stored)

    def note_change(self) -> None:
        self.marks += 1
        self.options.on_mark()

    def forget_results(self, stored: Iterable[int]) -> None:
        for position in stored if self.results else ():
            (self.results or {}).pop(position, None)


def body_of(id: str, kind: str, seq: int | None, payload: str) -> str:
    return f"{id}\t{kind}\t{'' if seq is None else seq}\t{payload}"


def stored_id(position: int, lane: int, body: str) -> str:
    return body.partition("\t")[0] or f"{position:x}-{lane}"


def task_of(
    position: int, lane: int, set_at: int, due_at: int, body: str, progress: str | None = None
) -> Task:
    """Raises `ValueError` if it is damaged."""
    id, kind, seq, payload = body.split("\t", 3)
    if body[0] == "\n":
        raise ValueError("its record is damaged")
    if not (progress or "\\" in body or payload[-1:] <= " "):  # the usual case, which drains feel
        id = id or f"{position:x}-{lane}"
        return Task(id, kind, text.load(payload), int(seq) if seq else None, set_at, due_at)
    return Task(
        text.unescape(id) if id else f"{position:x}-{lane}",
        text.unescape(kind),
        text.load(payload),
        int(seq) if seq else None,
        set_at,
        due_at,
        headers=text.load_headers(payload) if payload[-1:] <= " " else {},
        progress=progress and text.load(progress),
    )


def task_fields(set_at: int, due_at: int, body: str, id_if_damaged: str) -> dict[str, Any]:
    """Those of `Task`, for a body that has its id. One that is damaged becomes the payload."""
    try:
        task = task_of(0, 0, set_at, due_at, body)
    except ValueError:
        task = Task(id_if_damaged, "", text.to_bytes(body), None, set_at, due_at)
    return attrs.asdict(task, recurse=False)


def decode(options: ClaimOptions, claim: Claim) -> Batch:
    """Entries that can't be decoded are left out, so it may be empty. See `burial`."""
    stored_key, lane, fence, attempt, _, entries, progress = claim
    tasks: list[Task] = []
    whole: list[int] = []
    reason, size = None, -ROW_BYTES
    for position, set_at, due_at, body in entries:
        size += len(body) + ROW_BYTES
        try:
            noted = progress.get(position) if progress else None
            tasks.append(task_of(position, lane, set_at, due_at, body, noted))
            whole.append(position)
        except ValueError as error:
            reason = f"it can't be decoded: {error}"
    tenant, key = text.split_key(stored_key)
    batch = Batch(options.given_queue, tenant, key, fence, attempt, tuple(tasks))
    batch._claim = Held(options, stored_key, lane, tuple(whole), size, reason)
    return batch


def burial(claim: Claim, held: Held) -> Settlement:
    """Sends the entries that could not be decoded to the dead letters."""
    damaged = [entry.position for entry in claim.entries if entry.position not in held.positions]
    error = stored_error(held.damage or "")
    return Settlement(claim.key, claim.fence, Action.BURY, damaged, 0, error)


def open_batch(store: Store, options: ClaimOptions, claim: Claim) -> tuple[Batch, Held]:
    """Entries that can't be decoded go to the dead letters, so the batch may be empty."""
    batch = decode(options, claim)
    if batch._claim.damage:
        store.backlog.settle(options.queue, [burial(claim, batch._claim)])
    return batch, batch._claim


def held(batch: Batch) -> Held:
    if checks.instance("batch", batch, Batch)._claim is None:
        raise InvalidType("batch must come from a claim")
    return batch._claim


def is_lost(batch: Batch) -> bool:
    """`batch.lost`, without counting as the handler's look at it."""
    return batch._lost


def loss_was_seen(batch: Batch) -> bool:
    return batch._loss_seen


def is_untouched(batch: Batch) -> bool:
    """Whether it is still just as `decode` would make it again."""
    held: Held = batch._claim
    return not (
        batch._lost or batch._loss_seen or held.marks or held.ended_by_hand or held.acknowledged
    )


def must_run_alone(options: ClaimOptions, claim: Claim) -> bool:
    return backlog_model.must_run_alone(claim.crashed, claim.attempt, options.attempts)


def settlement(batch: Batch, action: Action, delay: int = 0) -> Settlement:
    """With all that the handler has marked."""
    held: Held = batch._claim
    done = held.positions if action is Action.ACK_ALL else ()
    if not held.marks:
        return Settlement(held.key, batch.fence, action, done, delay)
    # In this order, so that no task is done without its result.
    done = done or finished(batch)
    return Settlement(
        held.key,
        batch.fence,
        action,
        done,
        delay,
        "",
        held.progress,
        held.results and held.results.copy(),
    )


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
    return settlement(batch, action, delay)


def retry_delay(batch: Batch, chance: float) -> float:
    first = held(batch).options.backoff
    return backoff(first, max(first, MAX_BACKOFF), batch.attempt - 1, chance)


def _raised(error: object) -> list[object]:
    """The error, or all that an `asyncio.TaskGroup` has gathered in it."""
    if isinstance(error, BaseExceptionGroup):
        group = cast("BaseExceptionGroup[BaseException]", error)
        return [leaf for each in group.exceptions for leaf in _raised(each)]
    return [error]


def put_off_by(error: object) -> float | None:
    """The seconds of a `RetryAfter`. One whose subclass has set none is an ordinary failure."""
    try:
        delays = [
            getattr(each, "delay", None) if isinstance(each, RetryAfter) else None
            for each in _raised(error)
        ]
        return max(checks.seconds("delay", delay, zero=True) for delay in delays)
    except (InvalidType, InvalidValue):
        return None


def gives_up(error: object) -> bool:
    return all(isinstance(each, GiveUp) for each in _raised(error))


def failure(batch: Batch, error: BaseException | str, delay: float) -> Settlement:
    """What comes of an error, which may be the handler's own word on that."""
    if (wait := put_off_by(error)) is not None:
        return handing_back(batch, delay=round(wait * 1e6))
    outcome = settlement(batch, Action.FAIL, round(delay * 1e6))._replace(error=stored_error(error))
    if gives_up(error):
        return _as_last_failure(batch, outcome._replace(action=Action.GIVE_UP))
    attempts = held(batch).options.attempts
    action = backlog_model.action_after_failure(
        len(batch), len(outcome.done), batch.attempt, attempts
    )
    if action is Action.BURY:
        return _as_last_failure(batch, outcome._replace(action=action, done=held(batch).positions))
    return outcome


def _as_last_failure(batch: Batch, outcome: Settlement) -> Settlement:
    words, its_traceback = split_error(outcome.error)
    error = join_error(words, (its_traceback or "") + held(batch).epilogue)
    return outcome._replace(delay=0, error=error)


def log_fields(batch: Batch) -> dict[str, Any]:
    """The task is its first that isn't done."""
    done = set(map(id, batch._finished))
    task_id = next((task.id for task in batch if id(task) not in done), None)
    return {"task_id": task_id, "attempt": batch.attempt}


def log_fields_of_dead(store: Store, queue: str, key: str) -> dict[str, Any]:
    """Of a stored key's last dead letter, where no batch tells of it."""
    try:
        last = deque(store.backlog.dead(queue, Scope(None, key.partition("\t")[0], key)), maxlen=1)
    except StoreError:  # its event must go out all the same
        return {}
    return {"task_id": dead_task("", last[0]).id, "attempt": last[0].attempts} if last else {}


def buries(batch: Batch, outcome: Settlement) -> bool:
    if outcome.action is Action.GIVE_UP:
        return len(set(held(batch).positions) - {*outcome.done} - held(batch).acknowledged) == 1
    return outcome.action is Action.BURY


def dead_task(queue: str, entry: DeadEntry) -> DeadTask:
    (tenant, key), (error, its_traceback) = text.split_key(entry.key), split_error(entry.error)
    return DeadTask(
        **task_fields(entry.set_at, entry.due_at, entry.body, "damaged-{}-{}".format(*entry.ref)),
        queue=queue,
        tenant=tenant,
        key=key,
        attempts=entry.attempts,
        error=error,
        died_at=from_us(entry.died_at),
        traceback=its_traceback,
    )


def stored_error(error: BaseException | str) -> str:
    if isinstance(error, str):
        return join_error(error, None)
    reason = getattr(_raised(error)[0], "reason", None) if gives_up(error) else None
    try:
        lines = traceback.format_exception(error)
    except Exception:  # its class has odd attributes
        lines = [*traceback.format_tb(error.__traceback__), in_words(error)]
    words = reason if isinstance(reason, str) else in_words(error)
    return join_error(words, error.__traceback__ and "".join(lines))


def join_error(words: str, its_traceback: str | None) -> str:
    stored = text.escape(words[:MAX_ERROR])
    return f"{stored}\t{text.escape(its_traceback[-MAX_TRACEBACK:])}" if its_traceback else stored


def split_error(stored: str) -> tuple[str, str | None]:
    """The error in words, and its traceback."""
    words, _, its_traceback = stored.partition("\t")
    return text.unescape(words), text.unescape(its_traceback) or None
