"""Opening a store, and what happens when it misbehaves."""

import asyncio
import contextlib
import logging
import signal
import time
import traceback
from queue import SimpleQueue

import pytest
from helpers import Gate, all_stores, in_thread, run_python, until
from inside import expires, postgres_of, redis_of, sqlite_of
from servers import Cluster, Proxy, Redis

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import (
    Entry,
    GetStats,
    Pause,
    StoreFailed,
    StoreMismatch,
    StoreRecovered,
    StoreUnavailable,
    Tick,
    Timer,
)


def with_option(store, option):
    return f"{store}{'&' if '?' in store else '?'}{option}"


@all_stores
def test_another_shard_count_or_a_newer_format_is_refused(new_system, store, kind):
    new_system().timers.set("q", "k", delay=1)
    with pytest.raises(StoreMismatch, match="16 shards, not 4"):
        new_system(with_option(store, "shards=4")).timers.get("q", "k")
    if kind == "sqlite":
        with sqlite_of(store) as connection:
            connection.execute("PRAGMA user_version = 4")
    elif kind == "postgres":
        with postgres_of(store) as connection:
            connection.execute("UPDATE tickwright_store SET format = 4")
    else:
        with redis_of(store) as (client, keys):
            client.hset(next(key for key in keys if key.endswith(b":meta:store")), "format", 4)
    with pytest.raises(StoreMismatch, match="format 4"):
        new_system().timers.get("q", "k")


def test_a_file_that_is_not_ours_is_left_alone(new_system, store, tmp_path):
    with sqlite_of(store) as connection:
        connection.execute("CREATE TABLE users (id)")
    with pytest.raises(StoreMismatch, match="its own file"):
        new_system().timers.list()
    with sqlite_of(store) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    with pytest.raises(StoreMismatch, match="not a database"):
        new_system(f"sqlite:///{tmp_path}/notes.txt").timers.list()
    with pytest.raises(StoreUnavailable, match="folder"):
        new_system(f"sqlite:///{tmp_path}/missing/x.db").timers.list()


def test_processes_open_a_new_file_at_once(system, store):
    code = """
        import sys
        from tickwright.actors import ActorSystem

        with ActorSystem(sys.argv[1]) as system:
            for number in range(100):
                system.backlog.publish("q", "k", number)
    """
    runs = [in_thread(run_python, code, store) for _ in range(4)]
    assert [run.result().stderr for run in runs] == [""] * 4
    assert system.backlog.stats()["q"].depth == 400


