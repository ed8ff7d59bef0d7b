"""How a durable spot comes to run here: started, offered, or found in the store as ours."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....messages import (
    RelocationError,
    SpotExists,
    SpotParked,
    SpotState,
    StoreUnavailable,
    TickwrightError,
    TimersRedefined,
)
from ....stores import text
from ....stores.cluster import UNDECODABLE, Change, NewSpot, SpotRecord, Verb
from ...access.nodes import peers
from ...runtime.waits import Reply
from ..capture import reconcile, resume_timers
from ..relocation import refusal_of
from ..spot import Spot
from ..turns import SpotCell, Step
from .tenure import Tenure

if TYPE_CHECKING:
    from .keeper import Keeper

# A checkpoint with this in front is of a spot whose `on_start` is still to run.
UNSTARTED = "new "


def _is_unstarted(record: SpotRecord) -> bool:
    return (record.state or "").startswith(UNSTARTED)


class Arrivals:
    def __init__(self, keeper: "Keeper") -> None:
        self.unborn: dict[Tenure, NewSpot] = {}
        self._keeper = keeper
        self._site = keeper.site

    def start(self, state: SpotState, spot: Spot, reply: Reply | None, *, restored: bool) -> None:
        """On the host's thread. The cell is there at once, so that mail sent next finds it."""
        keeper = self._keeper
        if keeper.presence.role.draining:
            raise RelocationError("this node is draining, and takes no new spots")
        stored = state.to_json() if restored else UNSTARTED + state.to_json()
        tenure = self._tenure(state.id, spot, not restored, reply, by_hand=True)
        if tenure is None:
            raise SpotExists(f"spot {state.id!r} is already here")
        new = NewSpot(tenure.id, tenure.type, "", stored)
        tenure.timers = state.timers
        keeper.later(self.unborn.__setitem__, tenure, new)

    def create(self) -> None:
        keeper = self._keeper
        # One whose namesake is still being deleted waits for that.
        ready = [tenure for tenure in self.unborn if tenure.id not in keeper.tenures]
        for tenures in keeper.by_lane(ready, lambda t: t.id, lambda t: len(self.unborn[t].state)):
            new = [self.unborn[tenure]._replace(owner=keeper.boot) for tenure in tenures]
            epochs = keeper.attempt(lambda new=new: keeper.store.spots.create(new))
            for tenure, epoch in zip(tenures, epochs or (), strict=False):
                if epoch:
                    del self.unborn[tenure]
                    keeper.tenures[tenure.id] = tenure
                    self.begin(tenure, epoch)
                else:
                    self._refuse(tenure, SpotExists(f"spot {tenure.cell.id!r} already exists"))
        self.refuse_all([tenure for tenure in ready if tenure in self.unborn])

    def refuse_all(self, tenures: Sequence[Tenure] | None = None) -> None:
        keeper = self._keeper
        if tenures is None and not keeper.presence.problem and not keeper.failing:
            return  # the lease is only being taken anew
        for tenure in list(self.unborn) if tenures is None else tenures:
            why = f"spot {tenure.cell.id!r} may or may not have been started: the store is failing"
            self._refuse(tenure, StoreUnavailable(why))

    def consider(self, record: SpotRecord) -> None:
        """A record of a spot that is not held here."""
        keeper = self._keeper
        offered = record.offer == keeper.boot
        if not offered and record.owner != keeper.boot:
            if record.undecodable and keeper.boot in record.owner:
                keeper.attempt(lambda: keeper.letters.refuse_asks(record))
            return
        from_dead = record.id in keeper.adoption.from_dead
        keeper.adoption.from_dead.discard(record.id)
        if not offered and keeper.presence.role.draining and _is_unstarted(record):
            return self._pass_on(record)
        parked_by = keeper.adoption.parked_by.pop(record.id, "")
        try:
            if offered and keeper.presence.role.draining:
                raise RelocationError("it is draining")
            tenure = self._decode(record)
        except RelocationError as error:
            note = text.escape(str(error))
            if offered:
                answer = (record.write, Verb.DECLINE, "")
            else:
                answer = (record.write + 1, Verb.GIVE, f"{parked_by or UNDECODABLE}{keeper.boot},")
                keeper.wanted.add(record.id)  # once it is parked, no further ask gets in
                keeper.context.emit(SpotParked(text.unescape(record.id), str(error)))
                keeper.letters.refuse_start(record.letters, error)
            keeper.loose.append(Change(record.id, record.epoch, *answer, note=note))
            return
        if tenure is None:  # a start of that id is under way here, and is about to be refused
            keeper.wanted.add(record.id)
            return
        keeper.tenures[record.id] = tenure
        tenure.cursor = tenure.read = record.cursor
        if offered:
            tenure.cell.epoch, tenure.offer = record.epoch, record.write
            keeper.write(tenure)
        else:
            self.begin(tenure, record.epoch)
            if from_dead:
                keeper.replays.begin(tenure, record)
            keeper.letters.deliver(tenure, record)

    def begin(self, tenure: Tenure, epoch: int) -> None:
        """The store has it as ours: let it run."""
        cell, first = tenure.cell, tenure.first
        assert first is not None
        cell.epoch, tenure.boot, tenure.offer, tenure.first = epoch, self._keeper.boot, None, None
        resume_timers(cell, tenure.timers)
        tenure.timers = ()
        cell.begin(first)

    def _pass_on(self, record: SpotRecord) -> None:
        """Its starter hadn't heard of the drain yet."""
        keeper, kind = self._keeper, text.unescape(record.type)
        nodes = keeper.attempt(lambda: peers(keeper.store)) or ()
        able = [node.boot for node in nodes if node.takes(kind) and node.boot != keeper.boot]
        heir = random.choice(able or [""])
        keeper.loose.append(Change(record.id, record.epoch, record.write + 1, Verb.GIVE, heir))

    def _decode(self, record: SpotRecord) -> Tenure | None:
        stored, namesake = record.state or "", self._site.spots.get(text.unescape(record.id))
        if namesake and not namesake.tenure:
            raise RelocationError("its id is that of the entry spot")
        state = SpotState.from_json(text.to_bytes(stored.removeprefix(UNSTARTED)))
        spot = self._site.types.decode(state.spot_type, state.fields, keep_unknown=True)
        unstarted = _is_unstarted(record)
        timers, changes = reconcile(type(spot), state.timers, redefine=True)
        tenure = self._tenure(text.unescape(record.id), spot, unstarted, None)
        if tenure:
            tenure.timers = timers
            if changes and not unstarted:
                self._keeper.context.emit(TimersRedefined(tenure.cell.id, tuple(changes)))
        return tenure

    def _tenure(
        self, id: str, spot: Spot, unstarted: bool, reply: Reply | None, *, by_hand: bool = False
    ) -> Tenure | None:
        def started(error: BaseException | None) -> BaseException | None:
            cell.must_save = error is None  # so that `on_start` doesn't run again
            if error is not None:
                error = error if unstarted else refusal_of(id, error)
                tenure.start_error, cell.closing = error, True
                cell.discard(cell.gone())
            return error

        cell = SpotCell(self._site, id, spot)
        tenure = cell.tenure = Tenure(self._keeper, cell, text.escape(id))
        # A move or an adoption can't be taken back, so after those a spot runs on if it raises.
        tenure.first = (
            Step("on_start", spot.on_start, reply, started)
            if unstarted
            else Step("on_resume", spot.on_resume, reply, started if by_hand else None)
        )
        return tenure if self._site.spots.setdefault(id, cell) is cell else None

    def _refuse(self, tenure: Tenure, error: TickwrightError) -> None:
        del self.unborn[tenure]
        tenure.cell.discard(tenure.cell.gone())
        if tenure.first and tenure.first.reply:
            tenure.first.reply.fail(error)
        else:
            self._keeper.context.dead_letter(f"StartSpot({tenure.cell.id!r})", None, error)
