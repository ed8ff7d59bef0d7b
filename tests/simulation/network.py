"""The way between each process and the one real store: delays, failed calls and wake-ups."""

import contextlib
import functools
import inspect
import json
import sqlite3

from tickwright.messages import StoreUnavailable
from tickwright.stores.contract.wakeups import Missed
from tickwright.stores.opening import make_store
from tickwright.stores.url import parse

from .scheduler import EPOCH, SECOND, running_process

FAILURES = ("before it acts", "after it acts", "and lands late")
# As `stores/contract/store.py` demands, these land before their sender's next call, or never.
IN_ORDER = {"timers.set", "timers.cancel", "backlog.publish", "spots.post", "spots.news"}
IN_ORDER |= {"queues.configure", "queues.pause_tenant", "feeds.add"}


class Network:
    def __init__(self, loop, trace):
        self.loop, self.trace, self.connections = loop, trace, []
        self.clock_step = 0  # seconds
        self.latency = loop.random.choice([0.0002, 0.002, 0.02])
        self.wakeup_loss = loop.random.choice([0, 0, 0.2, 1])
        self.store = make_store(parse("sqlite:///:memory:"), self._now, self._spread)
        self.app = sqlite3.connect(":memory:", isolation_level=None)  # which has the outbox
        self.calls = self.failed_calls = 0
        self.is_down = False
        self.synced = None  # when, and what the store held then

    def keep_synced_images(self):
        def sync():
            self.synced = self.loop.seconds, self.image()

        self.store._database.log.sync = sync
        sync()

    def image(self):
        return self.store._database.peek(lambda tx: tx.connection.serialize())

    def go_back_to(self, image):
        with contextlib.closing(sqlite3.connect(":memory:")) as copy:
            copy.deserialize(image)
            self.store._database.peek(lambda tx: copy.backup(tx.connection))

    def reopen(self):
        """All processes share one store object, and so it must forget what they knew."""
        self.store.backlog.__init__(self.store._database)

    def reconnect(self):
        """As a store's listener does."""
        for connection in self.connections:
            if connection.listening and not connection.process.dead:
                hear = functools.partial(connection.on_wake, Missed())
                self.loop.call_later(self.loop.random.random() * 0.2, hear, connection.process)

    def _now(self):
        return (EPOCH + self.loop.now + int(self.clock_step * SECOND)) // 1000

    def _spread(self, wakeup):
        sender, random = running_process(), self.loop.random.random
        for connection in self.connections:
            process = connection.process
            if process is sender:
                connection.on_wake(wakeup)
            elif connection.listening and not process.dead and random() >= self.wakeup_loss:
                hear = functools.partial(connection.on_wake, wakeup)
                self.loop.call_later(random() * self.latency, hear, process)


class Connection:
    """A `Store`, as one process sees it."""

    troubled, is_partitioned, partitions, times_emptied = False, False, 1, 0

    def __init__(self, network, process, on_wake):
        self.network, self.process, self.on_wake = network, process, on_wake
        self.listening = self.is_out_of_descriptors = False
        self.failure_rate, self.failures = 0, FAILURES
        self.lost_a_lease_at = []
        self._calls = 0
        self.partition = network.store.partition
        for name in ("timers", "backlog", "queues", "tasks", "nodes", "spots", "records", "names"):
            setattr(self, name, _Part(self, name))
        self.journals, self.spot_data = _Part(self, "journals"), _Part(self, "spot_data")
        self.relayed, self.feeds = _Part(self, "relayed"), _Part(self, "feeds")
        self._boot = None  # of its host of spots
        network.connections.append(self)

    def listen(self):
        self.listening = not self.is_out_of_descriptors

    def probe(self):
        self.call("probe", self.network.store.probe)

    def close(self):
        self.listening = False

    def _shows_a_lapse(self, beat, _name, boot, _replaces, _lease, role, _status):
        """The store refuses it, or a host has given its boot up as the store's clock went back."""
        if json.loads(role)["types"]:
            before, self._boot = self._boot, boot
            if before not in (None, boot):
                return True
        return not beat.held

    def call(self, name, method, *args, **options):
        network, process, random = self.network, self.process, self.network.loop.random
        network.calls += 1
        self._calls += 1
        number = self._calls
        failure = random.choice(self.failures) if random.random() < self.failure_rate else None

        def act():
            result = method(*args, **options)
            result = list(result) if inspect.isgenerator(result) else result
            if (name == "nodes.beat" and self._shows_a_lapse(result, *args)) or (
                name == "backlog.settle" and None in result.left.values()
            ):
                self.lost_a_lease_at.append(network.loop.seconds)
            network.trace(process, name, args, "->", result)
            return result

        def land():
            if name not in IN_ORDER or self._calls == number:
                network.trace(process, name, "lands late")
                act()

        process.sleep(random.random() * network.latency)
        if network.is_down or self.is_out_of_descriptors:
            failure = "before it acts"
        if failure == "and lands late":
            network.loop.call_later(random.random() ** 2 * 3, land)
        elif failure != "before it acts":
            result = act()
        process.sleep(random.random() * network.latency)
        if failure:
            network.failed_calls += 1
            network.trace(process, name, "fails", failure)
            raise StoreUnavailable(f"{name} failed {failure}")
        return result


class Session:
    """A relay's way to the application's database, whose calls fail as the store's do."""

    def __init__(self, connection):
        self._connection = connection

    def run(self, sql, *values):
        def execute(summary):
            return app.execute(sql.replace("%s", "?"), values).fetchall()

        app = self._connection.network.app
        return self._connection.call("outbox", execute, sql.split()[0])

    def close(self):
        pass


class _Part:
    def __init__(self, connection, name):
        self._connection, self._name = connection, name

    def __getattr__(self, name):
        member = getattr(getattr(self._connection.network.store, self._name), name)
        if callable(member) and name != "partition":
            member = functools.partial(self._connection.call, f"{self._name}.{name}", member)
        setattr(self, name, member)
        return member