def test_memory_and_socket_stores(new_system, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with Redis(folder, "--unixsocket", folder / "r"):
        for store in ("sqlite:///:memory:", f"unix://{folder}/r?db=3"):
            system = new_system(store)
            system.backlog.publish("q", "k", 1)
            assert system.backlog.claim("q")[0].payload == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("jobs.db", "must be a URL"),
        ("sqlite://jobs.db", "sqlite:///relative.db"),
        ("sqlite:///x.db?synchronous=off", "synchronous"),
        ("sqlite:///x.db?shard=4", "'shard'"),
        ("redis://127.0.0.1/zero", "database number"),
        ("redis://127.0.0.1?prefix={a}", "braces"),
        ("redis://127.0.0.1?shards=0", "shards"),
        ("redis://127.0.0.1:99999", "port"),
        ("redis+sentinel://127.0.0.1:1", "/name"),
        ("redis://:hunter2/x@127.0.0.1", "%2F"),
        ("redis://:12?hunter2@127.0.0.1", "options"),
        ("reds://:hunter2@127.0.0.1", "must be a URL"),
    ],
)
def test_a_bad_url_is_refused_at_once(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        ActorSystem(url)
    assert "hunter2" not in str(caught.value)


def test_no_password_is_logged_or_raised(new_system, tmp_path, caplog, clock):
    caplog.set_level(logging.DEBUG)
    with Redis(tmp_path, "--requirepass", "hunter2/a") as server:
        right, wrong = (f"redis://:hunter2%2F{c}@127.0.0.1:{server.port}" for c in "ab")
        assert new_system(right).timers.set("q", "k", delay=1)
        others = [wrong.replace("redis", f"redis+{kind}", 1) for kind in ("cluster", "sentinel")]
        for url in (wrong, others[0], others[1] + "/main"):
            system = new_system(url)
            system.spawn(ShardScanner())
            clock.advance(0)
            with pytest.raises(StoreUnavailable) as caught:
                system.timers.get("q", "k")
            told = "".join(traceback.format_exception(caught.value)) + str(system.health())
            assert "hunter2" not in told + caplog.text


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
def test_a_redis_that_may_evict_our_keys_is_refused(new_system, own_redis, policy):
    own_redis.client.config_set("maxmemory-policy", policy)
    running = new_system(own_redis.url)
    running.timers.set("q", "k", delay=1)  # without a limit it evicts nothing
    own_redis.client.config_set("maxmemory", "1gb")
    with pytest.raises(StoreMismatch, match=f"noeviction, in place of {policy}"):
        new_system(own_redis.url).timers.set("q", "k", delay=1)
    assert "noeviction" in str(running.health().problems)


def test_what_a_volatile_policy_may_evict_costs_no_promise(new_system, own_redis, clock):
    system = new_system(own_redis.url)
    backlog, client = system.backlog, own_redis.client
    backlog.configure("q", rate=(2, 3600), running=5, keep_done=3600)
    id = backlog.publish("q", "k", id="once")
    backlog.publish_many([Entry("q", "l"), Entry("q", "m")])
    system.spawn(BacklogWorker("q", lambda batch: batch.done(batch[0], result="result")))
    clock.advance(0)
    for key in client.scan_iter():
        if client.ttl(key) >= 0:
            client.delete(key)
    backlog.publish("q", "k", id="once")
    assert backlog.claim("q") is None
    assert (backlog.get("q", "k", id).result, backlog.stats()["q"].depth) == ("result", 1)


@pytest.mark.parametrize("kind", ["cluster"])
def test_shards_spread_over_the_primaries(system, store):
    system.timers.set_many(Timer("q", str(n), delay=1) for n in range(300))
    with redis_of(store) as (client, keys):
        assert len({client.keyslot(key) for key in keys}) == 16
        homes = [
            client.get_node_from_key(key).port for key in keys if key.endswith(b":timer-order")
        ]
    assert sorted(map(homes.count, set(homes))) == [5, 5, 6]


@pytest.mark.parametrize("kind", ["redis"])
def test_a_failing_shard_holds_up_no_other(system, store, clock):
    system.timers.set_many(Timer("q", str(n), delay=1) for n in range(300))
    with redis_of(store) as (client, keys):
        broken = next(key for key in keys if key.endswith(b":timer-order"))
        stuck = client.zcard(broken)
        client.rename(broken, b"aside:" + broken)
        client.set(broken, "wrong type")
        scanner = system.spawn(ShardScanner())
        clock.advance(1)
        assert system.backlog.stats()["q"].depth == 300 - stuck
        assert system.health().status == "degraded"
        client.rename(b"aside:" + broken, broken)
    clock.advance(2)
    assert system.backlog.stats()["q"].depth == 300
    assert system.health().ok and scanner.ask(GetStats()).restarts == 0


def test_a_silent_primary_holds_up_no_other(new_system, tmp_path):
    with Cluster(tmp_path) as cluster:
        system, keys = new_system(f"{cluster.url}?timeout=0.3", clock=None), set()
        system.timers.set_many(Timer("q", str(n), delay=0) for n in range(300))
        cluster.nodes[0].process.send_signal(signal.SIGSTOP)
        system.spawn(ShardScanner())
        system.spawn(BacklogWorker("q", lambda batch: keys.add(batch.key)))
        until(lambda: len(keys) > 170)
        assert system.health().status == "degraded"
        cluster.nodes[0].process.send_signal(signal.SIGCONT)
        until(lambda: len(keys) == 300)
        system.stop()


def test_an_outage_degrades_and_passes(new_system, tmp_path, clock):
    with Redis(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        system, seen, events = new_system(server.url), [], []
        system.subscribe(events.append, StoreFailed, StoreRecovered)
        system.spawn(ShardScanner())
        system.spawn(BacklogWorker("q", seen.append))
        system.timers.set("q", "k", delay=5)
        server.kill()
        clock.advance(10)
        assert (system.health().status, len(system.health().problems)) == ("degraded", 2)
        with pytest.raises(StoreUnavailable):
            system.backlog.publish("q", "k")
        server.start()
        clock.advance(4)
        assert system.health().ok and len(seen) == 1
        assert [type(event) for event in events] == [StoreFailed] * 2 + [StoreRecovered] * 2
        assert [stats.restarts for stats in system.stats().values()] == [0, 0]
        system.stop()


@pytest.mark.parametrize("has_dead_letter", [False, True])
def test_a_depth_that_redis_counted_twice_is_right_once_the_queue_empties(
    new_system, own_redis, has_dead_letter
):
    """As when Redis replays the first half of a script from a torn append-only file."""
    backlog = new_system(own_redis.url).backlog
    if has_dead_letter:
        backlog.publish("q", "bad")
        backlog.fail(backlog.claim("q", attempts=1))
    backlog.publish("q", "k")
    (depths,) = own_redis.client.keys("*:depths")
    own_redis.client.hincrby(depths, "q", 60)
    backlog.ack(backlog.claim("q"))
    left = {name: (queue.depth, queue.dead) for name, queue in backlog.stats().items()}
    assert left == ({"q": (0, 1)} if has_dead_letter else {})


def test_a_full_redis_refuses_producers_and_still_drains(new_system, own_redis, clock):
    system, seen = new_system(own_redis.url), []
    system.timers.set("q", "k", delay=1)
    own_redis.client.config_set("maxmemory", 1)
    own_redis.client.script_flush()
    with pytest.raises(StoreUnavailable, match="memory"):
        system.timers.set("q", "other", delay=1)
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("q", seen.append))
    clock.advance(1)
    assert len(seen) == 1


def test_a_held_write_lock_is_an_outage(new_system, store):
    system = new_system(with_option(store, "timeout=0.5"))
    system.timers.set("q", "k", delay=0)
    scanner = system.spawn(ShardScanner())
    scanner.ask(Pause())
    with sqlite_of(store) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match=r"locked|busy"):  # or behind another of ours
            system.backlog.publish("q", "k")
        assert scanner.ask(Tick()).errors == 1
    assert scanner.ask(Tick()).fired == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_lost_reply_neither_doubles_nor_loses(new_system, own_redis, clock, when):
    with Proxy(own_redis.port) as proxy:
        system, seen = new_system(proxy.url), []
        system.backlog.publish("warm", "up")
        proxy.fail_nth(0, when)
        with pytest.raises(StoreUnavailable):
            system.backlog.publish("q", "k", id="x")
        assert ("q" in system.backlog.stats()) == (when == "after")
        system.backlog.publish("q", "k", id="x")

        def handle(batch):
            seen.extend(batch)
            proxy.fail_nth(0, when)  # the acknowledgement

        system.spawn(BacklogWorker("q", handle))
        clock.advance(300)
        assert len(seen) == 1 and "q" not in system.backlog.stats()
        system.stop()


