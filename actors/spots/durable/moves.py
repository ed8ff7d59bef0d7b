"""Moving spots away: one, or all of them.

The source captures a spot and offers it in its record. The target decodes it and accepts, or the
source withdraws. Those writes compete, and the spot stays paused until the source knows which won.
"""

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from ....messages import (
    DrainReport,
    RelocateSpot,
    RelocationError,
    SpotRelocated,
    StoreUnavailable,
    TickwrightError,
)
from ....stores import text
from ....stores.cluster import Change, SpotRecord, Verb
from ...access.nodes import loads, peers
from ...access.presence import Peer
from ...runtime.clock import NEVER, nanoseconds
from ...runtime.waits import Reply
from ..relocation import go_on, snapshot_json
from ..turns import Step
from .tenure import Move, Stored, Tenure

if TYPE_CHECKING:
    from .keeper import Keeper

Tell = Callable[[str, BaseException | None], None]  # the node that has it, or why not

_IN_FLIGHT = 2000  # in a drain: enough to keep both nodes at work; more makes each pause longer
_DRAIN_TIMEOUT = 5 * 10**9  # for a turn to end, and again for the target to take any spot


@attrs.define
class _Drain:
    askers: list[Reply]
    waiting: deque[Tenure] = attrs.Factory(deque[Tenure])
    tried: dict[Tenure, set[str]] = attrs.Factory(dict[Tenure, set[str]])  # the boots that said no
    silent: set[str] = attrs.Factory(set[str])  # the boots that said nothing
    took_at: dict[str, int] = attrs.Factory(dict[str, int])  # when each boot last took a spot
    moved: int = 0
    unreported: int = 0


