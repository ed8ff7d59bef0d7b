"""`health()` and the figures tell of what would otherwise be silent."""

import os
from datetime import timedelta

import pytest
from helpers import all_stores, command, each_kind_of_store, run_python, until
from inside import damage, postgres_of, sqlite_of
from prometheus_client import CollectorRegistry
from rooms import Misfit, Room
from servers import Cluster

from tickwright.actors import ActorSystem, BacklogWorker, PrometheusCollector, ShardScanner
from tickwright.messages import QueueStats, StoreUnavailable


def problems(system):
    health = system.health()
    assert health.status == ("degraded" if health.problems else "ok")
    return " ".join(health.problems)


@pytest.mark.parametrize(
    ("setting", "cause"), [("maxmemory", "memory"), ("min-replicas-to-write", "replicas")]
)
def test_a_redis_that_refuses_writes(new_system, own_redis, setting, cause):
    system = new_system(own_redis.url)
    system.timers.set("q", "k", delay=1)
    own_redis.client.config_set(setting, 1)
    assert cause in problems(system)
    own_redis.client.config_set(setting, 0)
    assert problems(system) == ""


def test_other_nodes_see_that_too(new_system, own_redis, node, clock):
    system = node("a", store=own_redis.url)
    own_redis.client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailable):
        system.timers.set("q", "k", delay=1)
    clock.advance(5)
    assert "memory" in system.nodes.list()[0].health.problems[0]
    own_redis.client.config_set("maxmemory", 0)
    clock.advance(5)
    assert system.nodes.list()[0].health.ok
    system.stop()


def test_a_full_disk(store):
    code = """
        import resource, sys
        from tickwright.actors import ActorSystem

        system = ActorSystem(sys.argv[1])
        system.timers.set("q", "k", delay=9)
        for limit in (0, resource.RLIM_INFINITY):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            print(system.health().status)
    """
    assert run_python(code, store).stdout.split() == ["degraded", "ok"]


@pytest.mark.parametrize("how", ["restart", "flush"])
def test_a_redis_that_came_back_empty(new_system, own_redis, caplog, how):
    system = new_system(own_redis.url)
    system.timers.set("q", "k", delay=1)
    if how == "restart":
        own_redis.kill()
        own_redis.start()
    else:
        own_redis.client.flushall()
    newcomer = new_system(own_redis.url)
    newcomer.timers.set("q", "new", delay=1)
    assert ["came back empty" in problems(system) for _ in range(2)] == [True, True]
    assert caplog.text.count("came back empty") == 1
    assert problems(newcomer) == ""


def test_one_primary_of_a_cluster_that_came_back_empty(new_system, tmp_path):
    with Cluster(tmp_path) as cluster:
        system = new_system(cluster.url)
        system.timers.stats()
        cluster.nodes[0].client.flushall()
        assert "came back empty" in problems(system)
        system.stop()


def test_a_file_that_was_deleted(system, store):
    system.timers.set("q", "k", delay=1)
    os.unlink(store.removeprefix("sqlite:///"))
    assert "deleted or replaced" in problems(system)


@all_stores
def test_parked_spots(node, new_system, clock):
    client = new_system()
    client.spots.start("r", Room())
    assert "1 of type Room have no node" in problems(client)
    a = node("a")
    clock.advance(1)
    assert problems(a) == problems(client) == ""
    client.spots.tell("misfit", None, start=Misfit())
    clock.advance(1)
    assert "1 of type Room can't be decoded" in problems(a)
    client.spots.stop("misfit")
    assert problems(a) == ""


