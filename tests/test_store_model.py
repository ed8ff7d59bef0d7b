"""Every store against a small model of timers, order, leases and attempts."""

import itertools
from dataclasses import dataclass, field

import pytest
from helpers import all_stores
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from inside import leftovers

from tickwright.actors import ActorSystem, ManualClock, ShardScanner
from tickwright.messages import ClaimLost, Pause, Tick

KEYS = st.sampled_from("ab")
ATTEMPTS = 3


@dataclass
class Key:
    entries: list = field(default_factory=list)
    attempts: dict = field(default_factory=dict)  # by entry
    held: list = field(default_factory=list)
    fence: int | None = None
    free_at: int = 0
    crashed: bool = False
    alone: bool = False


class Model(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store, self.clock, self.now = store, ManualClock(), 0
        self.system = ActorSystem(store, clock=self.clock)
        self.backlog = self.system.backlog
        self.scanner = self.system.spawn(ShardScanner())
        self.scanner.ask(Pause())
        self.keys = {"a": Key(), "b": Key()}
        self.timers, self.dead, self.batches = {}, [], []
        self.numbers = itertools.count()

    @rule(key=KEYS, count=st.integers(1, 3))
    def publish(self, key, count):
        for number in itertools.islice(self.numbers, count):
            self.backlog.publish("q", key, number)
            self.keys[key].entries.append(number)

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
            self.keys[key].entries.append(timer[1])

    @rule(seconds=st.integers(1, 6), scan=st.booleans())
    def wait(self, seconds, scan):
        self.clock.jump(seconds)
        self.now += seconds
        if scan:
            due = [key for key, timer in self.timers.items() if timer[0] <= self.now]
            assert self.scanner.ask(Tick()).fired == len(due)
            for key in due:
                self.keys[key].entries.append(self.timers.pop(key)[1])

    @rule(name=KEYS, limit=st.integers(1, 3))
    def claim(self, name, limit):
        key = self.keys[name]
        batch = self.backlog.claim("q", name, lease=3, limit=limit, attempts=ATTEMPTS)
        if key.free_at > self.now:
            assert batch is None
            return
        if key.held and key.alone:
            self.dead.append(key.held[0])
            self.remove(key, key.held)
        elif key.held:
            key.crashed = True
        if not key.entries:
            assert batch is None
            return
        key.held = key.entries[: 1 if key.entries[0] in key.attempts else limit]
        key.attempts |= {entry: key.attempts.get(entry, 0) + 1 for entry in key.held}
        assert [task.payload for task in batch] == key.held
        assert batch.attempt == key.attempts[key.held[0]]
        assert all(batch.fence > old.fence for old in self.batches if old.key == name)
        key.fence, key.free_at = batch.fence, self.now + 3
        key.alone = key.crashed and batch.attempt >= ATTEMPTS
        self.batches.append(batch)

    @precondition(lambda self: self.batches)
    @rule(
        back=st.sampled_from([0, 0, 0, 1, 2]),
        how=st.sampled_from(["touch", "ack", "last", "fail", "fail"]),
    )
    def settle(self, back, how):
        batch = self.batches[-1 - back % len(self.batches)]
        key = self.keys[batch.key]
        call = {
            "touch": lambda: self.backlog.touch(batch),
            "ack": lambda: self.backlog.ack(batch),
            "last": lambda: self.backlog.ack(batch, batch[-1:]),
            "fail": lambda: self.backlog.fail(batch, delay=2),
        }[how]
        if key.fence != batch.fence:
            with pytest.raises(ClaimLost):
                call()
            return
        left = call()
        if how == "touch":
            key.free_at = self.now + 3
            return
        if how != "fail":
            self.remove(key, key.held if how == "ack" else [batch[-1].payload])
        elif len(batch) == 1 and batch.attempt >= ATTEMPTS:
            self.dead += key.held
            self.remove(key, key.held)
        else:
            key.held, key.fence, key.free_at, key.crashed = [], None, self.now + 2, False
        assert left == len(key.entries)

    def remove(self, key, gone):
        key.entries = [entry for entry in key.entries if entry not in gone]
        key.held = [entry for entry in key.held if entry not in gone]
        if not key.held:
            key.fence, key.free_at, key.crashed, key.alone = None, 0, False, False

    @invariant()
    def counts_agree(self):
        stats = self.backlog.stats().get("q")
        depth = sum(len(key.entries) for key in self.keys.values())
        assert ((stats.depth, stats.dead) if stats else (0, 0)) == (depth, len(self.dead))

    def teardown(self):
        dead = [task.payload for task in self.backlog.dead("q")]
        timers = {timer.key: timer.payload for timer in self.system.timers.list()}
        self.backlog.purge(tenant="")
        self.system.stop()
        assert sorted(dead) == sorted(self.dead)
        assert timers == {key: timer[1] for key, timer in self.timers.items()}
        assert leftovers(self.store) == []


@all_stores
def test_the_store_behaves_like_the_model(new_store, kind):
    quick = settings(
        max_examples=15 if kind == "cluster" else 60,
        stateful_step_count=80,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Model(new_store()), settings=quick)