class Moves:
    """For the keeper's thread."""

    def __init__(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        self._moving: dict[Tenure, Move] = {}
        self._asked: list[tuple[Tenure, RelocateSpot, Tell]] = []
        self._unsaveable: set[Tenure] = set()
        self._drain: _Drain | None = None
        self._released: Reply | None = None
        self._deadline = NEVER

    def relocate(self, tenure: Tenure, command: RelocateSpot, reply: Reply | None) -> None:
        def tell(node: str, error: BaseException | None) -> None:
            if reply:
                reply.answer(node) if error is None else reply.fail(error)
            elif isinstance(error, TickwrightError):
                self._keeper.context.dead_letter(command, None, error)

        self._asked.append((tenure, command, tell))

    def drain(self, reply: Reply | None) -> None:
        presence = self._keeper.presence
        presence.role = presence.role._replace(draining=True)
        presence.beat()
        self._drain = self._drain or _Drain([])
        self._drain.askers += [reply] if reply else []

    def release(self, done: Reply) -> None:
        """Save all that is left, and give it up for the next node to start."""
        self._drain, self._released = None, done
        self._keeper.replays.forgive()
        for tenure in self._moving:
            self._withdraw(tenure, "this node is stopping")

    def report_release(self) -> None:
        keeper = self._keeper
        held = keeper.tenures.values()
        if self._released and not keeper.letters.unsent and self._unsaveable.issuperset(held):
            self._released.answer()

    def next_deadline(self) -> int:
        return self._deadline

    def advance(self) -> None:
        keeper = self._keeper
        if self._released:
            for tenure in keeper.tenures.values():
                if self._is_free(tenure) and tenure not in self._unsaveable:
                    done = functools.partial(self._note_release, tenure)
                    self._begin(tenure, None, NEVER, done)
        elif self._asked or (self._drain and len(self._moving) <= _IN_FLIGHT // 2):
            found = keeper.attempt(lambda: (peers(keeper.store), loads(keeper.store)))
            if found:
                others = [node for node in found[0] if node.boot != keeper.boot]
                for move in self._moving.values():
                    found[1][move.target.boot if move.target else ""] += 1
                self._start_asked(others, found[1])
                if self._drain:
                    self._drain_more(self._drain, others, found[1])

    def check_targets(self) -> None:
        """A node that has left will never answer its offers, as when it stopped with this one."""
        keeper = self._keeper
        targets = {tenure: move.target for tenure, move in self._moving.items() if move.target}
        if targets and (nodes := keeper.attempt(lambda: peers(keeper.store))) is not None:
            alive = {node.boot for node in nodes}
            for tenure, target in targets.items():
                if target.boot not in alive:
                    self._withdraw(tenure, f"node {target.name!r} left before it took it")

    def time_out(self, now: int) -> None:
        """`now` is from before the last look at the store, however long ago that was."""
        keeper = self._keeper
        if keeper.failing or keeper.presence.problem:
            while self._asked:
                self._asked.pop()[2](
                    "", StoreUnavailable("the spot stays, as the store is failing")
                )
        if now >= self._deadline:
            for tenure, move in list(self._moving.items()):
                if self._drain and move.drained and move.target:
                    took_at = self._drain.took_at.get(move.target.boot, -NEVER)
                    move.deadline = max(move.deadline, took_at + _DRAIN_TIMEOUT)
                if move.deadline <= now and move.target and move.captured_at is not None:
                    if self._drain and move.offered:
                        self._drain.silent.add(move.target.boot)
                    self._withdraw(tenure, f"node {move.target.name!r} did not take it in time")
                elif move.deadline <= now:
                    self._withdraw(tenure, "its running turn did not end in time")
            later = (move.deadline for move in self._moving.values() if move.deadline > now)
            self._deadline = min(later, default=NEVER)
            keeper.poke()

    def written(self, tenure: Tenure, change: Change) -> None:
        move = self._moving[tenure]
        if change.verb is Verb.SAVE and change.to:
            if move.drained and not move.offered:
                self._set_deadline(move, self._keeper.now() + _DRAIN_TIMEOUT)
            move.offered = True
        elif change.verb is Verb.GIVE:
            self._end(tenure, None)
        elif change.verb is Verb.DELETE:
            self._end(tenure, "it has stopped")
        elif move.withdrawn and move.captured_at is not None:
            self._end(tenure, move.withdrawn)

    def looked(self, tenure: Tenure, record: SpotRecord) -> None:
        """The spot is still ours."""
        move = self._moving[tenure]
        if move.offered and not record.offer and move.target:
            reason = text.unescape(record.note) or "this node's lease lapsed"
            self._end(tenure, move.withdrawn or f"node {move.target.name!r} refused it: {reason}")
        elif move.withdrawn or (move.captured_at is not None and not move.offered):
            self._keeper.write(tenure)

    def departed(self, tenure: Tenure) -> bool:
        """The spot is no longer ours. Returns whether it left with all of its state."""
        keeper, move = self._keeper, self._moving[tenure]
        # While our lease holds, only our own offer or release can have taken it from us.
        whole = move.offered or (move.captured_at is not None and move.boot == keeper.boot)
        if whole and move.target and move.captured_at is not None:
            keeper.figures["moved_out"] += 1
            if self._drain:
                self._drain.took_at[move.target.boot] = keeper.now()
            pause = (keeper.now() - move.captured_at) / 1e9
            keeper.context.emit(SpotRelocated(tenure.cell.id, move.target.name, pause))
        if whole:
            tenure.settle(None)
        keeper.later(
            move.done, None if whole else RelocationError("another node has taken it over")
        )
        del self._moving[tenure]
        tenure.move = None
        return whole

    def _is_free(self, tenure: Tenure) -> bool:
        return not (tenure.move or tenure.first or tenure.ended or tenure.cell.closing)

    def _start_asked(self, others: list[Peer], load: Counter[str]) -> None:
        keeper = self._keeper
        asked, self._asked = self._asked, []
        for tenure, command, tell in asked:
            kind, to = tenure.cell.spot.spot_type, command.to
            named = [node for node in others if to in (None, node.name)]
            target = min(
                (n for n in named if n.takes(kind)), key=lambda n: load[n.boot], default=None
            )
            if to == keeper.context.system.node:
                tell(keeper.context.system.node, None)
            elif keeper.tenures.get(tenure.id) is not tenure or not self._is_free(tenure):
                tell(
                    "",
                    RelocationError(f"spot {command.id!r} is starting, stopping or already moving"),
                )
            elif target is None:
                why = f"no other live node takes {kind}" if to is None else f"node {to!r} "
                if to is not None:
                    why += "is not alive" if not named else f"is draining or has no type {kind}"
                tell("", RelocationError(f"spot {command.id!r} stays: {why}"))
            else:
                load[target.boot] += 1
                deadline = keeper.now() + nanoseconds(command.timeout)
                self._begin(tenure, target, deadline, functools.partial(tell, target.name))

    def _drain_more(self, drain: _Drain, others: list[Peer], load: Counter[str]) -> None:
        keeper = self._keeper
        others = [node for node in others if node.boot not in drain.silent]

        def targets(tenure: Tenure) -> list[Peer]:
            tried, kind = drain.tried.get(tenure, ()), tenure.cell.spot.spot_type
            return [node for node in others if node.takes(kind) and node.boot not in tried]

        def ended(error: BaseException | None) -> None:
            drain.moved += error is None
            drain.unreported -= 1

        if not drain.waiting:
            drain.waiting += (t for t in keeper.tenures.values() if self._is_free(t) and targets(t))
        while drain.waiting and len(self._moving) < _IN_FLIGHT:
            tenure = drain.waiting.popleft()
            if (
                keeper.tenures.get(tenure.id) is tenure
                and self._is_free(tenure)
                and (able := targets(tenure))
            ):
                target = min(able, key=lambda node: load[node.boot])
                load[target.boot] += 1
                drain.tried.setdefault(tenure, set()).add(target.boot)
                drain.unreported += 1
                self._begin(tenure, target, keeper.now() + _DRAIN_TIMEOUT, ended).drained = True
        unsettled = self._moving or any(tenure.first for tenure in keeper.tenures.values())
        if not unsettled and not drain.unreported:
            self._drain = None
            for asker in drain.askers:
                asker.answer(DrainReport(drain.moved, len(keeper.tenures)))

    def _begin(self, tenure: Tenure, target: Peer | None, deadline: int, done: Stored) -> Move:
        keeper, cell = self._keeper, tenure.cell
        move = tenure.move = self._moving[tenure] = Move(target, deadline, done, keeper.boot)
        self._set_deadline(move, deadline)
        keeper.traffic += 1

        def capture() -> None:
            try:
                if cell.closing and target:
                    raise RelocationError("it is stopping")
                state: str | RelocationError = snapshot_json(cell)
                cell.holding, cell.holder, cell.capture, tenure.dirty = True, move, None, False
            except RelocationError as error:
                state = error
            keeper.later(self._captured, tenure, move, state, tenure.cursor, keeper.now())

        cell.try_step(Step("capture", capture), after_own_mail=True)
        return move

    def _set_deadline(self, move: Move, deadline: int) -> None:
        move.deadline, self._deadline = deadline, min(self._deadline, deadline)

    def _captured(
        self, tenure: Tenure, move: Move, state: str | RelocationError, cursor: int, at: int
    ) -> None:
        if tenure.move is not move:
            self._resume(tenure, move)
        elif isinstance(state, RelocationError):
            self._end(tenure, str(state))
        else:
            move.captured_at, tenure.unsaved = at, (state, cursor)
            if move.drained:  # until the offer is stored, the wait is not the target's doing
                move.deadline = NEVER
            self._keeper.write(tenure)

    def _withdraw(self, tenure: Tenure, why: str) -> None:
        move = self._moving[tenure]
        if move.withdrawn is None:
            move.withdrawn = why
            if move.captured_at is None:
                self._keeper.later(self._give_up, tenure, move)
            else:
                self._keeper.write(tenure)

    def _give_up(self, tenure: Tenure, move: Move) -> None:
        if tenure.move is move and move.captured_at is None:
            self._end(tenure, move.withdrawn)

    def _end(self, tenure: Tenure, why: str | None) -> None:
        move, tenure.move = self._moving.pop(tenure), None
        if why and move.captured_at is not None:
            self._resume(tenure, move)
        error = RelocationError(f"spot {tenure.cell.id!r} stays: {why}") if why else None
        self._keeper.later(move.done, error)

    def _resume(self, tenure: Tenure, move: Move) -> None:
        cell = tenure.cell
        cell.try_step(Step("abort", lambda: cell.holder is move and go_on(cell)))

    def _note_release(self, tenure: Tenure, error: BaseException | None) -> None:
        if error:
            self._unsaveable.add(tenure)
