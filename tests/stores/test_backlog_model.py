"""Every store against the backlog's rules, run here on whole keys that stay in memory.

This speaks to the stores as a worker does, as only a worker claims many keys or hands any back.
"""

import itertools
from collections import Counter

import pytest
from helpers import slow_on_all_stores
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from models import check_model

from tickwright.stores.contract.backlog import Action, NewTask, Remedy, Settlement, TaskName, Wanted
from tickwright.stores.contract.queues import WHOLE_QUEUE, Rate, Settings
from tickwright.stores.contract.scope import Scope
from tickwright.stores.contract.tasks import Listing, State
from tickwright.stores.contract.text import tenant_of
from tickwright.stores.opening import make_store
from tickwright.stores.rules import backlog as model
from tickwright.stores.rules import limits
from tickwright.stores.url import parse

SECOND = 10**6
NAMES = ["\ta", "\tb", "\tc", "t\ta", "t\tb", "u\ta"]
SETTINGS = {
    "rate": [Rate(5, 4 * SECOND), None],
    "tenant_rate": [Rate(2, 3 * SECOND), None],
    "running": [2, 3, None],
    "tenant_running": [1, None],
    "fair": [True, False],
    "tenants": [
        {"t": {"running": 2}},
        {"t": {"rate": Rate(3, 2 * SECOND)}},
        {"t": {"running": None, "rate": None}},
    ],
    "paused": [False, False, True],
}
CHANGES = [{name: value} for name, values in SETTINGS.items() for value in values]
LEASE = 3 * SECOND


