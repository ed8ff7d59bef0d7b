"""A durable spot's life on one node, as a state machine. It has no thread, I/O or clock.

`decide` takes a `Life` and an event, and gives the next `Life` and effects. `held.HeldSpots`
carries those out. docs/architecture.md has the drawing.

The store decides who owns a spot. Whenever a write is refused, the node looks at the record and
obeys it. In a move, the target's acceptance and the source's withdrawal compete, and the spot stays
paused until the source knows which has won.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ....stores.contract import text
from ....stores.contract.spots import Change, SpotRecord, Verb
from . import signals as s
from .signals import Checkpoint, Effect, Event, Move


class Phase(Enum):
    ARRIVING = auto()  # in memory, and not yet ours in the store
    ACCEPTING = auto()  # another node has offered it, and our acceptance is being written
    RUNNING = auto()
    PAUSING = auto()  # a move has begun, and waits for the running turn to end
    OFFERING = auto()  # paused, and its state and the offer are being written
    OFFERED = auto()  # paused until the target accepts or declines
    WITHDRAWING = auto()  # paused until the store confirms that there is no offer
    RELEASING = auto()  # paused, and being given up to nobody, as this node is stopping
    FALLING_ASLEEP = auto()  # paused, and being left to the store until it is due
    ENDING = auto()  # it has stopped, and that is being stored, and what it sent delivered
    DELETING = auto()  # it has stopped, and its record is being deleted
    GONE = auto()


class Life(NamedTuple):
    phase: Phase = Phase.ARRIVING
    epoch: int = 0
    boot: str = ""  # under which it is known to be ours, if any. It needs that lease to run.
    must_write: bool = False
    unsaved: Checkpoint | None = None
    move: Move | None = None
    offer: int = 0  # the write that offered it to us
    unread: tuple[str, ...] = ()  # the letters that it has left, once it has stopped
    successor: s.Successor | None = None  # which takes over its record and its other letters
    former_boot: str = ""  # while a refused write has put `boot` in doubt


Decision = tuple[Life, Sequence[Effect]]
_WRITE = (s.Write(),)
_UNCHANGED = Checkpoint(None, 0)


def decide(life: Life, event: Event) -> Decision:
    if life.phase is Phase.GONE:
        return life, [s.Forget()]  # again, for a turn that was running and now waits for the store
    match event:
        case s.Written():
            sent = life.unsaved and life.unsaved.sent
            life, effects = _written(life, event)
            return life, [s.Deliver(sent), *effects] if sent else effects
        case s.Looked():
            return _looked(life, event)
        case s.MoveAsked():
            assert life.phase is Phase.RUNNING
            return life._replace(phase=Phase.PAUSING, move=event.move), [s.Capture(event.move)]
        case s.Captured():
            return _captured(life, event)
        case s.OfferFound():
            return Life(Phase.ACCEPTING, event.epoch, must_write=True, offer=event.write), _WRITE
        case s.Saved() if life.phase is Phase.FALLING_ASLEEP:
            return life, _WRITE  # no turn has run since its capture, and only that has its alarm
        case s.Saved():
            return life._replace(must_write=True, unsaved=_latest(life, event.checkpoint)), _WRITE
        case s.Awaited():
            return life, [] if life.must_write else [s.Confirm()]
        case s.WriteRefused():
            return life._replace(boot="", former_boot=life.boot or life.former_boot), [s.Look()]
        case s.Granted(epoch, boot):
            return Life(Phase.RUNNING, epoch, boot), [s.Begin(moved_in=False)]
        case s.Denied(error):
            return Life(Phase.GONE), [s.Refuse(error)]
        case s.Stopped(checkpoint):
            stayed = [s.ReportStayed("it has stopped")] if life.move else []
            unsaved = _latest(life, checkpoint)
            life = life._replace(phase=Phase.ENDING, must_write=True, unsaved=unsaved, move=None)
            return life, [*stayed, s.Write()]
        case s.Delivered():
            return _delivered(life)
        case s.CaptureFailed(number, why):
            is_current = life.move is not None and life.move.number == number
            return _give_up_move(life, why) if is_current else (life, [s.Resume(number)])
        case s.MoveTimedOut():
            return _move_timed_out(life)
        case s.MoveCancelled(why):
            return _give_up_move(life, why)
        case s.Fenced():
            stayed = [s.ReportStayed("its tenant is being erased")] if life.move else []
            return Life(Phase.GONE, life.epoch), [*stayed, s.Forget()]


def may_write(life: Life, boot: str) -> bool:
    """After a refusal, or under a new boot, it waits for a look at the record."""
    return life.boot == boot or life.phase is Phase.ACCEPTING


def next_change(
    life: Life, id: str, boot: str, write: int, cursor: int, note: str, now: int
) -> Change:
    """The one write that brings the store up to date. `cursor` is the last letter handled."""
    state, seen, type, _, wake_at, _ = life.unsaved or _UNCHANGED
    verb, to, wake_in = Verb.SAVE, "", None
    match life.phase:
        case Phase.ACCEPTING:
            return Change(id, life.epoch, life.offer, Verb.ACCEPT, to=boot)
        case Phase.DELETING if life.successor:
            (type, state, tenant), seen = life.successor, cursor + len(life.unread)
            change = Change(id, life.epoch, write, Verb.GIVE, boot, state, seen, type=type)
            return change._replace(logs=(), anew_for=tenant)
        case Phase.DELETING:
            return Change(id, life.epoch, write, Verb.DELETE, cursor=cursor + len(life.unread))
        case Phase.RELEASING:
            verb, (to, note) = Verb.GIVE, life.move.parking if life.move else ("", "")
        case Phase.FALLING_ASLEEP:
            verb, note = Verb.SLEEP, ""
            wake_in = None if wake_at is None else max(wake_at - now, 0) // 1000
        case Phase.OFFERING | Phase.OFFERED if life.move and life.move.target:
            to, note = life.move.target.boot, ""
        case _:
            pass
    return Change(id, life.epoch, write, verb, to, state, seen, note, type, wake_in)


def _latest(life: Life, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """One with no state of its own must not displace a state that is yet to be written."""
    if checkpoint and checkpoint.state is None and (unsaved := life.unsaved):
        cursor = max(checkpoint.cursor, unsaved.cursor)
        return unsaved._replace(cursor=cursor, sent=checkpoint.sent or unsaved.sent)
    return checkpoint or life.unsaved


def _written(life: Life, event: s.Written) -> Decision:
    move = life.move
    if life.phase is Phase.ACCEPTING:
        return Life(Phase.RUNNING, life.epoch + 1, event.boot), [s.Begin(moved_in=True)]
    if life.phase is Phase.OFFERING and move:
        offered = move._replace(offered_at=event.at)
        life = life._replace(phase=Phase.OFFERED, must_write=False, unsaved=None, move=offered)
        return life, [s.Confirm()]
    life = life._replace(must_write=False, unsaved=None)
    match life.phase:
        case Phase.WITHDRAWING if move:
            running = life._replace(phase=Phase.RUNNING, move=None)
            return running, [s.Confirm(), s.Resume(move.number), s.ReportStayed(move.failure)]
        case Phase.RELEASING | Phase.FALLING_ASLEEP if move:
            return Life(Phase.GONE, life.epoch), [s.Confirm(), s.ReportMoved(move), s.Forget()]
        case Phase.DELETING if event.unread or event.successor:
            unread = (*life.unread, *event.unread)
            life = life._replace(must_write=True, unread=unread, successor=event.successor)
            return life, [s.ParkMail(event.unread), s.Write()]
        case Phase.DELETING:
            effects = [s.TurnAwayMail(life.unread), s.Confirm(), s.ConfirmEnd(), s.Forget()]
            return Life(Phase.GONE, life.epoch), [*effects, s.Look()] if life.successor else effects
        case _:
            return life, [s.Confirm()]


def _delivered(life: Life) -> Decision:
    if life.phase is Phase.ENDING and life.unsaved is None:
        return life._replace(phase=Phase.DELETING, must_write=True), _WRITE
    if life.phase is Phase.PAUSING and life.move and life.move.idle_since is not None:
        return life, [s.Recapture(life.move)]
    return life, []


def _captured(life: Life, event: s.Captured) -> Decision:
    move, state = life.move, event.checkpoint
    if move is None or move.number != event.move_number:  # it was given up while the turn ran
        life = life._replace(must_write=True, unsaved=state)
        return life, [s.Resume(event.move_number), s.Write()]
    phase = Phase.OFFERING if move.target else Phase.RELEASING
    phase = phase if move.idle_since is None else Phase.FALLING_ASLEEP
    move = move._replace(paused_at=event.at)
    return life._replace(phase=phase, must_write=True, unsaved=state, move=move), _WRITE


def _move_timed_out(life: Life) -> Decision:
    target = life.move and life.move.target
    if life.phase is Phase.PAUSING or not target:
        return _give_up_move(life, "its running turn did not end in time")
    return _give_up_move(life, f"node {target.name!r} did not take it in time")


def _give_up_move(life: Life, why: str) -> Decision:
    """Before its capture the spot just runs on. After that, the store may have the offer."""
    if life.move is None or life.phase is Phase.WITHDRAWING:
        return life, []
    if life.phase is Phase.PAUSING:
        effects = [s.Resume(life.move.number), s.ReportStayed(why)]
        return life._replace(phase=Phase.RUNNING, move=None), effects
    move = life.move._replace(failure=why)
    return life._replace(phase=Phase.WITHDRAWING, must_write=True, move=move), _WRITE


def _looked(life: Life, event: s.Looked) -> Decision:
    record = event.record
    if record and _is_still_ours(life, record, event.boot):
        return _still_ours(life._replace(epoch=record.epoch, boot=event.boot), record)
    if record and record.owner in event.former_boots and record.epoch == life.epoch:
        return life, []  # it is about to be taken back
    if life.phase is Phase.DELETING and (record is None or life.former_boot == event.boot):
        life, deleted = _written(life, s.Written(event.boot, 0, ()))  # whose reply was lost
        return life, [*deleted, s.Look()] if record else deleted
    effects: list[Effect] = []
    if life.move and _left_with_its_state(life.move, event.boot):
        target = life.move.target
        adopted = (
            target and record and record.epoch == life.epoch + 1 and record.owner != target.boot
        )
        effects += [s.Confirm(), s.ReportLost() if adopted else s.ReportMoved(life.move)]
    elif life.phase is not Phase.ACCEPTING:
        effects.append(s.ReportLost())
    effects.append(s.Forget())
    if record and event.boot in (record.owner, record.offer):  # it comes anew, from the record
        effects.append(s.Look())
    return Life(Phase.GONE, life.epoch), effects


def _is_still_ours(life: Life, record: SpotRecord, boot: str) -> bool:
    if record.owner != boot or life.phase is Phase.ACCEPTING:
        return False
    # Under a new boot, the very next epoch means that nobody else had it in between.
    taken_back = (life.boot or life.former_boot) != boot and record.epoch == life.epoch + 1
    return record.epoch == life.epoch or taken_back


def _still_ours(life: Life, record: SpotRecord) -> Decision:
    move = life.move
    if move and move.target and move.offered_at is not None and not record.offer:
        reason = text.unescape(record.note) or "this node's lease lapsed"
        life = life._replace(move=move._replace(offered_at=None))
        life, _ = _give_up_move(life, f"node {move.target.name!r} refused it: {reason}")
    return life, [s.Write(), s.ReadMail(record)] if life.must_write else [s.ReadMail(record)]


def _left_with_its_state(move: Move, boot: str) -> bool:
    """While our lease holds, only our own offer or release can have taken it from us."""
    return move.offered_at is not None or (move.paused_at is not None and move.boot == boot)