LATE_CALLS = {
    "set": lambda system: system.timers.set("q", "k", delay=0, payload="late"),
    "cancel": lambda system: system.timers.cancel("q", "k"),
    "flush": lambda system: system.timers.flush("q", "k"),
    "purge": lambda system: system.backlog.purge("q", "k"),
    "publish": lambda system: system.backlog.publish("q", "k"),
}


@pytest.mark.parametrize("call", LATE_CALLS.values(), ids=LATE_CALLS)
def test_a_call_that_timed_out_cannot_overtake_a_later_one(new_system, own_redis, call):
    def scripts_run():
        return own_redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]

    with Proxy(own_redis.port) as proxy, Gate() as network:
        system = new_system(with_option(proxy.url, "timeout=0.5"))
        call(system)  # so that Redis has its script
        system.backlog.purge("q", "k")
        proxy.fail_nth(0, network)
        with pytest.raises(StoreUnavailable):
            call(system)
        system.timers.set("q", "k", delay=60, payload="confirmed")
        before = scripts_run()
        network.open()
        until(lambda: scripts_run() > before)
        assert system.timers.get("q", "k").payload == "confirmed"
        assert system.backlog.stats() == {}
        (marker,) = own_redis.client.keys("*:void:*")
        assert expires(own_redis.client, marker)
        system.stop()


