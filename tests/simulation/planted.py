"""Faults of the protocol, planted one at a time, to show that the simulation finds such things."""

import itertools

from tickwright.actors.client.connection import node_lease
from tickwright.actors.client.workflows import children, outside
from tickwright.actors.runtime.execution.pool import Pool
from tickwright.actors.runtime.execution.shortages import Shortages
from tickwright.actors.spots.durable import answers, handlers, held, keeper, life, outgoing, signals
from tickwright.actors.spots.durable.rewinds import Rewinds
from tickwright.actors.spots.durable.spot import DurableSpot
from tickwright.actors.worker.runner import Runner
from tickwright.stores.rules import backlog, limits
from tickwright.stores.sql import publishing, relayed, spots
from tickwright.stores.sql.journals import SqlJournals
from tickwright.stores.sqlite.backlog import SqliteBacklog
from tickwright.stores.sqlite.database import SqliteDatabase as Database


def unfenced_ack():
    """The store takes a settlement from a holder whose lease has been taken over."""
    settle = SqliteBacklog.settle

    def settle_for_anyone(self, queue, given):
        sql = "SELECT key, fence FROM task_keys WHERE fence IS NOT NULL"
        fences = dict(self._database.peek(lambda tx: tx.ask(sql).rows))
        return settle(self, queue, [each._replace(fence=fences.get(each.key, 0)) for each in given])

    SqliteBacklog.settle = settle_for_anyone


def ack_before_the_handler():
    begin = Runner.began

    def ack_and_begin(self, leased):
        begin(self, leased)
        self._context.system.backlog.ack(leased.batch)

    Runner.began = ack_and_begin


def no_deduplication():
    """A publish that is repeated with its id is stored again."""
    publishing._unknown = lambda transaction, hot, tasks, may_repeat: tasks


def move_without_epoch_check():
    """The store takes a write to a spot from any epoch, such as a withdrawal after the move."""
    change = spots._change

    def change_in_any_epoch(transaction, changes):
        epochs = dict(transaction.ask("SELECT id, epoch FROM spot_records").rows)
        current = [each._replace(epoch=epochs.get(each.id, 0)) for each in changes]
        return change(transaction, current)

    spots._change = change_in_any_epoch


def resume_before_the_withdrawal_is_stored():
    """A spot whose move times out runs on at once, though the target may yet accept."""

    def decide(state, event):
        after, effects = life.decide(state, event)
        if after.phase is life.Phase.WITHDRAWING and state.phase is not after.phase:
            effects = [*effects, signals.Resume(after.move.number)]
        return after, effects

    held.decide = decide


def turns_without_a_lease():
    DurableSpot.admits = lambda self: True


def lease_relied_on_for_too_long():
    node_lease._SURE = 2


def checkpoint_without_its_cursor():
    """A checkpoint lets go of letters that have been fetched, and not yet handled."""
    checkpoint = DurableSpot.checkpoint
    DurableSpot.checkpoint = lambda self, *rests: checkpoint(self, *rests)._replace(
        cursor=self.last_fetched
    )


def starts_never_counted():
    limits.spent = lambda rate, starts, now, tasks: [(now, 0)]


def leases_never_counted():
    allowance = limits.allowance
    limits.allowance = lambda *args: allowance(*args[:3], limits.Running(), args[4])


def no_receipts():
    """The store carries out an outbox's batch as often as it is sent."""
    by_kind = relayed.by_kind
    relayed.by_kind = lambda calls, after: by_kind(calls, after=0)


def no_receipts_for_letters():
    plan = spots.ForwardPlan
    spots.ForwardPlan = lambda parts, receipts, mailboxes: plan(parts, {}, mailboxes)


def delivery_before_the_checkpoint():
    write = keeper.Keeper._write

    def deliver_first(self):
        for spot in self._held.to_write:
            if spot.outgoing:
                self._deliveries.stored(spot, outgoing.Progress(spot.outgoing.last, 0))
        next(self._deliveries.deliver(), None)
        write(self)

    keeper.Keeper._write = deliver_first


def answer_before_the_checkpoint():
    answerer = DurableSpot._answerer

    def answer_at_once(self, *outcome):
        answerer(self, *outcome)(None)
        return lambda problem: None

    DurableSpot._answerer = answer_at_once


def broadcast_before_the_checkpoint():
    broadcast = DurableSpot.broadcast
    DurableSpot.broadcast = lambda self, value, tentative: broadcast(self, value, tentative=True)


def nothing_synced():
    write, write_one = Database.write, Database.write_one
    Database.write = lambda self, work, **_: write(self, work, sync=False)
    Database.write_one = lambda self, work, sync=True: write_one(self, work, sync=False)


def rewinds_never_suspected():
    """After a failover, a spot goes on from letters and checkpoints that the store has lost."""
    Rewinds.suspect = lambda self: None


def no_second_try_for_a_thread():
    Shortages.retry_soon = Pool.revive = lambda *_: None


def steps_without_a_fence():
    """The store takes a step from a holder whose lease has been taken over."""
    add = SqlJournals.add
    SqlJournals.add = lambda self, given: add(self, [each._replace(fence=None) for each in given])


def news_missed_while_running():
    """A signal or a child's end that comes as its workflow lets go wakes nobody."""
    waiting = backlog._waiting

    def wait_regardless(key, *rest):
        return waiting(key._replace(tasks=(key.tasks[0].noting(news=()), *key.tasks[1:])), *rest)

    backlog._waiting = wait_regardless


def signals_without_their_ids():
    new_signal = outside.new_signal
    outside.new_signal = lambda address, name, value, id, new: new_signal(
        address, name, value, None, new
    )


def children_without_receipts():
    senders = itertools.count()
    children._sender = lambda token: f"gather\t{next(senders)}"


def answers_never_stored():
    answers.Answers.up_to = lambda self, cursor: []


def replies_never_ticked_off():
    finish = handlers._task_finished

    def finish_and_go_on_waiting(spot, outcome):
        finished = finish(spot, outcome)
        spot.outgoing.awaited[outcome.task] = "echo"
        return finished

    handlers._task_finished = finish_and_go_on_waiting


PLANTED = {
    fault.__name__: fault
    for fault in (
        unfenced_ack,
        ack_before_the_handler,
        no_deduplication,
        move_without_epoch_check,
        resume_before_the_withdrawal_is_stored,
        turns_without_a_lease,
        lease_relied_on_for_too_long,
        checkpoint_without_its_cursor,
        starts_never_counted,
        leases_never_counted,
        no_receipts,
        no_receipts_for_letters,
        delivery_before_the_checkpoint,
        answer_before_the_checkpoint,
        broadcast_before_the_checkpoint,
        nothing_synced,
        rewinds_never_suspected,
        no_second_try_for_a_thread,
        steps_without_a_fence,
        news_missed_while_running,
        signals_without_their_ids,
        children_without_receipts,
        answers_never_stored,
        replies_never_ticked_off,
    )
}
