"""One durable spot on this node: its cell, its `Life`, and how its turns meet the store."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, cast

import attrs

from ....messages import (
    CheckpointFailed,
    MailboxFull,
    Refused,
    RelocationError,
    SpotMoved,
    TickwrightError,
    TimerState,
)
from ....stores.contract.backlog import NewTask
from ....stores.contract.calls import NewCall, NewSignal
from ....stores.contract.feeds import END, GAP
from ....stores.contract.spot_data import Answer
from ....stores.contract.spots import Parking, SavedState, VersionedType
from ....stores.contract.timers import NewTimer
from ...client.connection.messenger import failure_of
from ...client.connection.node_lease import NodeLease
from ...client.spots.log import Items
from ...client.values.record_classes import is_record
from ...runtime.waiting.waits import Reply
from ..relocation import snapshot_json
from ..steps import Step, StepKind
from ..turns import SpotCell
from .answers import Answers
from .broadcasts import Broadcasts
from .checkpoint_extras import Ending, Extras
from .life import Life
from .logs import SpotLogs
from .outgoing import MAX_PARCELS, Outgoing, Parcel, Progress, SentLetter
from .overdue import WaitingMail, hold_timers
from .signals import Awaited, Checkpoint, Delivered, Event, Saved, Stopped

Waiter = Callable[[BaseException | None], None]  # is given None, or why it didn't happen

_FEW = 100  # parcels. With more, the turns share checkpoints, as each would write them all.


class Void(SpotMoved):
    """A turn ran here after the spot had got another owner."""


class Holder(Protocol):
    """How a spot's turns reach the keeper's thread. `held.HeldSpots` is the one."""

    @property
    def lease(self) -> NodeLease: ...
    @property
    def broadcasts(self) -> Broadcasts: ...
    def report(self, spot: "DurableSpot", event: Event, stored: Waiter | None) -> None: ...
    def note_change(self, spot: "DurableSpot") -> None: ...
    def save_soon(self, spot: "DurableSpot") -> None: ...
    def stall(self, spot: "DurableSpot") -> None: ...
    def note_misfit(self, spot: "DurableSpot", why: str) -> None: ...


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class DurableSpot:
    """Its methods run in its turns. Only `HeldSpots.apply` changes its `life`.

    No answer, refusal or broadcast leaves it before the state that it came from is stored. The
    state is captured as the turn ends, so the next turn can begin while the store is written.
    """

    holder: Holder
    cell: SpotCell
    id: str  # as stored
    tenant: str = ""  # as given
    life: Life = attrs.field(default=Life())
    changed: bool = False  # since its last checkpoint
    waiters: tuple[Waiter, ...] = ()  # for its state to be stored
    end_waiter: Waiter | None = None  # for its record to be deleted
    outgoing: Outgoing | None = None  # once it has sent anything
    logs: SpotLogs | None = None  # once it has had any
    answers: Answers | None = None  # once a message has had an id
    answering: tuple[str, object] | None = None  # this turn's message, if that has an id
    awaits_store: bool = False  # for its parcels or broadcasts, before it can be captured
    has_broadcast: bool = False  # in this turn
    stays_until: int = 0  # before which no rebalancing moves it

    # Its last checkpoint, and its waits for the store, by number
    saved_digest: int | None = None
    saved_cursor: int = 0
    last_wait: int = 0
    last_wait_over: int = 0
    last_wait_of_broadcasts: int = 0
    # Its arrival
    has_moved: bool = False  # here from another node, alive or dead
    first_step: Step | None = None
    first_timers: Sequence[TimerState] = ()
    first_rests: Mapping[str, int] | None = None
    start_error: BaseException | None = None
    stopped: bool = False  # its last turn has run
    was_parked: tuple[int, Parking] | None = None  # at which letter, and by whom
    # Its mail in the store, by number
    last_fetched: int = 0
    last_handled: int = 0
    more_to_fetch: bool = False
    bytes_fetched: int = 0
    bytes_handled: int = 0
    waiting_mail: WaitingMail | None = None  # while its timers wait for that
    # What `rewinds` compares with the store
    checked_after: int = 0  # so many troubles
    last_letter_digest: int = 0
    last_written: tuple[int, int] = (0, 0)  # its epoch, and the number of the write

    @property
    def type(self) -> VersionedType:
        return self.cell.host.types.type_of(self.cell.spot)

    @property
    def has_parcels(self) -> bool:
        return self.outgoing is not None and bool(self.outgoing.parcels)

    @property
    def has_unconfirmed_broadcasts(self) -> bool:
        is_waiting = self.last_wait_over < self.last_wait_of_broadcasts
        return is_waiting or self.holder.broadcasts.holds(self)

    def send(self, target: str, letter: str) -> None:
        self._add(SentLetter(target, letter))

    def publish(self, entry: NewTask | NewTimer | NewCall | NewSignal) -> None:
        self._add(entry)

    def enqueue_awaited(self, call: NewCall, reply: str) -> None:
        if self.outgoing and len(self.outgoing.awaited) >= MAX_PARCELS:
            raise MailboxFull(f"this spot waits for the replies of {MAX_PARCELS:,} tasks already")
        self._add(call).awaited[call.id] = reply

    def own_logs(self) -> SpotLogs:
        self.logs = self.logs or SpotLogs(self.cell.host.context, self.id)
        return self.logs

    def broadcast(self, value: str, *, tentative: bool) -> None:
        """For any thread. A side task's value may show the state too, and so it waits as well."""
        cell, broadcasts = self.cell, self.holder.broadcasts
        if cell.ended:
            return
        self.has_broadcast = True
        if tentative:
            broadcasts.add(self.id, cell.epoch, [value])
        elif broadcasts.hold(self, value) and not cell.is_in_plain_handler_here:
            step = Step(StepKind.CHECKPOINT, lambda: broadcasts.holds(self) and self.confirm())
            if not cell.try_step(step):
                broadcasts.take_held(self)

    def admits(self) -> bool:
        """Whether it may take a turn now."""
        boot, until = self.holder.lease.current
        return boot == self.life.boot and self.cell.host.clock.monotonic_ns() < until

    def stall(self) -> None:
        hold_timers(self.cell)
        self.holder.stall(self)

    def after_turn(self, reply: Reply | None, result: object, error: BaseException | None) -> None:
        """Still within the turn. The `reply` is answered once the store allows that."""
        cell, outgoing = self.cell, self.outgoing
        if self.answering:
            self._keep_answer(*self.answering, result, error)
        if outgoing and outgoing.is_new:
            outgoing.is_new = False
            if len(outgoing.parcels) <= _FEW:
                cell.must_save = True
            else:
                self.save_soon()
        if not (reply or cell.must_save or cell.ended or self.holder.broadcasts.holds(self)):
            self.has_broadcast = False
            return self.note_change()

        answer = reply and self._answerer(reply, result, error)
        self.has_broadcast = False
        if cell.ended:
            return self._end(answer)
        # A refused letter must not be handled again, as by then it might be granted.
        is_refusal = error is not None and self.last_handled > self.saved_cursor
        # A turn that outlasted the lease counts only if the store still takes our writes.
        must_write = cell.must_save or is_refusal or not self.admits()
        cell.must_save, self.changed = False, True
        self.confirm(answer, must_write=must_write)

    def note_change(self) -> None:
        if not self.changed:
            self.changed = True
            self.holder.note_change(self)

    def save_soon(self) -> None:
        """For any thread."""
        self.changed = True
        self.holder.save_soon(self)

    def save_if_changed(self) -> None:
        """For any thread. It happens between turns."""
        self.cell.try_step(Step(StepKind.CHECKPOINT, lambda: self.changed and self.catch_up()))

    def catch_up(self, stored: Waiter | None = None) -> None:
        """Save its state if that has changed, and let go of the letters that it has handled."""
        self.confirm(stored, must_write=self.last_handled > self.saved_cursor)

    def save(self, stored: Waiter | None = None) -> None:
        """Write its record, even if only the note has changed."""
        self.confirm(stored, must_write=True)

    def confirm(self, then: Waiter | None = None, *, must_write: bool = False) -> None:
        """Once the store has its state as it is now, let its broadcasts go and call `then`."""
        values = self.holder.broadcasts.take_held(self)
        try:
            checkpoint = self._checkpoint_if_new()
        except RelocationError as error:
            self._release([GAP] if values else ())
            return then(error) if then else None
        if checkpoint is None and must_write:
            checkpoint = Checkpoint(None, self.last_handled)
        if checkpoint:
            self.saved_cursor = checkpoint.cursor
        elif self.last_handled > self.saved_cursor:
            self.note_change()
        if checkpoint is None and self.last_wait_over == self.last_wait:
            self._release(values)
            return then(None) if then else None

        number = self.last_wait = self.last_wait + 1
        if values:
            self.last_wait_of_broadcasts = number

        def stored(problem: BaseException | None) -> None:
            if problem is None:
                self._release(values)
                self.last_wait_over = number
            if then:
                then(problem)

        self.holder.report(self, Saved(checkpoint) if checkpoint else Awaited(), stored)

    def checkpoint(self, rests: Mapping[str, int] | None = None) -> Checkpoint:
        """Raises `RelocationError` if its state can't be encoded."""
        cell, outgoing = self.cell, self.outgoing
        if self.logs:
            self.logs.begin_checkpoint()
        fields = cell.host.types.encode(cell.spot, self._describe_log)
        state = snapshot_json(cell, fields)
        sent = outgoing and Progress(outgoing.last, outgoing.deliveries)
        if outgoing or rests or cell.stops_next or self.stopped:
            ending = Ending.DONE if self.stopped else Ending.ASKED if cell.stops_next else None
            state = SavedState(state, True, Extras(outgoing, ending, rests).dump()).dump()
        is_first_version = cell.host.types.versions[cell.spot.spot_type] == 1
        type, logs = None if is_first_version else self.type.dump(), self.logs
        return Checkpoint(state, self.last_handled, type, sent, None, logs and logs.marks(fields))

    def void(self) -> SpotMoved:
        return Void(f"spot {self.cell.id!r} has another owner, and this turn is void")

    def _checkpoint_if_new(self) -> Checkpoint | None:
        """Raises `RelocationError`, which it has reported, if its state can't be encoded."""
        if not self.changed and self.saved_digest is not None:
            return None
        context, before = self.cell.host.context, self.saved_digest
        self.changed, self.saved_digest = False, None
        try:
            checkpoint = self.checkpoint()
        except RelocationError as error:
            context.emit(CheckpointFailed(self.cell.id, str(error)))
            context.problem(f"spot {self.id}", f"spot {self.cell.id!r} is unsaved: {error}")
            raise
        if before is None:
            context.problem(f"spot {self.id}", None)
        self.saved_digest = hash((checkpoint.state, checkpoint.sent))
        return None if self.saved_digest == before else checkpoint

    def _describe_log(self, items: Items) -> object:
        return self.own_logs().describe(items)

    def _keep_answer(
        self, digest: str, message: object, result: object, error: BaseException | None
    ) -> None:
        messenger, self.answering = self.cell.host.context.link.messenger, None
        try:
            body = messenger.answer_for(message, result, error, by_handler=True).dump()
        except TickwrightError as problem:
            body = failure_of(problem).dump()
        self.answers = self.answers or Answers()
        self.answers.add(self.last_handled, Answer(digest, body))

    def _release(self, values: Iterable[str]) -> None:
        if values:
            self.holder.broadcasts.add(self.id, self.cell.epoch, values)

    def _answerer(self, reply: Reply, result: object, error: BaseException | None) -> Waiter:
        result, has_broadcast = _as_it_is_now(result), self.has_broadcast
        if isinstance(error, Refused):
            object.__setattr__(error, "data", _as_it_is_now(getattr(error, "data", None)))

        def answer(problem: BaseException | None) -> None:
            if problem:
                reply.fail(problem)
            elif has_broadcast:  # or a watch that the asker enters next could get what came before
                self.holder.broadcasts.after_sending(self.id, give_outcome)
            else:
                give_outcome()

        def give_outcome() -> None:
            reply.answer(result) if error is None else reply.fail(error)

        return answer

    def _end(self, answer: Waiter | None) -> None:
        """Its last turn is over. Watchers hear of that once a checkpoint says so."""
        values = self.holder.broadcasts.take_held(self)
        if not self.cell.closing:
            return answer(self.void()) if answer else None
        self.stopped, self.end_waiter = True, answer
        checkpoint = self._last_checkpoint()
        if checkpoint is None or checkpoint.state is None:
            values = [GAP] if values and not self.start_error else ()

        def stored(problem: BaseException | None) -> None:
            if problem is None:
                self._release([*values, END])
                if not self.has_parcels or checkpoint is None:
                    self.holder.report(self, Delivered(), None)

        self.holder.report(self, Stopped(checkpoint), stored)

    def _add(self, parcel: Parcel) -> Outgoing:
        if self.outgoing is None:
            self.outgoing = Outgoing(self.cell.host.context.scheduler.new_id(12), 0, {})
        self.outgoing.add(parcel)
        return self.outgoing

    def _last_checkpoint(self) -> Checkpoint | None:
        """What a failed `on_start` has sent goes with the spot, which never was."""
        if self.start_error:
            return None
        try:
            return self.checkpoint()
        except RelocationError as error:  # its parcels must go out all the same
            self.cell.host.context.emit(CheckpointFailed(self.cell.id, str(error)))
            return Checkpoint(None, 0, sent=self.outgoing and Progress(self.outgoing.last, 0))


def _as_it_is_now(result: object) -> object:
    """A reply may be one of the spot's fields, which later turns change while it waits."""
    if isinstance(result, list | dict | set | tuple | deque) or is_record(type(result)):
        with contextlib.suppress(Exception):  # what can't be copied is in no field either
            return copy.deepcopy(cast("object", result))
    return cast("object", result)
