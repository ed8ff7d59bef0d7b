"""`make chaos`: three nodes and a producer under faults, on each store. See docs/guarantees.md."""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from helpers import is_gone
from inside import forget_ended_groups, forget_ttl_paces, leftovers
from servers import Cluster, Postgres, Proxy, Redis

from tickwright.actors import ActorSystem, Outbox
from tickwright.messages import StoreUnavailable

from . import bank, calls, checker, faults, flows, jobs, talks
from .common import ROOMS, Room, log

# The store removes these by itself, or they are the queues' settings.
EXPIRING = {
    "seen",
    "seen_ids",
    "box",
    "news",
    "void",
    "starts",
    "rate_starts",
    "running",
    "waiting",
}
EXPIRING |= {"revoked", "revoked_leases", "receipt", "feed", "values", "bucket", "queue-settings"}
EXPIRING |= {"task_names", "task-names", "task-names-due"}
RECORDS = {"named_records", "records", "space", "spaces"}
PARKED = "tickwright.parked-mail"
FAULTS_IN_A_ROW, QUIET_SECONDS = 10, 8


class World(contextlib.ExitStack):
    DURABLE_REDIS = ("--appendonly", "yes", "--appendfsync", "always")

    def __init__(self, kind, folder, seed, planted, pace):
        super().__init__()
        self.kind, self.folder, self.planted = kind, folder, planted
        self.pace, self._first_numbers = pace, itertools.count(0, 10**7)
        self.random, self.nodes, self.hit = random.Random(seed), {}, []
        self.lines, self.read_from = [], 0  # of the log, but for the many that say "ran"
        (folder / "inbox").mkdir()
        self.app = self.enter_context(
            contextlib.closing(sqlite3.connect(folder / "app.db", timeout=60))
        )
        self.app.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE rows (id INTEGER PRIMARY KEY, at)"
        )
        # Through pipes, so that the logs are whole even while a process may write no file.
        self.events, self.errors = (self._sink(name) for name in ("events.log", "errors.log"))
        self.log_file = self.enter_context((folder / "events.log").open("rb"))
        self.bare_store = self.store = f"sqlite:///{folder}/store.db"
        self.outbox = Outbox(app := f"sqlite:///{folder}/app.db")
        if kind == "postgres":
            self._start_postgres()
            self.outbox = Outbox(app := self.store)
        elif kind != "sqlite":
            self._start_redis()
        self.outbox.create()
        (folder / "outbox.url").write_text(f"{app}?timeout=1")
        self.store += "?timeout=1"
        self.client = self.enter_context(ActorSystem(self.store))

    def _sink(self, name):
        with (self.folder / name).open("w") as file:
            cat = self.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file))
        return cat.stdin.fileno()

    def _start_postgres(self):
        self.servers = [server := self.enter_context(Postgres(durable=True))]
        self.proxies = [proxy := self.enter_context(Proxy(server.port))]
        self.bare_store = server.url
        self.store = server.url.replace(str(server.port), str(proxy.port))

    def _start_redis(self):
        server = self.enter_context(
            (Redis if self.kind == "redis" else Cluster)(self.folder, *self.DURABLE_REDIS)
        )
        self.servers = getattr(server, "nodes", [server])
        self.proxies = [self.enter_context(Proxy(each.port)) for each in self.servers]
        self.bare_store, self.store = server.url, self.proxies[0].url
        if self.kind == "cluster":
            for each, proxy in zip(self.servers, self.proxies, strict=True):
                each.client.config_set("cluster-announce-port", proxy.port)
                each.client.config_rewrite()
            self.store = "redis+cluster://" + ",".join(f"127.0.0.1:{p.port}" for p in self.proxies)

    def log(self, *what):
        log(*what, to=self.events)

    def command_for(self, module, *args):
        return [sys.executable, "-m", f"chaos.{module}", self.store, *map(str, args)]

    def spawn(self, module, *args):
        words = self.command_for(module, *args)
        tests = Path(__file__).parent.parent
        environment = os.environ | {"PYTHONPATH": f"{self.folder}:{tests}:{tests / 'support'}"}
        process = subprocess.Popen(
            words, cwd=self.folder, env=environment, stdout=self.events, stderr=self.errors
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_producer(self):
        self.producer = self.spawn("producer", *self.pace, next(self._first_numbers))

    def stop_producer(self):
        self.producer.terminate()
        assert self.producer.wait(60) == 0

    def start(self, name, skew=0):
        node = self.nodes[name] = self.spawn("node", name, skew, *self.planted)
        return self.wait(lambda: self.has_logged("up", name, pid=node.pid))

    def stop(self, name):
        self.nodes[name].terminate()
        self.nodes[name].wait(60)

    def pick(self):
        """Never the first node, whose long life shows whether memory and threads level off."""
        name = self.random.choice(sorted(self.nodes)[1:])
        self.hit.append(self.nodes[name].pid)
        return name, self.nodes[name]

    def has_logged(self, what, *details, pid=None):
        """Since the present fault began."""
        wanted = f'{pid or ""}, "{what}"' + "".join(f', "{detail}"' for detail in details)
        self._read_log()
        return any(wanted in line for line in self.lines[self.read_from :])

    def logged(self, what):
        """The details of each such line, since the present fault began."""
        self._read_log()
        records = map(json.loads, self.lines[self.read_from :])
        return [details for _, _, name, *details in records if name == what]

    def _read_log(self):
        *lines, unfinished = self.log_file.read().split(b"\n")
        self.log_file.seek(-len(unfinished), os.SEEK_CUR)
        self.lines += (line.decode() for line in lines if b', "ran", ' not in line)

    def wait(self, condition, seconds=40):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(StoreUnavailable):
                if condition():
                    return True
            time.sleep(0.05)
        return False

    def patiently(self, call, *args, **kwargs):
        results = []
        assert self.wait(lambda: results.append(call(*args, **kwargs)) or True), (
            "the store stayed down"
        )
        return results[0]

    def store_works(self):
        return self.client.timers.stats()

    def inject(self, fault):
        self._read_log()
        self.hit, self.read_from = [], len(self.lines)
        began = time.time()
        fired = fault(self)
        self.log("fault", fault.__name__, began, bool(fired), self.hit)

    def drain_and_take_stock(self):
        client, old = self.client, "SELECT count(*) FROM rows WHERE at < unixepoch() - 86400"

        def drained():
            queues = client.backlog.stats().items()
            entries = sum(queue.depth for name, queue in queues if name not in (PARKED, bank.QUEUE))
            return not (
                self.app.execute(old).fetchall()[0][0]
                or client.timers.stats().waiting
                or entries
                or self.outbox.stats().waiting
            )

        self.patiently(client.timers.declare, "chaos", [])
        self.read_from, files = 0, sorted(os.listdir(self.folder / "inbox"), key=len)[-3:]
        numbers = {number for (number,) in self.logged("flow begins")}
        for number in numbers - {number for (number,) in self.logged("flow")}:  # by a power cut
            flows.submit(
                client, number, lambda *a, **k: ("ok", self.patiently(*a, **k)), self.log, int
            )
        self.wait(lambda: all(self.has_logged("captured", name) for name in files), 90)
        self.log("drained", self.wait(lambda: drained() and not time.sleep(2) and drained(), 90))
        if not self.planted:  # a bug may leave a wallet that never answers
            self.wait(lambda: bank.is_settled(client, 30))
            bank.take_stock(client, self.log, 30)
            self.wait(lambda: talks.is_settled(client, 30))
            talks.take_stock(client, self.log, 30)
        jobs.take_stock(client, self.log)
        calls.take_stock(client, self.log, [number for (number,) in self.logged("call")])
        flows.take_stock(client, self.log, sorted(numbers))
        self.log("relayed in all", sum(m.published for m in client.backlog.history("relayed")))
        for room in ROOMS:
            self.log("last turn", room, self.patiently(client.spots.ask, room, None))
        for task in [*client.backlog.dead("work"), *client.backlog.dead("long")]:
            self.log("dead", task.key, task.error)
        while batch := client.backlog.claim(PARKED):
            for task in batch:
                bank.note_set_aside(batch.key, task.payload, self.log)
            client.backlog.ack(batch)
        for (id,) in self.app.execute("SELECT id FROM rows").fetchall():
            self.log("row left", id)
        if self.planted:
            return
        with self.app:  # or a stop in the middle of a pass would rightly leave a cursor
            self.app.execute("DELETE FROM rows")
        for room in ROOMS + bank.WALLETS:
            client.spots.stop(room)
        client.erase(tenant="talker")
        client.backlog.discard("work")
        client.timers.declare("chaos", [])
        forget_ended_groups(client)
        for tenant in jobs.TENANTS:
            client.backlog.purge("jobs", tenant=tenant)
        for queue in (calls.QUEUE, flows.QUEUE):
            client.backlog.purge(queue, tenant="")
        for path in (self.folder / "inbox").iterdir():
            path.unlink()
        self.wait(lambda: set(self.leftovers()) <= RECORDS, 20)
        time.sleep(3)  # for the sweeper to see that its files have gone
        for name in self.nodes:
            self.stop(name)
        forget_ttl_paces(client)
        self.log("leftovers", self.leftovers())
        children = {json.loads(line)[1] for line in self.lines if '"child began"' in line}
        self.log("children left", [pid for pid in children if not is_gone(pid)])

    def leftovers(self):
        return sorted(set(leftovers(self.bare_store)) - EXPIRING)


def run(
    kind,
    folder,
    *,
    seed,
    seconds,
    rate,
    slower=1,
    pause=1.0,
    only=None,
    planted=(),
    world_type=World,
):
    """Injects every fault once, then more until `seconds` are up. Returns the verdict."""
    if kind == "postgres":  # where a call costs several times as much
        rate, slower = rate // 4, max(slower, 4)
    with world_type(kind, folder, seed, planted, (rate, slower)) as world:
        jobs.configure(world.client)
        for name in "abc":
            assert world.start(name)
        for room in ROOMS:
            world.client.spots.start(room, Room())
        (folder / "deployed").touch()  # from now on, a node starts with the new wallets
        world.start_producer()
        deadline = time.monotonic() + seconds
        assert world.wait(lambda: world.has_logged("rows") and world.has_logged("interrupted"))
        plan = only or faults.EVERYWHERE + faults.BY_STORE[kind]
        order = random.Random(seed)
        first = order.sample(plan, len(plan))
        # The slow faults come in every fourth round. In the second half of a long run they don't
        # come at all: they end the first node, whose memory needs time to grow.
        later = [f for f in plan if f.__name__ not in faults.SPARING_NONE or seconds < 300]
        rounds = (
            order.sample(some, len(some))
            for some in (
                later if number % 4 or time.monotonic() > deadline - seconds / 2 else plan
                for number in itertools.count(1)
            )
        )
        for count, fault in enumerate(
            itertools.chain(first, itertools.chain.from_iterable(rounds))
        ):
            if count >= len(plan) and time.monotonic() > deadline:
                break
            is_quiet_due = count and count % FAULTS_IN_A_ROW == 0
            time.sleep(QUIET_SECONDS if is_quiet_due else pause)
            world.inject(fault)
        world.stop_producer()
        world.drain_and_take_stock()
    return checker.check(folder / "events.log")


def main(stores=("sqlite", "redis", "cluster", "postgres"), **fixed):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=stores)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=45)
    parser.add_argument("--rate", type=int, default=400, help="timers a second")
    parser.add_argument("--slower", type=int, default=1, help="so many times fewer calls")
    parser.add_argument("--pause", type=float, default=1.0, help="seconds between two faults")
    options = vars(parser.parse_args())
    failed = False
    for kind in options.pop("stores"):
        folder = Path(tempfile.mkdtemp(prefix=f"chaos-{kind}-"))
        violations, figures = run(kind, folder, **options, **fixed)
        print(
            f"{kind}, seed {options['seed']}:",
            ", ".join(f"{name} {n}" for name, n in figures.items()),
        )
        for rule, cases in violations.items():
            print(f"  VIOLATED, {len(cases)} times: {rule}: {cases[:3]}")
        failed |= bool(violations)
        print(f"  the logs are in {folder}") if violations else shutil.rmtree(folder)
    sys.exit(failed)


if __name__ == "__main__":
    main()