@all_stores
def test_the_age_of_a_task_that_is_stuck(system, clock):
    def ages():
        stats = system.backlog.stats()["q"]
        return round(stats.oldest_age, 3), round(stats.oldest_task_age, 3)

    backlog = system.backlog
    backlog.publish("q", "k", 1)
    clock.jump(10)
    backlog.publish("q", "k", 2)
    assert ages() == (10, 10)
    batch = backlog.claim("q", limit=1)
    clock.jump(20)
    assert ages() == (0, 30)
    backlog.fail(batch, delay=60)
    clock.jump(30)
    assert ages() == (0, 60)
    clock.jump(30)
    backlog.ack(backlog.claim("q"))
    assert ages() == (0, 80)
    backlog.fail(backlog.claim("q", attempts=1))
    assert ages() == (0, 0)
    backlog.publish("q", "young")
    backlog.retry("q")
    backlog.claim("q", "k")
    assert ages() == (0, 80)
    assert backlog.stats()["q"] == QueueStats(2, 1, 0, 0, oldest_task_age=80)


def test_status_and_metrics_show_that_age_and_each_workers_queue(new_system, store):
    system, registry = new_system(clock=None), CollectorRegistry()
    registry.register(PrometheusCollector(system))
    system.timers.set("stuck", "k", at=system.clock.now() - timedelta(hours=3))
    system.timers.flush("stuck", "k")
    system.backlog.claim("stuck")
    system.spawn(BacklogWorker("emails", print))
    until(system.nodes.list)
    age = registry.get_sample_value("tickwright_queue_oldest_task_age_seconds", {"queue": "stuck"})
    assert age == pytest.approx(3 * 3600, abs=60)
    labels = {"actor": "BacklogWorker", "queue": "emails"}
    assert registry.get_sample_value("tickwright_worker_queue", labels) == 1
    shown = command("status", "--store", store).stdout
    assert "Oldest task" in shown and "3h" in shown and "queue emails" in shown


def test_the_collector_describes_all_that_it_collects(tmp_path):
    with ActorSystem(f"sqlite:///{tmp_path}/jobs.db") as system:
        collector = PrometheusCollector(system)
        described = [(family.name, family.type) for family in collector.describe()]
        assert list(tmp_path.iterdir()) == []
        system.timers.stats()
        assert described == [(family.name, family.type) for family in collector.collect()]


@all_stores
def test_a_clock_that_is_set_back(system, clock, caplog):
    ran = []
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("q", lambda batch: ran.append(batch.key)))
    system.timers.set("q", "beat", every=1)
    system.timers.set("q", "instant", at=clock.now() + timedelta(seconds=10), every=1)
    clock.advance(3)
    clock.step_wall(-3600)
    system.timers.set("q", "since", delay=1800, every=1)
    clock.advance(10)
    assert ran.count("beat") >= 12 and set(ran) == {"beat"}
    assert "went back by 3600 s" in problems(system)
    assert caplog.text.count("went back") == 1
    system.timers.cancel("q", "beat")
    clock.jump(3600)
    clock.advance(2)
    assert problems(system) == "" and "instant" in ran


@each_kind_of_store
def test_a_clock_that_is_set_forward_is_no_problem(system, clock):
    system.spawn(ShardScanner())
    clock.advance(2)
    clock.step_wall(3600)
    clock.advance(2)
    assert problems(system) == ""


@each_kind_of_store
def test_a_cron_timer_that_cannot_be_read_shows(system, store, clock):
    system.timers.set("q", "nightly", cron="0 3 * * *", tz="Europe/Berlin")
    if store.startswith("redis"):
        damage(store, b"Europe/Berlin", b"Europe/Nowher")
    else:
        with (sqlite_of if store.startswith("sqlite") else postgres_of)(store) as connection:
            connection.execute("UPDATE waiting_timers SET cron = replace(cron, 'Berlin', 'Nowher')")
    system.spawn(ShardScanner(interval=86400))
    clock.advance(86400)
    unserved, problem = system.health().problems
    assert "no worker takes the queue 'q'" in unserved
    assert "'nightly'" in problem and "Europe/Nowher" in problem
    system.timers.cancel("q", "nightly")
    system.backlog.ack(system.backlog.claim("q"))
    assert system.health().ok
