"""Mail that comes through the store, and the answers to it.

A letter stays in the store until a checkpoint has seen it. So a move needs no forwarding, and after
a crash the new owner handles again exactly those whose effects were lost.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....messages import (
    Deadlock,
    HandlerExited,
    InvalidValue,
    MailboxFull,
    SpotMoved,
    SpotNotFound,
    StoreUnavailable,
    TickwrightError,
)
from ....stores.cluster import LETTERS_A_LOOK, Posted, SpotRecord
from ....stores.contract import NewEntry
from ....stores.steps import in_steps
from ...actor import Context
from ...client.batches import body_of
from ...client.messenger import Envelope, Kind, Start
from ...client.nodes import peers
from ...client.parked_spots import still_queued, why_no_answer
from ...runtime.waits import Reply
from ..steps import Mail, Step, StepKind
from .agenda import Agenda
from .rounds import Round
from .spot import DurableSpot, Void

PARKED = "tickwright.parked-mail"  # the backlog queue for letters that can't be handled
_DEADLY = "this message is set aside, as its spot's process died each time that it was handled"


class Letter(NamedTuple):
    number: int
    body: str


def parked_entry(id: str, spot: str, content: str) -> NewEntry:
    return NewEntry(PARKED, f"\t{spot}", 0, body_of(id, "letter", None, json.dumps(content)), None)


def until_successor(spot: DurableSpot, unread: Sequence[str]) -> tuple[Sequence[str], Start | None]:
    """A letter sent with `start=` that came as its spot was stopping starts the next."""
    for index, body in enumerate(() if spot.start_error else unread):
        if start := Envelope.load(body).start:
            return unread[:index], start
    return unread, None


class Letters:
    def __init__(self, context: Context, round: Round, agenda: Agenda) -> None:
        self._messenger = context.link.messenger
        self._new_id = context.services.scheduler.new_id
        self._round = round
        self._agenda = agenda
        self._answers: dict[str, list[str]] = {}  # by box
        self._to_park: list[NewEntry] = []

    def fetched(self, spot: DurableSpot, record: SpotRecord) -> list[Letter] | None:
        """The record's letters, or None if the spot has enough to be going on with."""
        spot.more_to_fetch = True  # before the test, as the spot is working meanwhile
        if spot.last_fetched - spot.last_handled >= LETTERS_A_LOOK:
            return None
        spot.more_to_fetch = record.more
        letters = [*map(Letter._make, enumerate(record.letters, spot.last_fetched + 1))]
        spot.last_fetched += len(letters)
        return letters

    def hand_over(self, spot: DurableSpot, letter: Letter, *, deadly: bool = False) -> None:
        """Make a turn of the letter. One that is `deadly` or can't be decoded is parked in it."""
        number, body = letter
        cell, asked, ran = spot.cell, Envelope.load(body), False
        outcome = Reply() if asked.box else None

        def run() -> Any:
            nonlocal ran
            if deadly:
                return self._park(spot, asked, body, HandlerExited(_DEADLY))
            if asked.kind is Kind.STOP:
                return cell.stop_next(outcome)
            if asked.kind is Kind.PING:
                ran = True
                return None
            try:
                if asked.kind is not Kind.MESSAGE:
                    raise InvalidValue("it is damaged, or of a newer kind")
                message = self._messenger.unpack(asked.content)
            except InvalidValue as error:
                return self._park(spot, asked, body, error)
            ran = True
            return cell.call(cell.spot.on_message, message, headers=asked.headers)

        def then(error: BaseException | None) -> BaseException | None:
            spot.last_handled = number
            if spot.more_to_fetch and spot.last_fetched - number < LETTERS_A_LOOK // 2:
                spot.more_to_fetch = False
                self._agenda.later(self._agenda.look_at, [spot.id])
            return error

        def answer() -> None:
            assert outcome is not None
            # If the spot has left, its next owner handles the letter and answers.
            stopped = asked.kind is Kind.STOP and spot.stopped
            if (ran or stopped) and not isinstance(outcome.error, Void):
                self._answer(asked, outcome, by_handler=True)

        if outcome:
            outcome.watch(answer)
        if asker := self._messenger.asker(asked):
            try:
                cell.check_asker(asker)
            except Deadlock as error:
                asker.fail(error)
        reply = None if asked.kind is Kind.STOP else outcome
        cell.enqueue(Step(StepKind.ON_MESSAGE, run, reply, then))

    def undeliverable(self, spot: DurableSpot, bodies: Sequence[str]) -> None:
        """The letters that a spot had left when it stopped."""
        cell = spot.cell
        for asked in map(Envelope.load, bodies):
            if asked.kind is Kind.MESSAGE:
                parked = f"; it is parked in queue {PARKED!r}" * asked.is_from_spot
                gone = SpotNotFound(f"{cell.gone()}{parked}")
                cell.dead_letter(self._messenger.message_of(asked), None, gone)
            if asked.box:
                error = spot.start_error or cell.gone()
                self._answer(asked, error, by_handler=spot.start_error is not None)

    def park_those_of_spots(self, spot: DurableSpot, bodies: Sequence[str]) -> None:
        sent = (body for body in bodies if Envelope.load(body).is_from_spot)
        self._to_park += (parked_entry(self._new_id(12), spot.id, body) for body in sent)

    def refuse_start(self, bodies: Sequence[str], error: TickwrightError) -> None:
        """Tell whoever waits for a spot's start that it has been parked."""
        for asked in map(Envelope.load, bodies):
            if asked.kind is Kind.PING:
                self._answer(asked, error, by_handler=False)

    def refuse_asks(self, record: SpotRecord) -> None:
        """Of a spot that this node has parked, unless another node has yet to try it."""
        store = self._round.store
        error = why_no_answer(record, peers(store))
        part, read = record if error else None, record.cursor
        while error and part:
            for asked in map(Envelope.load, part.letters):
                if asked.kind is Kind.MESSAGE and asked.box:
                    self._answer(asked, still_queued(error), by_handler=False)
            read += len(part.letters)
            part = store.spots.look([(record.id, read)])[0] if part.more else None

    def forward(self, spot: DurableSpot, held: Sequence[Mail]) -> None:
        """Send on what this process had for a spot that has left."""
        cell = spot.cell
        for message, reply in held:
            try:
                body = self._messenger.envelope(
                    Kind.MESSAGE, self._messenger.pack(message), reply
                ).dump()
                posted = self._round.store.spots.post(spot.id, body)
                if posted is not Posted.STORED:
                    kind = SpotNotFound if posted is Posted.NO_SPOT else MailboxFull
                    raise kind("it has stopped, or has too much mail")
            except TickwrightError as error:
                moved = SpotMoved(f"spot {cell.id!r} has moved, and this can't follow it: {error}")
                cell.dead_letter(
                    message, reply, error if isinstance(error, StoreUnavailable) else moved
                )

    @property
    def unsent(self) -> bool:
        return bool(self._answers)

    def send(self) -> None:
        """An answer that arrives twice does no harm, so those in doubt are sent again."""
        for box, bodies in list(self._answers.items()):
            if self._round.succeeds(self._round.store.nodes.send, box, bodies):
                del self._answers[box]

    def store_parked(self) -> bool:
        """Returns whether all are stored. Until then, no checkpoint may let go of them."""
        for step in in_steps(self._to_park[:], lambda entry: len(entry.body)):
            if not self._round.succeeds(self._round.store.backlog.publish, step):
                return False
            del self._to_park[: len(step)]
        return True

    def _answer(self, asked: Envelope, outcome: Reply | BaseException, *, by_handler: bool) -> None:
        if not isinstance(outcome, Reply):
            error, outcome = outcome, Reply()
            outcome.fail(error)
        if body := self._messenger.answer(asked, outcome, by_handler=by_handler):
            self._agenda.later(lambda: self._answers.setdefault(asked.box, []).append(body))

    def _park(self, spot: DurableSpot, asked: Envelope, body: str, error: TickwrightError) -> None:
        self._agenda.later(self._to_park.append, parked_entry(self._new_id(12), spot.id, body))
        message = body if isinstance(error, InvalidValue) else self._messenger.message_of(asked)
        told = type(error)(f"{error}; it is parked in queue {PARKED!r}")
        spot.cell.dead_letter(message, None, told)
        if asked.box:
            self._answer(asked, told, by_handler=False)
