"""The faults. Each heals what it broke, and returns whether it has seen itself take effect."""

import contextlib
import json
import os
import resource
import signal
import time

import attrs
import redis
from inside import damage, postgres_of, sqlite_of
from servers import Postgres, Redis

from tickwright.actors import Spot
from tickwright.messages import AskTimeout, Entry, RelocationError

from . import calls, power
from .common import LEASE, ROOMS


def kill(world):
    name, node = world.pick()
    node.kill()
    return node.wait() == -signal.SIGKILL and world.start(name)


def pause(world):
    name, node = world.pick()
    node.send_signal(signal.SIGSTOP)
    time.sleep(LEASE + 1)
    expired = name not in [node.name for node in world.patiently(world.client.nodes.list)]
    node.send_signal(signal.SIGCONT)
    # Stopped while it holds SQLite's write lock, it stalls all the others too.
    if world.kind == "sqlite":
        world.hit.append("store")
    return expired


def rolling_restart(world):
    for name in list(world.nodes):
        world.stop(name)
        world.start(name)
    return True


def skew(world):
    name = world.random.choice(sorted(world.nodes)[1:])
    world.stop(name)
    return world.start(name, skew=world.random.choice([-3, 3]))


def _fresh_node(world):
    """One that has yet to start most of its threads, and to open most of its connections."""
    name = world.random.choice(sorted(world.nodes)[1:])
    world.stop(name)
    world.start(name)
    world.hit.append(world.nodes[name].pid)
    return world.nodes[name]


def no_threads(world):
    node = _fresh_node(world)
    node.send_signal(signal.SIGUSR2)
    fired = world.wait(lambda: world.has_logged("out of threads"))
    time.sleep(1.5)
    node.send_signal(signal.SIGUSR2)
    return fired


