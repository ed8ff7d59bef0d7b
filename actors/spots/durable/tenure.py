"""This node's hold on one durable spot."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import attrs

from ....messages import CheckpointFailed, RelocationError, SpotMoved, TimerState
from ....stores import text
from ....stores.cluster import Change, Verb
from ...access.presence import Peer
from ...runtime.waits import Reply
from ..relocation import snapshot_json
from ..turns import SpotCell, Step

if TYPE_CHECKING:
    from .keeper import Keeper
    from .replays import Replay

Stored = Callable[[BaseException | None], None]


class Void(SpotMoved):
    """A turn ran here after the spot had got another owner."""


@attrs.define(eq=False)
class Move:
    """Without a `target`, the spot is released, for whichever node comes next."""

    target: Peer | None
    deadline: int
    done: Stored
    boot: str
    drained: bool = False  # as part of a drain
    captured_at: int | None = None
    offered: bool = False  # the store is known to have the offer
    withdrawn: str | None = None  # why


@attrs.define(eq=False)
class Tenure:
    """The cell calls `admits` and `after_turn`. All else is for the keeper's thread."""

    keeper: "Keeper"
    cell: SpotCell
    id: str  # as stored
    boot: str = ""  # under which the store is known to have it as ours
    cursor: int = 0  # the last letter handled
    read: int = 0  # the last letter fetched
    unread: bool = False  # more wait in the store
    dirty: bool = False
    unsaved: tuple[str, int] | None = None  # a state and its cursor
    waiters: tuple[Stored, ...] = ()  # for `unsaved` or the deletion to be stored
    ended: bool = False
    move: Move | None = None
    offer: int | None = None  # the write that offered it to us, until we have accepted
    first: Step | None = None  # to run once it is ours
    timers: Sequence[TimerState] = ()  # to resume then
    start_error: BaseException | None = None
    replay: "Replay | None" = None  # if it came from a dead node with mail

    def admits(self) -> bool:
        boot, until = self.keeper.presence.lease
        return boot == self.boot and self.keeper.now() < until

    def after_turn(self, reply: Reply | None, result: object, error: BaseException | None) -> bool:
        """Still within the turn. Returns whether its answer must wait for the store."""
        cell = self.cell
        # A turn that outlasted the lease counts only if the store still takes our writes.
        if not (cell.ended or cell.must_save or (reply and not self.admits())):
            if not self.dirty:
                self.dirty = True
                self.keeper.dirty.append(self)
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
            self.keeper.later(self._ended, stored)
        else:
            stored(self.void())
        return True

    def void(self) -> SpotMoved:
        return Void(f"spot {self.cell.id!r} has another owner, and this turn is void")

    def save(self, stored: Stored | None = None) -> None:
        """Call it between turns."""
        self.dirty = False
        try:
            state = snapshot_json(self.cell)
        except RelocationError as error:
            self.keeper.context.emit(CheckpointFailed(self.cell.id, str(error)))
            self.keeper.context.problem(
                f"spot {self.id}", f"spot {self.cell.id!r} is unsaved: {error}"
            )
            if stored:
                stored(error)
            return
        self.keeper.context.problem(f"spot {self.id}", None)
        self.keeper.later(self._saved, (state, self.cursor), stored)

    def change(self, write: int) -> Change:
        """The one write that brings the store up to date."""
        epoch, move = self.cell.epoch, self.move
        if self.offer is not None:
            return Change(self.id, epoch, self.offer, Verb.ACCEPT, self.keeper.boot)
        if self.ended:
            return Change(self.id, epoch, write, Verb.DELETE, cursor=self.cursor)
        verb, to, note = Verb.SAVE, "", ""
        if move and move.captured_at is not None and not move.withdrawn:
            verb, to = (verb, move.target.boot) if move.target else (Verb.GIVE, "")
        elif self.replay and self.cursor < self.replay.mark.until:
            note = self.replay.mark.dump()
        return Change(self.id, epoch, write, verb, to, *(self.unsaved or (None, 0)), note)

    def write_then(self, stored: Stored) -> None:
        self.waiters += (stored,)
        self.keeper.write(self)

    def settle(self, error: BaseException | None) -> None:
        waiters, self.waiters, self.unsaved = self.waiters, (), None
        for waiter in waiters:
            waiter(error)

    def _saved(self, unsaved: tuple[str, int], stored: Stored | None) -> None:
        self.unsaved = unsaved
        self.waiters += (stored,) if stored else ()
        self.keeper.write(self)

    def _ended(self, stored: Stored) -> None:
        self.ended = True
        self.write_then(stored)

    @property
    def type(self) -> str:
        return text.escape(self.cell.spot.spot_type)


def _as_it_is_now(result: object) -> object:
    """A reply may be one of the spot's fields, which later turns change while it waits."""
    if isinstance(result, list | dict | set | tuple | deque) or attrs.has(type(result)):
        with contextlib.suppress(Exception):  # what can't be copied is in no field either
            return copy.deepcopy(cast("object", result))
    return cast("object", result)
