"""Every store against the backlog's specification, `stores/backlog_model.py`.

This speaks to the stores as a worker does, as only a worker claims many keys or hands any back.
"""

import itertools

from helpers import all_stores
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from models import check_model

from tickwright.stores import backlog_model as model
from tickwright.stores.contract import Action, NewEntry, Scope, Settlement
from tickwright.stores.opening import make_store
from tickwright.stores.url import parse

SECOND = 10**6
NAMES = ["\ta", "\tb", "\tc", "tenant\ta"]
LEASE = 3 * SECOND


class Machine(RuleBasedStateMachine):
    """In the model, an entry's position is its number in the order of publishing."""

    def __init__(self, url):
        super().__init__()
        self.now = 4_000_000_000 * SECOND
        self.store = make_store(parse(url), lambda: self.now, lambda wakeup: None)
        self.backlog = self.store.backlog
        self.keys = dict.fromkeys(NAMES, model.Key())
        self.claims, self.dead, self.numbers = [], [], itertools.count()

    @rule(
        name=st.sampled_from(NAMES),
        priorities=st.lists(st.sampled_from([0, 0, 0, 1, -1]), min_size=1, max_size=3),
        repeats=st.sampled_from([1] * 9 + [40]),
    )
    def publish(self, name, priorities, repeats):
        entries = [model.Entry(next(self.numbers), each) for each in sorted(priorities * repeats)]
        self.backlog.publish(
            [NewEntry("q", name, priority, f"id\t\t\t{n}", None) for n, priority in entries]
        )
        for entry in entries:
            self.keys[name] = model.published(self.keys[name], entry, self.now)

    @rule(seconds=st.integers(1, 4))
    def wait(self, seconds):
        self.now += seconds * SECOND

    @rule(name=st.none() | st.sampled_from(NAMES), count=st.integers(1, 3), limit=st.integers(1, 3))
    def claim(self, name, count, limit):
        ranks = {
            each: rank
            for each, key in self.keys.items()
            if name in (None, each) and (rank := model.rank(key, self.now))
        }
        got = self.backlog.claim("q", name, count if name is None else 1, limit, LEASE)
        claims = {claim.key: claim for claim in got.claims}
        taken = {*claims, *got.buried}
        assert taken <= ranks.keys() and len(claims) <= count
        for passed_over in ranks.keys() - taken:
            assert len(claims) == count or got.buried
            in_its_lane = [each for each in taken if self.lane(each) == self.lane(passed_over)]
            # On a Cluster, a claim of many keys takes them from the best lane first.
            for each in taken if count == 1 else in_its_lane:
                assert ranks[each] <= ranks[passed_over] or got.buried
        for each in taken:
            self.compare(each, claims.get(each), limit, buried=each in got.buried)

    def compare(self, name, claim, limit, *, buried):
        fence = claim and claim.fence
        key, dead = model.claimed(self.keys[name], self.now, fence, limit, LEASE)
        assert (bool(claim), buried) == (bool(key.lease), bool(dead))
        if claim:
            assert [number_of(entry) for entry in claim.entries] == [e.position for e in key.batch]
            assert (claim.attempt, claim.crashed) == (key.attempt, key.crashed)
            assert all(fence > old.fence for old in self.claims if old.key == name)
            self.claims.append(claim)
        self.keys[name] = key
        self.dead += dead

    @precondition(lambda self: self.claims)
    @rule(
        back=st.sampled_from([0, 0, 0, 1, 1, 2, 3]),
        action=st.sampled_from(Action),
        marked=st.sets(st.integers(0, 2), max_size=1),
        delay=st.sampled_from([0, 2 * SECOND]),
    )
    def settle(self, back, action, marked, delay):
        claim = self.claims[-1 - back % len(self.claims)]
        done = [entry for index, entry in enumerate(claim.entries) if index in marked]
        if action is Action.ACK_ALL:
            done = claim.entries
        elif action in (Action.TOUCH, Action.ISOLATE):
            done, delay = [], LEASE
        if action is Action.ISOLATE and len(claim.entries) > 1:  # a last attempt has one entry
            action = Action.TOUCH
        asked = Settlement(claim.key, claim.fence, action, [e.position for e in done], delay, "no")
        (left,) = self.backlog.settle("q", [asked])
        numbered = asked._replace(done=[number_of(entry) for entry in done])
        expected = model.settled(self.keys[claim.key], self.now, numbered)
        assert left == (expected and len(expected[0].entries))
        if expected:
            self.keys[claim.key], dead = expected
            self.dead += dead

    @invariant()
    def counts_agree(self):
        self.now += 1001  # no two steps fall on one instant
        counts, keys = self.backlog.counts().get("q", (0, 0, 0)), self.keys.values()
        assert counts[0] == sum(len(key.entries) for key in keys)
        assert counts[2] == len(self.dead)

    def lane(self, name):
        return self.store.lane("q", name)

    def teardown(self):
        dead = [(number_of(entry), entry.attempts) for entry in self.backlog.dead("q", Scope())]
        kept = [(entry.key, number_of(entry)) for entry in self.backlog.entries()]
        self.store.close()
        assert sorted(dead) == sorted(self.dead)
        for name, key in self.keys.items():
            assert [n for its, n in kept if its == name] == [e.position for e in key.entries]


def number_of(entry):
    return int(entry.body.rpartition("\t")[2])


@all_stores
def test_the_store_meets_the_specification(new_store, kind):
    check_model(lambda: Machine(new_store()), examples=25 if kind == "cluster" else 100)
