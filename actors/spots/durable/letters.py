"""Mail that comes through the store, and the answers to it.

A letter stays in the store until a checkpoint has seen it. So a move needs no forwarding, and after
a crash the new owner handles again exactly those whose effects were not stored.
"""

import hashlib
import json
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....messages import (
    Deadlock,
    HandlerExited,
    InvalidValue,
    SpotMoved,
    SpotNotFound,
    StoreUnavailable,
    TickwrightError,
)
from ....stores.contract import text
from ....stores.contract.backlog import NewTask
from ....stores.contract.spots import LETTERS_A_LOOK, Posted, Posting, SpotRecord
from ....stores.contract.steps import CLAIM_BYTES, ROWS_A_STEP, in_steps
from ...actor import Context
from ...client.connection.messenger import MESSAGE_ID, Envelope, Kind, split_time
from ...client.nodes.nodes import peers
from ...client.spots.parked import still_queued, why_no_answer
from ...client.values.stored_tasks import task_content
from ...runtime.mail.remote_calls import Unfit
from ...runtime.waiting.waits import Reply
from ..steps import Mail, Step, StepKind
from .agenda import Agenda
from .handlers import handler_for
from .rounds import Round
from .signals import Successor
from .spot import DurableSpot, Void

PARKED = "tickwright.parked-mail"  # the backlog queue for letters that can't be handled
_DEADLY = "this message is set aside, as its spot's process died each time that it was handled"


class Letter(NamedTuple):
    number: int
    body: str
    answer: str | None = None  # that the store had for its message's id


def parked_entry(id: str, tenant: str, spot: str, content: str) -> NewTask:
    key, payload = f"{text.escape(tenant)}\t{spot}", json.dumps(split_time(content)[1])
    return NewTask(PARKED, key, 0, id, task_content("letter", None, payload))


def until_successor(
    spot: DurableSpot, unread: Sequence[str]
) -> tuple[Sequence[str], Successor | None]:
    """A letter sent with `start=` that came as its spot was stopping starts the next."""
    for index, body in enumerate(() if spot.start_error else unread):
        if start := (asked := Envelope.load(body)).start:
            return unread[:index], Successor(*start, text.escape(asked.tenant))
    return unread, None


def release_timers_if_due(spot: DurableSpot) -> None:
    if spot.waiting_mail and spot.waiting_mail.is_queued:
        spot.waiting_mail.release_timers()
        spot.waiting_mail = None


def _fullness(spot: DurableSpot) -> float:
    """Of its letters in memory. From 1 on, no more are fetched."""
    count, size = spot.last_fetched - spot.last_handled, spot.bytes_fetched - spot.bytes_handled
    return max(count / LETTERS_A_LOOK, size / CLAIM_BYTES)


