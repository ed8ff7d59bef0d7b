"""A durable spot's state machine, with no thread and no store."""

import random
import re

from helpers import ROOT

from tickwright.actors.client.connection.node_lease import Peer
from tickwright.actors.spots.durable import signals as s
from tickwright.actors.spots.durable.life import Life, Phase, decide, next_change
from tickwright.stores.contract.spots import SpotRecord, Verb

TARGET = Peer._make(["b", "theirs"] + [None] * (len(Peer._fields) - 2))
MOVE = s.Move(1, TARGET, "ours")
STATE = s.Checkpoint("{}", 0)
WRITTEN = s.Written("ours", 2, ())
OFFER = [s.Granted(1, "ours"), s.MoveAsked(MOVE), s.Captured(1, STATE, 1), WRITTEN]


def looked(owner, epoch, offer=""):
    fields = dict.fromkeys(SpotRecord._fields, "") | {
        "owner": owner,
        "epoch": epoch,
        "offer": offer,
    }
    return s.Looked(SpotRecord(**fields), "ours", ())


def after(*events):
    """The phase, and the kinds of the last event's effects."""
    life = Life()
    for event in events:
        life, effects = decide(life, event)
    return life.phase, [type(effect) for effect in effects]


def test_a_move_that_times_out_resumes_only_once_the_offer_is_withdrawn():
    assert after(*OFFER, s.MoveTimedOut()) == (Phase.WITHDRAWING, [s.Write])
    resumed = [s.Confirm, s.Resume, s.ReportStayed]
    assert after(*OFFER, s.MoveTimedOut(), WRITTEN) == (Phase.RUNNING, resumed)


def test_the_target_may_win_against_the_withdrawal():
    events = (*OFFER, s.MoveTimedOut(), s.WriteRefused(), looked("theirs", 2))
    assert after(*events) == (Phase.GONE, [s.Confirm, s.ReportMoved, s.Forget])


def test_a_failover_to_a_third_node_is_no_move():
    assert after(*OFFER, looked("third", 2)) == (Phase.GONE, [s.Confirm, s.ReportLost, s.Forget])


def test_a_turn_that_outlasts_its_move_goes_on_and_is_saved():
    events = (*OFFER[:2], s.MoveTimedOut())
    assert after(*events) == (Phase.RUNNING, [s.Resume, s.ReportStayed])
    assert after(*events, s.Captured(1, STATE, 1)) == (Phase.RUNNING, [s.Resume, s.Write])


def test_a_save_just_after_the_capture_for_a_sleep_leaves_its_alarm():
    sleep, life = s.Move(1, None, "ours", idle_since=0), Life()
    captured = s.Captured(1, s.Checkpoint("with rests", 0, wake_at=5000), 1)
    for event in (s.Granted(1, "ours"), s.MoveAsked(sleep), captured, s.Saved(STATE)):
        life, _ = decide(life, event)
    change = next_change(life, "r", "ours", write=1, cursor=0, note="", now=0)
    assert (change.verb, change.wake_in, change.state) == (Verb.SLEEP, 5, "with rests")


def test_a_spot_that_another_has_had_is_lost_even_if_it_is_ours_again():
    lost = [s.ReportLost, s.Forget, s.Look]
    assert after(s.Granted(1, "ours"), looked("ours", 3)) == (Phase.GONE, lost)


def next_events(life):
    """Those that can happen in that phase."""
    if life.phase is Phase.ARRIVING:
        return [s.Granted(1, "ours"), s.OfferFound(1, 1), s.Denied(None)]
    events = [WRITTEN, s.WriteRefused(), looked("theirs", 2), looked("ours", life.epoch)]
    if life.phase is Phase.RUNNING:
        events += [s.MoveAsked(MOVE), s.MoveAsked(MOVE._replace(target=None))]
        events += [s.MoveAsked(MOVE._replace(target=None, idle_since=0))]
    if life.phase is Phase.ENDING:
        events += [s.Delivered()]
    if life.phase in (Phase.RUNNING, Phase.PAUSING):
        events += [s.Saved(STATE), s.Stopped(), s.Stopped(STATE)]
    if life.phase is Phase.PAUSING:
        events += [s.Captured(1, STATE, 1)] * 4 + [s.CaptureFailed(1, "no")]
    return events + [s.MoveTimedOut(), s.MoveCancelled("no")] * bool(life.move)


def test_the_drawing_has_every_transition():
    choose, seen = random.Random(1).choice, set()
    for _ in range(3000):
        life = Life()
        while life.phase is not Phase.GONE:
            before, (life, _) = life, decide(life, choose(next_events(life)))
            seen.add((before.phase.name, life.phase.name))
    page = (ROOT / "docs/architecture.md").read_text()
    drawn = set(re.findall(r"([A-Z_]+) --> ([A-Z_]+)", page))
    taken_over = {(phase.name, "GONE") for phase in Phase}  # in words, below the drawing
    assert drawn <= seen and {step for step in seen if step[0] != step[1]} <= drawn | taken_over
