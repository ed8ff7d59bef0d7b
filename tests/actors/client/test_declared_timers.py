"""Timers that a service sets at every start."""

from datetime import timedelta

import pytest
from helpers import all_stores, each_kind_of_store, in_thread
from servers import Cluster, Proxy

from tickwright.actors import BacklogWorker, ShardScanner
from tickwright.messages import GetStats, InvalidValue, Timer


def keys(system):
    return sorted(timer.key for timer in system.timers.list())


@each_kind_of_store
@pytest.mark.parametrize(
    ("first", "second", "due"),
    [
        ({"every": 100}, {"every": 100}, 100),
        ({"every": 100}, {"every": 200}, 230),
        ({"every": 100, "delay": 50}, {"every": 100, "delay": 50}, 50),
        ({"delay": 100}, {"delay": 100}, 100),
        ({"delay": 100}, {"delay": 70.5}, 100.5),
        ({"delay": 100}, {"every": 100}, 130),
        ({"at": 100}, {"at": 130}, 130),
        ({"at": 50, "every": 100}, {"at": 60, "every": 100}, 60),
        ({"at": 150, "every": 100}, {"at": 50, "every": 100}, 50),
        ({"cron": "10 * * * * *"}, {"cron": "10 * * * * *"}, 10),  # overdue, and it still fires
        ({"cron": "0 7 * * *"}, {"cron": "0 7 * * *", "tz": "Europe/Paris"}, 6 * 3600),
    ],
)
def test_an_update_keeps_the_due_time_of_the_same_schedule(system, clock, first, second, due):
    began = clock.now()
    for payload, schedule in enumerate([first, second, second]):
        at = {"at": began + timedelta(seconds=schedule["at"])} if "at" in schedule else {}
        options = schedule | at | {"payload": payload, "priority": payload}
        assert system.timers.set("q", "k", **options, if_exists="update")
        clock.jump(1 if payload else 30)
    timer = system.timers.get("q", "k")
    assert ((timer.due_at - began).total_seconds(), timer.payload, timer.priority) == (due, 2, 2)


@each_kind_of_store
def test_an_update_does_not_fire_a_beat_again(system, clock):
    ran, anchor = [], clock.now()
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("q", ran.append))
    for _ in range(5):
        system.timers.set("q", "k", at=anchor, every=100, if_exists="update")
        clock.advance(30)
    assert len(ran) == 2


@all_stores
def test_a_group_is_exactly_what_was_last_declared(new_system, clock):
    old, new = new_system(), new_system()
    old.timers.set("q", "by hand", delay=999)
    old.timers.declare("g", [Timer("q", key, every=100, tenant="t\t") for key in "abc"])
    due = old.timers.get("q", "a", tenant="t\t").due_at
    clock.jump(10)
    new.timers.declare(
        "g2", [Timer("q", "c", every=100, tenant="t\t")]
    )  # it moves to another group
    new.timers.declare("g", [Timer("q", key, every=100, tenant="t\t", payload=1) for key in "ad"])
    assert keys(new) == ["a", "by hand", "c", "d"]
    timer = new.timers.get("q", "a", tenant="t\t")
    assert (timer.due_at, timer.payload) == (due, 1)
    old.spawn(ShardScanner())
    clock.advance(10)  # and the earlier caller doesn't declare again
    new.timers.declare("g", [])
    clock.advance(10)
    assert keys(new) == ["by hand", "c"]


@each_kind_of_store
@pytest.mark.parametrize("by", ["empty list", "erase"])
def test_groups_that_have_ended_do_not_pile_up(system, clock, tmp_path, by):
    sizes = []
    for tenant in "abcdef":
        system.timers.declare(tenant, [Timer("q", "k", every=999, tenant=tenant)])
        system.erase(tenant=tenant) if by == "erase" else system.timers.declare(tenant, [])
        clock.jump(3 * 86400)
        system.transfer.export(tmp_path / tenant)
        sizes.append(len((tmp_path / tenant).read_text().splitlines()))
    assert sizes == [3] * 6  # the first line, the last, and the note of the latest end


@each_kind_of_store
@pytest.mark.parametrize("days", [0, 3])
def test_an_earlier_caller_does_not_restore_a_group_that_has_ended(new_system, clock, days):
    old, new = new_system(), new_system()
    old.timers.declare("g", [Timer("q", "a", every=999)])
    new.timers.declare("g", [])
    clock.jump(days * 86400)
    new.timers.declare("other", [])  # which drops the notes of old ends
    old.health()
    assert keys(old) == []


