"""How a durable spot comes to be held here: started, offered, or found in the store as ours."""

import errno
from collections.abc import Sequence
from typing import cast

import attrs

from ....messages import (
    RelocationError,
    SpotExists,
    SpotParked,
    SpotState,
    StoreUnavailable,
    TickwrightError,
    TimersRedefined,
)
from ....stores.contract import text
from ....stores.contract.feeds import GAP
from ....stores.contract.spots import (
    Change,
    NewSpot,
    Parking,
    SavedState,
    SpotRecord,
    Verb,
    VersionedType,
)
from ...client.spots.log import TAG as LOG_TAG
from ...runtime.waiting.waits import Reply
from .. import side_tasks
from ..capture import reconcile
from ..relocation import refusal_of
from ..spot import Spot
from ..steps import Step, StepKind
from ..turns import HostedSpots, SpotCell
from .adoption import Adoption, Origin
from .agenda import Agenda
from .checkpoint_extras import Ending, Extras
from .held import HeldSpots
from .letters import Letters
from .overdue import WaitingMail
from .replays import Replays
from .rounds import Round
from .signals import Denied, Granted, OfferFound
from .spot import DurableSpot


class Arrivals:
    """`start` is for the host's thread, and the rest for the keeper's."""

    def __init__(
        self,
        hosted: HostedSpots,
        round: Round,
        agenda: Agenda,
        held: HeldSpots,
        adoption: Adoption,
        letters: Letters,
        replays: Replays,
    ) -> None:
        self._hosted = hosted
        self._context = hosted.context
        self._round = round
        self._agenda = agenda
        self._held = held
        self._adoption = adoption
        self._letters = letters
        self._replays = replays
        self._to_create: dict[DurableSpot, NewSpot] = {}
        self._refusals: list[Change] = []  # for the records of spots that are not to run here

    def start(self, id: str, spot: Spot, captured: SpotState | None, reply: Reply | None) -> None:
        """Unless it was `captured`, it is new. Its cell is there at once, for the next mail."""
        types = self._hosted.types
        (name, version), fields = types.type_of(spot), types.encode(spot)
        state = attrs.evolve(
            captured or SpotState(id, name, {}, ()), fields=fields, spot_version=version
        )
        if self._held.lease.role.draining:
            raise RelocationError("this node is draining, and takes no new spots")
        saved = SavedState(state.to_json(), started=captured is not None)
        durable = self._new(id, spot, state, reply, started=saved.started, by_hand=True)
        if durable is None:
            raise SpotExists(f"spot {id!r} is already here")
        new = NewSpot(durable.id, durable.type.dump(), "", saved.dump())
        self._agenda.later(self._to_create.__setitem__, durable, new)

    def create_records(self) -> None:
        round, held, waiting = self._round, self._held, self._to_create
        # One whose namesake is still being deleted waits for that.
        ready = [spot for spot in waiting if spot.id not in held.by_id]
        for spots in round.by_partition(ready, lambda s: s.id, lambda s: len(waiting[s].state)):
            new = [waiting[spot]._replace(owner=round.boot) for spot in spots]
            epochs = round.attempt(round.store.spots.create, new)
            for spot, epoch in zip(spots, epochs or (), strict=False):
                del waiting[spot]
                if epoch:
                    held.by_id[spot.id] = spot
                    held.apply(spot, Granted(epoch, round.boot))
                else:
                    held.apply(spot, Denied(SpotExists(f"spot {spot.cell.id!r} already exists")))
            if epochs is None:
                partition = round.store.spots.partition
                down = partition(spots[0].id)
                self._deny(
                    [spot for spot in ready if spot in waiting and partition(spot.id) == down]
                )

    def deny_all(self) -> None:
        """For when the store is failing."""
        self._deny(list(self._to_create))

    def consider(self, record: SpotRecord) -> None:
        """A record of a spot that is not held here."""
        boot, held = self._round.boot, self._held
        offered, draining = record.offer == boot, held.lease.role.draining
        if not offered and record.owner != boot:
            if record.parking and boot in record.parking.boots:
                self._round.attempt(self._letters.refuse_asks, record)
            return
        if self._context.link.fences.is_closed(record.tenant):
            return held.put_off.add(record.id)
        saved = SavedState.of(record.state or "")
        if draining and (offered or not saved.started):
            self._adoption.take_origin(record.id)
            return self._decline(record, "it is draining") if offered else self._pass_on(record)
        try:
            spot = self._decode(record, saved)
        except RelocationError as error:
            return self._turn_down(record, error, offered=offered)
        origin = self._adoption.take_origin(record.id)
        if spot is None:  # a start of that id is under way here, and is about to be refused
            return self._agenda.look_at([record.id])
        held.by_id[record.id], spot.has_moved = spot, offered or origin.owner_died
        spot.last_handled = spot.last_fetched = spot.saved_cursor = record.cursor
        spot.tenant = text.unescape(record.tenant)
        spot.was_parked = (record.cursor, origin.parking) if origin.parking.boots else None
        if record.letters and spot.first_timers:
            spot.cell.timers_wait, spot.waiting_mail = True, WaitingMail(spot.cell, record.cursor)
        if offered:
            return held.apply(spot, OfferFound(record.epoch, record.write))
        if origin.owner_died:
            held.broadcasts.add(spot.id, record.epoch, [GAP])  # some may never have been sent
        held.apply(spot, Granted(record.epoch, boot))
        if origin.owner_died:
            self._replays.begin(spot, record)
        self._replays.deliver(spot, self._letters.fetched(spot, record), more=record.more)

    def start_over(self, id: str) -> None:
        """From its record, as after a crash."""
        self._adoption.note_death(id)
        self._agenda.look_at([id])

    def write_refusals(self) -> None:
        round, refusals, self._refusals = self._round, self._refusals, []
        unwritten = dict.fromkeys(change.id for change in refusals)
        for changes in round.by_partition(refusals, lambda change: change.id):
            if round.succeeds(round.store.spots.change, changes):
                for change in changes:
                    unwritten.pop(change.id, None)
        self._agenda.look_at(unwritten)

    def _deny(self, spots: Sequence[DurableSpot]) -> None:
        for spot in spots:
            del self._to_create[spot]
            why = f"spot {spot.cell.id!r} may or may not have been started: the store is failing"
            self._held.apply(spot, Denied(StoreUnavailable(why)))

    def _turn_down(self, record: SpotRecord, error: RelocationError, *, offered: bool) -> None:
        if _lacked_a_descriptor(error):  # as for a time zone's file; the state may be good
            self._round.errors.append(StoreUnavailable(f"spot {record.id!r} waits: {error}"))
            return self._agenda.look_at([record.id])
        origin = self._adoption.take_origin(record.id)
        return self._decline(record, str(error)) if offered else self._park(record, origin, error)

    def _decline(self, record: SpotRecord, why: str) -> None:
        note = text.escape(why)
        self._refusals.append(
            Change(record.id, record.epoch, record.write, Verb.DECLINE, note=note)
        )

    def _park(self, record: SpotRecord, origin: Origin, error: RelocationError) -> None:
        owner = Parking((*origin.parking.boots, self._round.boot)).as_owner()
        self._give(record, owner, text.escape(str(error)))
        self._agenda.look_at([record.id])  # once it is parked, no further ask gets in
        self._context.emit(SpotParked(text.unescape(record.id), str(error)))
        self._letters.refuse_start(record.letters, error)

    def _pass_on(self, record: SpotRecord) -> None:
        """Its starter hadn't heard of the drain yet."""
        kind, nodes = VersionedType.of(record.type), self._round.peers() or ()
        able = [n.boot for n in nodes if n.takes(kind) and n.boot != self._round.boot] or [""]
        self._give(record, able[int(self._context.scheduler.random() * len(able))])

    def _give(self, record: SpotRecord, owner: str, note: str = "") -> None:
        change = Change(record.id, record.epoch, record.write + 1, Verb.GIVE, owner, note=note)
        self._refusals.append(change)

    def _decode(self, record: SpotRecord, saved: SavedState) -> DurableSpot | None:
        id = text.unescape(record.id)
        if (namesake := self._hosted.spots.get(id)) and not namesake.durable:
            raise RelocationError("its id is that of the entry spot")
        state = SpotState.from_json(text.to_bytes(saved.json))
        spot: Spot = self._hosted.types.decode(state, keep_unknown=True)
        extras = Extras.load(saved.more) if saved.more else None
        timers, changes = reconcile(type(spot), state.timers, redefine=True)
        state = attrs.evolve(state, timers=tuple(timers)) if changes else state
        durable = self._new(id, spot, state, None, started=saved.started, by_hand=False)
        if durable and LOG_TAG in saved.json:
            durable.own_logs()  # so that those which it no longer has are dropped
        if durable and extras:
            durable.outgoing, durable.first_rests = extras.outgoing, extras.rests
            if extras.ending:
                durable.first_step = _go_on_ending(durable.cell, extras.ending)
        if durable and changes and saved.started:
            self._context.emit(TimersRedefined(id, tuple(changes)))
        return durable

    def _new(
        self,
        id: str,
        spot: Spot,
        state: SpotState,
        reply: Reply | None,
        *,
        started: bool,
        by_hand: bool,
    ) -> DurableSpot | None:
        """None if the host has a spot of that id."""

        def save_or_stop(error: BaseException | None) -> BaseException | None:
            cell.must_save = error is None  # so that `on_start` doesn't run again
            if error is not None:
                error = refusal_of(id, error) if started else error
                durable.start_error, cell.closing = error, True
                cell.discard(cell.gone())
            return error

        cell = SpotCell(self._hosted, id, spot)
        cell.durable = durable = DurableSpot(
            self._held, cell, text.escape(id), first_timers=state.timers
        )
        try:
            for items in self._hosted.types.logs_of(spot):
                durable.own_logs().take_in(items)
        except TickwrightError as error:
            raise RelocationError(f"{type(spot).__name__} can't be stored: {error}") from None
        if state.tasks:
            side_tasks.report_lost(cell, state.tasks)
        if started:
            # A move or an adoption can't be taken back, so after those a spot runs on if it raises.
            then = save_or_stop if by_hand else None
            durable.first_step = Step(StepKind.ON_RESUME, spot.on_resume, reply, then)
        else:
            durable.first_step = Step(StepKind.ON_START, spot.on_start, reply, save_or_stop)
        return durable if self._hosted.spots.setdefault(id, cell) is cell else None


def _lacked_a_descriptor(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        group = cast("BaseExceptionGroup[Exception]", error)
        return any(map(_lacked_a_descriptor, group.exceptions))
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and _lacked_a_descriptor(error.__cause__ or error.__context__)


def _go_on_ending(cell: SpotCell, ending: Ending) -> Step:
    """The first turn of a spot whose last owner didn't get to delete it."""

    def stop(error: BaseException | None) -> BaseException | None:
        cell.stop_next()
        return error

    def leave() -> None:
        cell.closing = True
        cell.discard(cell.gone(), stopped=True)

    if ending is Ending.ASKED:
        return Step(StepKind.ON_RESUME, cell.spot.on_resume, None, stop)
    return Step(StepKind.ON_MESSAGE, leave)
