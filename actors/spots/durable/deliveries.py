"""Takes parcels from stored checkpoints to their spots and queues, once each and in order."""

import json
from collections.abc import Iterator, Sequence

from ....messages import DeadLetter, InvalidValue, SendToSpot
from ....stores import text
from ....stores.cluster import NewSpot, Posted
from ....stores.contract import NewEntry, Numbered
from ....stores.steps import in_steps
from ...client.messenger import Envelope
from ..services import HostServices
from .letters import PARKED, parked_entry
from .life import Phase
from .outgoing import Outgoing, Progress, Receipt
from .rounds import Round
from .spot import DurableSpot

# A receipt outlasts the last checkpoint that has its parcel by so long, in case an earlier owner
# was frozen between checking its lease and sending that parcel.
_RECEIPT_US = 3_600_000_000

Letters = Sequence[tuple[int, str]]


class Deliveries:
    """For the keeper's thread."""

    def __init__(self, host: HostServices, round: Round) -> None:
        self._host = host
        self._context = host.context
        self._round = round
        self._due: dict[DurableSpot, None] = {}
        self._delayed: dict[DurableSpot, set[str]] = {}  # with the targets that are full
        self._to_retire: dict[Receipt, int] = {}

    def stored(self, spot: DurableSpot, progress: Progress) -> None:
        if outgoing := spot.outgoing:
            outgoing.stored = progress.last
            self._due[spot] = None
            for receipt, needed in list(outgoing.receipts.items()):
                if needed.deliveries <= progress.deliveries:
                    self._to_retire[receipt] = outgoing.receipts.pop(receipt).last

    def ended(self, spot: DurableSpot) -> None:
        """Its record is gone, so no checkpoint needs its receipts."""
        if outgoing := spot.outgoing:
            self.stored(spot, Progress(outgoing.last, outgoing.deliveries))

    def deliver(self) -> Iterator[DurableSpot]:
        """Yields those that have none left."""
        for spot in list(self._due):
            if spot.life.phase is Phase.GONE or spot.outgoing is None:
                del self._due[spot]
            elif spot.admits() and self._deliver(spot, spot.outgoing):
                del self._due[spot]
                if not spot.has_parcels:
                    yield spot

    def poll(self) -> None:
        """Try the full mailboxes again, and let go of old receipts."""
        full = next((target for some in self._delayed.values() for target in some), None)
        problem = full and f"spot {text.unescape(full)!r} is full, and holds up other spots' mail"
        self._context.problem("deliveries", problem)
        self._due |= dict.fromkeys(self._delayed)
        self._delayed = {}
        self.retire()

    def retire(self) -> None:
        lanes: dict[int, list[tuple[str, int]]] = {}
        for (lane, sender), last in self._to_retire.items():
            lanes.setdefault(lane, []).append((sender, last))
        for lane, receipts in lanes.items():
            for step in in_steps(receipts, lambda _: 0):
                if not self._round.succeeds(
                    self._round.store.relayed.retire, lane, step, _RECEIPT_US
                ):
                    break
                for sender, _ in step:
                    del self._to_retire[Receipt(lane, sender)]

    def _deliver(self, spot: DurableSpot, outgoing: Outgoing) -> bool:
        """False if some may be left for want of the store. One target never holds up another."""
        round, before = self._round, outgoing.deliveries
        tasks, by_target = dict[int, list[Numbered]](), dict[str, list[tuple[int, str]]]()
        for number, parcel in outgoing.deliverable():
            if isinstance(parcel, NewEntry):
                lane = round.store.lane(parcel.queue, parcel.key)
                tasks.setdefault(lane, []).append(Numbered(number, parcel))
            elif parcel.target not in self._delayed.get(spot, ()):
                by_target.setdefault(parcel.target, []).append((number, parcel.body))
        for lane, its_tasks in tasks.items():
            round.attempt_in(lane, self._publish_all, spot, outgoing, its_tasks)
        for target, letters in by_target.items():
            round.attempt_in(
                round.store.spots.lane(target), self._forward, spot, outgoing, target, letters
            )
        if outgoing.deliveries > before:
            spot.note_change()
        return not round.lanes_down

    def _publish_all(self, spot: DurableSpot, outgoing: Outgoing, tasks: list[Numbered]) -> None:
        for step in in_steps(tasks, lambda task: len(outgoing.parcels[task.number].body)):
            try:
                self._publish(outgoing, outgoing.sender, step)
            except InvalidValue as error:  # such as a key that is too long for PostgreSQL
                if len(step) > 1:
                    for task in step:
                        self._publish_all(spot, outgoing, [task])
                    continue
                ((number, entry),) = step
                parked = self._parked(spot.id, json.dumps(entry))
                self._publish(outgoing, outgoing.sender, [Numbered(number, parked)])
                self._report(spot, entry, str(error))

    def _publish(
        self, outgoing: Outgoing, sender: str, tasks: list[Numbered], *more: Receipt
    ) -> None:
        store = self._round.store
        store.relayed.apply(sender, tasks)
        receipt = Receipt(store.lane(*tasks[0].call[:2]), sender)
        outgoing.delivered([task.number for task in tasks], [receipt, *more])

    def _forward(
        self, spot: DurableSpot, outgoing: Outgoing, target: str, letters: Letters
    ) -> None:
        store, sender = self._round.store, f"{outgoing.sender}>{target}"
        receipt = Receipt(store.spots.lane(target), sender)
        while letters:
            step = next(in_steps(letters, lambda letter: len(letter[1])))
            last, posted = store.spots.forward(target, sender, step)
            if taken := [number for number, _ in step if number <= last]:
                outgoing.delivered(taken, [receipt])
                letters = letters[len(taken) :]
            elif posted is Posted.FULL:
                return self._delayed.setdefault(spot, set()).add(target)
            elif first := Envelope.load(step[0][1]).start:
                self._host.starts.create(store, [NewSpot(target, first.type, "", first.state)])
            else:
                (number, body), letters = letters[0], letters[1:]
                parked = Numbered(number, self._parked(target, body))
                self._publish(outgoing, f"{sender}\tparked", [parked], receipt)
                message = self._context.link.messenger.message_of(Envelope.load(body))
                id = text.unescape(target)
                self._report(spot, SendToSpot(id, message), f"there is no spot {id!r}")
                spot.save_soon()  # or after a crash, a spot of that id that has come would get it

    def _parked(self, key: str, content: str) -> NewEntry:
        return parked_entry(self._context.services.scheduler.new_id(12), key, content)

    def _report(self, spot: DurableSpot, message: object, why: str) -> None:
        reason = f"{why}; what spot {spot.cell.id!r} sent is parked in queue {PARKED!r}"
        self._context.emit(DeadLetter(self._context.name, message, reason))
