"""Rates, running limits, fairness and pauses, over several nodes."""

import bisect
import random
import time
from collections import Counter
from datetime import timedelta

import pytest
from helpers import Gate, all_stores, each_kind_of_store, until
from inside import leftovers
from servers import Proxy

from tickwright.actors import BacklogWorker, ShardScanner
from tickwright.messages import ClaimLost, Entry, InvalidType, InvalidValue, QueueSettings, Timer


def publish(system, count, tenant="", each=1, **options):
    keys = [f"k{n}" for n in range(count)] * each
    system.backlog.publish_many(Entry("q", key, tenant=tenant, **options) for key in keys)


def claim_all(system, **options):
    return list(iter(lambda: system.backlog.claim("q", **options), None))


def fullest(starts, span):
    """How many starts the fullest half-open window of that length holds."""
    starts = sorted(starts)
    return max(bisect.bisect_left(starts, at + span) - n for n, at in enumerate(starts))


@all_stores
def test_settings_are_stored_and_changed_one_by_one(new_system, store):
    one, other = new_system().backlog, new_system().backlog
    assert one.settings("q") == QueueSettings()
    one.configure("q", rate=(100, timedelta(minutes=1)), running=5, fair=True)
    other.configure("q", running=None, keep_done=60, tenant_rate=[3, 0.5])
    other.pause("q", tenant="é\t")
    other.pause("other")
    expected = {"rate": (100, 60), "tenant_rate": (3, 0.5), "fair": True, "keep_done": 60}
    assert one.all_settings() == {
        "q": QueueSettings(**expected, paused_tenants=("é\t",)),
        "other": QueueSettings(paused=True),
    }
    one.configure("q", **dict.fromkeys(expected))
    one.resume("q", tenant="é\t")
    one.resume("other")
    assert other.all_settings() == {}


