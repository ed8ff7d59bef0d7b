"""One durable spot on this node: its cell, its `Life`, and how its turns meet the store."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

import attrs

from ....messages import CheckpointFailed, RelocationError, SpotMoved, TimerState
from ....stores.cluster import SavedState, VersionedType
from ....stores.contract import NewEntry
from ...client.node_lease import NodeLease
from ...client.record_classes import is_record
from ...runtime.waits import Reply
from ..relocation import snapshot_json
from ..steps import Step, StepKind
from ..turns import SpotCell
from .broadcasts import Broadcasts
from .extras import Ending, Extras
from .life import Life
from .outgoing import Outgoing, Parcel, Progress, SentLetter
from .signals import Checkpoint, Event, Saved, Stopped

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


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class DurableSpot:
    """Its methods run in its turns. Only `HeldSpots.apply` changes its `life`."""

    holder: Holder
    cell: SpotCell
    id: str  # as stored
    life: Life = attrs.field(default=Life())
    changed: bool = False  # since its last checkpoint
    waiters: tuple[Waiter, ...] = ()  # for its state or its deletion to be stored
    outgoing: Outgoing | None = None  # once it has sent anything
    awaits_delivery: bool = False  # to fall asleep
    has_broadcast: bool = False  # in this turn
    stays_until: int = 0  # before which no rebalancing moves it
    # Its arrival
    has_moved: bool = False  # here from another node, alive or dead
    first_step: Step | None = None
    first_timers: Sequence[TimerState] = ()
    first_rests: Mapping[str, int] | None = None
    start_error: BaseException | None = None
    stopped: bool = False  # its last turn has run
    # Its mail in the store, by number
    last_fetched: int = 0
    last_handled: int = 0
    more_to_fetch: bool = False

    @property
    def type(self) -> VersionedType:
        return self.cell.host.types.type_of(self.cell.spot)

    @property
    def has_parcels(self) -> bool:
        return self.outgoing is not None and bool(self.outgoing.parcels)

    def send(self, target: str, letter: str) -> None:
        self._add(SentLetter(target, letter))

    def publish(self, entry: NewEntry) -> None:
        self._add(entry)

    def broadcast(self, value: str) -> None:
        if not self.cell.ended:
            self.has_broadcast = True
            self.holder.broadcasts.add(self.id, self.cell.epoch, value)

    def admits(self) -> bool:
        """Whether it may take a turn now."""
        boot, until = self.holder.lease.current
        return boot == self.life.boot and self.cell.host.clock.monotonic_ns() < until

    def stall(self) -> None:
        self.holder.stall(self)

    def after_turn(self, reply: Reply | None, result: object, error: BaseException | None) -> bool:
        """Still within the turn. Returns whether its answer must wait for the store."""
        cell, outgoing = self.cell, self.outgoing
        if outgoing and outgoing.is_new:
            outgoing.is_new = False
            if reply or len(outgoing.parcels) <= _FEW:
                cell.must_save = True
            else:
                self.save_soon()
        # A turn that outlasted the lease counts only if the store still takes our writes.
        waits_for_store = cell.ended or cell.must_save or (reply and not self.admits())
        # Or a watch that the asker enters next could get what came before it.
        waits_for_broadcast, self.has_broadcast = self.has_broadcast and reply, False
        if not (waits_for_store or waits_for_broadcast):
            self.note_change()
            return False

        result = _as_it_is_now(result) if reply else None

        def stored(problem: BaseException | None) -> None:
            if reply:
                failure = problem or error
                reply.answer(result) if failure is None else reply.fail(failure)

        if not waits_for_store:
            self.note_change()
            self.holder.broadcasts.after_sending(lambda: stored(None))
        elif not cell.ended:
            cell.must_save = False
            self.save(stored)
        elif cell.closing:
            self.stopped = True
            self.holder.report(self, Stopped(self._last_checkpoint()), stored)
        else:
            stored(self.void())
        return True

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
        self.cell.try_step(Step(StepKind.CHECKPOINT, lambda: self.changed and self.save()))

    def checkpoint(self, rests: Mapping[str, int] | None = None) -> Checkpoint:
        """Raises `RelocationError` if its state can't be encoded."""
        cell, outgoing = self.cell, self.outgoing
        state, sent = snapshot_json(cell), outgoing and Progress(outgoing.last, outgoing.deliveries)
        if outgoing or rests or cell.stops_next or self.stopped:
            ending = Ending.DONE if self.stopped else Ending.ASKED if cell.stops_next else None
            state = SavedState(state, True, Extras(outgoing, ending, rests).dump()).dump()
        is_first_version = cell.host.types.versions[cell.spot.spot_type] == 1
        return Checkpoint(
            state, self.last_handled, None if is_first_version else self.type.dump(), sent
        )

    def save(self, stored: Waiter | None = None) -> None:
        self.changed, context = False, self.cell.host.context
        try:
            checkpoint = self.checkpoint()
        except RelocationError as error:
            context.emit(CheckpointFailed(self.cell.id, str(error)))
            context.problem(f"spot {self.id}", f"spot {self.cell.id!r} is unsaved: {error}")
            if stored:
                stored(error)
            return
        context.problem(f"spot {self.id}", None)
        self.holder.report(self, Saved(checkpoint), stored)

    def void(self) -> SpotMoved:
        return Void(f"spot {self.cell.id!r} has another owner, and this turn is void")

    def _add(self, parcel: Parcel) -> None:
        if self.outgoing is None:
            self.outgoing = Outgoing(self.cell.host.context.services.scheduler.new_id(12), 0, {})
        self.outgoing.add(parcel)

    def _last_checkpoint(self) -> Checkpoint | None:
        """What a failed `on_start` has sent goes with the spot, which never was."""
        if not (self.outgoing and self.has_parcels) or self.start_error:
            return None
        try:
            return self.checkpoint()
        except RelocationError as error:  # its parcels must go out all the same
            self.cell.host.context.emit(CheckpointFailed(self.cell.id, str(error)))
            return Checkpoint(None, 0, sent=Progress(self.outgoing.last, 0))


def _as_it_is_now(result: object) -> object:
    """A reply may be one of the spot's fields, which later turns change while it waits."""
    if isinstance(result, list | dict | set | tuple | deque) or is_record(type(result)):
        with contextlib.suppress(Exception):  # what can't be copied is in no field either
            return copy.deepcopy(cast("object", result))
    return cast("object", result)