class Machine(RuleBasedStateMachine):
    """A task's id is its number in the order of publishing."""

    def __init__(self, url):
        super().__init__()
        self.now = 4_000_000_000 * SECOND
        self.store = make_store(parse(url), lambda: self.now, lambda wakeup: None)
        self.backlog = self.store.backlog
        self.keys = dict.fromkeys(NAMES, model.Key())
        self.claims, self.numbers = [], itertools.count()
        self.settings, self.paused, self.starts = Settings(), set(), {}
        self.ended, self.counts = {}, Counter()
        self.served_ahead_of = {}  # by tenant that waits for its turn

    @initialize(keeps=st.booleans(), holds=st.booleans())
    def keep(self, keeps, holds):
        self.configure({"keep_done": 10**6 * SECOND * keeps, "holds_dead": holds})

    def configure(self, changes):
        list(self.store.queues.configure("q", changes))
        self.settings = self.settings.with_changes(changes)
        assert self.store.queues.settings("q") == self.settings

    def apply(self, name, change):
        if self.settings.holds_dead:
            change = model.holding(change)
        self.keys[name] = change.key
        self.counts["failed"] += change.has_failed
        for ending in change.endings:
            self.counts[ending.state.value] += 1
            if ending.state is State.DEAD or self.settings.keep_done:
                self.ended[TaskName(name, ending.task.id)] = ending

    @rule(
        name=st.sampled_from(NAMES),
        priorities=st.lists(st.sampled_from([0, 0, 0, 1, -1]), min_size=1, max_size=3),
        repeats=st.sampled_from([1] * 9 + [40]),
    )
    def publish(self, name, priorities, repeats):
        tasks = [
            model.Queued(str(next(self.numbers)), priority=priority)
            for priority in sorted(priorities * repeats)
        ]
        self.backlog.publish([NewTask("q", name, t.priority, t.id, f"\t\t{t.id}") for t in tasks])
        for task in tasks:
            self.keys[name] = model.published(self.keys[name], task, self.now)
        self.counts["published"] += len(tasks)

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
        got = self.backlog.claim(Wanted("q", name, count if name is None else 1, limit, LEASE, "n"))
        claims = {claim.key: claim for claim in got.claims}
        recovered = self.recover(got)
        assert len(claims) <= count and claims.keys() | recovered <= ranks.keys()
        if not recovered - claims.keys():
            for passed_over in ranks.keys() - claims.keys():
                assert len(claims) == count
                in_its_partition = [
                    each for each in claims if self.partition(each) == self.partition(passed_over)
                ]
                # On a Cluster, a claim of many keys takes them from the best partition first.
                for each in claims if count == 1 else in_its_partition:
                    assert ranks[each] <= ranks[passed_over]
        for claim in got.claims:
            self.compare(claim, limit)

    def recover(self, got):
        """Follows the store, which may leave some leases that have run out. Returns their keys."""
        ran_out = {n for n, key in self.keys.items() if key.lease and key.lease.until <= self.now}
        stale = [Settlement(name, self.keys[name].lease.fence, Action.ACK) for name in ran_out]
        # An acknowledgement of nothing tells whether its fence is good, and ends the placeholders.
        left, buried = self.backlog.settle("q", stale).left, []
        for settlement in stale:
            key = self.keys[name := settlement.key]
            if left[name] is None:
                self.apply(name, change := model.recovered(key, self.now))
                buried += (TaskName(name, ending.task.id) for ending in change.endings)
            else:
                self.apply(name, model.settled(key, self.now, settlement, counted=False))
        assert sorted(got.buried) == sorted(buried)
        return {name for name in ran_out if left[name] is None}

    def compare(self, claim, limit):
        wanted = Wanted("q", None, 1, limit, LEASE, "n")
        key = model.claimed(self.keys[claim.key], claim.fence, self.now, wanted)
        assert [(id, content) for id, _, _, content in claim.tasks] == [
            (task.id, f"\t\t{task.id}") for task in key.batch
        ]
        assert (claim.attempt, claim.crashed) == (key.attempt, key.crashed)
        assert all(claim.fence > old.fence for old in self.claims if old.key == claim.key)
        progress = {task.id: task.notes.progress for task in key.batch if task.notes.progress}
        assert (claim.progress or {}) == progress
        self.claims.append(claim)
        self.keys[claim.key] = key

    @precondition(lambda self: self.claims)
    @rule(
        back=st.sampled_from([0, 0, 0, 1, 1, 2, 3]),
        action=st.sampled_from([*Action, Action.ACK_ALL, Action.BURY]),
        marked=st.sets(st.integers(0, 2), max_size=1),
        delay=st.sampled_from([0, 2 * SECOND]),
        notes=st.booleans(),
    )
    def settle(self, back, action, marked, delay, notes):
        claim = self.claims[-1 - back % len(self.claims)]
        ids = [id for id, *_ in claim.tasks]
        done = [id for index, id in enumerate(ids) if index in marked or action is Action.ACK_ALL]
        if action in model.RENEWALS:
            delay = LEASE
        if action is Action.ISOLATE and len(ids) > 1:  # a last attempt has one task
            action = Action.TOUCH
        asked = Settlement(claim.key, claim.fence, action, done, delay, "no")
        if notes:
            asked = asked._replace(progress={ids[-1]: str(self.now)}, results={ids[0]: "1"})
        left, trouble = self.backlog.settle("q", [asked])
        counted = self.settings.counts_leases
        expected = model.settled(self.keys[claim.key], self.now, asked, counted=counted)
        assert (left, trouble) == ({claim.key: expected and expected.key.size}, None)
        if expected:
            self.apply(claim.key, expected)

    @rule(name=st.sampled_from(NAMES), index=st.sampled_from([0, 0, 1, 2, 3, 70]))
    def cancel(self, name, index):
        for task in self.keys[name].tasks[index : index + 1]:
            expected = model.ended(self.keys[name], task.id, State.CANCELLED, self.now)
            assert self.backlog.cancel("q", name, task.id) == (expected is not None)
            assert not self.backlog.cancel("q", name, task.id)
            if expected:
                self.apply(name, expected)

    @precondition(lambda self: self.dead())
    @rule(remedy=st.sampled_from([*Remedy, Remedy.RETRY]), back=st.integers(0, 2))
    def remedy(self, remedy, back):
        name = (dead := self.dead())[-1 - back % len(dead)]
        assert self.backlog.remedy("q", [name], remedy) == 1
        ending = self.ended[name]
        key = model.let_go(self.keys[name.key], ending.task, self.now)
        if remedy is Remedy.KEEP:
            self.ended[name] = ending._replace(task=ending.task.noting(holds_key=False))
        else:
            del self.ended[name]
        is_retried = remedy is Remedy.RETRY
        self.keys[name.key] = model.retried(key, [ending.task], self.now) if is_retried else key

    def dead(self):
        return [name for name, ending in self.ended.items() if ending.state is State.DEAD]

    def listed(self, listing):
        found, after = [], ()
        while after is not None:
            records, after = self.store.tasks.page("q", listing, Scope(), after, 7)
            found += records
        return found

    @invariant()
    def counts_agree(self):
        self.now += 1001  # no two steps fall on one instant
        counts = self.backlog.counts().get("q", (0, 0, 0))
        assert counts[0] == sum(key.size for key in self.keys.values())
        assert counts[2] == len(self.dead())

    def partition(self, name):
        return self.store.partition("q", name)

    def teardown(self):
        listed = {listing: self.listed(listing) for listing in Listing}
        found = [self.store.tasks.get("q", *name) for name in self.ended]
        in_order = [TaskName(it.key, it.id) for it in self.store.tasks.dead("q", Scope())]
        minutes = self.store.tasks.history("q", self.now // (60 * SECOND) - 100)
        self.store.close()
        assert sorted(in_order) == sorted(self.dead())
        assert sorted(listed[Listing.KEPT] + listed[Listing.DEAD]) == sorted(found)
        for record, (task, state, attempts) in zip(found, self.ended.values(), strict=True):
            assert (record.state, record.attempts, record.notes) == (state, attempts, task.notes)
        for name, key in self.keys.items():
            unended = [(n, t) for n, t in enumerate(key.tasks) if not t.notes.is_placeholder]
            queued = [record for record in listed[Listing.QUEUED] if record.key == name]
            assert [(r.id, r.notes, r.state, r.attempts) for r in queued] == [
                (task.id, task.notes, *key.standing(n, task.notes, self.now)) for n, task in unended
            ]
            leased = [record.id for record in listed[Listing.LEASED] if record.key == name]
            assert leased == [task.id for n, task in unended if n < len(key.batch)]
        for name in ("published", "done", "failed", "dead"):
            assert sum(getattr(minute, name) for minute in minutes) == self.counts[name]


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
        if (
            self.store.partitions > 1 and by_name is None
        ):  # or only the partitions that it asks would recover
            self.end_leases_that_ran_out()
        for _ in range(20):
            got = self.backlog.claim(
                Wanted("q", by_name, 1 if by_name else count, limit, LEASE, "n")
            )
            self.recover(got)
            assert len(got.claims) <= count
            for claim in got.claims:
                self.admit(claim, limit, in_order=by_name is None and self.store.partitions == 1)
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
        assert len(claim.tasks) <= most
        self.compare(claim, len(claim.tasks) if self.settings.rate else most)
        for each in scopes:
            if rate := self.settings.limits_of(each)[0]:
                starts = self.starts.get(each, ())
                self.starts[each] = limits.spent(rate, starts, self.now, len(claim.tasks))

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


@slow_on_all_stores
@pytest.mark.parametrize("machine", [Machine, Steered])
def test_the_store_meets_the_specification(new_store, kind, machine):
    check_model(
        lambda: machine(new_store()), examples=20 if kind in ("cluster", "postgres") else 70
    )