class Letters:
    def __init__(self, context: Context, round: Round, agenda: Agenda) -> None:
        self._messenger = context.link.messenger
        self._round = round
        self._agenda = agenda
        self._new_answers: deque[tuple[str, str]] = deque()  # from any thread, with their boxes
        self._answers: dict[str, list[str]] = {}  # by box
        self._to_park: list[NewTask] = []
        self._recalled: dict[tuple[str, str], str] = {}  # answers, by a spot and a letter's body

    def recall_answers(self, records: Sequence[SpotRecord | None]) -> None:
        """Those of one partition, right before their letters are `fetched`."""
        letters = [
            (it.id, body) for it in records if it for body in it.letters if MESSAGE_ID in body
        ]
        wanted = [(id, Envelope.load(body).message_id) for id, body in letters]
        found: list[str | None] = []
        while len(found) < len(wanted):
            found += self._round.store.spot_data.answers(wanted[len(found) :][:ROWS_A_STEP])
        self._recalled = {it: answer for it, answer in zip(letters, found, strict=True) if answer}

    def fetched(self, spot: DurableSpot, record: SpotRecord) -> list[Letter] | None:
        """The record's letters, or None if the spot has enough to be going on with."""
        spot.more_to_fetch = True  # before the test, as the spot is working meanwhile
        if _fullness(spot) >= 1:
            return None
        spot.more_to_fetch = record.more
        if spot.answers:
            spot.answers.let_go(spot.last_handled)
        numbered, recalled = enumerate(record.letters, spot.last_fetched + 1), self._recalled
        letters = [
            Letter(n, it, recalled.get((spot.id, it)) if recalled else None) for n, it in numbered
        ]
        spot.last_fetched += len(letters)
        if letters:
            spot.last_letter_digest = hash(letters[-1].body)
        spot.bytes_fetched += sum(map(len, record.letters))
        return letters

    def hand_over(self, spot: DurableSpot, letter: Letter, *, deadly: bool = False) -> None:
        """Make a turn of the letter. One that is `deadly` or can't be decoded is parked in it."""
        number, body, stored_answer = letter
        cell, asked, ran, waits = spot.cell, Envelope.load(body), False, False
        outcome = Reply() if asked.box else None
        raised: BaseException | None = None
        message: object = None

        def run() -> Any:
            nonlocal ran, waits, message
            if deadly:
                return self._park(spot, letter, HandlerExited(_DEADLY))
            if asked.kind is Kind.STOP:
                return cell.stop_next(outcome)
            if asked.kind is Kind.PING:
                ran = True
                return None
            if digest := asked.message_id:
                cell.must_save |= outcome is not None
                if first := stored_answer or (spot.answers and spot.answers.by_digest.get(digest)):
                    ran = True
                    return outcome and Envelope.load(first)
            try:
                message, handler = handler_for(spot, asked)
            except Unfit as error:
                waits = True
                cell.put_back(step)
                return spot.holder.note_misfit(spot, str(error))
            except InvalidValue as error:
                return self._park(spot, letter, error)
            ran, spot.answering = True, (digest, message) if digest else None
            return handler and cell.call(handler, headers=asked.headers)

        def then(error: BaseException | None) -> BaseException | None:
            nonlocal raised
            if waits:
                return error
            spot.last_handled, raised = number, error
            spot.bytes_handled += len(body)
            if spot.more_to_fetch and _fullness(spot) < 0.5:
                spot.more_to_fetch = False
                self._agenda.later(self._agenda.look_at, [spot.id])
            return error

        def answer() -> None:
            assert outcome is not None
            # If the spot has left, its next owner handles the letter and answers.
            stopped = asked.kind is Kind.STOP and spot.stopped
            if (ran or stopped) and not isinstance(outcome.error, Void):
                by_handler = stopped or outcome.error is raised
                self._answer(asked, outcome, by_handler=by_handler, message=message)

        if outcome:
            outcome.watch(answer)
        if asker := self._messenger.asker(asked):
            try:
                cell.check_asker(asker)
            except Deadlock as error:
                asker.fail(error)
        reply = None if asked.kind is Kind.STOP else outcome
        if spot.waiting_mail:
            spot.waiting_mail.queue_ticks_before(number, asked.sent_at)
        cell.enqueue(step := Step(StepKind.ON_MESSAGE, run, reply, then))
        release_timers_if_due(spot)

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
        """They are the last of the letters that it has left unread."""
        first = spot.last_handled + len(spot.life.unread) - len(bodies) + 1
        for number, body in enumerate(bodies, first):
            if Envelope.load(body).is_from_spot:
                self._to_park.append(self._parked(spot, Letter(number, body)))

    def refuse_start(self, bodies: Sequence[str], error: TickwrightError) -> None:
        """Tell whoever waits for a spot's start that it has been parked."""
        for asked in map(Envelope.load, bodies):
            if asked.kind is Kind.PING:
                self._answer(asked, error, by_handler=False)

    def refuse_asks(self, record: SpotRecord) -> None:
        """Of a spot that this node has parked, unless another node has yet to try it."""
        if error := why_no_answer(record, peers(self._round.store)):
            self._refuse_from(record, record.cursor, still_queued(error))

    def forward(self, spot: DurableSpot, held: Sequence[Mail]) -> None:
        """Send on what this process had for a spot that has left."""
        cell, now = spot.cell, spot.cell.host.clock.time_ns() // 1000

        def give_up(mail: Mail, error: TickwrightError) -> None:
            moved = SpotMoved(f"spot {cell.id!r} has moved, and this can't follow it: {error}")
            cell.dead_letter(*mail, error if isinstance(error, StoreUnavailable) else moved)

        letters: list[tuple[Mail, Posting]] = []
        for mail in held:
            message, reply = mail
            try:
                packed = self._messenger.pack(message)
                asked = self._messenger.envelope(Kind.MESSAGE, packed, reply, message)
                letters.append((mail, Posting(spot.id, asked._replace(sent_at=now).dump())))
            except TickwrightError as error:
                give_up(mail, error)
        for step in in_steps(letters, lambda letter: len(letter[1].letter)):
            try:
                results = self._round.store.spots.post([posting for _, posting in step])
            except TickwrightError as error:
                for mail, _ in step:
                    give_up(mail, error)
                continue
            for (mail, _), posted in zip(step, results, strict=True):
                if posted is not Posted.STORED:
                    give_up(mail, SpotMoved("it has stopped, or has too much mail"))

    @property
    def unsent(self) -> bool:
        return bool(self._answers or self._new_answers)

    def send(self) -> None:
        """An answer that arrives twice does no harm, so those in doubt are sent again."""
        round, answers = self._round, self._answers
        for _ in range(len(self._new_answers)):
            box, body = self._new_answers.popleft()
            answers.setdefault(box, []).append(body)
        for box in round.in_time(list(answers)):
            step = next(in_steps(answers[box], len))
            is_sent = round.succeeds(round.store.nodes.send, box, step)
            if rest := answers.pop(box)[len(step) * is_sent :]:
                answers[box] = rest  # behind the others
                round.has_more |= is_sent

    def store_parked(self) -> bool:
        """Returns whether all are stored. Until then, no checkpoint may let go of them."""
        round = self._round
        for step in round.in_time(in_steps(self._to_park[:], lambda entry: len(entry.content))):
            if not round.succeeds(round.store.backlog.publish, step):
                break
            del self._to_park[: len(step)]
        return not self._to_park

    def _refuse_from(self, part: SpotRecord, read: int, error: TickwrightError) -> None:
        """`part` has the letters after the one numbered `read`. The rest come in later rounds."""
        for asked in map(Envelope.load, part.letters):
            if asked.kind is Kind.MESSAGE and asked.box:
                self._answer(asked, error, by_handler=False)
        read += len(part.letters)

        def go_on() -> None:
            found = self._round.attempt(self._round.store.spots.look, [(part.id, read)])
            if found and found[0]:
                self._refuse_from(found[0], read, error)

        if part.more:
            self._agenda.later(go_on)

    def _parked(self, spot: DurableSpot, letter: Letter) -> NewTask:
        """With the same id each time, as the letter is read again after a crash."""
        tenant = Envelope.load(letter.body).tenant or spot.tenant
        id = hashlib.sha256(text.to_bytes(f"{letter.number} {letter.body}")).hexdigest()[:24]
        return parked_entry(id, tenant, spot.id, letter.body)._replace(may_repeat=True)

    def _answer(
        self,
        asked: Envelope,
        outcome: Reply | BaseException,
        *,
        by_handler: bool,
        message: object = None,
    ) -> None:
        if not isinstance(outcome, Reply):
            error, outcome = outcome, Reply()
            outcome.fail(error)
        if body := self._messenger.answer(asked, outcome, by_handler=by_handler, message=message):
            self._new_answers.append((asked.box, body))
            self._agenda.wake()

    def _park(self, spot: DurableSpot, letter: Letter, error: TickwrightError) -> None:
        self._agenda.later(self._to_park.append, self._parked(spot, letter))
        asked, body = Envelope.load(letter.body), letter.body
        is_decodable = not isinstance(error, InvalidValue)
        message = self._messenger.message_of(asked) if is_decodable else split_time(body)[1]
        told = type(error)(f"{error}; it is parked in queue {PARKED!r}")
        spot.cell.dead_letter(message, None, told)
        if asked.box:
            self._answer(asked, told, by_handler=False)