def test_a_group_that_has_ended_stays_away_from_an_emptied_store(own_redis, new_system):
    old, new = new_system(own_redis.url), new_system(own_redis.url)
    for group in ("ended", "standing"):
        old.timers.declare(group, [Timer("q", group, every=999)])
    new.timers.declare("ended", [])
    old.health()
    own_redis.client.flushall()
    old.health()
    assert keys(old) == ["standing"]


def test_a_group_comes_back_to_a_store_that_went_back_to_a_snapshot(own_redis, new_system, clock):
    system, client = new_system(own_redis.url), own_redis.client
    system.spawn(ShardScanner())
    clock.advance(5)
    snapshot = {key: client.dump(key) for key in client.scan_iter()}
    system.timers.declare("g", [Timer("q", "a", cron="@yearly")])
    clock.advance(3 * 86400)
    with client.pipeline() as going_back:
        going_back.flushall()
        for key, value in snapshot.items():
            going_back.restore(key, 0, value)
        going_back.execute()
    assert keys(system) == []
    clock.advance(5)
    assert keys(system) == ["a"]


@each_kind_of_store
def test_of_many_who_declare_at_once_one_wins_whole(new_system):
    systems = [new_system(clock=None) for _ in range(6)]
    lists = [[Timer("q", f"{n}-{i}", every=999) for i in range(5)] for n in range(6)]
    calls = [in_thread(s.timers.declare, "g", each) for s, each in zip(systems, lists, strict=True)]
    assert [call.result() for call in calls] == [None] * 6
    assert keys(systems[0]) in [[timer.key for timer in each] for each in lists]


@pytest.mark.parametrize(
    ("second", "cause"),
    [(Timer("q", "b", every=2), "listed twice"), (Timer("q", "c"), "needs one of")],
)
def test_a_bad_declaration_changes_nothing(system, second, cause):
    system.timers.declare("g", [Timer("q", "a", every=1)])
    with pytest.raises(InvalidValue, match=cause):
        system.timers.declare("g", [Timer("q", "b", every=1), second])
    assert keys(system) == ["a"]


@pytest.mark.parametrize("by", ["scanner", "health"])
def test_declared_timers_come_back_to_an_emptied_store(own_redis, new_system, clock, by):
    system = new_system(own_redis.url)
    system.timers.declare("g", [Timer("q", "a", cron="@daily"), Timer("q", "b", every=999)])
    system.timers.cancel("q", "b")
    if by == "scanner":
        system.spawn(ShardScanner())
    clock.advance(5)
    assert system.health().ok and keys(system) == ["a"]
    own_redis.client.flushall()
    clock.advance(5) if by == "scanner" else system.health()
    assert keys(system) == ["a", "b"]


@each_kind_of_store
def test_a_day_on_a_manual_clock_polls_only_at_its_ends(system, clock):
    ran = []
    actors = [system.spawn(ShardScanner()), system.spawn(BacklogWorker("q", ran.append))]
    system.timers.set("q", "k", cron="@hourly")
    clock.advance(86400)
    assert (len(ran), [actor.ask(GetStats()).ticks for actor in actors]) == (24, [2, 2])


@pytest.mark.parametrize("failing", range(12))
def test_a_restore_that_fails_midway_is_repeated(own_redis, new_system, failing):
    with Proxy(own_redis.port) as proxy:
        system = new_system(proxy.url)
        system.timers.declare("g", [Timer("q", key, every=999) for key in "ab"])
        own_redis.client.flushall()
        proxy.fail_nth(failing, "before")
        system.health()
        proxy.fault = lambda request: None
        system.health()
        assert keys(system) == ["a", "b"]
        system.stop()


def test_declared_timers_come_back_to_one_emptied_server_of_a_cluster(new_system, tmp_path):
    with Cluster(tmp_path) as cluster:
        system = new_system(cluster.url)
        system.timers.declare("g", [Timer("q", f"k{n}", every=999) for n in range(30)])
        for server in cluster.nodes:
            server.client.flushall()
            system.health()
            assert len(keys(system)) == 30
        system.stop()


@all_stores
def test_one_that_does_not_repeat_fires_once_until_its_declaration_changes(new_system, clock):
    ran, worker, at = [], new_system(), clock.now() + timedelta(seconds=5)
    worker.spawn(ShardScanner())
    worker.spawn(BacklogWorker("q", lambda batch: ran.append((batch.key, batch[0].payload))))
    for payload in (1, 1, 1, 2, 2):
        listed = [Timer("q", "at", at=at), Timer("q", "delay", delay=6, payload=payload)]
        new_system().timers.declare("g", listed)
        clock.advance(10)
    assert ran == [("at", None), ("delay", 1), ("delay", 2)]