def no_descriptors(world):
    node = _fresh_node(world)
    limits = resource.prlimit(node.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    time.sleep(1.5)
    return resource.prlimit(node.pid, resource.RLIMIT_NOFILE, limits)[0] == 0


def _misbehaving(act):
    def fault(world):
        id = f"{act}{world.random.getrandbits(32)}"
        world.patiently(world.client.backlog.publish, "work", id, act, kind="misbehave", id=id)
        world.log("submitted", "ok", id, 0)
        fired = world.wait(lambda: world.has_logged("misbehaved", id))
        if act == "exit":
            world.wait(lambda: any(node.poll() for node in world.nodes.values()))
            for name, node in list(world.nodes.items()):
                if node.poll():
                    world.hit.append(node.pid)
                    world.start(name)
        return fired

    fault.__name__ = f"handler_{act}"
    return fault


def stop_in_handler(world):
    """Three graceful stops in the middle of one batch, which has two attempts."""
    client, key = world.client, f"long{world.random.getrandbits(32)}"
    (hold := world.folder / f"{key}.hold").touch()
    entries = [Entry("long", key, f"{key}-first", id="first")]
    entries.append(Entry("long", key, "outlast", kind="misbehave", id=key))
    world.patiently(client.backlog.publish_many, entries)
    for name in (f"{key}-first", key):
        world.log("submitted", "ok", name, 0)
    stopped = set()

    def holder():
        for name, node in world.nodes.items():
            if node.pid not in stopped and world.has_logged("misbehaved", key, pid=node.pid):
                return name
        return None

    while len(stopped) < 3 and world.wait(holder):
        node = world.nodes[name := holder()]
        stopped.add(node.pid)
        node.send_signal(signal.SIGUSR1)
        node.wait(60)
        world.start(name)
    hold.unlink()
    return len(stopped) == 3


def child_killed(world):
    """The child is a process of one of this run's nodes. Its task runs again."""
    name = f"held{world.random.getrandbits(32)}"
    (hold := world.folder / f"{name}.hold").touch()
    ref = world.patiently(world.client.enqueue, calls.in_a_child.bind(name), id=name)
    if world.wait(lambda: world.has_logged("child began", name)):
        (line,) = (line for line in world.lines[world.read_from :] if f'began", "{name}' in line)
        os.kill(json.loads(line)[1], signal.SIGKILL)
    is_done = world.wait(lambda: ref.info().state == "done")
    hold.unlink()
    return is_done and "SIGKILL" in ref.info().history[0].error


def poison_message(world):
    room = world.random.choice(ROOMS)
    world.log("poisoned", room)
    world.patiently(world.client.spots.tell, room, "poison")

    def set_aside():
        for name, node in list(world.nodes.items()):
            if node.poll():
                world.hit.append(node.pid)
                world.start(name)
        return world.has_logged("dead letter")

    return world.wait(set_aside, 90)


def damaged_payload(world):
    key, client = f"damaged{world.random.getrandbits(32)}", world.client
    world.patiently(client.timers.set, "work", key, delay=3600, payload="victim")
    world.log("submitted", "ok", key, 0)
    damage(world.bare_store, b'"victim"', b"\xff{")
    world.patiently(client.timers.flush, "work", key)
    return world.wait(
        lambda: [t for t in client.backlog.dead("work", key) if b"\xff{" in t.payload]
    )


@attrs.define
class Misfit(Spot):
    spot_type = "Room"
    heard: str = "no number"


def damaged_checkpoint(world):
    spots = world.client.spots
    with contextlib.suppress(AskTimeout, RelocationError):
        world.patiently(spots.start, "zz", Misfit(), if_exists="keep", timeout=0.1)
    parked = world.wait(lambda: "'no number'" in (spots.list(after="z")[0].problem or ""))

    def delete():
        with contextlib.suppress(AskTimeout, LookupError):  # a node may be trying it just then
            spots.stop("zz", timeout=0.2)
        return not spots.list(after="z")

    return world.wait(delete) and parked


def _through_proxy(name, verdict):
    def fault(world):
        proxy, hits, held = world.random.choice(world.proxies), [], []

        def strike(request):
            if (b"EVAL" in request or b"COMMIT" in request) and world.random.random() < 0.1:
                hits.append(1)
                held.append(1)
                try:
                    return verdict(world)
                finally:
                    held.pop()

        world.hit.append("store")
        proxy.fault = strike
        if name == "cut":
            proxy.cut()
        time.sleep(1)
        fired = world.wait(lambda: hits)
        proxy.fault = lambda request: None
        world.wait(lambda: not held)  # the fault lasts until the last delayed request is let go
        return fired

    fault.__name__ = f"proxy_{name}"
    return fault


def server_restart(world):
    server = world.random.choice(world.servers)
    world.hit.append("store")
    server.kill()
    server.start()
    return world.wait(world.store_works)


def standby_promoted(world):
    """It has caught up. The simulation has one that lags, where confirmed calls are lost."""
    world.hit.append("store")
    (primary,), (proxy,) = world.servers, world.proxies
    standby = world.enter_context(Postgres(durable=True, standby_of=primary))
    primary.shut_down()
    proxy.point_at(standby.port)
    time.sleep(0.5)  # for which it refuses all writes
    standby.promote()
    primary.close()
    world.servers, world.bare_store = [standby], standby.url
    return world.wait(world.store_works)


def replica_promoted(world):
    """The old primary stays up as a replica, and keeps its connections."""
    world.hit.append("store")
    (primary,), (proxy,) = world.servers, world.proxies
    primary.client.config_set("repl-diskless-sync-delay", 0)
    replica = world.enter_context(Redis(world.folder, *world.DURABLE_REDIS))
    replica.client.replicaof("127.0.0.1", primary.port)
    world.wait(lambda: primary.client.info("replication").get("slave0", {}).get("offset"))
    primary.client.execute_command("FAILOVER")
    fired = world.wait(lambda: replica.client.role()[0] == b"master")
    proxy.point_at(replica.port)
    world.servers, world.bare_store = [replica], replica.url
    fired &= world.wait(lambda: len(world.client.nodes.list()) >= 3 and world.store_works())
    time.sleep(LEASE)
    primary.kill()
    return fired


def connections_killed(world):
    world.hit.append("store")
    (server,), killed = world.servers, []
    ours = "FROM pg_stat_activity WHERE application_name = 'tickwright'"
    for _ in range(5):
        killed += server.run(f"SELECT pg_terminate_backend(pid) {ours}")
        time.sleep(0.2)
    return killed


def table_lock(world):
    """As by a migration, or by `VACUUM FULL`."""
    world.hit.append("store")
    with postgres_of(world.bare_store) as connection, connection.transaction():
        connection.execute(f"LOCK TABLE {world.random.choice(['task_keys', 'waiting_timers'])}")
        time.sleep(1.5)
        return world.wait(lambda: world.has_logged("outage"))


def script_flush(world):
    return all(server.client.script_flush() for server in world.servers)


def _refusing(name, setting, broken):
    def fault(world):
        client = world.random.choice(world.servers).client
        world.hit.append("store")
        client.config_set(setting, broken)
        try:
            refused = not client.eval("#!lua\nreturn 1", 0)
        except redis.ResponseError:
            refused = True
        time.sleep(1.5)
        client.config_set(setting, 0)
        return refused

    fault.__name__ = name
    return fault


def write_lock(world):
    world.hit.append("store")
    with sqlite_of(world.bare_store) as connection:
        connection.execute("PRAGMA busy_timeout = 30000")
        connection.execute("BEGIN IMMEDIATE")
        time.sleep(1.5)
        return world.wait(lambda: world.has_logged("outage"))


def power_cut(world):
    """All nodes die, and the store loses what it hasn't synced.

    The producer ends first, as its log must have all that it has sent.
    """
    world.hit.append("store")
    (watch := world.folder / "power.watch").touch()
    fired = world.wait(lambda: world.has_logged("synced"))
    world.stop_producer()
    for node in world.nodes.values():
        node.kill()
    for node in world.nodes.values():
        node.wait()
    world.log("nodes are dead")
    world.wait(lambda: world.has_logged("nodes are dead"))
    world.log("frames lost", power.lose_the_unsynced(world.folder, world.logged("synced")))
    watch.unlink()
    world.start_producer()
    return fired and all(map(world.start, list(world.nodes)))


def disk_full(world):
    """No node's write to a file succeeds."""

    def limit(size):
        for node in world.nodes.values():
            resource.prlimit(node.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    world.hit.append("store")
    limit(0)
    time.sleep(1)
    fired = world.wait(lambda: world.has_logged("outage"))
    limit(resource.RLIM_INFINITY)
    return fired


EVERYWHERE = [kill, pause, rolling_restart, skew, damaged_payload, damaged_checkpoint, child_killed]
EVERYWHERE += [stop_in_handler, poison_message, no_threads, no_descriptors]
# These may end any node, even the one that is to live long.
SPARING_NONE = ("rolling_restart", "handler_exit", "stop_in_handler", "poison_message", "power_cut")
EVERYWHERE += map(_misbehaving, ("raise", "poison", "hang", "exit"))
_ON_A_SERVER = [
    _through_proxy("cut", lambda world: "before"),
    _through_proxy("drop_reply", lambda world: "after"),
    _through_proxy("delay", lambda world: time.sleep(world.random.choice([0.05, 1.3]))),
    server_restart,
]
_ON_REDIS = [
    *_ON_A_SERVER,
    script_flush,
    _refusing("out_of_memory", "maxmemory", 1),
    _refusing("read_only", "min-replicas-to-write", 1),
]
BY_STORE = {
    "sqlite": [write_lock, disk_full, power_cut],
    "redis": [*_ON_REDIS, replica_promoted],
    "cluster": _ON_REDIS,
    "postgres": [*_ON_A_SERVER, connections_killed, table_lock, standby_promoted],
}
