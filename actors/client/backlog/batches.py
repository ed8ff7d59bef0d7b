"""From a store's claim to a `Batch`, and from a batch's outcome to a settlement."""

# pyright: reportPrivateUsage=false

import contextlib
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, cast

import attrs

from ....messages import (
    Batch,
    GiveUp,
    InvalidType,
    InvalidValue,
    RemoteError,
    RetryAfter,
    StoreError,
    Task,
    checks,
)
from ....stores.contract import text
from ....stores.contract.backlog import Action, Claim, Settlement, TaskName
from ....stores.contract.calls import DELAYED, CallTerms, is_awaited, terms_in_task
from ....stores.contract.notes import Cause
from ....stores.contract.steps import ROW_BYTES
from ....stores.contract.store import Store
from ....stores.rules import backlog as backlog_model
from ...runtime.mail.events import in_words
from ..calls.options import Errors
from ..connection.outage import backoff
from ..values.stored_tasks import task_of

# Nanoseconds. A worker hands back a batch that has waited this long since its claim, for other
# nodes. A purge relies on that too.
START_WITHIN = 10**9


MAX_BACKOFF = 3600.0
MAX_ERROR, MAX_TRACEBACK = 2000, 8000  # characters
MAX_PROGRESS_BYTES = 1 << 16


class Waits(RetryAfter):
    """A workflow lets go until its `delay` is over, or one of the `causes` ends."""

    def __init__(self, delay: float, causes: tuple[Cause, ...]) -> None:
        super().__init__(delay)
        self.args, self.causes = (delay, causes), causes


class ClaimOptions(NamedTuple):
    """With which a queue's batches are claimed. `queue` is in its stored form."""

    queue: str
    given_queue: str
    lease: int
    attempts: int
    backoff: float
    is_stopping: Callable[[], bool] = bool  # the claimer
    on_mark: Callable[[], object] = bool  # a handler has marked a task
    # A worker's `route` gives the options of a task from its kind and the stored terms of its call.
    route: Callable[[str, str], "ClaimOptions"] | None = None
    wants_calls: bool = False  # and no other tasks
    misfit: str | None = None  # why this worker can't run it
    keep: int = 0
    timeout: int | None = None  # nanoseconds
    retry_on: Errors = BaseException
    is_quick: bool = True  # it may take a quick run, whose acknowledgement has the worker's `keep`
    is_async: bool = False
    terms: CallTerms | None = None
    runnable: Any = None  # for the worker's handler

    def of_task(self, content: str) -> "ClaimOptions":
        """Raises `ValueError` if it is damaged."""
        if self.route is None:
            return self
        return self.route(content.partition("\t")[0], terms_in_task(content))

    def batch_limit(self, wanted: int) -> int:
        return backlog_model.batch_limit(wanted, self.attempts)


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Held:
    """What is known here of a batch's lease."""

    options: ClaimOptions
    key: str  # as stored
    ids: tuple[str, ...]  # of its tasks, as stored
    size: int  # what settling it may have to read or write
    damage: str | None  # why some of its entries can't be decoded, and so are no tasks of it
    is_untried: bool = False  # its tasks have had no attempt, and have never waited
    has_journal: bool = False  # see `Settlement`
    is_awaited: bool = False
    acknowledged: frozenset[str] = frozenset()  # ids, by a call to `backlog.ack`
    ended_by_hand: bool = False  # the lease, by `backlog.ack` or `backlog.fail`
    # What its handler has marked, as JSON by id.
    progress: dict[str, str] | None = None
    results: dict[str, str] | None = None
    marks: int = 0  # how many there have been
    timed_out: bool = False
    # For a handler of ours that runs the users' tasks
    on_call_off: tuple[Callable[[], object], ...] = ()  # from any thread; none may block
    is_waiting: bool = False  # through no fault of its own, so that its timeout is put off
    waited: int = 0  # such nanoseconds so far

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
        self.progress = (self.progress or {}) | {self.ids[index]: stored}
        self.note_change()

    def note_result(self, index: int, value: Any) -> None:
        if value is not None:
            stored = text.dump_named("result", value)
            self.results = {} if self.results is None else self.results
            self.results[self.ids[index]] = stored
            self.size += len(stored)

    def note_change(self) -> None:
        self.marks += 1
        self.options.on_mark()

    def forget_results(self, stored: Iterable[str]) -> None:
        for id in stored if self.results else ():
            (self.results or {}).pop(id, None)


