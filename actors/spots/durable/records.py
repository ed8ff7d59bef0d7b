"""Writes and reads the records of spots, many in one call, and makes events of the answers."""

import itertools
import logging
from collections.abc import Callable

from ....stores.contract.spots import Change, SpotRecord, Verb
from ....stores.contract.steps import ROW_BYTES
from .agenda import Agenda
from .arrivals import Arrivals
from .held import HeldSpots
from .letters import Letters, until_successor
from .life import Phase, may_write, next_change
from .logs import next_writes, note_written, unwritten_bytes
from .replays import Replays
from .rewinds import Rewinds
from .rounds import Round
from .signals import Looked, WriteRefused, Written
from .spot import DurableSpot

log = logging.getLogger("tickwright")


class Records:
    def __init__(
        self,
        round: Round,
        agenda: Agenda,
        held: HeldSpots,
        arrivals: Arrivals,
        letters: Letters,
        replays: Replays,
        now: Callable[[], int],
    ) -> None:
        self._round = round
        self._agenda = agenda
        self._held = held
        self._arrivals = arrivals
        self._letters = letters
        self._replays = replays
        self._now = now
        self._writes = itertools.count(1)
        self.rewinds = Rewinds()
        held.on_begin.append(self.rewinds.trust)

    def write(self) -> None:
        round = self._round
        if not self._letters.store_parked():
            return
        due = [spot for spot in self._held.to_write if self._is_ready(spot)]
        self._agenda.look_at(spot.id for spot in due if self.rewinds.is_in_doubt(spot))
        ready = [spot for spot in due if not self.rewinds.is_in_doubt(spot)]
        for spots in round.by_partition(ready, lambda spot: spot.id, _size):
            self._write_together(spots)
        self._arrivals.write_refusals()

    def read(self) -> None:
        round, held, wanted = self._round, self._held, self._agenda.to_look_at
        for ids in round.by_partition(list(wanted), str):
            spots = [held.by_id.get(id) for id in ids]
            last_read = (spot and self.rewinds.last_read(spot) for spot in spots)
            asked = list(zip(ids, last_read, strict=True))
            records = round.attempt(round.store.spots.look, asked)
            if records and not round.succeeds(self._letters.recall_answers, records):
                continue
            round.has_more |= records is not None and len(records) < len(ids)
            for id, spot, record in zip(ids, spots, records or (), strict=False):
                del wanted[id]
                if spot:
                    self._compare(spot, record)
                elif record:
                    self._arrivals.consider(record)

    def _compare(self, spot: DurableSpot, record: SpotRecord | None) -> None:
        round = self._round
        if record and round.boot == record.owner:
            found, record = record, self.rewinds.check(spot, record)
            if record is None:
                log.warning("the store has lost the last changes of spot %r", spot.cell.id)
                self._arrivals.start_over(spot.id)
            elif found.more and not record.letters:
                self._agenda.look_at([spot.id])
        self._held.apply(spot, Looked(record, round.boot, round.former_boots))

    def _is_ready(self, spot: DurableSpot) -> bool:
        """One that is leaving sends its broadcasts first, as afterwards it has no right to."""
        is_held_up = spot.life.phase is not Phase.RUNNING and self._held.broadcasts.has_unsent(
            spot.id
        )
        return may_write(spot.life, self._round.boot) and not is_held_up

    def _write_together(self, spots: list[DurableSpot]) -> None:
        round, held, note_for = self._round, self._held, self._replays.note_for
        write, boot, now = next(self._writes), round.boot, self._now()
        changes = [
            next_change(spot.life, spot.id, boot, write, spot.last_handled, note_for(spot), now)
            for spot in spots
        ]
        ahead: set[DurableSpot] = set()  # of their checkpoints, with a step of their logs
        for index, spot in enumerate(spots):
            if spot.logs or spot.answers:
                changes[index], is_whole = _with_data(spot, changes[index], note_for(spot))
                ahead.update(() if is_whole else [spot])
        results = round.attempt(round.store.spots.change, changes)
        now = self._now()
        for spot, change, unread in zip(spots, changes, results or (), strict=False):
            if unread is not None and (change.logs or change.answers):
                _note_data(spot, change)
                if spot in ahead:
                    spot.last_written, round.has_more = (change.epoch, write), True
                    continue
            del held.to_write[spot]
            if unread is None:
                held.apply(spot, WriteRefused())
            else:
                held.figures["checkpoints"] += change.state is not None
                if change.verb is Verb.SAVE:
                    spot.last_written = change.epoch, write
                left, successor = until_successor(spot, unread) if unread else ((), None)
                held.apply(spot, Written(boot, now, left, successor))
                if unread:  # its deletion is written again
                    self._agenda.wake()


def _with_data(spot: DurableSpot, change: Change, note: str) -> tuple[Change, bool]:
    """With its logs and answers, and True. Or else a step of logs that must go first, and False."""
    if change.verb in (Verb.ACCEPT, Verb.DELETE) or change.anew_for is not None:
        return change, True
    unsaved, logs = spot.life.unsaved, None
    if unsaved and unsaved.logs is not None:
        logs, is_whole = next_writes(unsaved.logs)
        if not is_whole:
            return Change(*change[:3], Verb.SAVE, note=note, logs=logs), False

    answers = spot.answers.up_to(change.cursor) if spot.answers else ()
    return change._replace(logs=logs, answers=answers), True


def _note_data(spot: DurableSpot, change: Change) -> None:
    if change.logs and spot.life.unsaved:
        note_written(spot.life.unsaved.logs or (), change.logs)
    if spot.answers:
        spot.answers.note_stored(len(change.answers), spot.last_fetched, spot.last_handled)


def _size(spot: DurableSpot) -> int:
    if not (unsaved := spot.life.unsaved):
        return 0
    size = len(unsaved.state or "") + (unwritten_bytes(unsaved.logs) if unsaved.logs else 0)
    answers = spot.answers.up_to(unsaved.cursor) if spot.answers else ()
    return size + sum(len(it.body) + ROW_BYTES for it in answers) if answers else size
