"""Mail that comes through the store, and the answers to it.

A letter stays in the store until a checkpoint has seen it. So a move needs no forwarding, and after
a crash the new owner handles again exactly those whose effects were lost.
"""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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
from ....stores.cluster import LETTERS_A_LOOK, NewSpot, Posted, SpotRecord
from ....stores.contract import NewEntry
from ...access.batches import body_of
from ...access.nodes import peers
from ...access.post import Envelope
from ...runtime.waits import Reply
from ..turns import Mail, Step
from .parking import still_queued, why_hopeless
from .tenure import Tenure, Void

if TYPE_CHECKING:
    from .keeper import Keeper

PARKED = "tickwright.parked-mail"  # the backlog queue for letters that can't be handled
_DEADLY = "this message is set aside, as its spot's process died each time that it was handled"


class Letters:
    def __init__(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        self._post = keeper.context.link.post
        self._answers: dict[str, list[str]] = {}  # by box

    def deliver(self, tenure: Tenure, record: SpotRecord) -> None:
        tenure.unread = record.more
        letters = list(enumerate(record.letters, tenure.read + 1))
        tenure.read += len(letters)
        if tenure.replay:
            self._keeper.replays.take(tenure, letters, more=record.more)
        else:
            for number, body in letters:
                self.hand_over(tenure, number, body)

    def hand_over(self, tenure: Tenure, number: int, body: str, *, deadly: bool = False) -> None:
        """Make a turn of the letter. One that is `deadly` or can't be decoded is parked in it."""
        cell, asked, ran = tenure.cell, Envelope.load(body), False
        outcome = Reply() if asked.box else None

        def run() -> Any:
            nonlocal ran
            if deadly:
                return self._park(tenure, asked, body, HandlerExited(_DEADLY))
            if asked.kind == "stop":
                return cell.stop_next(outcome)
            if asked.kind == "ping":
                ran = True
                return None
            try:
                if asked.kind != "message":
                    raise InvalidValue("it is damaged, or of a newer kind")
                message = self._post.unpack(asked.content)
            except InvalidValue as error:
                return self._park(tenure, asked, body, error)
            ran = True
            return cell.spot.on_message(message)

        def then(error: BaseException | None) -> BaseException | None:
            tenure.cursor = number
            if tenure.unread and tenure.read - number < LETTERS_A_LOOK // 2:
                tenure.unread = False
                self._keeper.later(self._keeper.wanted.add, tenure.id)
            return error

        def answer() -> None:
            assert outcome is not None
            # If the spot has left, its next owner handles the letter and answers.
            stopped = asked.kind == "stop" and tenure.ended
            if (ran or stopped) and not isinstance(outcome.error, Void):
                self._answer(asked, outcome, by_handler=True)

        if outcome:
            outcome.watch(answer)
        if asker := self._post.asker(asked):
            try:
                cell.check_asker(asker)
            except Deadlock as error:
                asker.fail(error)
        cell.enqueue(Step("on_message", run, None if asked.kind == "stop" else outcome, then))

    def undeliverable(self, tenure: Tenure, bodies: Sequence[str]) -> None:
        """The letters that a spot had left when it stopped."""
        cell = tenure.cell
        for index, body in enumerate(bodies):
            asked = Envelope.load(body)
            if (
                asked.start
                and not tenure.start_error
                and self._start(tenure, asked, bodies[index:])
            ):
                return
            if asked.kind == "message":
                cell.dead_letter(self._post.message_of(asked), None, cell.gone())
            if asked.box:
                error = tenure.start_error or cell.gone()
                self._answer(asked, error, by_handler=tenure.start_error is not None)

    def refuse_start(self, bodies: Sequence[str], error: TickwrightError) -> None:
        """Tell whoever waits for a spot's start that it has been parked."""
        for asked in map(Envelope.load, bodies):
            if asked.kind == "ping":
                self._answer(asked, error, by_handler=False)

    def refuse_asks(self, record: SpotRecord) -> None:
        """Of a spot that this node has parked, unless another node has yet to try it."""
        store = self._keeper.store
        error = why_hopeless(record, peers(store))
        part, read = record if error else None, record.cursor
        while error and part:
            for asked in map(Envelope.load, part.letters):
                if asked.kind == "message" and asked.box:
                    self._answer(asked, still_queued(error), by_handler=False)
            read += len(part.letters)
            part = store.spots.look([(record.id, read)])[0] if part.more else None

    def _start(self, tenure: Tenure, asked: Envelope, bodies: Sequence[str]) -> bool:
        """A letter sent with `start=` came as its spot was stopping, and so starts the next."""
        keeper, (kind, state) = self._keeper, asked.start or ("", "")
        spots, new = keeper.store.spots, NewSpot(tenure.id, kind, keeper.boot, state, bodies)
        return bool(
            keeper.attempt(
                lambda: (
                    spots.create([new])[0]
                    or all(spots.post(new.id, body) is Posted.STORED for body in bodies)
                )
            )
        )

    def forward(self, tenure: Tenure, held: Sequence[Mail]) -> None:
        """Send on what this process had for a spot that has left."""
        keeper, cell = self._keeper, tenure.cell
        for message, reply in held:
            try:
                body = self._post.envelope("message", self._post.pack(message), reply).dump()
                posted = keeper.store.spots.post(tenure.id, body)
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
        nodes = self._keeper.store.nodes
        for box, bodies in list(self._answers.items()):
            if self._keeper.attempt(lambda box=box, bodies=bodies: nodes.send(box, bodies) or True):
                del self._answers[box]

    def _answer(self, asked: Envelope, outcome: Reply | BaseException, *, by_handler: bool) -> None:
        if not isinstance(outcome, Reply):
            error, outcome = outcome, Reply()
            outcome.fail(error)
        if body := self._post.answer(asked, outcome, by_handler=by_handler):
            self._keeper.later(lambda: self._answers.setdefault(asked.box, []).append(body))

    def _park(self, tenure: Tenure, asked: Envelope, body: str, error: TickwrightError) -> None:
        """The keeper stores it ahead of the checkpoint that would let go of the letter."""
        entry = body_of(os.urandom(12).hex(), "letter", None, json.dumps(body))
        parked = NewEntry(PARKED, f"\t{tenure.id}", 0, entry, None)
        self._keeper.later(lambda: self._keeper.parking.append(parked))
        message = body if isinstance(error, InvalidValue) else self._post.message_of(asked)
        told = type(error)(f"{error}; it is parked in queue {PARKED!r}")
        tenure.cell.dead_letter(message, None, told)
        if asked.box:
            self._answer(asked, told, by_handler=False)