@pytest.mark.parametrize(
    ("setting", "error", "cause"),
    [
        ({"rate": 100}, InvalidType, r"\(tasks, seconds\)"),
        ({"rate": "10"}, InvalidType, r"\(tasks, seconds\)"),
        ({"rate": (0, 1)}, InvalidValue, "pause the queue"),
        ({"tenant_rate": (1.5, 1)}, InvalidType, "the tasks of tenant_rate"),
        ({"rate": (1, 0)}, InvalidValue, "the seconds of rate"),
        ({"running": -1}, InvalidValue, "running"),
        ({"tenant_running": True}, InvalidType, "tenant_running"),
        ({"fair": "yes"}, InvalidType, "fair"),
        ({"keep_done": float("nan")}, InvalidValue, "keep_done"),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(system, setting, error, cause):
    with pytest.raises(error, match=cause):
        system.backlog.configure("q", **{"running": 3} | setting)
    assert system.backlog.all_settings() == {}


@all_stores
@pytest.mark.parametrize("each", [1, 7])
def test_a_rate_holds_over_all_nodes_and_is_used(new_system, clock, each):
    nodes, starts = [new_system(), new_system()], []
    nodes[0].backlog.configure("q", rate=(10, 1.0))
    publish(nodes[0], 70 // each, each=each)
    for node in nodes:
        node.spawn(BacklogWorker("q", lambda batch: starts.extend([clock.time_ns()] * len(batch))))
    clock.advance(0)
    assert len(starts) == 10
    nodes[1].backlog.configure("q", rate=(10, 1.0))  # as at a start, which gives no new burst
    clock.advance(3.05)
    assert (len(starts), fullest(starts, 10**9)) == (40, 10)


@all_stores
def test_a_minutes_rate_starts_that_many_in_the_first_minute(system, clock):
    ran = []
    system.backlog.configure("q", rate=(100, 60))
    publish(system, 300)
    system.spawn(BacklogWorker("q", ran.append))
    clock.advance(0)
    assert len(ran) == 100
    clock.advance(59.999)
    assert len(ran) == 100
    clock.advance(0.001)
    assert len(ran) == 200


@each_kind_of_store
def test_no_window_holds_too_many_however_the_tasks_trickle_in(system, clock):
    starts, choose = [], random.Random(1).choice
    system.backlog.configure("q", rate=(100, 60))
    system.spawn(BacklogWorker("q", lambda batch: starts.extend([clock.time_ns()] * len(batch))))
    for number in range(320):
        system.backlog.publish("q", str(number))
        clock.advance(choose([0, 0.01, 0.3, 1]))
    clock.advance(200)
    assert (len(starts), fullest(starts, 60 * 10**9)) == (320, 100)


@each_kind_of_store
def test_claiming_ahead_does_not_get_round_a_high_rate(system, clock):
    system.backlog.configure("q", rate=(1000, 1.0))
    publish(system, 2500)
    starts = []

    def handle(batch):
        starts.append(clock.monotonic_ns())
        if len(starts) == 500:
            clock.jump(0.9)  # for which others wait that were claimed with it

    system.spawn(BacklogWorker("q", handle, concurrency=1))
    clock.advance(10)
    assert len(starts) == 2500 and fullest(starts, 10**9) <= 1000


@all_stores
def test_each_tenant_has_a_rate_of_its_own(system, clock):
    ran = Counter()
    system.backlog.configure("q", tenant_rate=(2, 10))
    for tenant in ("a", "b"):
        publish(system, 9, tenant)
    system.spawn(BacklogWorker("q", lambda batch: ran.update([batch.tenant])))
    clock.advance(9.9)
    publish(system, 9, "c")
    clock.advance(0)
    assert ran == {"a": 2, "b": 2, "c": 2}
    clock.advance(0.2)
    assert ran == {"a": 4, "b": 4, "c": 2}
    system.backlog.configure("q", tenant_rate=None)
    clock.advance(0)
    assert ran.total() == 27


@all_stores
def test_running_limits_count_leases_through_crashes_and_purges(system, clock, store):
    backlog = system.backlog
    publish(system, 9, "a")
    earlier = backlog.claim("q", lease=100)
    backlog.configure("q", running=3, tenant_running=2)
    publish(system, 9, "b")
    held = claim_all(system, lease=10)
    assert sorted(Counter(batch.tenant for batch in [earlier, *held]).values()) == [1, 2]
    backlog.ack(earlier)
    assert len(claim_all(system, lease=10)) == 1
    assert backlog.claim("q", "k8", tenant="b") is None
    clock.jump(9)
    backlog.touch(held[0])
    clock.jump(1)
    assert len(claim_all(system)) == 2
    backlog.configure("q", running=None)
    assert len(claim_all(system)) == 1
    backlog.purge(tenant="a")
    publish(system, 9, "a")
    assert claim_all(system) == []  # as the purged keys' handlers may still be running
    clock.jump(120)
    assert Counter(batch.tenant for batch in claim_all(system)) == {"a": 2, "b": 2}


@all_stores
@pytest.mark.parametrize("limit", ["running", "tenant_running"])
@pytest.mark.parametrize("purge", [{"queue": "q", "key": "first"}, {}])
def test_a_purged_handler_keeps_its_place_until_it_ends(new_system, limit, purge):
    system, ran = new_system(clock=None), []
    system.backlog.configure("q", **{limit: 1})
    system.backlog.publish("q", "first", tenant="t")
    with Gate() as gate:
        system.spawn(BacklogWorker("q", lambda batch: ran.append(batch.key) or gate()))
        gate.wait()
        assert system.backlog.purge(**purge, tenant="t") == 1
        system.backlog.publish("q", "second", tenant="t")
        assert system.backlog.claim("q") is None and ran == ["first"]
    until(lambda: ran == ["first", "second"])


@all_stores
def test_a_freed_place_is_taken_at_once_on_another_node(new_system):
    one, other, running, most = new_system(clock=None), new_system(clock=None), set(), []

    def handle(batch):
        running.add(batch.key)
        most.append(len(running))
        time.sleep(0.002)
        running.discard(batch.key)

    one.backlog.configure("q", tenant_running=2)
    publish(one, 60)
    held = claim_all(one)
    for node in (other, new_system(clock=None)):
        node.spawn(BacklogWorker("q", handle, interval=3600))
    for batch in held:
        one.backlog.ack(batch)
    until(lambda: len(most) == 58)
    assert max(most) <= 2


@all_stores
def test_tenants_take_turns_and_priority_counts_within_one(system, kind):
    publish(system, 3000, "big", priority=9)
    system.backlog.configure("q", fair=True)
    system.backlog.publish("q", "low", tenant="quiet")
    system.timers.set("q", "high", delay=0, tenant="quiet", priority=1)
    system.timers.flush("q", "high", tenant="quiet")
    first = [system.backlog.claim("q") for _ in range(400 if kind == "cluster" else 4)]
    quiet = [batch.key for batch in first if batch.tenant == "quiet"]
    assert quiet == ["high", "low"] or (kind == "cluster" and len(quiet) == 2)


@each_kind_of_store
def test_a_worker_alternates_between_tenants(system, clock):
    order = []
    system.backlog.configure("q", fair=True)
    for tenant in "abc":
        publish(system, 20, tenant)
    system.spawn(BacklogWorker("q", lambda batch: order.append(batch.tenant), concurrency=1))
    clock.advance(0)
    gaps = [
        max(counts.values()) - min(counts.values())
        for counts in (Counter([*order[:n], *"abc"]) for n in range(60))
    ]
    assert len(order) == 60 and max(gaps) <= 2


@all_stores
@pytest.mark.parametrize("tenant", [None, "a"])
def test_a_pause_outlasts_its_node_and_publishing_goes_on(new_system, clock, tenant, store):
    first, ran = new_system(), Counter()
    publish(first, 3, "a")
    first.backlog.pause("q", tenant=tenant)
    first.stop()
    system = new_system()
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("q", lambda batch: ran.update([batch.tenant]), interval=3600))
    system.timers.set_many([Timer("q", "t", delay=1, tenant=each) for each in "ab"])
    clock.advance(5)
    assert (
        ran == ({"b": 1} if tenant else {}) and system.backlog.claim("q", "k0", tenant="a") is None
    )
    assert system.backlog.stats()["q"].oldest_task_age == 5
    system.backlog.resume("q", tenant=tenant)
    clock.advance(0)
    assert ran == {"a": 4, "b": 1}
    assert set(leftovers(store)) <= {"settings"}


@all_stores
def test_nothing_that_was_claimed_ahead_starts_after_a_pause(new_system):
    worker, operator, started = new_system(clock=None), new_system(clock=None), []
    publish(worker, 3000)
    with Gate() as gate:

        def handle(batch):
            started.append(batch.attempt)
            if len(started) == 1000:
                gate()

        worker.spawn(BacklogWorker("q", handle, concurrency=1))
        gate.wait()
        assert operator.backlog.stats()["q"].leased_keys > 1
        operator.backlog.pause("q")
    until(lambda: operator.backlog.stats()["q"].leased_keys == 0)
    assert len(started) == 1000
    operator.backlog.resume("q")
    until(lambda: not operator.backlog.stats())
    assert started == [1] * 3000


@pytest.mark.parametrize(
    "setting", [{"rate": (1, 3600)}, {"tenant_rate": (1, 3600)}, {"running": 1}, {}]
)
def test_a_queue_that_is_held_back_is_not_polled(own_redis, new_system, clock, setting):
    client = new_system(own_redis.url)
    client.backlog.configure("q", **setting) if setting else client.backlog.pause("q")
    publish(client, 50)
    client.backlog.claim("q", lease=3600)
    with Proxy(own_redis.port) as proxy:
        system = new_system(proxy.url)
        system.spawn(BacklogWorker("q", print, interval=3600))
        clock.advance(1)
        calls = proxy.fail_nth(-1, None)
        for _ in range(100):
            clock.advance(1)
        assert calls == []
        system.stop()


@all_stores
def test_a_change_of_order_applies_to_what_already_waits(system, kind):
    backlog = system.backlog
    backlog.configure("q", fair=True)
    publish(system, 2, "a")
    publish(system, 2, "b", priority=1)
    backlog.configure("q", fair=False)
    assert [batch.tenant for batch in claim_all(system)] == [*"bbaa"]


@all_stores
@pytest.mark.parametrize("limit", ["running", "tenant_running"])
def test_a_limit_that_comes_back_counts_only_the_leases_of_now(system, limit):
    backlog = system.backlog
    publish(system, 3)
    backlog.configure("q", **{limit: 1})
    batch = backlog.claim("q")
    backlog.configure("q", **{limit: None})
    backlog.ack(batch)
    backlog.configure("q", **{limit: 1})
    assert len(claim_all(system)) == 1


@all_stores
def test_a_lease_whose_place_was_given_away_is_not_renewed(system, clock):
    system.backlog.configure("q", running=1)
    publish(system, 2)
    batch = system.backlog.claim("q", "k0", lease=1)
    clock.jump(1)
    assert system.backlog.claim("q", "k1")
    with pytest.raises(ClaimLost):
        system.backlog.touch(batch)


def test_a_last_attempt_that_waits_to_run_alone_obeys_a_pause(system, clock):
    ran = []
    publish(system, 1)
    system.backlog.claim("q", lease=1)
    clock.jump(1)
    with Gate() as gate:
        system.backlog.publish("other", "k")
        system.spawn(BacklogWorker("other", gate))
        gate.wait()
        system.spawn(BacklogWorker("q", ran.append, attempts=2))
        until(lambda: system.backlog.list("q")[0].attempts == 2)
        system.backlog.pause("q")
    clock.advance(60)
    assert ran == []
    system.backlog.resume("q")
    clock.advance(0)
    assert [batch.attempt for batch in ran] == [2]


@pytest.mark.parametrize("kind", ["cluster"])
@pytest.mark.parametrize("tenant", [None, ""])
def test_a_resume_that_was_cut_short_on_a_cluster_is_finished(system, clock, tenant):
    ran, queues = [], system._link.store.queues
    publish(system, 50)
    system.backlog.pause("q", tenant=tenant)
    next(
        queues.configure("q", {"paused": False})
        if tenant is None
        else queues.pause_tenant("q", "", False)
    )
    system.spawn(BacklogWorker("q", ran.append))
    clock.advance(2)
    assert len(ran) == 50
