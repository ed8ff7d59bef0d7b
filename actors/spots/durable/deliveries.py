"""Takes parcels from stored checkpoints to their spots and queues, once each and in order."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from ....messages import DeadLetter, InvalidValue, MailboxFull, SendToSpot
from ....stores.contract import text
from ....stores.contract.backlog import NewTask
from ....stores.contract.calls import NewCall, NewSignal
from ....stores.contract.spots import Forwarding, NewSpot, Posted
from ....stores.contract.steps import ROW_BYTES, in_steps
from ....stores.contract.timers import NewTimer
from ....stores.enqueueing import apply_calls
from ...client.connection.messenger import Envelope
from ..services import HostServices
from .letters import PARKED, parked_entry
from .life import Phase
from .outgoing import Outgoing, Progress, Receipt, SentLetter
from .rounds import Round
from .spot import DurableSpot

# A receipt outlasts the last checkpoint that has its parcel by so long. An earlier owner may have
# been frozen as it sent that parcel, so the store refuses a call that is half as old.
_RECEIPT_US = 3_600_000_000


class _Task(NamedTuple):
    number: int
    call: NewTask | NewTimer | NewCall | NewSignal


class _Letters(NamedTuple):
    """The next step of what one spot has for another."""

    place: int  # among that spot's targets
    spot: DurableSpot
    outgoing: Outgoing
    forwarding: Forwarding


class _Tasks(NamedTuple):
    """The next step of what one spot has for a partition."""

    partition: int
    spot: DurableSpot
    outgoing: Outgoing
    tasks: list[_Task]


class Deliveries:
    """For the keeper's thread."""

    def __init__(self, host: HostServices, round: Round) -> None:
        self._host = host
        self._context = host.context
        self._round = round
        self._due: dict[DurableSpot, None] = {}
        self._delayed: dict[DurableSpot, set[str]] = {}  # with the targets that are full
        self._to_retire: dict[Receipt, int] = {}
        self._valid_until = 0  # for this round's calls, on the store's clock

    @property
    def is_idle(self) -> bool:
        return not (self._due or self._delayed or self._to_retire)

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
        """A step for each target, as far as time allows. Yields the spots that have none left."""
        if not self._due:
            return
        # Before any spot's lease is checked, as the process may be frozen at any point.
        self._valid_until = self._context.link.lease.store_time() + _RECEIPT_US // 2
        letters, tasks = list[_Letters](), list[_Tasks]()
        for spot in list(self._due):
            if spot.life.phase is Phase.GONE or spot.outgoing is None:
                del self._due[spot]
            elif spot.admits() and not self._gather(spot, spot.outgoing, letters, tasks):
                del self._due[spot]
                if not spot.has_parcels:
                    yield spot
        round = self._round
        for some in round.in_time(tasks):
            round.attempt_in(
                some.partition, self._publish_all, some.spot, some.outgoing, some.tasks
            )
        letters.sort(key=lambda each: each.place)  # so that a spot with many holds up no other
        for step in round.by_partition(letters, lambda each: each.forwarding.id, _size_of):
            round.attempt(self._forward, step)

    def poll(self) -> None:
        """Try the full mailboxes again, and let go of old receipts."""
        full = next((target for some in self._delayed.values() for target in some), None)
        problem = full and f"spot {text.unescape(full)!r} is full, and holds up other spots' mail"
        self._context.problem("deliveries", problem)
        self._due |= dict.fromkeys(self._delayed)
        self._delayed = {}
        self.retire()

    def retire(self) -> None:
        round, partitions = self._round, dict[int, list[tuple[str, int]]]()
        for (partition, sender), last in self._to_retire.items():
            partitions.setdefault(partition, []).append((sender, last))
        steps = (
            (partition, step)
            for partition, its in partitions.items()
            for step in in_steps(its, lambda _: 0)
        )
        for partition, step in round.in_time(steps):
            if round.attempt_in(
                partition, round.store.relayed.retire, partition, step, _RECEIPT_US
            ):
                for sender, _ in step:
                    del self._to_retire[Receipt(partition, sender)]

    def _gather(
        self, spot: DurableSpot, outgoing: Outgoing, letters: list[_Letters], tasks: list[_Tasks]
    ) -> bool:
        """Returns whether the spot has any that can go now."""
        by_partition, by_target = dict[int, list[_Task]](), dict[str, list[tuple[int, str]]]()
        for number, parcel in outgoing.deliverable():
            if not isinstance(parcel, SentLetter):
                partition = self._round.store.partition(parcel.queue, parcel.key)
                if isinstance(parcel, NewSignal) and by_partition.keys() - {partition}:
                    break  # until the calls before it have gone, as it may be for one of those
                by_partition.setdefault(partition, []).append(_Task(number, parcel))
            elif parcel.target not in self._delayed.get(spot, ()):
                by_target.setdefault(parcel.target, []).append((number, parcel.content))
        for partition, its_tasks in by_partition.items():
            step = next(
                in_steps(its_tasks, lambda task: len(outgoing.parcels[task.number].content))
            )
            tasks.append(_Tasks(partition, spot, outgoing, step))
        for place, (target, its_letters) in enumerate(by_target.items()):
            step = next(in_steps(its_letters, lambda letter: len(letter[1])))
            forwarding = Forwarding(target, f"{outgoing.sender}>{target}", step)
            letters.append(_Letters(place, spot, outgoing, forwarding))
        return bool(by_partition or by_target)

    def _publish_all(self, spot: DurableSpot, outgoing: Outgoing, tasks: list[_Task]) -> None:
        try:
            self._publish(spot, outgoing, outgoing.sender, tasks)
        except (
            InvalidValue,
            MailboxFull,
        ) as error:  # such as a key that is too long for PostgreSQL
            if half := len(tasks) // 2:
                self._publish_all(spot, outgoing, tasks[:half])
                self._publish_all(spot, outgoing, tasks[half:])
                return
            ((number, entry),) = tasks
            parked = self._parked(spot.tenant, spot.id, json.dumps(entry))
            self._publish(spot, outgoing, outgoing.sender, [_Task(number, parked)])
            self._report(spot, entry, str(error))

    def _publish(
        self,
        spot: DurableSpot,
        outgoing: Outgoing,
        sender: str,
        tasks: list[_Task],
        *more: Receipt,
    ) -> None:
        store = self._round.store
        apply_calls(store, sender, tasks, self._valid_until)
        receipt = Receipt(store.partition(*tasks[0].call[:2]), sender)
        self._note_delivery(spot, outgoing, [task.number for task in tasks], [receipt, *more])

    def _forward(self, step: list[_Letters]) -> None:
        store, to_start, to_park = self._round.store, dict[str, NewSpot](), list[_Letters]()
        results = store.spots.forward([each.forwarding for each in step], self._valid_until)
        self._round.has_more = True  # to see what is left
        for each, (last, posted) in zip(step, results, strict=True):
            target, sender, letters = each.forwarding
            if taken := [number for number, _ in letters if number <= last]:
                receipt = Receipt(store.spots.partition(target), sender)
                self._note_delivery(each.spot, each.outgoing, taken, [receipt])
            elif posted is Posted.FULL:
                self._delayed.setdefault(each.spot, set()).add(target)
            elif first := (asked := Envelope.load(letters[0][1])).start:
                new = NewSpot(target, first.type, "", first.state, tenant=text.escape(asked.tenant))
                to_start.setdefault(target, new)
            else:
                to_park.append(each)
        if to_start:
            self._host.starts.create(store, list(to_start.values()))
        for each in self._round.in_time(to_park):
            self._park_first(each)

    def _park_first(self, letters: _Letters) -> None:
        _, spot, outgoing, (target, sender, ((number, body), *_)) = letters
        receipt = Receipt(self._round.store.spots.partition(target), sender)
        parked = _Task(
            number, self._parked(Envelope.load(body).tenant or spot.tenant, target, body)
        )
        self._publish(spot, outgoing, f"{sender}\tparked", [parked], receipt)
        message = self._context.link.messenger.message_of(Envelope.load(body))
        id = text.unescape(target)
        self._report(spot, SendToSpot(id, message), f"there is no spot {id!r}")
        spot.save_soon()  # or after a crash, a spot of that id that has come would get it

    def _note_delivery(
        self, spot: DurableSpot, outgoing: Outgoing, numbers: list[int], receipts: list[Receipt]
    ) -> None:
        outgoing.delivered(numbers, receipts)
        spot.note_change()
        self._round.has_more = True

    def _parked(self, tenant: str, key: str, content: str) -> NewTask:
        return parked_entry(self._context.scheduler.new_id(12), tenant, key, content)

    def _report(self, spot: DurableSpot, message: object, why: str) -> None:
        reason = f"{why}; what spot {spot.cell.id!r} sent is parked in queue {PARKED!r}"
        self._context.emit(DeadLetter(self._context.name, message, reason))


def _size_of(letters: _Letters) -> int:
    return sum(len(body) + ROW_BYTES for _, body in letters.forwarding.letters) - ROW_BYTES
