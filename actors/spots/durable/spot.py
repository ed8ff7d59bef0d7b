"""One durable spot on this node: its cell, its `Life`, and how its turns meet the store."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import attrs

from ....messages import CheckpointFailed, RelocationError, SpotMoved, TimerState
from ....stores import text
from ...client.node_lease import NodeLease
from ...runtime.waits import Reply
from ..relocation import snapshot_json
from ..steps import Step
from ..turns import SpotCell
from .life import Life
from .signals import Checkpoint, Event, Saved, Stopped

Waiter = Callable[[BaseException | None], None]  # is given None, or why it didn't happen


class Void(SpotMoved):
    """A turn ran here after the spot had got another owner."""


class Holder(Protocol):
    """How a spot's turns reach the keeper's thread. `held.HeldSpots` is the one."""

    @property
    def lease(self) -> NodeLease: ...
    def report(self, spot: "DurableSpot", event: Event, stored: Waiter | None) -> None: ...
    def note_change(self, spot: "DurableSpot") -> None: ...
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
    on_move_end: Waiter | None = None
    # Its arrival
    first_step: Step | None = None
    first_timers: Sequence[TimerState] = ()
    start_error: BaseException | None = None
    stopped: bool = False  # its last turn has run
    # Its mail in the store, by number
    last_fetched: int = 0
    last_handled: int = 0
    more_to_fetch: bool = False

    @property
    def type(self) -> str:
        return text.escape(self.cell.spot.spot_type)

    def admits(self) -> bool:
        """Whether it may take a turn now."""
        boot, until = self.holder.lease.current
        return boot == self.life.boot and self.cell.host.clock.monotonic_ns() < until

    def stall(self) -> None:
        self.holder.stall(self)

    def after_turn(self, reply: Reply | None, result: object, error: BaseException | None) -> bool:
        """Still within the turn. Returns whether its answer must wait for the store."""
        cell = self.cell
        # A turn that outlasted the lease counts only if the store still takes our writes.
        if not (cell.ended or cell.must_save or (reply and not self.admits())):
            self.note_change()
            return False

        result = _as_it_is_now(result) if reply else None

        def stored(problem: BaseException | None) -> None:
            if reply:
                failure = problem or error
                reply.answer(result) if failure is None else reply.fail(failure)

        if not cell.ended:
            cell.must_save = False
            self.save(stored)
        elif cell.closing:
            self.stopped = True
            self.holder.report(self, Stopped(), stored)
        else:
            stored(self.void())
        return True

    def note_change(self) -> None:
        if not self.changed:
            self.changed = True
            self.holder.note_change(self)

    def checkpoint(self) -> Checkpoint:
        """Raises `RelocationError` if its state can't be encoded."""
        return Checkpoint(snapshot_json(self.cell), self.last_handled)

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


def _as_it_is_now(result: object) -> object:
    """A reply may be one of the spot's fields, which later turns change while it waits."""
    if isinstance(result, list | dict | set | tuple | deque) or attrs.has(type(result)):
        with contextlib.suppress(Exception):  # what can't be copied is in no field either
            return copy.deepcopy(cast("object", result))
    return cast("object", result)
