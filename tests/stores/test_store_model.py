"""Timers and the backlog together, through the public API, against a model."""

import itertools

import pytest
from helpers import slow_on_all_stores
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from inside import leftovers
from models import check_model

from tickwright.actors import ActorSystem, ManualClock, ShardScanner
from tickwright.messages import ClaimLost, Pause, Tick
from tickwright.stores.contract.backlog import Action, Settlement, Wanted
from tickwright.stores.contract.tasks import State
from tickwright.stores.rules import backlog as model

KEYS = st.sampled_from("ab")
ATTEMPTS = 3


class Model(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store, self.clock, self.now = store, ManualClock(), 0
        self.system = ActorSystem(store, clock=self.clock)
        self.backlog = self.system.backlog
        self.scanner = self.system.spawn(ShardScanner())
        self.scanner.ask(Pause())
        self.keys = dict.fromkeys("ab", model.Key())
        self.timers, self.dead, self.batches = {}, [], []
        self.numbers = itertools.count()

    @rule(key=KEYS, count=st.integers(1, 3))
    def publish(self, key, count):
        for number in itertools.islice(self.numbers, count):
            self.backlog.publish("q", key, number)
            self.append(key, number)

    @rule(key=KEYS, delay=st.integers(0, 8), how=st.sampled_from(["replace", "keep", "earlier"]))
    def set(self, key, delay, how):
        number, due, old = next(self.numbers), self.now + delay, self.timers.get(key)
        wins = not old or how == "replace" or (how == "earlier" and due < old[0])
        options = {"delay": delay, "max_wait": 10, "payload": number, "if_exists": how}
        assert self.system.timers.set("q", key, **options) == wins
        if wins:
            first = old[2] if old else self.now
            self.timers[key] = (min(due, first + 10), number, first)

    @rule(key=KEYS, flush=st.booleans())
    def cancel_or_flush(self, key, flush):
        timer = self.timers.pop(key, None)
        call = self.system.timers.flush if flush else self.system.timers.cancel
        assert call("q", key) == bool(timer)
        if timer and flush:
            self.append(key, timer[1])

    @rule(seconds=st.integers(1, 6), scan=st.booleans())
    def wait(self, seconds, scan):
        self.clock.jump(seconds)
        self.now += seconds
        if scan:
            due = [key for key, timer in self.timers.items() if timer[0] <= self.now]
            assert self.scanner.ask(Tick()).fired == len(due)
            for key in due:
                self.append(key, self.timers.pop(key)[1])

    @rule(name=KEYS, limit=st.integers(1, 3))
    def claim(self, name, limit):
        key = self.keys[name]
        batch = self.backlog.claim("q", name, lease=3, limit=limit, attempts=ATTEMPTS)
        if model.rank(key, self.now) is None:
            assert batch is None
            return
        key = self.update(name, model.recovered(key, self.now))
        if not key.tasks:
            assert batch is None
            return
        wanted = Wanted("q", name, 1, limit, 3)
        key = self.keys[name] = model.claimed(key, batch.fence, self.now, wanted)
        assert [str(task.payload) for task in batch] == [task.id for task in key.batch]
        assert batch.attempt == key.attempt
        assert all(batch.fence > old.fence for old in self.batches if old.key == name)
        if model.must_run_alone(key.crashed, key.attempt, ATTEMPTS):
            alone = Settlement(name, batch.fence, Action.ISOLATE, delay=3)
            self.update(name, model.settled(key, self.now, alone, counted=False))
        self.batches.append(batch)

    @precondition(lambda self: self.batches)
    @rule(
        back=st.sampled_from([0, 0, 0, 1, 2]),
        how=st.sampled_from(["touch", "ack", "last", "fail", "fail"]),
    )
    def settle(self, back, how):
        batch = self.batches[-1 - back % len(self.batches)]
        everything = [str(task.payload) for task in batch]
        failure = model.action_after_failure(len(batch), 0, batch.attempt, ATTEMPTS)
        call, *outcome = {
            "touch": (lambda: self.backlog.touch(batch), Action.TOUCH, [], 3),
            "ack": (lambda: self.backlog.ack(batch), Action.ACK_ALL),
            "last": (lambda: self.backlog.ack(batch, batch[-1:]), Action.ACK, everything[-1:]),
            "fail": (
                lambda: self.backlog.fail(batch, delay=2),
                *(failure, everything if failure is Action.BURY else [], 2),
            ),
        }[how]
        settlement = Settlement(batch.key, batch.fence, *outcome)
        if (
            expected := model.settled(self.keys[batch.key], self.now, settlement, counted=False)
        ) is None:
            with pytest.raises(ClaimLost):
                call()
            return
        left, key = call(), self.update(batch.key, expected)
        assert how == "touch" or left == key.size

    def append(self, name, number):
        self.keys[name] = model.published(self.keys[name], model.Queued(str(number)), self.now)

    def update(self, name, change):
        self.keys[name] = change.key
        self.dead += [int(each.task.id) for each in change.endings if each.state is State.DEAD]
        return change.key

    @invariant()
    def counts_agree(self):
        stats = self.backlog.stats().get("q")
        depth = sum(key.size for key in self.keys.values())
        assert ((stats.depth, stats.dead) if stats else (0, 0)) == (depth, len(self.dead))

    def teardown(self):
        dead = [task.payload for task in self.backlog.dead("q")]
        timers = {timer.key: timer.payload for timer in self.system.timers.list()}
        self.backlog.purge(tenant="")
        self.system.stop()
        assert sorted(dead) == sorted(self.dead)
        assert timers == {key: timer[1] for key, timer in self.timers.items()}
        assert leftovers(self.store) == []


@slow_on_all_stores
def test_the_store_behaves_like_the_model(new_store, kind):
    check_model(lambda: Model(new_store()), examples=15 if kind in ("cluster", "postgres") else 60)
