"""Every store against the backlog's specification, `stores/backlog_model.py`.

This speaks to the stores as a worker does, as only a worker claims many keys or hands any back.
"""

import itertools
from collections import Counter

import pytest
from helpers import slow_on_all_stores
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from models import check_model

from tickwright.stores.contract.scope import Scope
from tickwright.stores.contract.store import Action, NewEntry, Settlement
from tickwright.stores.contract.tasks import Cancelled, Place, State
from tickwright.stores.opening import make_store
from tickwright.stores.rules import backlog as model
from tickwright.stores.rules import limits
from tickwright.stores.rules.limits import WHOLE_QUEUE, Rate
from tickwright.stores.url import parse

SECOND = 10**6
NAMES = ["\ta", "\tb", "\tc", "t\ta", "t\tb", "u\ta"]
SETTINGS = {
    "rate": [Rate(5, 4 * SECOND), None],
    "tenant_rate": [Rate(2, 3 * SECOND), None],
    "running": [2, 3, None],
    "tenant_running": [1, None],
    "fair": [True, False],
    "paused": [False, False, True],
}
CHANGES = [{name: value} for name, values in SETTINGS.items() for value in values]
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
        self.settings, self.paused, self.starts = limits.Settings(), set(), {}
        self.kept, self.progress, self.done = {}, {}, 0
        self.served_ahead_of = {}  # by tenant that waits for its turn

    @initialize(keeps=st.booleans())
    def keep(self, keeps):
        self.configure({"keep_done": 10**6 * SECOND * keeps})

    def configure(self, changes):
        list(self.store.queues.configure("q", changes))
        self.settings = self.settings._replace(**changes)
        assert self.store.queues.settings("q") == self.settings

    @rule(
        name=st.sampled_from(NAMES),
        priorities=st.lists(st.sampled_from([0, 0, 0, 1, -1]), min_size=1, max_size=3),
        repeats=st.sampled_from([1] * 9 + [40]),
    )
    def publish(self, name, priorities, repeats):
        entries = [model.Entry(next(self.numbers), each) for each in sorted(priorities * repeats)]
        self.backlog.publish(
            [NewEntry("q", name, priority, f"{n}\t\t\t{n}", None) for n, priority, *_ in entries]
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
        taken |= self.emptied(ranks.keys() - taken)
        assert taken <= ranks.keys() and len(claims) <= count
        for passed_over in ranks.keys() - taken:
            assert len(claims) == count or taken - claims.keys()
            in_its_lane = [each for each in taken if self.lane(each) == self.lane(passed_over)]
            # On a Cluster, a claim of many keys takes them from the best lane first.
            for each in taken if count == 1 else in_its_lane:
                assert ranks[each] <= ranks[passed_over] or taken - claims.keys()
        for each in taken:
            self.compare(each, claims.get(each), limit, buried=each in got.buried)

    def emptied(self, names):
        """Those that held only placeholders, and have gone with their lease."""
        may = {name for name in names if not unended(self.keys[name])}
        return may - {entry.key for entry in self.backlog.entries()} if may else may

    def compare(self, name, claim, limit, *, buried):
        fence = claim and claim.fence
        key, dead = model.claimed(self.keys[name], self.now, fence, limit, LEASE)
        assert (bool(claim), buried) == (bool(key.lease), bool(dead))
        if claim:
            assert [number_of(entry) for entry in claim.entries] == [e.position for e in key.batch]
            assert (claim.attempt, claim.crashed) == (key.attempt, key.crashed)
            assert all(fence > old.fence for old in self.claims if old.key == name)
            progress = {number_of(e): (claim.progress or {}).get(e.position) for e in claim.entries}
            assert progress == {number: self.progress.get(number) for number in progress}
            self.claims.append(claim)
        self.keys[name] = key
        self.dead += dead

    @precondition(lambda self: self.claims)
    @rule(
        back=st.sampled_from([0, 0, 0, 1, 1, 2, 3]),
        action=st.sampled_from(Action),
        marked=st.sets(st.integers(0, 2), max_size=1),
        delay=st.sampled_from([0, 2 * SECOND]),
        notes=st.booleans(),
    )
    def settle(self, back, action, marked, delay, notes):
        claim = self.claims[-1 - back % len(self.claims)]
        done = [entry for index, entry in enumerate(claim.entries) if index in marked]
        if action is Action.ACK_ALL:
            done = claim.entries
        elif action in (Action.TOUCH, Action.ISOLATE):
            delay = LEASE
        if action is Action.ISOLATE and len(claim.entries) > 1:  # a last attempt has one entry
            action = Action.TOUCH
        asked = Settlement(claim.key, claim.fence, action, [e.position for e in done], delay, "no")
        if notes:
            asked = asked._replace(progress={claim.entries[-1].position: str(self.now)})
        (left,) = self.backlog.settle("q", [asked])
        numbered = asked._replace(done=[number_of(entry) for entry in done])
        expected = model.settled(
            self.keys[claim.key], self.now, numbered, counted=bool(self.settings.running)
        )
        assert left == (expected and len(expected[0].entries))
        if expected:
            before, (after, dead) = self.keys[claim.key], expected
            self.keys[claim.key] = after
            self.dead += dead
            for number in unended(before) - unended(after) - {each.position for each in dead}:
                self.kept[number], self.done = State.DONE, self.done + 1
            if notes:
                self.progress[number_of(claim.entries[-1])] = str(self.now)

    @rule(name=st.sampled_from(NAMES), index=st.integers(0, 3))
    def cancel(self, name, index):
        key = self.keys[name]
        for entry in key.entries[index : index + 1]:
            rows = self.listed(
                Place.QUEUED, Scope("q", name.partition("\t")[0], name), str(entry.position)
            )
            expected = model.cancelled(key, entry.position, self.now)
            assert len(rows) == (expected is not None)
            if rows:
                was = Cancelled.LEASED if entry in key.batch else Cancelled.WAITING
                assert self.store.tasks.cancel("q", name, rows[0].position) is was
                assert self.store.tasks.cancel("q", name, rows[0].position) is Cancelled.TOO_LATE
                self.keys[name], self.kept[entry.position] = expected, State.CANCELLED

    def listed(self, place, scope, id=None):
        found, after = [], ()
        while after is not None:
            rows, after = self.store.tasks.page("q", place, scope, id, after, 7)
            found += rows
        return found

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
        listed = {place: self.listed(place, Scope()) for place in Place}
        minutes = self.store.tasks.history("q", self.now // (60 * SECOND) - 100)
        self.store.close()
        states = {number_of(row): row.state for row in listed[Place.KEPT]}
        assert states == (self.kept if self.settings.keep_done else {})
        assert sorted(map(number_of, listed[Place.QUEUED])) == sorted(
            n for key in self.keys.values() for n in unended(key)
        )
        held = [e.position for key in self.keys.values() for e in key.batch if not e.ended]
        assert sorted(map(number_of, listed[Place.LEASED])) == sorted(held)
        assert sorted((number_of(row), row.attempts) for row in listed[Place.DEAD]) == sorted(dead)
        totals = [sum(getattr(m, name) for m in minutes) for name in ("published", "done", "dead")]
        assert totals == [next(self.numbers), self.done, len(dead)]
        assert sorted(dead) == sorted(self.dead)
        for name, key in self.keys.items():
            assert [n for its, n in kept if its == name] == [e.position for e in key.entries]


class Steered(Machine):
    """The same under limits and pauses. Here a claim may take fewer than it could, or none."""

    @initialize(first=st.lists(st.sampled_from(CHANGES), max_size=3))
    def begin(self, first):
        for changes in [{"running": 1000}, *first]:  # so that it is sorted throughout
            self.change(changes)

    @rule(changes=st.sampled_from(CHANGES))
    def change(self, changes):
        self.configure(changes | ({"running": 1000} if changes.get("running", 1) is None else {}))
        self.served_ahead_of.clear()

    @rule(tenant=st.sampled_from(["", "t"]), paused=st.sampled_from([False, False, True]))
    def pause(self, tenant, paused):
        list(self.store.queues.pause_tenant("q", tenant, paused))
        self.paused = self.paused | {tenant} if paused else self.paused - {tenant}
        assert set(self.store.queues.paused_tenants("q")) == self.paused

    @rule(
        by_name=st.sampled_from([None] * 12 + NAMES),
        count=st.integers(1, 4),
        limit=st.integers(1, 3),
    )
    def claim(self, by_name, count, limit):
        if self.store.lanes > 1 and by_name is None:  # or only the lanes that it asks would recover
            self.end_leases_that_ran_out()
        for _ in range(20):
            got = self.backlog.claim("q", by_name, 1 if by_name else count, limit, LEASE)
            self.recover(by_name, got)
            assert len(got.claims) <= count
            for claim in got.claims:
                self.admit(claim, limit, in_order=by_name is None and self.store.lanes == 1)
            if got.claims or by_name or got.wait is None or got.wait > 0:
                break
        else:
            raise AssertionError("it says again and again that there is no need to wait")
        if not got.claims:
            assert not [name for name in self.able() if by_name in (None, name)]
        if self.able():
            assert by_name or got.wait <= 0 or got.wait <= 10_000

    def end_leases_that_ran_out(self):
        for name, key in self.keys.items():
            if key.lease and key.lease.until <= self.now:
                back = max(i for i, claim in enumerate(self.claims) if claim.key == name)
                self.settle(len(self.claims) - 1 - back, Action.RELEASE, set(), 0, False)

    def recover(self, by_name, got):
        taken = {*got.buried, *(claim.key for claim in got.claims)}
        for name, key in self.keys.items():
            ran_out = key.lease and key.lease.until <= self.now and not self.settings.paused
            if ran_out and (by_name is None or name in taken):
                self.keys[name], dead = model.recovered(key, self.now)
                self.dead += dead
                assert bool(dead) == (name in got.buried)

    def admit(self, claim, limit, *, in_order):
        able, tenant = self.able(), tenant_of(claim.key)
        assert claim.key in able
        rivals = [name for name in able if tenant_of(name) == tenant or not self.settings.fair]
        assert not in_order or able[claim.key] == min(able[name] for name in rivals)
        if in_order and self.settings.fair:
            self.check_turn(tenant, {tenant_of(name) for name in able})
        scopes = (WHOLE_QUEUE, tenant)
        most = min(limit, *(self.allowance(each).tasks for each in scopes))
        # In one claim of a fair queue, a tenant's later batches may have had the tokens first.
        assert len(claim.entries) <= most
        self.compare(
            claim.key, claim, len(claim.entries) if self.settings.rate else most, buried=False
        )
        for each in scopes:
            if rate := self.settings.limits_of(each)[0]:
                starts = self.starts.get(each, ())
                self.starts[each] = limits.spent(rate, starts, self.now, len(claim.entries))

    def check_turn(self, tenant, able):
        """Nobody is served twice while another, who could have been, is not served at all."""
        self.served_ahead_of = {
            each: self.served_ahead_of.get(each, Counter()) for each in able - {tenant}
        }
        for ahead in self.served_ahead_of.values():
            ahead[tenant] += 1
            assert ahead[tenant] <= 2

    @invariant()
    def turns_are_lost_by_those_who_cannot_take_them(self):
        able = {tenant_of(name) for name in self.able()}
        self.served_ahead_of = {t: ahead for t, ahead in self.served_ahead_of.items() if t in able}

    def able(self):
        """The keys that may start now, with their ranks."""
        return {
            name: rank
            for name, key in self.keys.items()
            if not key.lease
            and (rank := model.rank(key, self.now))
            and not self.settings.paused
            and tenant_of(name) not in self.paused
            and all(self.allowance(each).is_open for each in (WHOLE_QUEUE, tenant_of(name)))
        }

    def allowance(self, tenant):
        ends = [
            key.lease.until
            for name, key in self.keys.items()
            if key.lease and key.lease.until > self.now and tenant in (WHOLE_QUEUE, tenant_of(name))
        ]
        running = limits.Running(len(ends), min(ends, default=None))
        starts = self.starts.get(tenant, ())
        return limits.allowance(self.settings, tenant, starts, running, self.now)


def tenant_of(name):
    return name.partition("\t")[0]


def unended(key):
    return {entry.position for entry in key.entries if not entry.ended}


def number_of(entry):
    return int(entry.body.rpartition("\t")[2])


@slow_on_all_stores
@pytest.mark.parametrize("machine", [Machine, Steered])
def test_the_store_meets_the_specification(new_store, kind, machine):
    check_model(
        lambda: machine(new_store()), examples=20 if kind in ("cluster", "postgres") else 70
    )