def decode(options: ClaimOptions, claim: Claim) -> Batch:
    """Entries that can't be decoded are left out, so it may be empty. See `burial`."""
    stored_key, fence, attempt, _, claimed, progress = claim
    tasks: list[Task] = []
    whole: list[str] = []
    reason, size, its = None, -ROW_BYTES, options
    for id, set_at, due_at, content in claimed:
        size += len(content) + ROW_BYTES
        try:
            noted = progress.get(id) if progress else None
            task, of_task = task_of(id, set_at, due_at, content, noted), options.of_task(content)
            its = of_task if of_task.misfit or not tasks else its
            tasks.append(task)
            whole.append(id)
        except ValueError as error:
            reason = f"it can't be decoded: {error}"
    tenant, key = text.split_key(stored_key)
    batch = Batch(options.given_queue, tenant, key, fence, attempt, tuple(tasks))
    batch._claim = Held(
        its, stored_key, tuple(whole), size, reason, attempt == 1 and progress is None
    )
    # A delayed call may have been sent signals, of which its record knows nothing.
    batch._claim.has_journal = any(content.startswith(DELAYED) for *_, content in claimed)
    batch._claim.is_awaited = any(is_awaited(content) for *_, content in claimed)
    return batch


def decode_single(options: ClaimOptions, claim: Claim) -> Batch:
    """As `decode`, but quicker for a claim of one task that has no progress."""
    stored_key, fence, attempt, _, ((id, set_at, due_at, content),), progress = claim
    if progress is not None or "\\" in stored_key:
        return decode(options, claim)
    try:
        if (route := options.route) and (fields := content.split("\t"))[4:]:
            _, _, payload, headers, stored = fields
            its = route("", stored)
            if headers or its.terms is None or its.terms.reply or content[0] != "\t" or "\\" in id:
                return decode(options, claim)
            options, kind = its, its.terms.function
            tasks = (
                Task(id, kind, {} if payload == "{}" else text.load(payload), None, set_at, due_at),
            )
        elif options.wants_calls:
            return decode(options, claim)
        else:
            tasks = (task_of(id, set_at, due_at, content),)
    except ValueError:
        return decode(options, claim)
    tenant, _, key = stored_key.partition("\t")
    batch = Batch(options.given_queue, tenant, key, fence, attempt, tasks)
    batch._claim = Held(options, stored_key, (id,), len(content), None, attempt == 1)
    return batch


def burial(claim: Claim, held: Held) -> Settlement:
    """Sends the entries that could not be decoded to the dead letters."""
    damaged = [id for id, *_ in claim.tasks if id not in held.ids]
    return Settlement(claim.key, claim.fence, Action.BURY, damaged, 0, held.damage or "")


def settle_one(store: Store, queue: str, outcome: Settlement) -> int | None:
    """Returns how many tasks its key still has, or None if the fence is stale."""
    left, trouble = store.backlog.settle(queue, [outcome])
    if trouble:
        raise trouble
    return left[outcome.key]


def open_batch(store: Store, options: ClaimOptions, claim: Claim) -> tuple[Batch, Held]:
    """Entries that can't be decoded go to the dead letters, so the batch may be empty."""
    batch = decode(options, claim)
    if batch._claim.damage:
        settle_one(store, options.queue, burial(claim, batch._claim))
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
    is_marked = (
        held.marks or held.has_journal or held.is_awaited or held.ended_by_hand or held.acknowledged
    )
    return not (batch._lost or batch._loss_seen or is_marked)


def must_run_alone(options: ClaimOptions, claim: Claim) -> bool:
    """The `options` are those of its batch."""
    is_last = backlog_model.must_run_alone(claim.crashed, claim.attempt, options.attempts)
    return is_last and not options.misfit