def test_a_look_that_failed_leaves_no_trace(new_system, own_redis):
    with Proxy(own_redis.port) as proxy:
        system = new_system(proxy.url)
        system.timers.set("q", "k", delay=60)
        keys, timers, backlog = sorted(own_redis.client.keys()), system.timers, system.backlog
        looks = [timers.list, timers.stats, backlog.stats, system.nodes.list, system.spots.list]
        for look in [*looks, lambda: timers.get("q", "k"), lambda: backlog.dead("q")]:
            proxy.fail_nth(0, "before")
            with pytest.raises(StoreUnavailable):
                look()
            look()
        assert sorted(own_redis.client.keys()) == keys
        system.stop()


def test_a_full_redis_is_drained_after_a_lost_reply(new_system, own_redis):
    with Proxy(own_redis.port) as proxy:
        system = new_system(proxy.url)
        system.backlog.publish("q", "k")
        proxy.fail_nth(0, "after")
        with pytest.raises(StoreUnavailable):
            system.backlog.publish("q", "k")
        own_redis.client.config_set("maxmemory", 1)
        assert system.backlog.ack(system.backlog.claim("q")) == 0
        system.stop()


def test_sentinel_failover(new_system, tmp_path):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(Redis(tmp_path, "--repl-diskless-sync-delay", 0))
        replica = stack.enter_context(Redis(tmp_path, "--replicaof", "127.0.0.1", primary.port))
        until(lambda: replica.client.info()["master_link_status"] == "up")
        config = f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        config += "sentinel down-after-milliseconds main 500\nsentinel failover-timeout main 2000\n"
        sentinel = stack.enter_context(Redis(tmp_path, "--sentinel", config=config))
        until(lambda: [s for s in sentinel.client.sentinel_slaves("main") if s["master-port"]])
        system = new_system(f"redis+sentinel://127.0.0.1:{sentinel.port}/main", clock=None)
        system.backlog.publish("q", "replicated")
        until(lambda: replica.client.keys("*:task-keys:q"))

        replica.process.send_signal(signal.SIGSTOP)
        primary.client.client_kill_filter(_type="slave")
        lost = system.backlog.claim("q")  # a write that the failover loses
        primary.kill()
        replica.process.send_signal(signal.SIGCONT)

        seen = SimpleQueue()
        system.spawn(BacklogWorker("q", seen.put))
        batch = seen.get(timeout=60)
        assert batch.key == "replicated" and batch.fence > lost.fence
        system.backlog.publish("q", "later")
        assert seen.get(timeout=10).key == "later"
        system.stop()


def test_an_outage_past_the_lease_spends_no_last_attempt(new_system, store):
    system, runs = new_system(with_option(store, "timeout=0.05"), clock=None), SimpleQueue()

    async def handle(batch):
        runs.put("began")
        try:
            await asyncio.Event().wait()
        finally:
            runs.put("cancelled")

    system.spawn(BacklogWorker("q", handle, lease=0.5, attempts=1))
    until(lambda: works(system.backlog.publish, "q", "k", id="x"))
    assert runs.get(timeout=20) == "began"
    with sqlite_of(store) as connection:
        connection.execute("PRAGMA busy_timeout = 10000")
        connection.execute("BEGIN IMMEDIATE")
        assert runs.get(timeout=20) == "cancelled"
    assert runs.get(timeout=20) == "began"
    system.stop(0.1)


def works(call, *args, **kwargs):
    with contextlib.suppress(StoreUnavailable):
        return call(*args, **kwargs)


def test_a_cluster_client_finds_slots_that_get_an_owner(new_system, tmp_path):
    with Cluster(tmp_path, "--cluster-require-full-coverage", "no") as cluster:
        for node in cluster.nodes:
            node.client.execute_command("CLUSTER", "DELSLOTSRANGE", 0, 5460)
        system = new_system(cluster.url)
        key = next(k for k in map(str, range(99)) if not works(system.backlog.publish, "q", k))
        cluster.nodes[0].client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 5460)
        until(lambda: works(system.backlog.publish, "q", key))
        system.stop()


