"""The durable spots that this node holds. The effects of `life.decide` are carried out here."""

from collections import Counter, deque
from collections.abc import Callable

from ....messages import RelocationError, SpotLost, SpotRelocated, TickwrightError
from ....stores.contract import text
from ...actor import Context
from ...client.connection.fences import Fence, Handler
from ..capture import resume_timers
from ..turns import SpotCell
from . import pauses
from . import signals as s
from .agenda import Agenda
from .broadcasts import Broadcasts
from .deliveries import Deliveries
from .letters import Letters
from .life import decide
from .outgoing import Progress
from .overdue import WaitingMail
from .replays import Replays
from .spot import DurableSpot, Waiter


class HeldSpots:
    """`report`, `note_change`, `save_soon`, `stall` and `note_misfit` are for any thread, and the
    rest for the keeper's.
    """

    def __init__(
        self,
        context: Context,
        agenda: Agenda,
        letters: Letters,
        replays: Replays,
        deliveries: Deliveries,
        broadcasts: Broadcasts,
    ) -> None:
        self.by_id: dict[str, DurableSpot] = {}
        self.to_write: dict[DurableSpot, None] = {}
        self.changed: deque[DurableSpot] = deque()
        self.misfits: dict[DurableSpot, str] = {}  # whose next letters need newer code, and why
        self.put_off: set[str] = set()  # the ids of those whose tenants are being erased
        self.figures = Counter(
            checkpoints=0, moved_out=0, moved_in=0, adopted=0, lost=0, put_to_sleep=0, woken=0
        )
        self.moves_begun = 0  # in or out
        self.is_resting = False  # the keeper, which then has no alarm for the next checkpoint
        self.on_begin: list[Callable[[DurableSpot], None]] = []
        self.on_move_end: list[Callable[[DurableSpot, BaseException | None], None]] = []
        self.broadcasts = broadcasts
        self.lease = context.link.lease
        self._stalled: deque[DurableSpot] = deque()  # with a turn that waits for the lease
        self._context = context
        self._now = context.clock.monotonic_ns
        self._agenda = agenda
        self._letters = letters
        self._replays = replays
        self._deliveries = deliveries
        self._to_save: deque[DurableSpot] = deque()

    def report(self, spot: DurableSpot, event: s.Event, stored: Waiter | None = None) -> None:
        self._agenda.later(self.apply, spot, event, stored)

    def note_change(self, spot: DurableSpot) -> None:
        self.changed.append(spot)
        if self.is_resting:
            self._agenda.wake()

    def save_soon(self, spot: DurableSpot) -> None:
        self._to_save.append(spot)
        self._agenda.wake()

    def begin_saves(self) -> None:
        for spot in dict.fromkeys(self._to_save.popleft() for _ in range(len(self._to_save))):
            spot.save_if_changed()

    def stall(self, spot: DurableSpot) -> None:
        self._stalled.append(spot)
        self._agenda.wake()

    def note_misfit(self, spot: DurableSpot, why: str) -> None:
        self._agenda.later(self.misfits.__setitem__, spot, why)

    def fence(self, fence: Fence) -> None:
        """Drop that tenant's spots. Their turns that run on can store nothing more."""
        tenant, context = text.unescape(fence.tenant), self._context

        def handler_of(cell: SpotCell) -> Handler:
            def is_caller() -> bool:
                caller = context.coroutines.calling_handler()
                return cell.is_in_plain_handler_here or caller is cell

            return Handler(lambda: cell in list(context.in_turn.values()), is_caller)

        for spot in [spot for spot in self.by_id.values() if spot.tenant == tenant]:
            self._deliveries.ended(spot)
            self.apply(spot, s.Fenced())
            self.put_off.add(spot.id)
            if spot.cell.turn is not None:
                context.link.fences.silence(handler_of(spot.cell))
        fence.done.answer()

    def retry_stalled(self) -> None:
        for _ in range(len(self._stalled)):
            spot = self._stalled.popleft()
            if spot.cell.ended or spot.admits():
                if spot.cell.timers_wait and not spot.cell.ended:
                    spot.waiting_mail = WaitingMail(spot.cell, spot.last_fetched)
                    self._agenda.look_at([spot.id])
                    self._agenda.wake()
                spot.cell.host.submit(spot.cell)
            else:
                self._stalled.append(spot)

    def apply(self, spot: DurableSpot, event: s.Event, stored: Waiter | None = None) -> None:
        """`stored` is called once the store has what this event brings, or never will."""
        if stored:
            spot.waiters += (stored,)
        life, effects = decide(spot.life, event)
        spot.cell.epoch = life.epoch  # first, as the new life may let a turn begin
        spot.life = life
        for effect in effects:
            self._carry_out(spot, effect)

    def _carry_out(self, spot: DurableSpot, effect: s.Effect) -> None:
        """Those of a drain come first, and bind nothing, as a pattern that binds is slow."""
        match effect:
            case s.Write():
                self.to_write[spot] = None
            case s.Confirm():
                if spot.waiters:
                    self._tell_waiters(spot, None)
            case s.Forget():
                self._forget(spot)
            case s.Capture():
                self.moves_begun += 1
                pauses.capture(spot, effect.move)
            case s.ReportMoved():
                self._report_moved(spot, effect.move)
            case s.Begin():
                self.figures["moved_in"] += effect.moved_in
                self.moves_begun += effect.moved_in
                self._begin(spot)
                if effect.moved_in and spot.waiting_mail:
                    self._agenda.look_at([spot.id])
            case s.ReadMail(record):
                self._replays.deliver(spot, self._letters.fetched(spot, record), more=record.more)
            case s.Look():
                self._agenda.look_at([spot.id])
            case s.Resume(number):
                pauses.resume(spot.cell, number)
            case s.ReportStayed(why):
                self._end_move(spot, RelocationError(f"spot {spot.cell.id!r} stays: {why}"))
            case s.ReportLost():
                self.figures["lost"] += 1
                self._context.emit(SpotLost(spot.cell.id, spot.cell.epoch))
                self._end_move(spot, RelocationError("another node has taken it over"))
            case s.Deliver(progress):
                self._deliveries.stored(spot, progress)
            case s.Recapture(move):
                pauses.recapture(spot, move)
            case s.ConfirmEnd():
                self._tell_end_waiter(spot, None)
            case s.ParkMail(letters):
                self._letters.park_those_of_spots(spot, letters)
            case s.TurnAwayMail(letters):
                self._deliveries.ended(spot)
                self._letters.undeliverable(spot, letters)
            case s.Refuse(error):
                self._refuse(spot, error)

    def _begin(self, spot: DurableSpot) -> None:
        first, spot.first_step = spot.first_step, None
        assert first is not None
        resume_timers(spot.cell, spot.first_timers, spot.first_rests)
        spot.first_timers, spot.first_rests = (), None
        if spot.outgoing and spot.has_parcels:
            self._deliveries.stored(spot, Progress(spot.outgoing.last, 0))
        spot.cell.finished = self._now()
        for hear in self.on_begin:
            hear(spot)
        spot.cell.begin(first)

    def _report_moved(self, spot: DurableSpot, move: s.Move) -> None:
        if move.target and move.paused_at is not None:
            self.figures["moved_out"] += 1
            seconds = (self._now() - move.paused_at) / 1e9
            self._context.emit(SpotRelocated(spot.cell.id, move.target.name, seconds))
        self._end_move(spot, None)

    def _refuse(self, spot: DurableSpot, error: TickwrightError) -> None:
        spot.cell.discard(spot.cell.gone())
        if spot.first_step and spot.first_step.reply:
            spot.first_step.reply.fail(error)
        else:
            self._context.dead_letter(f"StartSpot({spot.cell.id!r})", None, error)

    def _forget(self, spot: DurableSpot) -> None:
        if self.by_id.get(spot.id) is spot:
            del self.by_id[spot.id]
            self.to_write.pop(spot, None)
            self._replays.forget(spot)
            self._context.problem(f"spot {spot.id}", None)
            if mail := spot.cell.dispose():
                self._letters.forward(spot, mail)
            self._agenda.wake()
            self.broadcasts.take_held(spot)
        if spot.waiters or spot.end_waiter:
            self._tell_waiters(spot, spot.void())
            self._tell_end_waiter(spot, spot.void())

    def _end_move(self, spot: DurableSpot, error: BaseException | None) -> None:
        for hear in self.on_move_end:
            hear(spot, error)

    @staticmethod
    def _tell_waiters(spot: DurableSpot, error: BaseException | None) -> None:
        waiters, spot.waiters = spot.waiters, ()
        for waiter in waiters:
            waiter(error)

    @staticmethod
    def _tell_end_waiter(spot: DurableSpot, error: BaseException | None) -> None:
        waiter, spot.end_waiter = spot.end_waiter, None
        if waiter:
            waiter(error)
