"""The store in Redis, when its server is demoted, guarded or reshuffled."""

import threading
import time

import pytest
from accounts import Account
from helpers import Gate, in_thread, until
from inside import leftovers
from servers import Cluster, Proxy, Redis

from tickwright.actors import ActorSystem, BacklogWorker, SpotHost
from tickwright.messages import Entry, LeaseLost, Missed, StoreFailed, StoreUnavailable


def test_it_leaves_a_primary_that_was_demoted(stack, tmp_path):
    primary = stack(Redis(tmp_path, "--repl-diskless-sync-delay", 0))
    replica = stack(Redis(tmp_path, "--replicaof", "127.0.0.1", primary.port))
    until(lambda: replica.client.info()["master_link_status"] == "up")
    address, ran = stack(Proxy(primary.port)), []
    system = stack(ActorSystem(address.url))
    system.spawn(BacklogWorker("q", lambda batch: ran.append(batch.key)))
    system.backlog.publish("q", "before")
    until(lambda: not system.backlog.stats())
    primary.client.execute_command("FAILOVER")
    until(lambda: replica.client.info()["role"] == "master")
    until(lambda: primary.client.info()["master_failover_state"] == "no-failover")
    address.point_at(replica.port)
    system.backlog.publish("q", "after")
    until(lambda: ran == ["before", "after"])


def test_a_sentinels_user_can_be_named(stack, tmp_path):
    primary = stack(Redis(tmp_path))
    config = f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
    config += "user default off\nuser app on >secret +@all ~* &*\n"
    url = f"redis+sentinel://127.0.0.1:{stack(Redis(tmp_path, '--sentinel', config=config)).port}"
    system = stack(ActorSystem(f"{url}/main?sentinel_username=app&sentinel_password=secret"))
    assert system.timers.set("q", "k", delay=9)


@pytest.mark.parametrize("kind", ["redis", "cluster"])
@pytest.mark.parametrize("limit", [{"running": 1}, {"tenant_rate": (5, 1)}, {"fair": True}])
def test_a_lifted_limit_leaves_nothing(system, store, limit):
    system.backlog.publish("q", "k")
    system.backlog.configure("q", **limit)
    system.backlog.configure("q", **dict.fromkeys(limit))
    system.backlog.ack(system.backlog.claim("q"))
    assert leftovers(store) == []


def test_a_slot_that_is_stuck_in_a_move_is_named(stack, tmp_path):
    cluster = stack(Cluster(tmp_path))
    system = stack(ActorSystem(cluster.url))
    system.timers.set("q", "k", delay=9)
    source = next(node for node in cluster.nodes if node.client.keys("*timer-records"))
    target = next(node for node in cluster.nodes if node is not source)
    slot = source.client.execute_command(
        "CLUSTER", "KEYSLOT", source.client.keys("*timer-records")[0]
    )
    ids = [node.client.execute_command("CLUSTER", "MYID") for node in (source, target)]
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[0])
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[1])
    with pytest.raises(StoreUnavailable, match=f"slot {slot} is being moved"):
        system.timers.set("q", "k", delay=1)
    for node in (source, target):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "STABLE")


def test_a_watch_tells_of_broadcasts_that_were_evicted(own_redis, stack):
    system, proxy = stack(ActorSystem(own_redis.url)), stack(Proxy(own_redis.port))
    system.spawn(SpotHost([Account], durable=True))
    system.spots.start("x", Account())
    with stack(ActorSystem(proxy.url)).spots.watch("x") as values, Gate() as network:
        proxy.fault = network
        system.spots.ask("x", ["say", "evicted"])
        for key in own_redis.client.scan_iter():
            if own_redis.client.ttl(key) >= 0:
                own_redis.client.delete(key)
        network.open()
        assert isinstance(in_thread(next, values).result(20), Missed)


def test_a_cancel_gets_through_to_a_key_whose_worker_is_faster(stack, own_redis):
    near, proxy = stack(ActorSystem(own_redis.url)), stack(Proxy(own_redis.port))
    far = stack(ActorSystem(proxy.url))
    ids = near.backlog.publish_many([Entry("q", "k", n) for n in range(20)])

    def work_meanwhile(request):
        if b"\r\nwrite\r\n" in request and (batch := near.backlog.claim("q", "k", limit=1)):
            near.backlog.ack(batch)

    proxy.fault = work_meanwhile
    assert far.backlog.cancel("q", "k", ids[-1])
    assert [task.id for task in near.backlog.claim("q")] == ids[1:-1]


def test_a_claim_that_hangs_in_a_quick_drain_costs_no_attempt(stack, own_redis):
    near, proxy = stack(ActorSystem(own_redis.url)), stack(Proxy(own_redis.port))
    far, told = stack(ActorSystem(proxy.url)), threading.Event()
    near.backlog.publish_many([Entry("q", str(n)) for n in range(300)])

    def hang_and_fail(request):
        if b"EVAL" in request and not failed.is_set():
            told.wait()
            return "before"

    def handle(batch):
        if batch.key == "299" and not told.is_set():
            proxy.fault = hang_and_fail
            near.backlog.publish("q", "news")
            until(lambda: batch.lost)
            told.set()

    failed = threading.Event()
    far.subscribe(lambda _: failed.set(), StoreFailed)
    far.spawn(BacklogWorker("q", handle, concurrency=2, lease=1, attempts=1))
    until(lambda: not any(queue.depth for queue in near.backlog.stats().values()))
    assert near.backlog.dead("q") == []


def test_ending_the_many_tasks_of_a_lost_lease_costs_no_other_lease(own_redis, stack):
    address, lost = stack(Proxy(own_redis.port)), []
    system, gates = stack(ActorSystem(address.url)), {"many": stack(Gate()), "long": stack(Gate())}
    system.subscribe(lambda event: lost.append(event.key), LeaseLost)
    system.backlog.publish_many([Entry("q", "long"), *(Entry("q", "many") for _ in range(200))])
    system.spawn(BacklogWorker("q", lambda batch: gates[batch.key](), batch=200, lease=2))
    for gate in gates.values():
        gate.wait()
    system.backlog.purge("q", "many")
    until(lambda: lost)
    slow_calls = []
    address.fault = lambda request: b"many" in request and slow_calls.append(time.sleep(0.015))
    gates["many"].open()
    until(lambda: len(slow_calls) >= 200, 60)  # which take longer than a lease
    assert (system.backlog.claim("q"), lost) == (None, ["many"])