def test_a_cluster_client_finds_a_silent_primarys_successor(new_system, tmp_path):
    with Cluster(tmp_path) as cluster:
        system, (silent, heir, third) = new_system(f"{cluster.url}?timeout=0.3"), cluster.nodes
        system.timers.stats()
        silent.process.send_signal(signal.SIGSTOP)
        key = next(k for k in map(str, range(99)) if not works(system.backlog.publish, "q", k))
        heirs_id = heir.client.execute_command("CLUSTER", "MYID")
        for node in (heir, third):
            with node.client.pipeline(transaction=False) as commands:
                for slot in range(5461):
                    commands.execute_command("CLUSTER", "SETSLOT", slot, "NODE", heirs_id)
                commands.execute()
        until(lambda: works(system.backlog.publish, "q", key))
        system.stop()


def test_a_cluster_client_follows_slots_that_move(new_system, tmp_path):
    with Cluster(tmp_path) as cluster:
        system, (source, heir, _) = new_system(cluster.url), cluster.nodes
        system.timers.set_many(Timer("q", str(n), delay=9) for n in range(100))
        ids = [node.client.execute_command("CLUSTER", "MYID") for node in (source, heir)]
        slot = source.client.execute_command("CLUSTER", "KEYSLOT", source.client.keys()[0])
        heir.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[0])
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[1])
        with pytest.raises(StoreUnavailable):
            system.timers.stats()
        keys = source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100)
        source.client.migrate("127.0.0.1", heir.port, keys, 0, 5000)
        for node in (heir, source):
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", ids[1])
        assert system.timers.stats().waiting == 100 and system.health().ok
        system.stop()


def test_a_cluster_client_repeats_no_call_whose_reply_was_lost(new_system, tmp_path):
    with Cluster(tmp_path) as cluster, contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(node.port)) for node in cluster.nodes]
        for node, proxy in zip(cluster.nodes, proxies, strict=True):
            node.client.config_set("cluster-announce-port", proxy.port)
        asked = cluster.nodes[0].client.execute_command
        until(lambda: {row[2][1] for row in asked("CLUSTER", "SLOTS")} == {p.port for p in proxies})
        system = new_system(cluster.url)
        system.backlog.publish("q", "k")
        for proxy in proxies:
            proxy.fail_nth(0, "after")
        with pytest.raises(StoreUnavailable):
            system.backlog.publish("q", "k")
        assert until(lambda: works(system.backlog.stats))["q"].depth == 2
        system.stop()


def test_a_dead_primary_costs_no_lease_on_the_others(new_system, tmp_path):
    with Cluster(tmp_path) as cluster, Gate() as gate:
        system, batches = new_system(cluster.url, clock=None), []
        system.timers.stats()
        cluster.nodes[0].kill()
        next(k for k in map(str, range(99)) if works(system.backlog.publish, "q", k))
        worker = BacklogWorker("q", lambda batch: batches.append(batch) or gate(), lease=1.2)
        system.spawn(worker)
        gate.wait()
        began = time.monotonic()
        until(lambda: batches[0].lost or time.monotonic() > began + 4)
        assert not batches[0].lost
        gate.open()
        system.stop()


def test_every_primary_is_checked_and_a_plain_url_is_refused(new_system, tmp_path):
    with Cluster(tmp_path) as cluster:
        for node in cluster.nodes:
            with pytest.raises(StoreMismatch, match=r"redis\+cluster"):
                new_system(node.url).timers.stats()
        cluster.nodes[1].client.config_set("maxmemory-policy", "allkeys-lru")
        cluster.nodes[1].client.config_set("maxmemory", "1gb")
        with pytest.raises(StoreMismatch, match="noeviction"):
            (system := new_system(cluster.url)).timers.stats()
        system.stop()


def test_the_shard_count_is_recorded_again_after_a_restart(new_system, own_redis):
    (system := new_system(own_redis.url)).timers.set("q", "k", delay=1)
    own_redis.kill()
    own_redis.start()
    system.timers.set("q", "k", delay=1)
    with pytest.raises(StoreMismatch, match="16 shards"):
        new_system(f"{own_redis.url}?shards=4").timers.stats()


@pytest.mark.parametrize(
    "url",
    [
        "redis://h?password=a&hunter2",
        b"redis://h?password=hunter2",
        "redis+cluster://:hunter2@a,b,",
        "redis://:hunter2@h/1?db=2",
    ],
)
def test_a_doubtful_url_is_refused_without_its_password(url):
    with pytest.raises((ValueError, TypeError)) as refusal:
        ActorSystem(url)
    assert "hunter2" not in str(refusal.value)