def settlement(batch: Batch, action: Action, delay: int = 0) -> Settlement:
    """With all that the handler has marked."""
    held: Held = batch._claim
    done = held.ids if action is Action.ACK_ALL else ()
    if not (held.marks or held.has_journal or held.is_awaited):
        return Settlement(held.key, batch.fence, action, done, delay, keep=held.options.keep)
    # In this order, so that no task is done without its result.
    done = done or finished(batch)
    return Settlement(
        held.key,
        batch.fence,
        action,
        done,
        delay,
        "",
        None,
        held.progress,
        held.results and held.results.copy(),
        held.options.keep,
        held.has_journal,
        held.is_awaited,
    )


def stored_ids(batch: Batch, tasks: Iterable[Task]) -> list[str]:
    known = dict(zip(map(id, batch), held(batch).ids, strict=True))
    try:
        return [known.get(id(task)) or known[id(batch[batch.index(task)])] for task in tasks]
    except ValueError:
        raise InvalidValue("tasks must be of this batch") from None


def finished(batch: Batch) -> list[str]:
    """The ids of the tasks that the handler has marked as done."""
    return stored_ids(batch, batch._finished)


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


def is_retried(error: BaseException | str, retry_on: Errors) -> bool:
    """One from a child process may only stand for its classes. Text tells of a lost lease."""
    kinds: Any = getattr(error, "stands_for", ()) if isinstance(error, RemoteError) else ()
    is_instance = any(isinstance(each, (str, retry_on)) for each in (error, *_raised(error)))
    return is_instance or any(issubclass(kind, retry_on) for kind in kinds)


def failure(batch: Batch, error: BaseException | str, delay: float) -> Settlement:
    """What comes of an error, which may be the handler's own word on that."""
    if isinstance(error, Waits):
        waiting = settlement(batch, Action.WAIT, round(error.delay * 1e6))
        return waiting._replace(has_journal=True, waits_for=error.causes)
    if (wait := put_off_by(error)) is not None:
        return handing_back(batch, delay=round(wait * 1e6))
    words, its_traceback = _described(error)
    outcome = settlement(batch, Action.FAIL)._replace(
        error=words[:MAX_ERROR], traceback=its_traceback and its_traceback[-MAX_TRACEBACK:]
    )
    if gives_up(error) or not is_retried(error, held(batch).options.retry_on):
        return outcome._replace(action=Action.GIVE_UP)
    attempts = held(batch).options.attempts
    action = backlog_model.action_after_failure(
        len(batch), len(outcome.done), batch.attempt, attempts
    )
    if action is Action.BURY:
        return outcome._replace(action=action, done=held(batch).ids)
    return outcome._replace(delay=round(delay * 1e6))


def log_fields(batch: Batch) -> dict[str, Any]:
    """The task is its first that isn't done."""
    done = set(map(id, batch._finished))
    task_id = next((task.id for task in batch if id(task) not in done), None)
    fields = {"task_id": task_id, "attempt": batch.attempt}
    return fields | {"function": terms.function} if (terms := held(batch).options.terms) else fields


def log_fields_of_damaged(claim: Claim, held: Held) -> dict[str, Any]:
    return {"task_id": text.unescape(burial(claim, held).done[-1]), "attempt": claim.attempt}


def log_fields_of_dead(store: Store, queue: str, name: TaskName) -> dict[str, Any]:
    """Where no batch tells of it."""
    fields = {"task_id": text.unescape(name.id)}
    try:
        record = store.tasks.get(queue, *name)
    except StoreError:  # its event must go out all the same
        return fields
    return {**fields, "attempt": record.attempts} if record else fields


def buries(batch: Batch, outcome: Settlement) -> bool:
    if outcome.action is Action.GIVE_UP:
        return len(set(held(batch).ids) - {*outcome.done} - held(batch).acknowledged) == 1
    return outcome.action is Action.BURY


def _described(error: BaseException | str) -> tuple[str, str | None]:
    """The error in words, and its traceback."""
    if isinstance(error, str):
        return error, None
    reason = getattr(_raised(error)[0], "reason", None) if gives_up(error) else None
    try:
        lines = traceback.format_exception(error)
    except Exception:  # its class has odd attributes
        lines = [*traceback.format_tb(error.__traceback__), in_words(error)]
    words = reason if isinstance(reason, str) else in_words(error)
    return words, error.__traceback__ and "".join(lines)
